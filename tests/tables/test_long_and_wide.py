"""Reading many columns at once, and many rows in blocks and threads, must change nothing."""

import csv
import hashlib
import io
import pickle
import random
import struct

import numpy as np
import pandas as pd
import pytest

from wide_stoch_pac.data.hashing import RowHashes
from wide_stoch_pac.tables import csv_columns, drift, encoding, records, threads
from wide_stoch_pac.tables.column_types import infer_column_types
from wide_stoch_pac.tables.encoding import NumericRule, TableEncoder
from wide_stoch_pac.tables.sheets import Dialect, read_sheet
from wide_stoch_pac.tables.table_cells import SHORT_ROWS
from wide_stoch_pac.tables.table_files import read_for_training


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(records, "_BLOCK_BYTES", 100)
    monkeypatch.setattr(csv_columns, "_LEAST_PART_ROWS", 1)
    monkeypatch.setattr(encoding, "_CACHED_FEATURES", 1)
    monkeypatch.setattr(threads, "_LEAST_ROWS", 1)
    monkeypatch.setattr(threads, "_allowed_threads", lambda: 2)


def mixed_table(rows, seed=0):
    rng = np.random.default_rng(seed)
    words = pd.Series(rng.choice(["red", "Green", " blue", "7"], rows))
    frame = pd.DataFrame(
        {
            "float": rng.lognormal(size=rows),
            "word": words,
            "nullable": pd.array(rng.integers(9, size=rows), "Int64"),
            "declared": words.astype("category"),
            "code": pd.Categorical(rng.integers(4, size=rows)),
            "range": pd.cut(rng.integers(1, 5, rows), [0, 2, 4]),
            "spelt": rng.integers(50, size=rows).astype(str),
            "price": [f"${value:.2f}" for value in 9 * rng.random(rows)],
            "object": pd.Series(rng.choice(["x", "y"], rows), dtype=object),
        }
    )
    return frame.mask(rng.random(frame.shape) < 0.1).assign(flag=rng.random(rows) < 0.5)


@pytest.fixture(scope="module")
def fitted():
    frame = mixed_table(2 * SHORT_ROWS)
    schema = infer_column_types(frame).schema
    return frame, schema, TableEncoder.fit(schema(frame)[::2], ramps=True, remember=True)


def test_a_row_has_the_features_of_its_columns_rules_in_any_batch(fitted, small_blocks):
    frame, schema, encoder = fitted
    expected = np.hstack(
        [
            rule.features(cells) if isinstance(rule, NumericRule) else rule.chosen(cells)[:, None] == range(rule.width)
            for _, rule, cells in encoder.paired(schema(frame))
        ]
    )
    for rows in (slice(None), slice(SHORT_ROWS), slice(0), *(slice(row, row + 1) for row in range(12))):
        for given in (frame[rows], frame[rows].iloc[:, ::-1].astype({"float": object, "word": "category"})):
            assert np.array_equal(encoder(schema(given)), expected[rows])


@pytest.mark.parametrize("rows", [3, SHORT_ROWS + 1])
@pytest.mark.parametrize(("cell", "cause"), [("high", "'high' is text"), (np.inf, "the value is infinite")])
def test_the_first_column_with_a_refused_cell_is_named(fitted, rows, cell, cause):
    frame, schema, encoder = fitted
    given = frame[:rows].astype({"nullable": object, "object": object})
    given.loc[2, "nullable"], given.loc[1, "object"] = cell, b"bytes"
    with pytest.raises(ValueError, match=f"row 2, column 'nullable': {cause}"):
        encoder(schema(given))


def test_ruling_columns_out_hides_no_drift(fitted, monkeypatch):
    _, schema, encoder = fitted
    new, batches = schema(mixed_table(150, seed=1)), []
    for changed in (
        new.assign(float=new["float"] * 1000),
        new.assign(float=1 + new["float"] / 10**4),
        new.assign(word=new.word.astype(object).replace("red", "rouge")),
        new.mask(np.random.default_rng(0).random(new.shape) < 0.5),
    ):
        batches += [changed[:rows] for rows in (1, 12, 30, 150)]
    screened = [drift.describe_drift(encoder, batch) for batch in batches]
    monkeypatch.setattr(drift, "_suspects", lambda rules, *_: range(len(rules)))
    assert screened == [drift.describe_drift(encoder, batch) for batch in batches]
    assert all(screened[3::4])


def test_a_pickle_holds_nothing_that_was_cached(fitted):
    frame, schema, encoder = fitted
    fresh = TableEncoder.from_json(encoder.to_json())
    before = pickle.dumps(fresh)
    features = fresh(schema(frame))
    assert pickle.dumps(fresh) == before and np.array_equal(pickle.loads(before)(schema(frame)), features)


def test_a_long_tables_hashes_are_those_of_each_row_spelt_out():
    rng, nan = np.random.default_rng(0), float("nan")
    words = rng.choice(["a", "é", ""], (2500, 2))
    frame = pd.DataFrame({"z": rng.choice([0.5, 0.1], 2500), "b": words[:, 1], "a": words[:, 0]})

    def digest(content):
        return int.from_bytes(hashlib.sha256(content).digest()[:8], "little", signed=True)

    found = RowHashes.of(frame)
    for row, (z, b, a) in enumerate(frame.itertuples(index=False)):
        text = f"0:{a}\n" * bool(a) + f"1:{b}\n" * bool(b)
        assert found.rounded[row] == digest(struct.pack("<3f", nan, nan, z) + text.encode())
        assert found.exact[row] == digest(struct.pack("<3f" if z == 0.5 else "<3d", z, nan, nan))


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_NONNUMERIC, csv.QUOTE_ALL])
@pytest.mark.parametrize("sep", ",\t§")
def test_blocks_of_lines_hold_the_cells_that_were_written(tmp_path, small_blocks, quoting, sep):
    choose, text, lines = random.Random(0).choice, io.StringIO(), []
    words = ["oak", "thé", "", f"a{sep}b"] * 6 + ['5" nail', "two\nlines", "a\n\n" * 40 + "z"]
    rows = [[number, choose(words), choose(words)] for number in range(80)]
    writer = csv.writer(text, delimiter=sep, quoting=quoting, lineterminator="\n")
    writer.writerow(["number", "first", "second"])
    for row in rows:
        text.write(choose(["", "", "", "\n"]))
        lines.append(text.getvalue().count("\n") + 1)
        writer.writerow(row)
    (path := tmp_path / "words.csv").write_bytes(text.getvalue().encode())
    sheet, columns = read_sheet(path, Dialect(sep)), list(map(list, zip(*rows, strict=True)))
    assert sheet.lines == lines and [sheet.column(place) for place in (1, 2)] == columns[1:]
    assert [column.tolist() for column in sheet.values([0, 1, 2], [], ".").values()] == columns


def test_a_part_that_looks_like_numbers_keeps_its_spelling_in_a_column_of_words(tmp_path, small_blocks):
    grades, doses = ["low", "high"] * 30 + ["1.10", "007"] * 10, [1, 2] * 30 + [2.5, 3] * 10
    rows = [f"{grade},{dose},{row % 2}\n" for row, (grade, dose) in enumerate(zip(grades, doses, strict=True))]
    (path := tmp_path / "grades.csv").write_text("".join(["grade,dose,label\n", *rows]))
    table = read_for_training(path)
    assert table.x.grade.tolist() == grades and table.x.dose.tolist() == doses
