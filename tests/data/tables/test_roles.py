"""Each column is read as what it is, and rows are held out so that nothing leaks."""

import json
from datetime import date, datetime, timedelta

import numpy as np
import openpyxl
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose

from mstrain.data import Csv, Excel, Jsonl, Parquet, Request
from mstrain.data.source import Given
from mstrain.data.tables.one_row import plain_row
from mstrain.errors import UsageError
from tests.data.helpers import assert_same_data, stored

NOISE = np.random.default_rng(0).normal(size=60).round(3)
SHUFFLED = np.random.default_rng(1).permutation(60).tolist()
DAYS = [date(2024, 1, 1) + timedelta(number) for number in range(60)]


def table(**columns):
    return pd.DataFrame({"x": NOISE, "y": NOISE[::-1]} | columns).to_csv(index=False)


@pytest.mark.parametrize(
    ("name", "cells", "kind"),
    [
        ("id", SHUFFLED, "identifiers"),
        ("PassengerId", [7 * each for each in SHUFFLED], "identifiers"),
        ("sample", range(1, 61), "identifiers"),
        ("name", [f"person{each}" for each in SHUFFLED], "identifiers"),
        ("store_id", [each % 4 for each in SHUFFLED], "numbers"),
        ("key", [each % 12 for each in SHUFFLED], "numbers"),
        ("income", [7 * each for each in SHUFFLED], "numbers"),
        ("a", ["-" if each % 9 == 0 else each / 2 for each in SHUFFLED], "numbers"),
        ("zip", ["00501", "10115", "02134"] * 20, "categories"),
        ("ticket", ["QX 3000", "3007", "3014", "A/5 21", "3021", "3028"] * 10, "categories"),
        ("film", ["2D", "3D"] * 30, "categories"),
        ("note", [f"the parcel number {each} came rather late" for each in SHUFFLED], "texts"),
    ],
)
def test_a_column_gets_its_kind(load, name, cells, kind):
    data = load(table(**{name: cells}), False)
    assert name in data.fitted[kind]
    assert repr(name) in dict(data.reading)[kind]


def test_an_identifier_is_an_input_where_features_says_so(load):
    assert load(table(id=SHUFFLED), False, features=["id"]).fitted["numbers"] == ["id"]


@pytest.mark.parametrize(
    ("cells", "days"),
    [
        (["12:00:00", "6:00 PM", "00:00:00"], [0.5, 0.75, 0]),
        (["2 days 06:00:00", "1 day, 12:00:00", "-1 days +18:00:00"], [2.25, 1.5, -0.25]),
        (["1970-02", "1971-01", "1970-01"], [31, 365, 0]),
        (["Feb 1970", "1970-Q2", "01/1971"], [31, 90, 365]),
        (["1970/01/02 12:00:00 AM GMT+6", "1970/01/03 06:00:00 PM GMT-6"], [0.75, 3]),
    ],
)
def test_times_durations_and_months_are_quantities(load, cells, days):
    data = load("t,y\n" + "".join(f'"{each}",1\n' for each in cells), False)
    assert_allclose(
        data.train.inputs[:, 0] * data.fitted["std"] + data.fitted["mean"], days, 0, 1e-4
    )


def test_an_unknown_spelling_of_dates_needs_its_format(load):
    content = table(t=[f"{DAYS[each]:%Y%m%d}T1200" for each in SHUFFLED])
    with pytest.raises(UsageError, match="set `date_format`"):
        load(content, False)
    clean = load(table(t=[f"{DAYS[each]} 12:00" for each in SHUFFLED]), False)
    assert_same_data(load(content, False, date_format="%Y%m%dT%H%M"), clean)


@pytest.mark.parametrize(("mark", "keys"), [(-99999, {}), (1e30, {}), (-5, {"missing": ["-5"]})])
def test_a_sentinel_is_an_empty_cell(load, mark, keys):
    marked, empty = (np.where(np.arange(60) % 10, NOISE, each) for each in (mark, np.nan))
    assert_same_data(load(table(x=marked), False, **keys), load(table(x=empty), False))


def test_a_long_tail_and_a_rare_count_are_no_sentinels(load):
    data = load(table(x=np.exp(3 * NOISE), count=[0] * 50 + [1] * 9 + [80]), False)
    assert data.fitted["sentinels"] == {}


def test_a_constant_has_no_effect(load, write):
    data = load(table(c=0.1, k="same"), False)
    split = Csv("gone").read(write("c,k,x\n0.1,same,1\n500,other,1\n"), stored(data))
    assert split.inputs[0].tolist() == split.inputs[1].tolist()


@pytest.mark.parametrize("step", [1, -1])
@pytest.mark.parametrize("keys", [{}, {"ignore": ["day"]}, {"split": {"time": "DAY"}}])
def test_a_table_in_the_order_of_time_holds_out_its_latest_rows(load, step, keys):
    data = load(table(day=DAYS[::step]), False, eval_fraction=0.2, **keys)
    assert sorted(data.parts.eval) == sorted(range(60)[::step][48:])
    assert "split" in keys or "`split: random`" in data.notes[0]


def test_a_table_in_no_order_is_split_at_random(load):
    content = table(day=[DAYS[each] for each in SHUFFLED], month=[*range(1, 13)] * 5)
    expected = load(content, False, eval_fraction=0.2, split="random")
    assert_same_data(load(content, False, eval_fraction=0.2), expected)


