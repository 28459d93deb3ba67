"""A table as people save it reads as the clean one does, or gets a message with its line."""

import gzip
from datetime import date

import numpy as np
import pytest
from numpy.testing import assert_allclose

from mstrain.data import Column, Csv
from mstrain.data.tables import blocks
from mstrain.errors import UsageError
from tests.data.helpers import allocating_under, assert_same_data

CLEAN = """\
size,price,town,y
1.5,1200,Köln,yes
2.25,35000.5,Bonn,no
-0.5,,Köln,no
4,980,,yes
3.125,1234567,Bonn,yes
"""
HEADER, *ROWS = CLEAN.splitlines(keepends=True)
GERMAN = CLEAN.replace(",", ";").replace(".", ",")
SAVED = {
    "semicolons": CLEAN.replace(",", ";"),
    "decimal commas": GERMAN,
    "grouped digits": GERMAN.replace("35000", "35.000").replace("1200", "1.200 €"),
    "tabs": CLEAN.replace(",", "\t"),
    "tabs and decimal commas": GERMAN.replace(";", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "windows": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "old mac": CLEAN.replace("\n", "\r"),
    "no last newline": CLEAN.rstrip(),
    "blank rows": "\n\n" + CLEAN.replace("no\n", "no\n\n,,,\n  \n , , , \n,\n"),
    "title": "Sales, first quarter\n\n" + CLEAN,
    "padded title": 'Sales,,,\r\n"Made\non",Monday,,\r\n,,,\r\n' + CLEAN,
    "title that names the label": "y\ntarget,y\n" + CLEAN,
    "excel hint": "sep=;\n" + GERMAN,
    "spaces": CLEAN.replace(",", " , "),
    "quotes": '"' + CLEAN.replace(",", '","').replace("\n", '"\n"')[:-1],
    "trailing commas": CLEAN.replace("\n", ",\n"),
    "trailing commas below the header": HEADER + "".join(ROWS).replace("\n", ",\n"),
    "index": "," + HEADER + "".join(f"{i},{row}" for i, row in enumerate(ROWS)),
    "other order": "".join(",".join(row.split(",")[::-1]) + "\n" for row in CLEAN.splitlines()),
    "upper-case header": HEADER.upper() + "".join(ROWS),
    "mixed case": CLEAN.replace("Bonn,yes", "BONN,Yes"),
    "split accents": CLEAN.replace("Köln,no", "Ko\u0308ln,no"),
    "not available": CLEAN.replace(",,K", ",NA,K").replace(",,y", ",N/A,y"),
    "accounting": CLEAN.replace("-0.5", "(0.5)").replace("1234567", '"$1,234,567.00"'),
    "typographic": CLEAN.replace("-", "\u2212").replace("35000", "35\u202f000"),
    "other numerals": CLEAN.replace("1.5", "150%").replace("1200", "+1.2E3"),
}


@pytest.mark.parametrize("name", SAVED)
def test_it_reads_as_the_clean_table(load, name):
    assert_same_data(load(SAVED[name]), load(CLEAN))


def test_a_row_that_holds_the_labels_name_is_no_header(load):
    assert_same_data(load(",x,y\n0,5,y\n1,6,n\n"), load("x,y\n5,y\n6,n\n"))


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_another_encoding_has_to_be_named(load, encoding):
    with pytest.raises(UsageError, match="set `encoding`"):
        load(CLEAN.encode(encoding))
    assert_same_data(load(CLEAN.encode(encoding), encoding=encoding), load(CLEAN))


def test_a_packed_table_is_read(load, write):
    packed = write(gzip.compress(CLEAN.encode()), "table.csv.gz")
    assert_same_data(Csv(packed, "y", eval_fraction=0).load_for(0, True), load(CLEAN))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.replace("980", "lots"), r"table\.csv:5: 'lots' in the column 'price' is not a num"),
        (CLEAN.replace("1200", "lots"), ":2: 'lots'"),
        (SAVED["padded title"].replace("980", "lots"), ":9: 'lots'"),
        (SAVED["blank rows"].replace("980", "inf"), ":17: 'inf'"),
        (CLEAN.replace("980", "-1e39"), ":5: '-1e39' .* too large"),
        (CLEAN.replace("980", "1e39"), ":5: '1e39' .* too large"),
        (CLEAN.replace("980", "\x1b[2J"), r"'\\x1b\[2J'"),
        (GERMAN.replace("980", "9.8"), ":5: '9.8' .* decimal mark ','"),
        (CLEAN.replace("980", "9,80"), ":5: this row has 5 cells, but the table has 4"),
        (CLEAN + "Source: ours\n", ":7: this row has 1 cell,"),
        (CLEAN.replace("Köln,no", 'Köln,"no'), ":4: a quote in this row is not closed"),
        ("town,x,y\nBonn,1,2\nUlm,2,3\nTotal,3,5\n", ":4: this row holds totals"),
        (CLEAN.replace("town", "size"), ":1: 2 columns are called 'size'"),
        ("".join(ROWS), "no header.*`columns"),
        (HEADER, "has no table"),
        ("", "has no table"),
        ("x" * 5_000_000, "has no table"),
        (b"PK\x03\x04\x00\x00", "is a workbook"),
    ],
    ids=lambda value: repr(value[-30:]),
)
def test_a_mistake_is_named_with_its_line(load, content, message):
    with pytest.raises(UsageError, match=message):
        load(content)


