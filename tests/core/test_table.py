"""Looking up and grouping rows agrees with plain dictionaries."""

import numpy as np
import pytest

from distreg_dask.core import table
from distreg_dask.core.table import TEXT, Table, constant, factorize, grouped, pick, positions


@pytest.fixture(params=["sound hashes", "hashes that collide"])
def texts(request, monkeypatch):
    if request.param == "hashes that collide":
        monkeypatch.setattr(table, "quick_hashes", lambda cells: np.array([*map(len, cells)], int))
    numbers = np.random.default_rng(0).integers(60, size=100)
    return np.array([f"é{number}" * (1 + number % 9) for number in numbers], object)


@pytest.mark.parametrize("types", [(object, TEXT), (TEXT, object), (TEXT, TEXT)])
def test_a_text_is_found_where_it_last_occurs(texts, types):
    values, among = texts[:40].astype(types[0]), texts[40:].astype(types[1])
    last = {text: index for index, text in enumerate(among)}
    assert positions(values, among).tolist() == [last.get(text, -1) for text in values]


@pytest.mark.parametrize("arrange", [np.sort, np.asarray])
def test_a_number_is_found_where_it_first_occurs(arrange):
    values, among = np.random.default_rng(0).integers(60, size=(2, 50))
    among = arrange(among).tolist()
    expected = [among.index(value) if value in among else -1 for value in values]
    assert positions(values, np.array(among)).tolist() == expected
    assert table.is_among(values, np.array(among)).tolist() == [row >= 0 for row in expected]


def test_distinct_texts_keep_their_order(texts):
    for given in (texts.astype(TEXT), np.unique(texts)[::-1], texts[:0]):
        distinct, codes = factorize(given)
        assert distinct.tolist() == list(dict.fromkeys(given))
        assert distinct[codes].tolist() == given.tolist()


def test_groups():
    found = [(key, rows.tolist()) for key, rows in grouped(np.array([7, 2, 7]))]
    assert found == [(2, [1]), (7, [0, 2])]
    assert grouped(np.empty(0, int)) == []


@pytest.mark.parametrize("rows", [[0, 1, 2], [2, 1, 0], [1], [True] * 3, [True, False, True]])
def test_picking_equals_taking_and_copies_only_what_it_must(rows):
    rows, columns = np.array(rows), Table(a=np.arange(3.0), b=constant([4, 5], 3))
    picked, taken = columns.pick(rows), columns.take(rows)
    assert all(np.array_equal(picked[name], taken[name]) for name in columns)
    assert not picked["b"].strides[0]
    assert (pick(columns["a"], rows) is columns["a"]) == np.array_equal(taken["a"], columns["a"])
