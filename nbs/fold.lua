-- Folds the code cell that follows a `<!-- fold: Summary -->` comment in the Markdown.
-- Exported cells need this, because nbdev would copy a `#| code-fold` line into the package.
function Blocks(blocks)
  for i = 2, #blocks do
    local before = blocks[i - 1]
    local summary = before.t == "RawBlock" and before.text:match("^<!%-%- fold: (.-) %-%->")
    if summary then
      blocks[i] = blocks[i]:walk({
        CodeBlock = function(code)
          if code.classes:includes("cell-code") then
            code.attributes["code-fold"] = "true"
            code.attributes["code-summary"] = summary
          end
          return code
        end,
      })
    end
  end
  return blocks
end

-- Quarto's collapsed callout cannot take the keyboard's focus, and the browser's own disclosure can.
function Callout(callout)
  if callout.collapse == true or callout.collapse == "true" then
    local open = '<details class="folded-callout folded-' .. callout.type .. '"><summary>'
    local blocks = pandoc.Blocks({ pandoc.RawBlock("html", open) })
    blocks:insert(pandoc.Plain(quarto.utils.as_inlines(callout.title)))
    blocks:insert(pandoc.RawBlock("html", "</summary>"))
    blocks:extend(quarto.utils.as_blocks(callout.content))
    blocks:insert(pandoc.RawBlock("html", "</details>"))
    return blocks
  end
end