def test_a_line_without_end_is_refused_unread(write):
    rows = gzip.compress((HEADER + "".join(ROWS) * 300).encode())
    packed = write(rows + gzip.compress(b"7" * (1 << 20)) * 200, "table.csv.gz")
    with allocating_under(1 << 25), pytest.raises(UsageError, match=r":1502: .* more than 131,072"):
        Csv(packed, "y").load_for(0, True)


@pytest.mark.parametrize("expected_rows", [0, 250, 100_000])
def test_a_wrong_estimate_of_the_rows_changes_nothing(load, monkeypatch, expected_rows):
    content = HEADER + "".join(ROWS) * 100
    expected = load(content)
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 128)
    monkeypatch.setattr(blocks.Blocks, "estimated_rows", lambda _: expected_rows)
    assert_same_data(load(content), expected)


@pytest.mark.parametrize(
    ("content", "point", "comma"),
    [("x;y\n1.250;a\n3;b\n", 1.25, 1250), ('x,y\n"1,250",a\n3,b\n', 1250, 1.25)],
)
def test_an_ambiguous_number_is_not_guessed(load, content, point, comma):
    with pytest.raises(UsageError, match=r":2: .* can be read in two ways.*`decimal`"):
        load(content)
    assert load(content, decimal="point").fitted["mean"] == [(point + 3) / 2]
    assert load(content, decimal="comma").fitted["mean"] == [(comma + 3) / 2]


DAYS = [date(2024, 1, 2), date(2024, 3, 25), date(1999, 12, 1)]


def dated(spelling, days=DAYS):
    return "x,y\n" + "".join(f'"{day:{spelling}}",{day.month}\n' for day in days)


@pytest.mark.parametrize(
    "spelling",
    [
        *["%Y-%m-%d", "%Y/%m/%d", "%d.%m.%Y", "%d/%m/%Y", "%m/%d/%y", "%d-%b-%Y", "%B %d, %Y"],
        *["%a, %d %b %Y", "%Y-%m-%dT00:00:00Z", "%m/%d/%Y 12:00 AM", "%d %B %Y 01:30 +01:30"],
    ],
)
def test_dates_are_numbers_however_they_are_spelt(load, spelling):
    days = np.array([(day - date(1970, 1, 1)).days for day in DAYS])
    data = load(dated(spelling))
    assert data.fitted["mean"] == [pytest.approx(days.mean(), abs=1e-6)]
    assert_allclose(data.train.inputs[:, 0], (days - days.mean()) / days.std(), rtol=1e-6)


def test_an_ambiguous_or_impossible_date_is_named(load):
    with pytest.raises(UsageError, match=r":2: '02/01/2024' .* `day_first`"):
        load(dated("%d/%m/%Y", DAYS[::2]))
    chosen = load(dated("%d/%m/%Y", DAYS[::2]), day_first=True)
    assert chosen.fitted["mean"] == load(dated("%F", DAYS[::2])).fitted["mean"]
    with pytest.raises(UsageError, match=r":3: '2024-02-30' .* is not a date"):
        load(dated("%F").replace("03-25", "02-30"))


def test_many_blocks_and_little_memory_change_nothing(load, monkeypatch, request):
    # `late` is empty in the first blocks, and new towns keep coming.
    rows = (f'{i % 7}.5,{i if i > 500 else ""},"town\n{i // 90}",{i % 3}\n' for i in range(600))
    content = "x,late,town,y\n" + "".join(rows)
    expected = load(content, eval_fraction=0.2)
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 128)
    request.getfixturevalue("little_memory")
    data = load(content, eval_fraction=0.2)
    assert isinstance(data.train.inputs, Column)
    assert (data.fitted["numbers"], data.notes) == (["late", "x"], expected.notes)
    assert_allclose(data.train.inputs[:], expected.train.inputs, atol=1e-6)
    with pytest.raises(UsageError, match=":1102: 'oops' in the column 'late'"):
        load(content.replace("550", "oops"))
