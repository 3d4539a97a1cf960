"""The chapters are the source: their functions have no twins, and one table leads to each of them."""

import ast
import json
import re
from dataclasses import dataclass
from itertools import product
from pathlib import Path

import pytest

BOOK = Path(__file__).parent.parent / "nbs"
# The opening page, and the sceptic's check of a saved run, do without the library on purpose.
WITHOUT_THE_LIBRARY = {"1_paper/00_method.ipynb", "3_guides/07_format.ipynb"}
INDEX = BOOK / "1_paper/00c_results.ipynb"
LEAST_NODES = 30  # shorter bodies are alike by chance


@dataclass(frozen=True)
class Definition:
    notebook: str
    name: str
    exported: bool
    shape: str | None

    @property
    def in_chapter(self):
        return self.notebook.startswith(("1_paper/", "2_beyond/"))


def cells(path, kind):
    return ["".join(cell["source"]) for cell in json.loads(path.read_bytes())["cells"] if cell["cell_type"] == kind]


def shape(node):
    """A body without its docstring, and with its arguments and variables numbered in place of their names."""
    body = ast.Module(node.body[ast.get_docstring(node) is not None :], [])
    parts = list(ast.walk(body))
    own = {each.arg for each in ast.walk(node) if isinstance(each, ast.arg)}
    own |= {each.id for each in parts if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Store)}
    numbers = {}
    for each in parts:
        if isinstance(each, ast.Name) and each.id in own:
            each.id = numbers.setdefault(each.id, f"_{len(numbers)}")
    return ast.dump(body) if len(parts) >= LEAST_NODES else None


def definitions(notebook, source):
    exported = re.search(r"(?m)^#\| *export", source) is not None
    nodes = [node for node in ast.parse(source).body if isinstance(node, ast.FunctionDef | ast.ClassDef)]
    return [Definition(notebook, node.name, exported, shape(node)) for node in nodes]


def twins(found):
    """Pairs of a chapter's definition and an exported one, or the reverse, that have one name or one body."""

    def alike(ours, other):
        same_name = ours.name == other.name and not (ours.name.startswith("_") and ours.exported and other.exported)
        return same_name or (ours.shape is not None and ours.shape == other.shape)

    return [
        f"{ours.name} in {ours.notebook} and {other.name} in {other.notebook}"
        for ours, other in product([each for each in found if each.in_chapter], found)
        if ours is not other and (ours.exported or other.exported) and alike(ours, other)
    ]


@pytest.fixture(scope="module")
def book():
    paths = {path.relative_to(BOOK).as_posix(): path for path in sorted(BOOK.rglob("*.ipynb"))}
    return [
        definition
        for name, path in paths.items()
        if name not in WITHOUT_THE_LIBRARY and ".ipynb_checkpoints" not in name
        for source in cells(path, "code")
        for definition in definitions(name, source)
    ]


def test_no_function_of_a_chapter_has_a_twin(book):
    assert twins(book) == []


@pytest.mark.parametrize(
    ("copy", "is_twin"),
    [
        ("def relu(b, a):\n    return b", True),
        ("def mean(m, s):\n    u = m / s\n    return s * (u * cdf(u) + density(u))", True),
        ("def mean(m, s):\n    u = m / s\n    return quad(lambda z: max(z + u, 0) * density(z), -9, 9)[0] * s", False),
    ],
)
def test_a_twin_is_known_by_its_name_or_by_its_body(copy, is_twin):
    real = '#| exports\ndef relu(b: T, a: T):\n    "Mean."\n    t = b / a\n    return a * (t * cdf(t) + density(t))'
    assert bool(twins(definitions("1_paper/a", real) + definitions("4_library/b", copy))) == is_twin


@pytest.fixture(scope="module")
def index():
    """Each row of the table of results, as its first cell and its links (function, notebook, anchor)."""
    rows = [line for source in cells(INDEX, "markdown") for line in source.splitlines() if line.startswith("| ")]
    return {row.split("|")[1].strip(): re.findall(r"\[`([\w.]+)`\]\(([\w./]+)#([\w.-]+)\)", row) for row in rows}


def test_the_table_of_results_has_all_of_the_papers(index):
    numbered = [*(f"Proposition {n}" for n in (1, 3, 4, 5)), "Corollary 2", "Lemma 6"]
    results = [*numbered, *(f"Equation {n}" for n in range(1, 13)), *(f"Appendix {letter}" for letter in "ABCD")]
    assert [result for result in results if not index.get(result)] == []


def sections(path):
    """The cells of code under each heading's anchor, as Quarto spells it."""
    found, anchors = {}, []
    for cell in json.loads(path.read_bytes())["cells"]:
        source = "".join(cell["source"])
        if cell["cell_type"] == "code":
            for _, anchor in anchors:
                found[anchor].append(source)
            continue
        for level, heading in re.findall(r"(?m)^(##+) (.*)", re.sub(r"(?ms)^::: .*?^:::$", "", source)):
            plain = re.sub(r"[^\w\s.-]", "", heading.lower()).strip()
            anchor = own[1] if (own := re.search(r"\{#(.*)\}", heading)) else "-".join(plain.split())
            anchors = [*(each for each in anchors if len(each[0]) < len(level)), (level, anchor)]
            found[anchor] = []
    return found


def test_each_link_in_that_table_leads_to_the_section_that_exports_its_function(index):
    def leads_there(name, notebook, anchor):
        sources = sections(INDEX.parent / notebook).get(anchor, [])
        return any(re.search(rf"(?s)#\| *export.*\b(def|class) {name.split('.')[-1]}\b", each) for each in sources)

    assert [link for links in index.values() for link in links if not leads_there(*link)] == []
