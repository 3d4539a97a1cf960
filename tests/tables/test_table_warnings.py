"""Tables that would get a false certificate, or be misread later, draw a warning or are refused."""

import json
import warnings

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.datasets import load_breast_cancer, load_iris, load_wine

from wide_stoch_pac.cli.table_summary import describe_table
from wide_stoch_pac.fitting.input_kinds import Data
from wide_stoch_pac.fitting.settings import Settings
from wide_stoch_pac.fitting.table_input import TABLES
from wide_stoch_pac.tables.column_types import infer_column_types
from wide_stoch_pac.tables.drift import describe_drift
from wide_stoch_pac.tables.encoding import TableEncoder
from wide_stoch_pac.tables.sheets import Dialect
from wide_stoch_pac.tables.table_files import read_by_schema, read_for_training

ROWS, RNG = np.arange(600), np.random.default_rng(0)
SORTED, SHUFFLE, NOISE = ROWS // 300, RNG.permutation(600), RNG.normal(size=600)
GAPPED = np.sort(RNG.integers(12_000, size=600))
START = pd.Timestamp("2024-01-01")


def recorded(columns, labels, **options):
    """The topics that are recorded, each of which must have been a warning too."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        found = TABLES.prepare(
            Data(TABLES, pd.DataFrame(columns), torch.tensor(np.array(labels)), ()), Settings.of(**options)
        )
    void = [trust for trust in found.assumptions if "void" in trust.statement]
    assert {trust.statement for trust in void} <= {str(warning.message) for warning in caught}
    return [trust.topic for trust in void]


@pytest.mark.parametrize("options", [{}, {"drop": "patient_id"}, {"keep": "patient_id"}])
@pytest.mark.parametrize("spell", [int, "P{:03}".format])
def test_rows_in_groups_are_recorded(spell, options):
    for visits, expected in [(1, []), (2, ["groups"]), (4, ["groups"]), (10, ["groups"])]:
        columns = {"patient_id": [spell(row // visits) for row in SHUFFLE], "store_id": SHUFFLE % 12, "u": NOISE}
        assert recorded(columns, (NOISE > 0).astype(int), **options) == expected


@pytest.mark.parametrize(
    ("name", "values", "in_any_order"),
    [
        ("order_no", GAPPED, True),
        ("SAMPLEID", GAPPED, True),
        ("entered", (START + pd.to_timedelta(GAPPED // 60, "D")).astype(str), True),
        ("created", START + pd.to_timedelta(GAPPED * 1001, "ms"), True),
        ("x", GAPPED / 7, False),
        ("x", ROWS + 5 * NOISE, False),
        ("x", SHUFFLE[ROWS // 100], False),
    ],
)
def test_a_column_that_follows_sorted_labels_is_recorded(name, values, in_any_order):
    frame = pd.DataFrame({name: values, "u": NOISE})
    assert recorded(frame, SORTED) == ["row number"]
    assert recorded(frame, SORTED[SHUFFLE]) == []
    assert recorded(frame.iloc[SHUFFLE], SORTED[SHUFFLE]) == ["row number"] * in_any_order


@pytest.mark.parametrize("spell", [int, "S{}".format])
def test_batches_that_follow_sorted_labels_are_recorded(spell):
    frame = pd.DataFrame({"x": [spell(row // 20) for row in ROWS], "u": NOISE})
    assert recorded(frame, SORTED) in (["groups"], ["row number"])
    assert recorded(frame, SORTED[SHUFFLE]) == []


@pytest.mark.parametrize("name", ["customer_no", "PATIENTID"])
def test_more_names_of_identifiers(name):
    assert infer_column_types(pd.DataFrame({name: GAPPED, "PAID": GAPPED})).schema.used[0].name == "PAID"


@pytest.mark.parametrize("loader", [load_iris, load_wine, load_breast_cancer])
def test_honest_features_of_a_sorted_file_are_not_suspected(loader):
    x, y = loader(return_X_y=True, as_frame=True)
    x = x.assign(flag=y > 0, dose=NOISE[: len(y)] * (y > 0), site=np.where(y, "p", "q"), constant=1)
    assert recorded(x.iloc[np.argsort(y, kind="stable")], np.sort(y)) == []


def test_two_digit_years_are_shown_and_hold_later_dates_to_their_century():
    found = infer_column_types(pd.DataFrame({"born": ["25/12/55", "13/01/70"]}))
    assert "from 1970-01-13 to 2055-12-25" in found.notes[0]
    later = pd.DataFrame({"born": ["1970-01-13", "1955-12-25"]})
    for frame in (later, later.astype("datetime64[s]")):
        assert found.schema(frame[:1]).born.tolist() == [12 * 86_400]
        with pytest.raises(ValueError, match=r"row 1, .* outside 1969 to 2068"):
            found.schema(frame)


@pytest.fixture
def later(tmp_path):
    """Column n of a new file, as a run that was trained on an old one reads it."""

    def read(old, new, decimal=None):
        for name, text in (("old", old), ("new", new)):
            (tmp_path / name).write_text(text, encoding="utf-8")
        table = read_for_training(tmp_path / "old")
        encoder = TableEncoder.fit(table.schema(table.x), remember=True)
        return table.schema(read_by_schema(tmp_path / "new", table.schema, encoder, "pq", Dialect(decimal=decimal)).x).n

    return read


ENGLISH, GERMAN = 'n,k,y\n"4,367",1.5,p\n910,2,q\n', "n;k;y\n4.367;1,5;p\n910;2;q\n"
DOLLARS = 'n,k,y\n"$4,367.00",1,p\n$910.00,2,q\n'


@pytest.mark.parametrize(
    ("old", "new", "decimal"),
    [
        (ENGLISH, "n;k\n4.367;1\n", ","),
        ("n,k,y\n4367,1,p\n910,2,q\n", "n;k\n4,367;1\n", "."),
        (DOLLARS, "n;k\n$4.367;1\n", ","),
        (DOLLARS, "n;k\n4.367;1\n", ","),
        (DOLLARS, 'n,k\n$4.367,"1,5"\n', ","),
        (GERMAN, '{"n": "4.367", "k": 1}\n', ","),
        ("n;k;y\n4,5;1;p\n910;2;q\n", '{"n": "4,367", "k": 1}\n', "."),
    ],
)
def test_a_mark_that_may_have_changed_its_meaning_is_refused_until_it_is_given(later, old, new, decimal):
    with pytest.raises(ValueError, match="could be a decimal or thousands"):
        later(old, new)
    assert later(old, new, decimal).tolist() == [4367]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (ENGLISH, "n\tk\n4,367\t1.234\n"),
        (ENGLISH, '{"n": "4,367", "k": 1.234}\n'),
        (GERMAN, "n;k\n4.367;1\n"),
        (GERMAN, '{"n": 4367, "k": 1.234}\n'),
        (DOLLARS, "n;k\n$4,367.00;1\n"),
        (DOLLARS, '{"n": "$4,367", "k": 1}\n'),
    ],
)
def test_a_mark_that_is_used_as_in_training_needs_no_flag(later, old, new):
    assert later(old, new).tolist() == [4367]


def test_more_gaps_than_in_training_are_reported():
    rng = np.random.default_rng(0)

    def sample(rows):
        frame = pd.DataFrame({"x": rng.normal(size=rows), "pain": rng.choice(["None", *"abcde"], rows), "cabin": "C"})
        return frame.mask(rng.random(frame.shape) < [0.02, 0.04, 0.75])

    encoder = TableEncoder.from_json(json.loads(json.dumps(TableEncoder.fit(sample(300), remember=True).to_json())))
    assert not any(describe_drift(encoder, sample(rows)) for rows in (1, 3, 10, 30, 100, 3000))
    new = sample(200)
    for name in new:
        assert f"{name!r}, 200 of 200 cells are empty" in describe_drift(encoder, new.assign(**{name: np.nan}))
    assert "'None' is gone" in describe_drift(encoder, new.mask(new == "None"))


def test_a_header_that_is_one_name_short_needs_row_names_in_training(later):
    short = "n,k\n20,70,33\n30,71,45\n35,72,60\n"
    with pytest.raises(ValueError, match="line 2 has 3 cells but line 1 has 2"):
        later(ENGLISH, short)
    assert later("n,k,y\n" + "".join(f"r{row},{row % 2},5,p\n" for row in range(9)), short).tolist() == [70, 71, 72]


def test_one_row_of_empty_cells_is_a_row(later):
    assert later(ENGLISH, "n,k\n,\n").isna().tolist() == [True]
    with pytest.raises(ValueError, match="no rows under the names"):
        later(ENGLISH, "n,k\n\n")


@pytest.mark.parametrize("unit", ["ms", "s", "D"])
def test_durations_in_a_file_are_read_as_in_a_frame(tmp_path, unit):
    frame = pd.DataFrame({"wait": pd.to_timedelta(GAPPED[SHUFFLE[:30]] - 3000, unit), "y": "p"})
    frame.to_csv(tmp_path / "t.csv", index=False)
    table = read_for_training(tmp_path / "t.csv")
    assert table.schema(table.x).wait.tolist() == infer_column_types(frame).schema(frame).wait.tolist()
    assert np.allclose(table.schema(table.x).wait, frame.wait.dt.total_seconds())


def test_a_copy_of_the_label_is_pointed_out(tmp_path):
    y = SHUFFLE[:40] % 2
    pd.DataFrame({"copy": np.where(y, "yes", "no"), "u": NOISE[:40] > 0, "y": y}).to_csv(tmp_path / "t", index=False)
    said = [line for line in describe_table(read_for_training(tmp_path / "t"), True) if "over again" in line]
    assert len(said) == 1 and "'copy'" in said[0]
