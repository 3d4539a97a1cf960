"""The benchmark runs every job, and updates a report only with times that belong in it. No time is judged here."""

import json
from pathlib import Path

import pytest

from wide_stoch_pac.data.array_files import Data
from wide_stoch_pac.data.datasets import load_dataset
from wide_stoch_pac.experiments import benchmark as timing
from wide_stoch_pac.experiments import benchmark_jobs, mapped_work
from wide_stoch_pac.experiments.benchmark import benchmark, benchmark_table
from wide_stoch_pac.saved import record

ROOT = Path(__file__).parents[2]
SMALL = {"examples": 100, "width": 10, "repeats": 1, "device": "cpu"}


@pytest.fixture(scope="module", autouse=True)
def mnist_is_read_once():
    data = load_dataset("mnist")
    few = Data(data.x[:100].copy(), data.y[:100].copy())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(timing, "load_dataset", lambda name: few)
        yield


def test_every_job_runs_and_is_reported(cli, monkeypatch):
    """Commands and sweeps run in this interpreter, since each new one would import torch. Commands train briefly."""

    def command(*arguments):
        brief = ["--epochs=1", "--rank=4"] if "--predictor=fixed" in arguments else ["--epochs=1"]
        status, out, err = cli(*arguments, *([] if "--method=compression" in arguments else brief))
        assert status == 0, err
        return {"bound": json.loads(out)["bound"]} if "--json" in arguments else {}

    monkeypatch.setattr(benchmark_jobs, "_command", command)
    monkeypatch.setattr(mapped_work, "_in_child", lambda folder, rows, cap, options: {"file_gb": rows / 1e3})
    serial = benchmark_jobs.small_sweep
    monkeypatch.setattr(benchmark_jobs, "small_sweep", lambda *given, cold=False: serial(*given[:-1], 1))
    status, out, _ = cli("bench", *(f"--{name}={value}" for name, value in SMALL.items()))
    results = json.loads(Path("bench.json").read_text())["results"]
    assert status == 0 and all(name in out and job["seconds"]["median"] > 0 for name, job in results.items())
    assert results["baseline certification"]["extrapolated"] and results["ten times the rows"]["target"] == 11
    assert results["CNN, two layers, stochastic epoch"]["against"] == "CNN, two layers, plain epoch"
    assert results["embedding texts"]["against"] == "a plain loop over texts"
    assert results["read, encode and hash, 333 × 50"]["against"] == "pandas.read_csv, 333 × 50"


def test_a_command_in_a_new_interpreter_reports_on_itself(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    training = "to the paper's bound, MNIST"
    results = benchmark(only=["--help", training], **SMALL)["results"]
    assert list(results) == ["floor", "--help", training] and not results["--help"]["imports_torch"]
    assert results[training]["imports_torch"] and 0 < results[training]["bound"] <= 1
    with pytest.raises(ChildProcessError, match="cannot read 'wide'"):
        benchmark_jobs._command("train", "toy", "--width=wide")


def test_a_fit_on_a_mapped_file_in_a_new_interpreter_reports_on_itself(monkeypatch, tmp_path):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    facts = mapped_work.fitting_mapped_file(tmp_path, rows=200, file_rows=300, cap=64 * 10**9)()
    assert facts["file_gb"] == 200 * 1024 * 4 / 1e9 and facts["cap_gb"] == 64 and 0 < facts["bound"] <= 1


@pytest.fixture
def earlier(tmp_path):
    report = benchmark(only=["epoch, 2", "ten times"], **SMALL)
    (tmp_path / "bench.json").write_text(json.dumps(report))
    return tmp_path / "bench.json", report


@pytest.mark.parametrize(
    ("only", "changed"),
    [
        (["ten times the rows"], {"ten times the rows"}),
        (["ten times"], {"ten times the rows", "ten times the width", "epoch, a tenth of the rows"}),
        (["epoch, a tenth"], {"epoch, a tenth of the rows"}),
        (["epoch, 10", "baseline cert"], {"epoch, 10 classes", "baseline certification"}),
    ],
)
def test_an_update_changes_the_named_jobs_and_yardsticks_that_no_other_uses(earlier, monkeypatch, only, changed):
    file, before = earlier
    monkeypatch.setattr(record, "__version__", "7.0.0")
    after = benchmark(only=only, updating=file, **SMALL)
    assert after | {"results": None} == before | {"results": None}
    assert set(after["results"]) == set(before["results"]) | changed
    assert {name for name, job in after["results"].items() if job != before["results"].get(name)} == changed
    assert all(after["results"][name]["versions"]["wide_stoch_pac"] == "7.0.0" for name in changed)
    assert all(name in benchmark_table(after) for name in after["results"])


@pytest.mark.parametrize(
    ("part", "change", "cause"),
    [
        ("hardware", {"processor": "Abacus"}, "another machine .processor Abacus"),
        ("hardware", {"threads": 999}, "another machine .threads 999"),
        ("settings", {"width": 11}, "other sizes .width 11, not 10"),
        ("results", {"floor": 3}, "not a report"),
    ],
)
def test_a_report_from_elsewhere_is_refused_before_any_timing(earlier, part, change, cause):
    file, report = earlier
    file.write_text(json.dumps(report | {part: report[part] | change}))
    with pytest.raises(ValueError, match=cause):
        benchmark(only=["epoch, 2"], updating=file, announce=pytest.fail, **SMALL)


@pytest.mark.parametrize("content", [b"", b"[1]", b"{}", b"\xff"])
def test_a_file_that_is_no_report_is_refused(tmp_path, content):
    (file := tmp_path / "notes.json").write_bytes(content)
    with pytest.raises(ValueError, match=r"notes\.json is not a report"):
        benchmark(only=["epoch, 2"], updating=file, **SMALL)


def test_an_unknown_job_is_refused_with_the_known_ones():
    known = "an epoch's own products; epoch over its own products; epoch, 2 classes; "
    with pytest.raises(ValueError, match=f"starts with 'eppoch'; choose from {known}"):
        benchmark(only=["epoch", "eppoch"], **SMALL)
