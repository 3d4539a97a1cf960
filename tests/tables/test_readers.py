import csv
import gzip
import io
import subprocess
import sys
import zipfile

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from wide_stoch_pac._released.table_readers import read_labelled, read_table
from wide_stoch_pac.tables.csv_files import read_lines, write_labels

SEEDED = settings(derandomize=True, deadline=None, max_examples=100, database=None)
CLEAN = "age,height,city,kind\n31,1.82,Zürich,a\n45,1.6,Köln,b\n27,,Zürich,b\n62,-1250.5,Köln,a\n38,0.125,Köln,a\n"
LINES = CLEAN.splitlines()
EXPECTED = {
    "age": [31, 45, 27, 62, 38],
    "height": [1.82, 1.6, np.nan, -1250.5, 0.125],
    "city": ["Zürich", "Köln", "Zürich", "Köln", "Köln"],
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("readers") / "table.csv"

    def save(content):
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return save


def assert_holds(frame, columns):
    pd.testing.assert_frame_equal(frame.reset_index(drop=True), pd.DataFrame(columns), check_exact=True)


def indexed(name, start):
    return "\n".join([name + LINES[0], *(f"{row},{line}" for row, line in enumerate(LINES[1:], start))])


SPELLINGS = {
    "clean": (CLEAN, "The label is 'kind', the last"),
    "bom": (CLEAN.encode("utf-8-sig"), ""),
    "utf-16": (CLEAN.replace(",", "\t").encode("utf-16"), "utf-16"),
    "utf-16 without a mark": (CLEAN.encode("utf-16-le"), "utf-16-le"),
    "windows": (CLEAN.replace("\n", "\r\n").encode("cp1252"), "'Zürich' is wrong"),
    "old mac endings": (CLEAN.replace("\n", "\r"), ""),
    "decimal commas": (CLEAN.replace(",", ";").replace(".", ","), "commas in numbers"),
    "declared separator": ("sep=:\n" + CLEAN.replace(",", ":"), ""),
    "thousands": (CLEAN.replace("-1250.5", '"−1,250.5"'), "as -1250.5"),
    "blank rows": ("\n" + CLEAN.replace("b\n", "b\n,,,\n  \n"), "4 blank lines"),
    "title": ("Survey, autumn\n\n" + CLEAN, "title above line 3"),
    "padded title": ("Survey,,,\n,,,\n" + CLEAN, "title above line 3"),
    "spaces": (CLEAN.replace(",", "\xa0 , "), ""),
    "trailing separators": (CLEAN.replace("\n", ",,\n"), ""),
    "empty first column": ("\n".join("," + line for line in LINES), "no name and no values"),
    "pandas index": (indexed(",", 7), "index"),
    "named index": (indexed("ID,", 1), "index"),
    "R index": (indexed("", 1), "index"),
    "marker": (CLEAN.replace(",,", ",?,"), "missing values: '?'"),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_a_file_as_people_save_it_reads_like_the_clean_one(saved, name):
    content, note = SPELLINGS[name]
    table = read_labelled(saved(content))
    assert_holds(table.x, EXPECTED)
    assert (table.label, table.y.tolist()) == ("kind", list("abbaa"))
    assert note in " ".join(table.notes)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
@pytest.mark.parametrize("cell", ["é", "É", "ÄÖÜ", "°C", "€5", "½", "“q”", "µg;m²", "±1,§2", "Ø\t–", "<=50K,(3),***"])
def test_the_shortest_file_is_decoded_exactly(cell, encoding):
    for lines in (["a", cell], ["a,y", f"{cell},{cell}", ""], ["y", *[cell] * 5]):
        assert list(read_lines("\r\n".join(lines).encode(encoding), None, [])) == lines


WORDS = st.text("abcé ,;|\t\"'\n", max_size=6).map(lambda text: f"w{text}w")
COLUMNS = [
    st.integers(-(2**63) + 1, 2**63 - 1),
    st.floats(allow_nan=False, allow_infinity=False),
    st.floats(-1e4, 1e4) | st.just(np.nan),
    st.booleans(),
    WORDS,
]


@st.composite
def tables(draw):
    rows = draw(st.integers(3, 8))
    columns = {"first": [0.25, *draw(st.lists(st.floats(-9, 9), min_size=rows - 1, max_size=rows - 1))]}
    labels = st.sampled_from(["007", "NA", "None", "TRUE", "=a", "é"])
    for place, values in enumerate([*draw(st.lists(st.sampled_from(COLUMNS), max_size=4)), labels]):
        columns[f"name {place}"] = draw(st.lists(values, min_size=rows, max_size=rows))
    return columns


@SEEDED
@given(
    columns=tables(),
    sep=st.sampled_from(",;\t|"),
    decimal=st.sampled_from(".,"),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp1252"]),
    ending=st.sampled_from(["\n", "\r\n"]),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    gap=st.sampled_from(["", "NA", "#N/A"]),
    title=st.booleans(),
    index=st.booleans(),
)
def test_any_dialect_round_trips_exactly(saved, columns, sep, decimal, encoding, ending, quoting, gap, title, index):
    def spell(value):
        return value if not isinstance(value, float) else gap if np.isnan(value) else repr(value).replace(".", decimal)

    stream = io.StringIO()
    writer = csv.writer(stream, delimiter=sep, lineterminator=ending, quoting=quoting)
    writer.writerows([["A title"], []] * title + [[""] * index + list(columns)])
    writer.writerows([n] * index + list(map(spell, row)) for n, row in enumerate(zip(*columns.values(), strict=True)))
    table = read_labelled(saved(stream.getvalue().encode(encoding)))
    *features, label = columns
    assert_holds(table.x, {name: columns[name] for name in features})
    assert table.y.tolist() == columns[label]


@SEEDED
@given(st.binary(max_size=40) | st.text('a1,;."\n \t-', max_size=40), st.sampled_from([None, ["a"], ["a", "b"]]))
def test_any_content_is_read_or_refused_in_one_line(saved, content, like):
    for read in (lambda path: read_table(path, like=like).frame, lambda path: read_labelled(path).x):
        try:
            frame = read(saved(content))
        except ValueError as error:
            assert "\n" not in str(error) and "table.csv: " in str(error)
            assert any(word in str(error) for word in ("--", "line ", "empty", "this is", "the run needs")), error
        else:
            assert len(frame) and frame.index.is_unique


def workbook():
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w") as archive:
        archive.writestr("xl/workbook.xml", "")
    return stream.getvalue()


REFUSED = [
    ("\n ,\n", {}, "the file is empty"),
    ("a,b\n", {}, "no rows under the names on line 1"),
    (workbook(), {}, "workbook.*save the sheet as CSV"),
    (gzip.compress(CLEAN.encode(), mtime=0)[:-9], {}, "compressed file that cannot be read"),
    (CLEAN + "\0", {}, "line 7 holds the binary code"),
    (CLEAN.encode() + b"1,2,K\xf6ln,a", {}, "line 7 is not utf-8.*--encoding"),
    (CLEAN, {"encoding": "klingon"}, "--encoding 'klingon' is unknown"),
    (CLEAN, {"sep": ";;"}, "--sep must be one character"),
    (CLEAN, {"decimal": ";"}, "--decimal must be"),
    (CLEAN, {"label": "Kind"}, "did you mean 'kind'"),
    (CLEAN, {"text": ["zzz"]}, "--text 'zzz' is not a column"),
    (CLEAN + "1,2,a\n", {}, "line 7 has 3 cells but line 1 has 4"),
    (CLEAN + "1,2,5,Köln,a\n", {}, "line 7 has 5 cells but line 1 has 4"),
    ("1,2\n3,4,a\n5,6,b\n7,8,a\n", {}, "line 2 has 3 cells but line 1 has 2"),
    (CLEAN + CLEAN, {}, "line 7 repeats the header"),
    (CLEAN.replace("height", "age"), {}, "more than one column 'age'"),
    (CLEAN.replace("1.6", "-inf"), {}, "line 3, column 'height'.*infinite"),
    (CLEAN.replace("1.6", "1e999"), {}, "line 3, column 'height'.*infinite"),
    (CLEAN.replace("1.6", "tall"), {}, "line 3, column 'height': 'tall'.*--text"),
    (CLEAN.replace("1.6", '"1,6"'), {}, "line 3, column 'height': '1,6'.*--decimal"),
    ("a,y\n5%,p\n7%,q\n8,q\n", {}, "line 4, column 'a': '8' is not an amount in %"),
    ("a,y\n$5,p\n$7,q\n€8,q\n", {}, "line 4, column 'a': '€8' is not an amount in [$]"),
    ('{"a": 1, "y": 2}\n{"a": ', {}, "line 2 is not one whole JSON object"),
    ('{"a": [1], "y": 2}', {}, "record 1 is not a flat object"),
    ("@relation r\n@attribute a real\n@data\nx", {}, "ARFF file that cannot be read"),
    (CLEAN, {"sheet": "Data"}, "--sheet is for workbooks"),
    (CLEAN.replace("Köln,b", "Köln,"), {}, "line 3, column 'kind': the label is empty"),
    (CLEAN.replace("Köln,b", 'Köln,"b'), {}, "line 3 opens a quotation mark"),
    ("a;y\n1.234;p\n2.500;q\n", {}, "line 2, column 'a': '1.234'.*--decimal"),
    ('a,b,y\n1.234,"1,2",p\n2.500,x,q\n', {}, "line 2, column 'a': '1.234'.*--decimal"),
    ("0,1,2\n0.5,0.1,1\n0.3,0.2,0\n", {}, "line 1.*--header or --no-header"),
    ("400.5,410.5,y\n" + "0.1,0.2,p\n" * 5, {}, "line 1.*--header or --no-header"),
    ("1 2 a\n3 4 b\n", {"header": False}, "one column.*--sep space"),
]


@pytest.mark.parametrize(("content", "options", "message"), REFUSED, ids=[case[2] for case in REFUSED])
def test_refusals_name_the_place_and_the_cause(saved, content, options, message):
    with pytest.raises(ValueError, match=message):
        read_labelled(saved(content), **options)


@pytest.mark.parametrize(
    ("content", "options", "columns"),
    [
        ("a;y\n1.234;p\n2.500;q\n", {"decimal": ","}, {"a": [1234, 2500]}),
        ("a;y\n1.234;p\n2.500;q\n", {"decimal": "."}, {"a": [1.234, 2.5]}),
        ("a,y\nкот,p\n".encode("cp1251"), {"encoding": "cp1251", "header": True}, {"a": ["кот"]}),
        ("0,1\n5,p\n", {"header": True}, {"0": [5]}),
        ("a,y\nb,p\n", {"header": False}, {"column 1": ["a", "b"]}),
        (" 1   2 a\n30  40 b\n", {"sep": "space"}, {"column 1": [1, 30], "column 2": [2, 40]}),
        ("a,y\n1,p\n2,q\n3+,p\n", {"text": ["a"]}, {"a": pd.Categorical(["1", "2", "3+"])}),
        ("y,a\np,1\nq,5\n", {"label": "y"}, {"a": [1, 5]}),
        ("p,1\nq,5\n", {"label": "1"}, {"column 2": [1, 5]}),
        ("Title,,\n1.5,2,p\n2.5,3,q\n", {}, {"column 1": [1.5, 2.5], "column 2": [2, 3]}),
        ("colour,y\nred,p\nred,q\nblue,p\n", {}, {"colour": ["red", "red", "blue"]}),
        ("red,p\nred,q\nblue,p\n", {}, {"column 1": ["red", "red", "blue"]}),
        (
            "ip,a,y\n192.168.100.200,1.234,p\nx,2,q\nz,3,q\n",
            {},
            {"ip": ["192.168.100.200", "x", "z"], "a": [1.234, 2, 3]},
        ),
    ],
)
def test_flags_and_evidence_settle_the_reading(saved, content, options, columns):
    assert_holds(read_labelled(saved(content), **options).x, columns)


@pytest.mark.parametrize("labels", [["007", "7"], ["NA", "None"], ["TRUE", "FALSE"], ["1.0", "2"], ["9" * 19, "1"]])
def test_labels_are_kept_as_written(saved, labels):
    assert read_labelled(saved("a,y\n" + "".join(f"5,{label}\n" for label in labels))).y.tolist() == labels


def test_ordinary_integers_become_integer_labels(saved):
    y = read_labelled(saved("a,y\n5,-1\n6,0\n7,12\n")).y
    assert y.dtype == np.int64 and y.tolist() == [-1, 0, 12]


def test_the_index_is_the_line_in_the_file(saved):
    index = read_table(saved('Title\n\na,b\n1,"x\n\ny"\n\n2,z\n')).frame.index
    assert (index.name, index.tolist()) == ("line", [4, 8])


@pytest.mark.parametrize(
    ("content", "like", "position"),
    [
        ("size,code\n2.5,01", ["size", "code"], -1),
        ("kind,code,junk,size\n,01,inf,2.5", ["size", "code"], -1),
        ("2.5,01", ["size", "code"], -1),
        ("2,5;01;fern", ["size", "code"], -1),
        ("fern,2.5,01", ["size", "code"], 0),
        ("fern,2.5,01", ["column 2", "column 3"], -1),
        ("2.5,01", ["column 2", "column 3"], -1),
        ("size,code\n2.5,01", [" size", "code "], -1),
    ],
)
def test_new_rows_take_the_columns_of_a_run(saved, content, like, position):
    frame = read_table(saved(content), like=like, text=like[1:], label_position=position).frame
    assert_holds(frame, {like[0]: [2.5], like[1]: pd.Categorical(["01"])})


def test_new_rows_may_have_gaps_or_one_column(saved):
    assert_holds(read_table(saved(",3,"), like=list("abc")).frame, {"a": [np.nan], "b": [3], "c": [np.nan]})
    assert_holds(read_table(saved("a\n1,5\n2,5\n"), like=["a"]).frame, {"a": [1.5, 2.5]})


@pytest.mark.parametrize(
    ("content", "message"),
    [("a,c\n1,2", "needs the columns 'b'"), ("A,B\nx,y", "needs the columns 'a', 'b'"), ("5,6,8,9", "needs 2 columns")],
)
def test_new_rows_without_the_columns_of_a_run_are_refused(saved, content, message):
    with pytest.raises(ValueError, match=message):
        read_table(saved(content), like=["a", "b"])


def test_rows_far_below_the_sample_still_count(saved):
    top = "a;b;y\n" + "1;2;p\n" * 300_000
    assert read_labelled(saved(top + "1,5;NA ;q\n")).x["a"].iloc[-1] == 1.5
    with pytest.raises(ValueError, match="line 300002, column 'b': 'oops'"):
        read_labelled(saved(top + "1;oops;q\n"))


@SEEDED
@given(st.lists(st.text("=+-@1a ,;\t\"'\n", max_size=5), max_size=5))
def test_written_labels_are_never_formulas(labels):
    stream = io.StringIO()
    write_labels(labels, stream, "=name")
    for sep in ",;\t":
        rows = list(csv.reader(io.StringIO(stream.getvalue()), delimiter=sep))
        for (cell,), label in zip(rows, ["=name", *labels], strict=True):
            assert cell in (label, "'" + label)
            if cell.lstrip().startswith(tuple("=+-@")):
                assert cell[1:].replace(",", "").replace(" ", "").replace("'", "").isdigit() and cell[0] in "+-"


def test_written_numbers_are_left_alone():
    stream = io.StringIO()
    write_labels(np.array([-1, 2]), stream, "y")
    assert stream.getvalue() == "y\n-1\n2\n"


def test_reading_and_encoding_do_not_import_torch():
    code = "import sys, wide_stoch_pac._released.table_readers; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
