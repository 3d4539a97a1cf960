"""One table, however it is spelt or stored, gives one set of features, or a message that names the cause."""

import bz2
import gzip
import io
import json
import lzma
import zipfile
from importlib.util import find_spec

import numpy as np
import pandas as pd
import pytest

from wide_stoch_pac.base import unpacking
from wide_stoch_pac.data.hashing import row_hashes
from wide_stoch_pac.tables.column_types import infer_column_types
from wide_stoch_pac.tables.drift import describe_drift
from wide_stoch_pac.tables.encoding import TableEncoder
from wide_stoch_pac.tables.schema import Column, Schema
from wide_stoch_pac.tables.sheets import Dialect
from wide_stoch_pac.tables.table_files import read_by_schema, read_for_training


def random_table(rng, rows=30):
    """The values that are meant, with dates as seconds."""
    frame = pd.DataFrame(
        {
            "size": rng.normal(0, 2000, rows).round(2),
            "price": rng.uniform(1, 5000, rows).round(2),
            "share": rng.integers(0, 100, rows) / 100,
            "day": 86_400.0 * rng.integers(11_000, 20_000, rows),
            "colour": rng.choice(["rosé", "dark, red", 'say "hi"', "green"], rows),
        }
    )
    return frame.mask(rng.random(frame.shape) < 0.05).assign(kind=rng.choice(["a", "b"], rows))


def spelt(frame, rng, decimal):
    def number(value, group=""):
        return f"{value:{group}.2f}".translate(str.maketrans(".,", ",.") if decimal == "," else {})

    price, group = rng.choice(["${}", "{} €", "CHF {}"]), rng.choice(["", ","])
    day = rng.choice(["%Y-%m-%d", "%d/%m/%Y", "%m/%d/%y", "%d.%m.%Y %H:%M", "%d %b %Y", "%B %d, %Y", "%Y-%m-%dT%H:%MZ"])
    writers = {
        "size": lambda value: number(value, group),
        "price": lambda value: price.format(number(value, ",")),
        "share": lambda value: f"{100 * value:.0f}%",
        "day": lambda value: pd.Timestamp(value, unit="s").strftime(day),
    }
    text = frame.assign(**{name: frame[name].map(write, na_action="ignore") for name, write in writers.items()})
    return text.fillna(rng.choice(["", "NA", "?"]))


def typed(frame):
    return frame.assign(day=pd.to_datetime(frame.day, unit="s"))


def zipped(content):
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w") as archive:
        archive.writestr("table.csv", content)
    return stream.getvalue()


def write_csv(frame, rng, path):
    sep, decimal = [(",", "."), (";", ","), ("\t", "."), ("\t", ","), ("|", ".")][rng.integers(5)]
    text = rng.choice(["", "Survey\n\n"]) + spelt(frame, rng, decimal).to_csv(sep=sep, index=bool(rng.integers(2)))
    pack = [bytes, gzip.compress, bz2.compress, lambda data: lzma.compress(data, preset=0), zipped][rng.integers(5)]
    path.write_bytes(pack(text.encode(rng.choice(["utf-8", "utf-8-sig", "utf-16", "cp1252"]))))


def write_arff(frame, rng, path):
    kinds = {"day": 'date "yyyy-MM-dd"', "colour": "string", "kind": "{a,b}"}
    head = "".join(f"@attribute {name} {kinds.get(name, 'numeric')}\n" for name in frame)
    body = typed(frame).to_csv(index=False, header=False, na_rep="?", quotechar="'").replace('say "hi"', "'say \"hi\"'")
    path.write_text(f"% made up\n@relation r\n{head}@data\n{body}", encoding="utf-8")


def write_workbook(frame, rng, path):
    with path.open("wb") as file, pd.ExcelWriter(file, engine="openpyxl") as book:
        pd.DataFrame().to_excel(book, sheet_name="Blank")
        typed(frame).to_excel(book, sheet_name="Data", index=bool(rng.integers(2)), startrow=rng.integers(3))


WRITERS = {
    "csv": (None, 25, write_csv),
    "arff": (None, 2, write_arff),
    "jsonl": (None, 2, lambda f, _, path: typed(f).to_json(path, orient="records", lines=True, date_format="iso")),
    "xlsx": ("openpyxl", 2, write_workbook),
    "parquet": ("pyarrow", 2, lambda frame, _, path: typed(frame).astype({"colour": "category"}).to_parquet(path)),
    "feather": ("pyarrow", 2, lambda frame, _, path: typed(frame).to_feather(path)),
}


