"""The package matches the notebooks, the site lists them all, and the wheel works on its own."""

import json
import os
import re
import shutil
import subprocess
import sys
from configparser import ConfigParser
from pathlib import Path

import pytest
import yaml

import wide_stoch_pac
from wide_stoch_pac.bounds.statements import round_up
from wide_stoch_pac.experiments.tables import stored

ROOT = Path(__file__).parent.parent


def copy_of(names, folder):
    for name in names:
        if (ROOT / name).is_dir():
            shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
        else:
            shutil.copy(ROOT / name, folder / name)
    return folder


def test_the_package_is_what_the_notebooks_export(tmp_path):
    package = copy_of(["nbs", "settings.ini"], tmp_path) / "wide_stoch_pac"
    for handwritten in (ROOT / "wide_stoch_pac").rglob("__init__.py"):
        (folder := tmp_path / handwritten.parent.relative_to(ROOT)).mkdir(parents=True, exist_ok=True)
        shutil.copy(handwritten, folder)
    subprocess.run(
        [sys.executable, "-c", "from nbdev.doclinks import nbdev_export as e; e.__wrapped__()"],
        cwd=tmp_path,
        check=True,
    )
    ours, theirs = (
        {str(file.relative_to(p)): file.read_bytes() for file in p.rglob("*.py")}
        for p in (ROOT / "wide_stoch_pac", package)
    )
    assert [name for name in sorted(ours | theirs) if ours.get(name) != theirs.get(name)] == [], "run `make export`"


def test_nbdev_clean_changes_no_notebook(tmp_path):
    book = copy_of(["nbs", "settings.ini"], tmp_path) / "nbs"
    clean = "from nbdev.clean import nbdev_clean; nbdev_clean.__wrapped__()"
    subprocess.run([sys.executable, "-c", clean], cwd=tmp_path, check=True)
    notebooks = [path.relative_to(tmp_path) for path in book.rglob("*.ipynb")]
    changed = [str(path) for path in notebooks if (tmp_path / path).read_bytes() != (ROOT / path).read_bytes()]
    assert notebooks and changed == [], "run `nbdev_clean`"


def test_the_sidebar_lists_every_notebook_and_links_resolve():
    notebooks = [path for path in (ROOT / "nbs").rglob("*.ipynb") if ".ipynb_checkpoints" not in path.parts]
    patterns = re.findall(r"[\w/*]+\.ipynb", (ROOT / "_quarto.yml").read_text(encoding="utf-8"))
    listed = [path.relative_to(ROOT / "nbs").as_posix() for each in patterns for path in (ROOT / "nbs").glob(each)]
    assert len(listed) >= len(patterns)
    assert sorted(listed) == sorted(path.relative_to(ROOT / "nbs").as_posix() for path in notebooks)
    pages = {ROOT / "README.md": (ROOT / "README.md").read_text(encoding="utf-8")}
    for path in notebooks:
        cells = json.loads(path.read_bytes())["cells"]
        assert len(cells[0]["source"]) == 3, f"{path.name}: the site drops all but a first cell's title and summary"
        pages[path] = "".join(line for cell in cells if cell["cell_type"] == "markdown" for line in cell["source"])
    links = [(path, link) for path, text in pages.items() for link in re.findall(r"\]\(([\w./]+\.\w+)[#)]", text)]
    assert links and [(path.name, link) for path, link in links if not (path.parent / link).exists()] == []


def test_the_version_and_the_author_are_stated_alike():
    parser = ConfigParser()
    parser.read(ROOT / "settings.ini", encoding="utf-8")
    settings, citation = parser["DEFAULT"], yaml.safe_load((ROOT / "CITATION.cff").read_bytes())
    assert settings["version"] == wide_stoch_pac.__version__ == citation["version"]
    assert citation["authors"] == [{"name": settings["author"]}]
    assert all(getattr(wide_stoch_pac, name) for name in wide_stoch_pac.__all__)


@pytest.mark.parametrize("page", ["README.md", "nbs/2_beyond/11_speed.ipynb"])
def test_the_docs_call_the_gpu_path_unmeasured_until_make_gpu_has_stored_a_result(page):
    text = " ".join((ROOT / page).read_text(encoding="utf-8").split())
    says_so = re.search(r"GPU path[^.]*(unmeasured|not been[^.]* measured)", text) is not None
    assert says_so != (ROOT / "results/gpu.json").exists()


def test_the_wheel_trains_on_mnist_without_the_checkout_or_nbdev(tmp_path):
    (source := tmp_path / "source").mkdir()
    copy_of(["wide_stoch_pac", "settings.ini", "setup.py", "pyproject.toml", "README.md", "LICENSE"], source)
    build = "import sys; from setuptools.build_meta import build_wheel; build_wheel(sys.argv[1])"
    subprocess.run([sys.executable, "-c", build, tmp_path], cwd=source, check=True)
    (wheel,) = tmp_path.glob("*.whl")
    shutil.unpack_archive(wheel, tmp_path / "site", "zip")
    shutil.rmtree(source)
    script = (
        "import sys; sys.modules.update(nbdev=None, fastcore=None); from wide_stoch_pac.cli import flags as cli;"
        "assert 'site' in cli.__file__.split('/'); sys.exit(cli.main())"
    )
    command = [sys.executable, "-c", script, "train", "binary-mnist", "--width=10", "--epochs=1", "--draws=1", "--json"]
    done = subprocess.run(
        command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": "site"}, capture_output=True, check=True
    )
    record = json.loads(done.stdout)  # which pays for the tuning of the defaults
    assert (record["m"], record["prior_candidates"], record["classes_inferred"]) == (60_000, 2**20, False)
    assert record["test_error"] < record["bound"] < 0.5


def test_the_readme_repeats_the_stored_results():
    rows = [line.strip("|").split("|") for line in (ROOT / "README.md").read_text(encoding="utf-8").splitlines()]
    quoted = {cells[0].strip(): [cell.strip() for cell in cells[2:5]] for cells in rows if len(cells) == 6}
    names = ["Binary MNIST", "MNIST", "Fashion-MNIST", "CIFAR-10"]
    bench = json.loads((ROOT / "results/bench.json").read_bytes())["results"]
    for record in stored("tightest", ROOT / "results", only=names, seed=0, device="cpu"):
        assert "0" + quoted[record["name"]][1] == round_up(record["certificate"]["bound"])
    for record in stored("compression", ROOT / "results", device="cpu"):
        assert record["name"] not in names or "0" + quoted[record["name"]][2] == round_up(
            record["certificate"]["bound"]
        )
    sealed = [round_up(row["certificate"]["bound"])[1:] for row in stored("sealed", ROOT / "results", device="cpu")]
    assert quoted["**CIFAR-100**, sealed"][1:] == sealed[::-1]
    mnist, fashion = (round_up(row["certificate"]["bound"])[1:] for row in stored("models", ROOT / "results"))
    assert f"{mnist} on MNIST and {fashion} on Fashion-MNIST" in (ROOT / "README.md").read_text(encoding="utf-8")
    for name, job in [("Binary MNIST", "defaults, binary MNIST"), ("MNIST", "defaults, MNIST")]:
        assert "0" + quoted[name][0] == round_up(bench[job]["bound"])
