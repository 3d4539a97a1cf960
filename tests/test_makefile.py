"""The Makefile's targets call the right tools, even in a folder whose path holds spaces. No real tool runs."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
TOOLS = ["pip", "python", "wide-stoch-pac", "ruff", "mypy", "pytest", "nbdev_test", "nbdev_export", "nbdev_docs"]
REACHES = {
    "run": {"wide-stoch-pac"},
    "test": {"ruff", "mypy", "python", "pytest"},
    "export": {"nbdev_export"},
    "notebooks": {"python"},
    "docs": {"nbdev_docs"},
    "gpu": {"python", "pytest", "nbdev_test", "wide-stoch-pac"},
}


@pytest.fixture
def make(tmp_path):
    """Runs make where each tool is a script that records its call. Returns (status, calls, standard error)."""
    if not shutil.which("make"):
        pytest.skip("needs make")
    project = tmp_path / "Ann's new project (2)"
    (tools := project / ".venv" / "bin").mkdir(parents=True)
    shutil.copytree(ROOT / "scripts", project / "scripts")
    for name in ("Makefile", "settings.ini", "setup.py"):
        shutil.copy(ROOT / name, project)

    def run(*arguments, failing=None):
        for name in [*TOOLS, "quarto", "nvidia-smi"]:
            works = name != failing
            output = f"{str(works).lower()} && echo GPU 0" if name == "nvidia-smi" else f'echo {name} "$@" >> calls'
            (tools / name).write_text(f"#!/bin/sh\n{output}\nexit {int(not works)}\n")
            (tools / name).chmod(0o755)
        (project / "calls").write_text("")
        environment = {"PATH": os.environ["PATH"]}
        done = subprocess.run(["make", *arguments], cwd=project, env=environment, capture_output=True, text=True)
        return done.returncode, (project / "calls").read_text().splitlines(), done.stderr

    return run


def names(calls):
    return {call.split()[0] for call in calls}


@pytest.mark.parametrize("target", REACHES)
def test_a_target_installs_and_then_reaches_its_tools(make, target):
    status, calls, _ = make(target)
    assert status == 0 and calls[0].startswith("pip install -e") and names(calls) == {"pip", *REACHES[target]}
    assert not any("index" in call for call in calls)


def test_make_test_runs_every_notebook(make):
    assert "python scripts/run_nbdev_test.py" in make("test")[1]


@pytest.mark.parametrize("tool", sorted(REACHES["test"]))
def test_any_failing_check_fails_make_test(make, tool):
    assert make("test", failing=tool)[0] != 0


@pytest.mark.parametrize("target", ["run", "test"])
def test_torch_comes_first_and_from_the_named_index(make, target):
    status, calls, _ = make(target, "TORCH_INDEX=file:///cpu wheels")
    assert status == 0 and calls[0] == "pip install --index-url file:///cpu wheels torch torchvision"
    assert calls[1].startswith("pip install -e") and "pip" not in names(calls[2:] + make(target)[1])


def test_make_gpu_tests_and_then_stores_the_benchmark(make):
    *_, tests, notebooks, benchmark = make("gpu")[1]
    assert tests == "pytest -m gpu" and notebooks.startswith("nbdev_test --flags gpu")
    assert benchmark == "wide-stoch-pac bench --device cuda --out results/gpu.json"


def test_make_gpu_stops_before_installing_anything_where_there_is_no_gpu(make):
    status, calls, message = make("gpu", failing="nvidia-smi")
    assert status != 0 and calls == [] and "needs an NVIDIA GPU" in message


@pytest.mark.parametrize("tool", ["python", "pytest", "nbdev_test"])
def test_make_gpu_stores_nothing_after_a_failure(make, tool):
    status, calls, message = make("gpu", failing=tool)
    assert status != 0 and "wide-stoch-pac" not in names(calls)
    assert ("cannot use this GPU" in message) == (tool == "python")


@pytest.mark.skipif(os.name != "posix", reason="needs sh")
def test_quarto_is_not_installed_under_a_path_with_a_space(tmp_path):
    project, manager = tmp_path / "a b", tmp_path / "micromamba"
    project.mkdir()
    manager.write_text('#!/bin/sh\necho "$@"\n')
    manager.chmod(0o755)
    command = ["/bin/sh", ROOT / "scripts" / "with_quarto.sh", "render"]
    calls = subprocess.check_output(command, cwd=project, env={"PATH": str(tmp_path), "HOME": "/home/ann"}, text=True)
    assert calls.splitlines()[-1] == "run -p /home/ann/.cache/wide_stoch_pac/quarto-env render"
