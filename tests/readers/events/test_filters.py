"""``--where``, against DuckDB."""

import duckdb
import numpy as np
import pandas as pd
import pytest

from distreg_dask import InputError
from distreg_dask.readers import ReadOptions, Schema, expand, gather


@pytest.fixture(scope="module")
def rows():
    rng, count = np.random.default_rng(0), 200
    frame = pd.DataFrame(
        {
            "bag": np.arange(count),
            "x": 1.0,
            "a": rng.integers(-3, 9, count).astype(float),
            "b": rng.normal(size=count).round(1),
            "kind": rng.choice(["AA", "and", "a=b", "U#A", "O'Hare"], count),
            "my flag": pd.array(rng.random(count) < 0.5, "boolean"),
            "seen": pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(0, 99, count), "h"),
        }
    )
    frame["due"] = frame.seen.sample(frac=1, random_state=0).to_numpy()
    for name in frame.columns[2:]:
        frame.loc[rng.random(count) < 0.15, name] = None
    return frame


def kept(source, where):
    with gather(expand(source), ReadOptions(where=where, features="x")) as intake:
        return sorted(map(int, intake.parts.ids))


@pytest.mark.parametrize("form", ["csv", "parquet"])
@pytest.mark.parametrize(
    "where",
    [
        "a < 4",
        "not a < 4",
        "a <> 2 AND b >= -0.3",
        "NOT (a = 2 OR b > 0)",
        "a * 2 - 1 > b / 0.5",
        "a in (1, 2) or kind not in ('AA', 'and')",
        "kind in ('a=b')",
        "kind != 'U#A'",
        "'AA' == kind",
        "kind = 'O''Hare'",
        "a is null or kind is not null",
        "`my flag`",
        "not `my flag` and a > 0",
        "`my flag` = false",
        "seen >= '2024-01-03'",
        "seen = '2024-01-02 05:00:00' or seen < due",
        "a = b",
        "true",
    ],
)
def test_a_filter_keeps_the_rows_that_sql_does(rows, where, form, tmp_path):
    getattr(rows, f"to_{form}")(path := tmp_path / f"rows.{form}", index=False)
    sql = f"select bag from rows where {where.replace('`', chr(34))} order by bag"
    expected = duckdb.connect().register("rows", rows).sql(sql).df().bag.tolist()
    assert expected
    assert kept(path, where) == expected


def test_comparisons_chain_and_text_is_as_written():
    frame = {"bag": [1, 2, 3], "x": np.float32([0.1, 0.2, 0.3]), "land": ["NA", "US", ""]}
    assert kept(frame, "0.1 <= x < 0.3") == [1, 2]
    assert kept(frame, "land == 'NA'") == kept(frame, "land != 'US'") == [1]
    assert kept(frame | {"code": ["7", "007", "7.0"]}, "code = '7'") == [1]
    assert kept(frame | {"id": 2**60 + np.arange(3)}, f"id = {2**60 + 1}") == [2]


def test_rows_that_are_left_out_are_not_checked_and_do_not_decide_a_column_s_kind():
    frame = {"bag": ["1", "", ""], "x": ["2.5", "n.d.", "broken"], "kind": ["sale", "log", "log"]}
    with gather(expand(frame), ReadOptions(where="kind = 'sale'")) as intake:
        assert intake.take([0]).points.tolist() == [[2.5]]


@pytest.mark.parametrize(
    "where",
    [
        "open('made', 'w')",
        "a.real > 0",
        "a[0] > 0",
        "[1 for a in b]",
        "(a := 1)",
        "a ** 99 > 1",
        "a > 1 & b < 2",
        "a > 1 # and b < 2",
        "a in b",
        "my flag",
        "",
        "not " * 990 + "(" * 30,
        "a > 1" + "0" * 400,
    ],
)
def test_nothing_but_comparisons_is_taken(where, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match="--where"):
        ReadOptions(where=where)
    with pytest.raises(InputError, match="--where"):
        Schema.from_json(Schema(where=where).to_json())
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ("knd = 'AA'", "no column 'knd' \\(--where\\).*kind"),
        ("kind > 1", "column 'kind': .* is not a number"),
        ("seen >= 2024-12-31", "Put the date in quotes"),
        ("kind", "neither true nor false"),
        ("seen > 'soon'", "is 'soon'. Give a date"),
    ],
)
def test_a_filter_that_does_not_fit_the_columns_names_the_cause(rows, where, message):
    with pytest.raises(InputError, match=message):
        kept(rows, where)
