"""What a workbook hides is refused or pointed out, and never becomes a gap."""

import io
import re
import zipfile
from datetime import datetime

import openpyxl
import pytest
from openpyxl.utils.datetime import CALENDAR_MAC_1904

from wide_stoch_pac.base import memory
from wide_stoch_pac.tables.encoding import TableEncoder
from wide_stoch_pac.tables.sheets import Dialect
from wide_stoch_pac.tables.table_files import read_by_schema, read_for_training

SIZES = [1.5, 4, 2.5, 4, 3.5, 1]


@pytest.fixture
def book():
    book = openpyxl.Workbook()
    book.active.append(["size", "site", "kind"])
    for row, size in enumerate(SIZES):
        book.active.append([size, "pq"[row // 3], "ab"[row % 2]])
    return book


@pytest.fixture
def saved(book, tmp_path):
    def save(*replacements, **cells):
        """The workbook's file, with these cells set, and with pairs of old and new text replaced in its XML."""
        for address, value in cells.items():
            book.active[address] = value
        book.save(stream := io.BytesIO())
        with zipfile.ZipFile(stream) as old, zipfile.ZipFile(path := tmp_path / "book.xlsx", "w") as new:
            parts = {name: old.read(name).decode() for name in old.namelist()}
            for before, after in replacements:
                assert any(before in text for text in parts.values())
                parts = {name: text.replace(before, after) for name, text in parts.items()}
            for name, text in parts.items():
                new.writestr(name, text)
        return path

    return save


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ({"A3": "=2*2"}, "line 3, column 'size': the formula has no stored value"),
        ({f"C{line}": "=1" for line in range(2, 8)}, "column 'kind', in 6 of its 6 filled cells: the formula"),
        ({"A8": "=1", "B8": "=2", "C8": "=3"}, "line 8, column 'size': the formula"),
        ({"A3": "#DIV/0!", "A4": "#REF!"}, r"line 3, column 'size' \(and 1 more of its cells\): .* error #DIV/0!"),
        ({"B2": "#VALUE!"}, "line 2, column 'site': the cell holds the error #VALUE!"),
        ({"XFD1048576": "x"}, "cell XFD1048576 lies far from the rest"),
        ({"A1048576": 1}, "cell A1048576 lies far from the rest"),
    ],
)
def test_a_cell_that_holds_no_value_is_refused_by_its_place(saved, cells, message):
    with pytest.raises(ValueError, match=message):
        read_for_training(saved(**cells))


def test_a_formula_counts_by_its_stored_value_unless_that_is_a_placeholder(saved):
    def stored(value, kind="n"):
        return ("<f>2*2</f><v />", f"<f>2*2</f><v>{value}</v>"), ('<c r="A3">', f'<c r="A3" t="{kind}">')

    def sizes(*replacements):
        return read_for_training(saved(*replacements, A3="=2*2")).x["size"]

    assert sizes(*stored(4)).tolist() == SIZES
    assert sizes(*stored("", "str")).isna().tolist() == [False, True, False, False, False, False]
    assert sizes(*stored(0), ('fullCalcOnLoad="1"', "")).iloc[1] == 0
    with pytest.raises(ValueError, match="the formula has no stored value"):
        sizes(*stored(0))


def test_only_the_cells_that_are_used_need_values(saved):
    table = read_for_training(path := saved(A3="#N/A", B3="=1/0", XFD1048576=" "), drop=["site"])
    assert table.x["size"].isna().sum() == 1 and len(table.y) == 6
    run = table.schema, TableEncoder.fit(table.schema(table.x)), "ab"
    assert len(read_by_schema(saved(A8="#N/A"), *run).x) == 7  # a last row of gaps needs its answer too
    with pytest.raises(ValueError, match="line 4, column 'size': the cell holds the error #NUM!"):
        read_by_schema(saved(A4="#NUM!"), *run)
    assert read_by_schema(path, *run, labelled=True).x["size"].isna().sum() == 2  # as a released run took them


def test_merged_cells_are_refused_among_the_rows_and_allowed_in_a_title(book, saved):
    book.active.insert_rows(1)
    book.active.merge_cells("A1:C1")
    assert read_for_training(saved(A1="Survey")).x["size"].tolist() == SIZES
    book.active.merge_cells("B3:B5")
    with pytest.raises(ValueError, match="line 4, column 'site': the cell is merged"):
        read_for_training(saved())


@pytest.mark.parametrize(
    ("cells", "merged"),
    [
        ({"A8": "=SUM(A2:A7)"}, None),
        ({"A8": 16.5}, None),
        ({"A8": "#DIV/0!", "A11": "=1"}, None),
        ({"A8": "=SUM(A2:A7)", "A10": "Source: a clinic"}, "A10:C10"),
        ({"F3": "checked by Ann"}, None),
    ],
)
def test_totals_and_notes_are_left_out_by_doing_as_the_refusals_say(book, saved, cells, merged):
    if merged:
        book.active.merge_cells(merged)
    path, skip = saved(**cells), ()
    for _ in range(sum(address.startswith("A") for address in cells)):
        with pytest.raises(ValueError, match="a total or a note") as refusal:
            read_for_training(path, Dialect(skip=skip))
        skip += (int(re.search(r"add skip=\((\d+)", str(refusal.value))[1]),)
    table = read_for_training(path, Dialect(skip=skip))
    later = read_by_schema(path, table.schema, TableEncoder.fit(table.schema(table.x)), "ab", labelled=True)
    assert list(later.x) == ["size", "site"] and later.x["size"].tolist() == SIZES and "".join(later.y) == "ababab"


def test_hidden_rows_and_columns_are_read_with_a_note_and_a_hidden_sheet_is_not(book, saved):
    sheet = book.active
    sheet.row_dimensions[3].hidden = sheet.row_dimensions[40].hidden = sheet.column_dimensions["B"].hidden = True
    (lookup := book.create_sheet("Lookup", 0)).sheet_state = "hidden"
    for row in (["code", "word"], [7, "a"], [9, "b"]):
        lookup.append(row)
    book.active = sheet
    table = read_for_training(path := saved())
    assert table.x["size"].tolist() == SIZES
    assert "Read 1 row that the sheet hides" in table.notes[1] and "hidden columns too: 'B'" in table.notes[2]
    assert read_for_training(path, Dialect(sheet="Lookup")).x.code.tolist() == [7, 9]


@pytest.mark.parametrize("declared", ["A1:B2", "A1:XFD1048576"])
def test_a_declared_size_is_not_believed(saved, declared):
    assert read_for_training(saved(('ref="A1:C7"', f'ref="{declared}"'))).x.shape == (6, 2)


def test_dates_may_count_from_1904(book, saved):
    book.epoch = CALENDAR_MAC_1904
    table = read_for_training(saved(**{f"B{line}": datetime(1970, 1, line) for line in range(2, 8)}))
    assert table.schema(table.x).site.tolist() == [86_400 * day for day in range(1, 7)]


def test_a_text_that_many_cells_share_counts_for_each(book, saved, monkeypatch):
    for _ in range(200):
        book.active.append([1, "long", "a"])
    path = saved((">long<", f">{'x' * 30_000}<"))
    monkeypatch.setattr(memory, "total_memory", lambda: 11e6)
    with pytest.raises(ValueError, match="would take at least 12 MB"):
        read_for_training(path)


def test_a_line_of_units_can_be_skipped(book, saved):
    book.active.insert_rows(2)
    with pytest.raises(ValueError, match=r"second line of the header; pass skip=\(2,\)"):
        read_for_training(path := saved(A2="cm", C2="-"))
    assert read_for_training(path, Dialect(skip=(2,))).x["size"].tolist() == SIZES


def test_text_with_decimal_commas_is_read_unless_a_point_could_be_decimal_too(saved):
    cells = {f"A{line}": str(size).replace(".", ",") for line, size in enumerate(SIZES, 2)}
    assert read_for_training(saved(**cells)).x["size"].tolist() == SIZES
    with pytest.raises(ValueError, match="pass decimal="):
        read_for_training(saved(A3=1.125))
