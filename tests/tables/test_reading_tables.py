import csv
import tempfile
from datetime import date
from decimal import Decimal
from pathlib import Path
from typing import Literal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel, TypeAdapter

from quoral.core.errors import InputError
from quoral.tables.reading import read_table
from quoral.tables.writing import Dialect, unguarded


class Order(BaseModel):
    ref_no: str
    amount: float
    note: str | None = None


CLEAN = [{"ref_no": "007", "amount": 1234.5, "note": "two\nlines, café"}, {"ref_no": "008", "amount": -2}]
NOTE = '"two\nlines, café"'


@pytest.fixture
def read(tmp_path):
    def read(text, type=Order, name="in.csv", **options):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        table = read_table(tmp_path / name, TypeAdapter(type).json_schema(), **options)
        return [f"{row.number}: {row.problem}" if row.problem else row.value for row in table.rows()]

    return read


@pytest.mark.parametrize(
    "text",
    [
        f"ref_no,amount,note\n007,1234.5,{NOTE}\n008,-2,",
        f"\ufeffref_no;amount;note\n007;1.234,5;{NOTE}\n008;-2;\n;;\n".replace("\n", "\r\n"),
        f"ref_no\tamount\tnote\n007\t1\u00a0234,5\t{NOTE}\n\n  \n008\t\u22122\n",
        f"sep=;\nref_no;amount;note\n007;1234,5;{NOTE}\n008;-2,0;\n",
        f'Orders, March\nAmount,in euro\n\nRef No ,AMOUNT,who,Note,\n007,"1,234.5",x,{NOTE},\n008,-2,y,,\n',
        f"note, amount, ref-no\n{NOTE}, 1.2345e3, 007 \nnote, amount, ref-no\n, -2, 008\n",
    ],
)
def test_a_sheet_gives_the_same_rows_however_it_was_saved(read, text):
    assert read(text) == CLEAN


@pytest.mark.parametrize(
    ("type", "cells", "values"),
    [
        (str, ["007", "1,5", "true", "null"], ["007", "1,5", "true", "null"]),
        (int, ["007", "12.0", '"1,200"', "12345678901234567890"], [7, 12, 1200, 12345678901234567890]),
        (float, ["1.234", "2"], [1.234, 2]),
        (float, ["1,234", "2,5"], [1.234, 2.5]),
        (float, ["1.234", "2,5"], [1234, 2.5]),
        (Decimal, ["1.50", "0.1234567890123456789"], [1.5, "0.1234567890123456789"]),
        (int | str, ["007", "7", "x"], ["007", 7, "x"]),
        (bool, ["TRUE", "no", "1"], [True, False, True]),
        (Literal["Bug", 3], ["bug", "3"], ["Bug", 3]),
        (
            date,
            ["2024/1/2", "02.03.2024", "1/2/2024", "1/31/2024"],
            ["2024-01-02", "2024-03-02", "2024-01-02", "2024-01-31"],
        ),
        (list[int], ['"[1, 2]"'], [[1, 2]]),
    ],
)
def test_a_cell_converts_by_its_type(read, type, cells, values):
    assert read("\n".join(["input", *cells]), type) == values


@pytest.mark.parametrize(
    ("type", "cell"), [(float, "NaN"), (float, "12 kg"), (int, "1.5"), (int, "10²"), (date, "45366")]
)
def test_a_cell_that_does_not_fit_is_named_and_never_guessed(read, type, cell):
    assert read(f"input\n{cell}", type)[0].startswith(f"2: column 'input': {cell!r} is not ")


def test_a_row_that_is_shifted_empty_or_a_total_has_no_value(read):
    shifted, empty, good, total = read("ref_no,amount\na,1,5\n,2\nTotal,3\nTotal,6\n")

    assert "3 cells and the header 2" in shifted and "'ref_no': the cell is empty" in empty
    assert good == {"ref_no": "Total", "amount": 3} and "row of totals" in total


@pytest.mark.parametrize(
    ("text", "type", "cause"),
    [
        ("ref_no;amount\na;1.234\n", Order, "row 2, column 'amount': '1.234' may mean 1.234 or 1234; .*--decimal"),
        ("input\n01/02/2024\n", date, "may mean 2024-02-01 or 2024-01-02"),
        ("ref_no,price\na,1\n", Order, "no column for 'amount'; its header, in row 1, has 'ref_no', 'price'"),
        ("a,1\nb,2\n", Order, "no column for 'ref_no', 'amount'"),
        ("ref_no,Amount,AMOUNT\na,1,2\n", Order, "'amount' twice, in columns 2 and 3"),
        ('ref_no,amount\n"a,1\nb,2\n', Order, "row 2: a quoted cell is never closed"),
        ("id,text\n1,a\n", str, "name the one to read 'input'"),
        ("I was charged twice.\nWhere is it?\n", str, "may be a title, a header or the first input"),
        ("ref_no,amount\né,1\n".encode("cp1252"), Order, r"not UTF-8 text \(see line 2\)"),
        ("ref_no,amount\n".encode("utf-16"), Order, "not UTF-8"),
        (b"PK\x03\x04\0\0", Order, "an Excel workbook"),
        ('{"ref_no": "a"}\n', Order, "holds JSON"),
    ],
)
def test_a_file_that_is_ambiguous_or_of_another_kind_names_the_cause(read, text, type, cause):
    with pytest.raises(InputError, match=cause):
        read(text, type)


