"""A saved run is whole or refused, with the cause."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import safetensors.torch

from wide_stoch_pac import fit, load, verify
from wide_stoch_pac.saved.checksums import check_checksums, reseal

RECORD, WEIGHTS = FILES = "certificate.json", "weights.safetensors"
Y = np.arange(60) % 2
TABLE = pd.DataFrame({"amount": np.random.RandomState(0).normal(1200 + 600 * Y, 100)})
OPTIONS = {"predictor": "fixed", "width": 2, "prior_epochs": 30, "epochs": 0, "networks": 1}


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    folder = tmp_path_factory.mktemp("originals")
    for seed, name in enumerate(["run", "other"]):
        fit(TABLE, Y, seed=seed, **OPTIONS).save(folder / name)
    return folder


@pytest.fixture
def folder(originals, tmp_path):
    return shutil.copytree(originals / "run", tmp_path / "run")


def flipped(content, place, bit):
    return content[:place] + bytes([content[place] ^ 1 << bit]) + content[place + 1 :]


@pytest.mark.parametrize("name", FILES)
def test_a_flipped_bit_is_refused_or_changes_nothing(folder, name):
    """One bit in every fifth byte, and every bit in and around the keys on which the check itself depends."""
    content, whole = (folder / name).read_bytes(), load(folder).to_json()
    flips = [(place, place % 8) for place in range(0, len(content), 5)]
    for key in (b"format_version", b"weights_checksum", b"certificate_checksum", b"__metadata__"):
        if (start := content.find(key)) > 0:
            flips += [(place, bit) for place in range(start - 1, start + len(key) + 6) for bit in range(8)]
    opened = 0
    with (folder / name).open("r+b", buffering=0) as file:
        for place, bit in flips:
            file.seek(0)
            file.write(flipped(content, place, bit))
            try:
                run = load(folder)
            except ValueError as error:
                assert "damaged" in str(error) and "\n" not in str(error)
            else:
                assert run.to_json() == whole
                opened += 1
    assert opened < len(flips) / 5


@pytest.mark.parametrize("name", FILES)
def test_a_cut_or_padded_file_is_named(folder, name):
    content = (folder / name).read_bytes()
    for damaged in [*(content[:kept] for kept in (0, 7, 8, *range(9, len(content) - 1, 199))), content + b"\0"]:
        (folder / name).write_bytes(damaged)
        with pytest.raises(ValueError, match=f"damaged or truncated: {name}"):
            load(folder)


def scaler_moved(folder, _):
    content = (folder / RECORD).read_bytes()
    (folder / RECORD).write_bytes(flipped(content, content.index(b"1", content.index(b'"mean"')), 3))


def features_renamed(folder, _):
    (folder / RECORD).write_text((folder / RECORD).read_text().replace('"features": "none"', '"features": "custom"'))


def hashes_rewritten(folder, _):
    tensors = safetensors.torch.load((folder / WEIGHTS).read_bytes())
    safetensors.torch.save_file(tensors | {"split.seen": tensors["split.seen"] + 1}, folder / WEIGHTS)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (scaler_moved, f"{RECORD} does not match"),
        (features_renamed, f"{RECORD} does not match"),
        (hashes_rewritten, f"{WEIGHTS} does not match"),
        (lambda folder, other: shutil.copy(other / WEIGHTS, folder), "different runs"),
    ],
)
def test_every_command_names_the_damage(folder, originals, cli, damage, cause):
    damage(folder, originals / "other")
    TABLE.assign(y=Y).to_csv("table.csv", index=False)
    commands = "verify run", "verify run --data table.csv", "predict run table.csv", "export run a.onnx", "report run a"
    for command in commands:
        status, out, err = cli(*command.split())
        assert status != 0 and cause in out + err, command
    assert sorted(item.name for item in Path().iterdir()) == ["run", "table.csv"]


def test_another_layout_of_the_record_is_no_damage(folder):
    record = json.loads((folder / RECORD).read_text())
    assert record == load(folder).to_json()
    (folder / RECORD).write_text(json.dumps(record, indent=1, sort_keys=True), encoding="utf-8-sig", newline="\r\n")
    assert load(folder).to_json() == record and check_checksums(folder).passed


def test_verify_says_which_checksums_an_earlier_release_left_out(folder):
    safetensors.torch.save_file(safetensors.torch.load((folder / WEIGHTS).read_bytes()), folder / WEIGHTS)
    for path, lacking in [(folder, RECORD), (Path(__file__).parents[1] / "format_1/run", f"{RECORD} or {WEIGHTS}")]:
        report = verify(path)
        assert report.passed and report.checks[0].passed is None and f"none for {lacking}," in report.checks[0].detail


def header(text):
    return len(text).to_bytes(8, "little") + text.encode()


@pytest.mark.parametrize(
    ("name", "content", "size", "cause"),
    [
        (RECORD, b"[" * 100_000, None, "nested far more deeply"),
        (RECORD, b"[" + b"[]," * 2_000_000, None, "millions of values"),
        (RECORD, b"{", 1 << 28, "bytes of JSON"),
        (WEIGHTS, b"\xff" * 9, None, "its header alone"),
        (WEIGHTS, header('{"a":{"data_offsets":[0,1099511627776]}}'), None, "header describes 1,099"),
        (WEIGHTS, header('{"a":{"data_offsets":[0,1]},"b":{"data_offsets":[0,1]}}') + b"0", None, "overlap"),
        (WEIGHTS, header('{"a":{"data_offsets":[0,0],"shape":[1000000000,0]}}'), None, "too short for"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_oversized_file_is_refused_unread(folder, name, content, size, cause):
    with (folder / name).open("wb") as file:
        file.write(content)
        file.truncate(size)
    with pytest.raises(ValueError, match=cause):
        load(folder)


def test_huge_counts_are_refused_even_under_checksums_that_fit(folder):
    record = json.loads((folder / RECORD).read_text())
    record["tally"]["predictions"][0] += 10**11
    record["m"] += 10**11
    record["data"]["rows"] += 10**11
    (folder / RECORD).write_text(json.dumps(record))
    reseal(folder)
    assert "too many beside" in str(verify(folder))
    record["network"]["sizes"][0] = 10**9
    (folder / RECORD).write_text(json.dumps(record))
    reseal(folder)
    with pytest.raises(ValueError, match="1,000,000,000 values"):
        load(folder)


def test_one_long_label_is_not_copied_for_every_row(originals):
    run = load(originals / "run")
    object.__setattr__(run, "classes", ("a" * 100_000, "b"))
    answers = run.predict(TABLE)
    assert answers.nbytes <= 8 * len(TABLE) and set(answers) == set(run.classes)