@pytest.mark.parametrize("name", WRITERS)
def test_a_random_table_gives_the_same_features_in_any_spelling_and_format(name, tmp_path):
    module, trials, write = WRITERS[name]
    if module:
        pytest.importorskip(module)
    for seed in range(trials):
        rng = np.random.default_rng(seed)
        meant = random_table(rng)
        x = meant.drop(columns="kind")
        encoder = TableEncoder.fit(x[:15], remember=True)
        write(meant, rng, path := tmp_path / "table")
        table = read_for_training(path)
        schema = Schema.from_json(json.loads(json.dumps(table.schema.to_json())))
        read, again = schema(table.x), read_by_schema(path, schema, encoder, "ab", labelled=True)
        assert table.y.tolist() == again.y.tolist() == meant.kind.tolist()
        assert TableEncoder.fit(read[:15], remember=True) == encoder, seed
        assert np.array_equal(encoder(schema(again.x)), encoder(x)), seed
        assert np.array_equal(row_hashes(read), row_hashes(x)), seed


def postcodes(rng):
    return pd.DataFrame(
        {
            "town": pd.Categorical(rng.choice(["10115", "80331", "50667"], 30)),
            "district": rng.choice(["01067", "04109", "10115"], 30),
            "rooms": rng.integers(1, 6, 30),
            "y": rng.choice(["p", "q"], 30),
        }
    )


def write_postcodes_as_arff(frame, path):
    kinds = {"town": "{10115,80331,50667}", "district": "string", "rooms": "integer", "y": "{p,q}"}
    head = "".join(f"@attribute {name} {kind}\n" for name, kind in kinds.items())
    path.write_text(f"@relation r\n{head}@data\n{frame.to_csv(index=False, header=False)}")


@pytest.mark.parametrize("write", [pd.DataFrame.to_parquet, pd.DataFrame.to_feather, write_postcodes_as_arff])
def test_a_typed_file_keeps_the_types_of_its_frame(write, tmp_path, monkeypatch):
    pytest.importorskip("pyarrow")
    frame = postcodes(np.random.default_rng(0))
    write(frame, tmp_path / "table")
    with monkeypatch.context() as patch:
        patch.setattr(pd, "read_csv", None)
        table = read_for_training(tmp_path / "table")
    x = frame.drop(columns="y")
    encoder = TableEncoder.fit(table.schema(table.x))
    assert encoder == TableEncoder.fit(x) and encoder.text_columns == ("town", "district")
    x.to_csv(tmp_path / "later.csv", index=False)
    later = read_by_schema(tmp_path / "later.csv", table.schema, encoder, "pq")
    assert np.array_equal(encoder(table.schema(later.x)), encoder(x))


def test_a_run_that_took_codes_for_numbers_still_does(tmp_path):
    pytest.importorskip("pyarrow")
    frame = postcodes(np.random.default_rng(0))
    frame.to_csv(tmp_path / "old.csv", index=False)
    frame.to_parquet(tmp_path / "new")
    old = read_for_training(tmp_path / "old.csv")
    new = read_by_schema(tmp_path / "new", old.schema, TableEncoder.fit(old.x), "pq")
    assert new.x.to_dict("list") == old.x.to_dict("list") == frame.drop(columns="y").astype(int).to_dict("list")


def test_a_typed_file_counts_its_rows_and_spells_single_precision_briefly(tmp_path):
    pytest.importorskip("pyarrow")
    frame = pd.DataFrame({"a": np.float32([0.1, 0.3, np.inf]), "note": ["two\nlines", "b", "c"], "y": "p"})
    frame.to_parquet(path := tmp_path / "table")
    with pytest.raises(ValueError, match="row 3, column 'a': the value is infinite"):
        read_for_training(path)
    frame[:2].to_parquet(path)
    assert read_for_training(path).x.a.tolist() == [0.1, 0.3]


def test_a_frame_is_read_as_its_file_is():
    for seed in range(5):
        rng = np.random.default_rng(seed)
        meant = random_table(rng).drop(columns="kind").dropna(subset="colour")
        for frame in (spelt(meant, rng, ".,"[seed % 2]), typed(meant), typed(meant).astype(object)):
            schema = infer_column_types(frame).schema
            assert np.array_equal(row_hashes(schema(frame)), row_hashes(meant))
            assert np.array_equal(row_hashes(schema(schema(frame))), row_hashes(meant))


