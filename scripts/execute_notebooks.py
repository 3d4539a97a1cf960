"""Execute notebooks in place, as Run All does, so that their stored outputs are real.

With no arguments it executes the whole book. A notebook that fails is left as it was.
"""

import re
import sys
from pathlib import Path

import nbformat
from nbclient import NotebookClient
from nbdev.clean import nbdev_clean


def tidy(notebook: nbformat.NotebookNode) -> None:
    """Drop what belongs to this machine: metadata, and the temporary file that a warning says it came from.

    Drop the HTML form of an output too, since Quarto would make its page fetch scripts from the network.
    """
    notebook.metadata = {"kernelspec": notebook.metadata.kernelspec}
    for cell in notebook.cells:
        cell.metadata = {}
        for output in cell.get("outputs", []):
            output.get("data", {}).pop("text/html", None)
            if output.get("name") == "stderr":
                output.text = re.sub(r"(?m)^\S+\.py:\d+: (\w+Warning: .*\n)(  .*\n)?", r"\1", output.text)


def execute(path: Path) -> None:
    notebook = nbformat.read(path, as_version=4)
    for cell in notebook.cells:
        if re.search(r"^#\| *eval: false", cell.source, re.MULTILINE):
            cell.metadata["tags"] = ["skip-execution"]
    resources = {"metadata": {"path": str(path.parent)}}
    NotebookClient(notebook, timeout=None, record_timing=False, coalesce_streams=True, resources=resources).execute()
    tidy(notebook)
    nbformat.write(notebook, path)
    nbdev_clean.__wrapped__(str(path))


if __name__ == "__main__":
    book = Path(__file__).parent.parent / "nbs"
    for path in [*map(Path, sys.argv[1:])] or sorted([*book.glob("*.ipynb"), *book.glob("[0-9]*/**/[!.]*.ipynb")]):
        print(path, flush=True)
        execute(path)