def test_a_stray_separator_is_noticed_when_the_last_cell_is_blank_unless_every_row_ends_so(read):
    assert "4 cells and the header 3" in read("ref_no,amount,note\na,1,5,\nb,2,\n")[0]
    assert read("ref_no,amount\na,1,\n") == [{"ref_no": "a", "amount": 1}]


def test_the_decimal_mark_can_be_named(read):
    assert [read("input;x\n1.234;a\n", float, decimal=mark) for mark in ("point", "comma")] == [[1.234], [1234]]


def test_single_values_come_from_the_one_column_beside_the_key(read):
    assert read("Tickets\n\nid,text\n1,a\n2,b\n", str, key="ID") == ["a", "b"]
    assert read("text\nhi, you\nwell, well\nno\n", str) == ["hi, you", "well, well", "no"]


def test_a_list_is_a_row_only_where_rows_are_lists(read):
    assert read("[1, 2]", int, "in.jsonl") == read("[\n1,\n2]", int, "in.json") == [1, 2]
    assert read("[1, 2]", list[int], "in.jsonl") == read("[[1, 2]]", list[int], "in.json") == [[1, 2]]
    with pytest.raises(InputError, match=r"starts as a JSON array, but is not JSON: .* line 3"):
        read("[\n1,\n2 3]", int, "in.json")


@pytest.mark.parametrize("text", ["=1+1", "+A1", "-2+3", "@SUM(A1)", "\t=1", " \n=1", "\uff1d1"])
def test_text_never_becomes_a_formula_and_numbers_stay_numbers(text):
    assert Dialect().cell(text) == f"'{text}" and unguarded(Dialect().cell(text)) == text
    assert Dialect(";", True).record([-1.5, "-3", Decimal("1E-7"), None, [1.5]]) == b"-1,5;-3;0,0000001;;[1.5]\r\n"


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    st.lists(st.tuples(st.text('a0,;\t"\n é|', min_size=1).map(str.strip).filter(bool), st.integers()), min_size=1),
    st.sampled_from(",;\t"),
)
def test_what_a_csv_writer_wrote_is_read_back(rows, separator):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "in.csv")
        with path.open("w", encoding="utf-8", newline="") as file:
            csv.writer(file, delimiter=separator).writerows([("ref_no", "amount"), *rows])

        assert [tuple(row.value.values()) for row in read_table(path, Order.model_json_schema()).rows()] == rows


class Remark(BaseModel):
    text: str
    note: str = ""


@pytest.mark.parametrize(
    ("text", "type", "cause"),
    [
        ("Body,Type\nhello,image\nworld,text\nfoo,video\n", Remark, "may be row 1 .* or row 3"),
        ("apple\npear\ninput\nplum\n", str, "may be row 1 .* or row 3"),
        ("Good movie\nBad movie\n", str, "a header or the first input"),
    ],
)
def test_a_row_of_data_is_never_taken_for_the_header(read, text, type, cause):
    with pytest.raises(InputError, match=cause):
        read(text, type)


def test_a_header_with_the_required_names_beats_a_later_row_with_more(read):
    assert read("Text,Remark\na,b\ntext,note\nc,d\n", Remark) == [{"text": "a"}, {"text": "text"}, {"text": "c"}]


@pytest.mark.parametrize("texts", [['"unclosed 5 inch', "ok", 'says 12"'], ['"Best" pizza']])
def test_a_tsv_file_that_does_not_quote_keeps_its_rows(read, texts):
    rows = read("text\tnote\n" + "".join(f"{text}\tx\n" for text in texts), Remark, "in.tsv")
    assert [row["text"] for row in rows] == texts


def test_a_whole_number_that_a_spreadsheet_rounded_is_invalid(read):
    rounded, small = read("input\n1.23457E+15\n1.2e3\n", int)
    assert "may have been rounded" in rounded and small == 1200


def test_a_tsv_cell_that_may_be_several_rows_is_noted(tmp_path):
    (tmp_path / "in.tsv").write_text('text\tnote\n"5 inch\tx\nshort\n12"\ty\n')
    table = read_table(tmp_path / "in.tsv", Remark.model_json_schema())
    assert len(list(table.rows())) == 1 and "a stray quote may join rows" in table.notes[0]


def test_a_word_above_numbers_is_their_header(read):
    assert read("order\n7\n", int) == [7]


@pytest.mark.parametrize(
    ("text", "type"),
    [
        ("Body,Type\nhello,image\n\nworld,text\nfoo,video\nbar,text\n", Remark),
        ("Body,Type\n\nhello,image\n\nworld,text\n\nfoo,video\n", Remark),
        ("Body,Type\n\nworld,text\nfoo,video\nbar,text\n", Remark),
        ("apple\n\ninput\nplum\n", str),
        ("apple\npear\n\ninput\nplum\n", str),
    ],
)
def test_a_blank_row_does_not_make_a_header_of_the_data_below_it(read, text, type):
    with pytest.raises(InputError, match="the header may be row 1"):
        read(text, type)