PIECES = [
    *'a1,;."\n \t-$%():/{}[]',
    "NA",
    "2020-01-31",
    "13/01/20",
    "1,234",
    "1e999",
    "@relation r\n",
    "id",
    "\x1f",
    "é",
]


def garbage(rng, most):
    return "".join(rng.choice(PIECES, rng.integers(most + 1)))


def test_any_file_is_read_or_refused_in_one_line(tmp_path):
    (path := tmp_path / "table.csv").write_text("".join(f"{row},${row % 3}.50,a\n" for row in range(10)))
    old, rng, outcomes = read_for_training(path), np.random.default_rng(0), set()
    encoder = TableEncoder.fit(old.schema(old.x), remember=True)
    for _ in range(150):
        content = rng.choice(["", "a,b,y\n1,2,p\n3,", "1,", f"1,{garbage(rng, 2)},"]) + garbage(
            rng, rng.choice([4, 25])
        )
        path.write_text(content, encoding="utf-8")
        for read in (read_for_training, lambda path: read_by_schema(path, old.schema, encoder, "a")):
            try:
                table = read(path)
                rows = getattr(table, "schema", old.schema)(table.x)
            except ValueError as error:
                outcomes.add("refused")
                assert "\n" not in str(error), content
                assert any(word in str(error) for word in ("pass ", "line ", "empty", "this is", "header")), content
            else:
                outcomes.add("read")
                assert len(rows) and rows.index.is_unique and np.isfinite(TableEncoder.fit(rows)(rows)).all(), content
    assert outcomes == {"read", "refused"}


def test_a_schema_reads_the_cells_that_it_was_inferred_from_each_alone():
    rng = np.random.default_rng(0)
    for _ in range(80):
        frame = pd.DataFrame({"a": [garbage(rng, 2), garbage(rng, 1)]})
        schema = infer_column_types(frame).schema
        alone = [row_hashes(schema(frame[row : row + 1]))[0] for row in range(2)]
        assert alone == row_hashes(schema(frame)).tolist(), frame


def kinds(columns, **options):
    return [
        column.kind for column in infer_column_types(pd.DataFrame(columns).assign(u=0.5), **options).schema.columns[:-1]
    ]


COUNT, RNG = np.arange(400), np.random.default_rng(0)


@pytest.mark.parametrize(
    "values",
    [
        COUNT,
        COUNT[::-1] + 10**9,
        RNG.permutation(COUNT),
        np.sort(RNG.permutation(COUNT)[:250]),
        np.r_[COUNT[:300], COUNT[:100]],
        10.0 * COUNT,
        np.where(COUNT % 50, COUNT, np.nan),
        np.r_[COUNT, COUNT + 70_000],
        [f"{number:03}" for number in COUNT],
        pd.Categorical(COUNT),
        pd.date_range("2020-01-01", periods=400),
    ],
)
def test_a_row_number_is_left_out_under_any_name(values):
    assert kinds({"x": values}) == ["row number"]
    assert kinds({"x": values}, keep="x") != ["row number"]


@pytest.mark.parametrize("spread", [2, 10, 100, 300, 1000, 10**4, 10**9])
def test_a_measurement_by_which_the_table_is_sorted_stays(spread):
    rng = np.random.default_rng(spread)
    draws = [rng.integers(spread, size=400), rng.normal(0, spread, 400).round(), rng.exponential(spread, 400)]
    assert kinds({f"x{n}": np.sort(values) for n, values in enumerate(draws)}) == ["plain"] * 3


def test_a_table_of_nothing_but_a_count():
    assert infer_column_types(pd.DataFrame({"dose": COUNT})).schema.used == [Column("dose")]
    with pytest.raises(ValueError, match="no columns of features, but for row numbers"):
        infer_column_types(pd.DataFrame({"id": COUNT}))


def test_dates_whose_order_is_unknown_are_not_guessed():
    found = infer_column_types(pd.DataFrame({"day": ["01/02/2024", "01/03/2024"]}))
    assert found.schema.used == [Column("day")] and "day or the month first" in found.notes[0]


@pytest.mark.parametrize(
    ("old", "new"),
    [("$5", "€5"), ("5%", "five"), ("13/01/2020", "01/13/2020"), ("2020-01-13", "now"), ("9:30", "9:75")],
)
def test_a_cell_in_another_format_is_refused_by_name(old, new):
    schema = infer_column_types(pd.DataFrame({"a": [old]})).schema
    with pytest.raises(ValueError, match=r"row 1, column 'a': .* as in training"):
        schema(pd.DataFrame({"a": [old, new]}))