def test_a_group_stays_together_and_is_no_input(load):
    data = load(table(who=[*"abcdefghij"] * 6), False, eval_fraction=0.2, split={"group": "who"})
    assert [len(set(part % 10)) for part in data.parts] == [8, 2, 0]
    assert data.fitted["identifiers"] == ["who"]


def test_a_file_without_a_header_needs_columns(load, write):
    content = table(kind=["a", "b"] * 30)
    bare = content.partition("\n")[2]
    for label in "y", NOISE[-1]:
        with pytest.raises(UsageError, match=r"no header.*`columns"):
            load(bare, False, label=str(label))
    data = load(bare, False, columns=["x", "y", "kind"])
    assert_same_data(data, load(content, False))
    source = Csv("gone", "y", columns=["x", "y", "kind"])
    for other in "1,a\n2,b\n", "1,0,a\n2,0,b\n", "kind,x\na,1\nb,2\n":
        assert source.read(write(other), stored(data)).inputs[:, 1].tolist() == [1, 0]


@pytest.mark.parametrize("header", ["0,1,2", "2021,2022,2023"])
def test_numbers_that_count_up_are_a_header(load, header):
    rows = "".join(f"{each},{-each},{each * 2}\n" for each in NOISE)
    assert len(load(f"{header}\n{rows}", False, label=header.rpartition(",")[2]).train) == 60


def test_another_delimiter_can_be_named(load):
    assert_same_data(load(table().replace(",", ":"), False, delimiter=":"), load(table(), False))


@pytest.mark.parametrize("content", ["x,z\n1,1\n,\n\n2,2\n", "x\n1\n\n2\n", 'x\n1\n""\n2\n'])
def test_an_empty_row_gets_its_place_among_predictions(load, write, content):
    fitted = stored(load("x,y\n0,1\n2,2\n", False))
    assert Csv("gone").read(write(content), fitted).inputs.tolist() == [[0], [0], [1]]


MIXED = {
    "x": NOISE,
    "zip": ["00501", "10115", None] * 20,
    "at": [datetime(2024, 1, 1) + timedelta(hours=7 * each) for each in SHUFFLED],
    "took": [timedelta(hours=each) for each in SHUFFLED],
    "done": [True, False] * 30,
    "y": ["1.1", "1.10"] * 30,
}


def test_every_format_reads_as_csv_does(load, tmp_path):
    frame, book = pd.DataFrame(MIXED), openpyxl.Workbook()
    frame.to_parquet(tmp_path / "t.parquet")
    rows = list(zip(*MIXED.values(), strict=True))
    lines = (json.dumps(dict(zip(MIXED, row, strict=True)), default=str) for row in rows)
    (tmp_path / "t.jsonl").write_text("\n".join(lines))
    for row in ["A title"], [], list(MIXED), *rows:
        book.active.append(row)
    book.save(tmp_path / "t.xlsx")
    expected = load(frame.to_csv(index=False))
    for source, name in (Parquet, "t.parquet"), (Jsonl, "t.jsonl"), (Excel, "t.xlsx"):
        found = source(tmp_path / name, label="y", eval_fraction=0).load_for(0, True)
        assert found.class_names == ("1.1", "1.10")
        for split in found.train, Csv("gone").read(tmp_path / name, stored(expected)):
            assert_allclose(split.inputs, expected.train.inputs, atol=1e-6)
        with pytest.raises(UsageError, match=f"set `type: {source.format}`"):
            Csv(tmp_path / name, "y").load_for(0, True)
        with pytest.raises(UsageError, match="`type`"):
            source(tmp_path / "table.csv", label="y").load_for(0, True)
    book.create_sheet("Notes").append(["none"])
    book.save(tmp_path / "t.xlsx")
    with pytest.raises(UsageError, match="set `sheet`"):
        Excel(tmp_path / "t.xlsx", label="y").load_for(0, True)
    assert len(Excel(tmp_path / "t.xlsx", "sheet", label="y").load_for(0, True).train) == 48


def test_many_unique_words_identify(load):
    content = "who,x,y\n" + "".join(f"u{each},{each % 7},{each % 2}\n" for each in range(6000))
    assert load(content).fitted["identifiers"] == ["who"]


@pytest.mark.parametrize("fields", [(), ("numbers",)])
def test_one_row_is_prepared_as_it_is_among_others(fields):
    columns = {name: cells for name, cells in MIXED.items() if name != "took"}
    columns |= {"x": np.where(NOISE > 1, np.nan, NOISE), "day": [str(DAYS[x]) for x in SHUFFLED]}
    source, frames = Csv("none", "y"), (pd.DataFrame(columns), pl.DataFrame(columns))
    request = Request(0, "classes", frozenset(fields), Given(frames[0]))
    fitted = stored(source.provide(request))
    whole = source.convert(frames[0], None, fitted, False)
    for number, cells in enumerate(frames[1].to_dicts()):
        assert plain_row(cells, fitted)
        for row in cells, *(frame[number : number + 1] for frame in frames):
            alone = source.convert(row, None, fitted, False)
            for mine, theirs in zip(alone.columns, whole.columns, strict=True):
                assert_allclose(mine[0], theirs[number], atol=1e-6)