def test_case_is_ignored_only_where_the_priors_rows_make_nothing_of_it():
    later = pd.DataFrame({"a": ["ÉTÉ", "M"]})
    assert TableEncoder.fit(pd.DataFrame({"a": ["m", "été"]}), remember=True)(later).tolist() == [[0, 1], [1, 0]]
    cased = TableEncoder.fit(pd.DataFrame({"a": ["m", "M", "été"]}), remember=True)
    assert cased(later).tolist() == [[0, 0, 0], [1, 0, 0]]


def test_drift_is_reported_and_ordinary_rows_are_not():
    rng = np.random.default_rng(0)

    def sample(rows):
        numbers = {"gain": rng.lognormal(8, 2, rows) * (rng.random(rows) < 0.1), "heat": rng.normal(20, 5, rows)}
        return pd.DataFrame(numbers).assign(ticket=rng.zipf(1.1, rows).astype(str), site=rng.choice(list("pqr"), rows))

    encoder = TableEncoder.fit(sample(300).astype({"ticket": "category"}), remember=True)
    assert not any(describe_drift(encoder, sample(rows)) for rows in (20, 50, 200, 2000))
    new = sample(100)
    changes = [
        new.heat * 1.8 + 32,
        new.heat * 1000,
        new.heat / 1000 + 20,
        new.heat * np.nan,
        new.site.replace("p", "P1"),
    ]
    for changed in changes:
        assert describe_drift(encoder, new.assign(**{changed.name: changed})).startswith(f"In column {changed.name!r}")


@pytest.mark.parametrize(
    "change",
    [
        {"columns": []},
        {"columns": [{"name": "a", "kind": "eval"}]},
        {"columns": [{"name": "a", "x": 1}]},
        {"layout": 3},
    ],
)
def test_a_damaged_schema_is_refused(change):
    with pytest.raises(ValueError, match="schema"):
        Schema.from_json(Schema((Column("a"),)).to_json() | change)


def test_limits_are_checked_before_the_work(tmp_path, monkeypatch):
    monkeypatch.setattr(pd, "read_csv", None)
    (path := tmp_path / "t.csv").write_text(("1," * 200_000 + "1\n") * 2)
    with pytest.raises(ValueError, match="200,001 columns, and at most 200,000"):
        read_for_training(path)
    monkeypatch.setattr(unpacking, "MOST_BYTES", 10_000)
    path.write_bytes(gzip.compress(path.read_bytes()))
    with pytest.raises(ValueError, match="the most that a table may have"):
        read_for_training(path)


def test_a_missing_extra_is_named_in_one_line(tmp_path, monkeypatch):
    monkeypatch.setattr(unpacking, "find_spec", lambda name: None if name == "pyarrow" else find_spec(name))
    (path := tmp_path / "t").write_bytes(b"PAR1\x15")
    with pytest.raises(ValueError, match="Parquet file, which needs pyarrow: pip install pyarrow"):
        read_for_training(path)


def test_a_long_quoted_cell_is_read(tmp_path):
    (path := tmp_path / "t.csv").write_text(f'a,note,y\n1,"{"word, " * 25_000}",p\n2,short,q\n')
    assert len(read_for_training(path).x.note.iloc[0]) == 149_999


@pytest.mark.parametrize(
    ("content", "dialect"),
    [
        (b'n,y\n"4,367",p\n910,q\n', Dialect(decimal=".")),
        (b"n:y\n4367:p\n910:q\n", Dialect(sep=":")),
        (b"4367 p\n910 q\n", Dialect(sep="space")),
        ("n;класс\n4.367;p\n910;q\n".encode("cp1251"), Dialect(decimal=",", encoding="cp1251")),
        (b"0,1\n4367,0\n910,1\n", Dialect(header=True)),
    ],
)
def test_no_flag_need_be_given_twice(tmp_path, content, dialect):
    (path := tmp_path / "t.csv").write_bytes(content)
    table = read_for_training(path, dialect)
    later = read_by_schema(path, table.schema, TableEncoder.fit(table.x), table.y.tolist(), labelled=True)
    assert later.x.iloc[:, 0].tolist() == [4367, 910] and later.y.tolist() == table.y.tolist()


def test_text_stays_as_typed_in_a_column_of_nothing_but_numbers(tmp_path):
    (path := tmp_path / "t.csv").write_text("code,y\n" + "1.1,p\n1.10,q\n" * 10)
    table = read_for_training(path, text=["code"])
    assert TableEncoder.fit(table.schema(table.x)).rules["code"].categories == ("'1.10", "1.1")
