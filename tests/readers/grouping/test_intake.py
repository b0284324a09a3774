import tempfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from distreg_dask import Bags
from distreg_dask.errors import InputError
from distreg_dask.readers import ReadOptions, digest_bags, expand, gather, limits
from tests.services import open_under

ROLES = {"weight": "w", "target": "y", "aggregate": "mean", "ignore": "site"}


def random_frame(seed, rows=200, bags=12):
    random = np.random.default_rng(seed)
    return pd.DataFrame(
        {
            "bag": random.integers(bags, size=rows).astype(str),
            "x": random.normal(size=rows),
            "kind": random.choice(["a", "b", "c"], rows),
            "site": random.choice(["north", "south"], rows),
            "w": random.exponential(size=rows),
            "y": random.normal(size=rows),
        }
    )


def digests_by_bag(result):
    """Each bag's digest: the sum over its parts."""
    ids = result.parts.ids
    return {bag: result.parts.digests[ids == bag].sum(axis=0).tolist() for bag in ids}


@pytest.mark.parametrize("memory", [4_000, 10**8])
def test_grouping_agrees_with_pandas_in_and_out_of_core(monkeypatch, tmp_path, memory):
    monkeypatch.setattr(limits, "batch_rows", lambda columns: 37)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    frame, seen = random_frame(0, rows=1000, bags=90), []
    groups = dict(iter(frame.groupby("bag", sort=False)))
    options = ReadOptions.of(**ROLES)
    with gather(expand(frame), options, None, memory=memory, progress=seen.append) as intake:
        assert bool(open_under(tmp_path)) == (memory < 10**8)
        assert intake.parts.ids.tolist() == list(groups)
        orders = np.array_split(np.random.default_rng(1).permutation(len(groups)), 4)
        with ThreadPoolExecutor(4) as pool:
            taken = Bags.concatenate(list(pool.map(intake.take, orders)))
    assert not any(tmp_path.iterdir())
    assert not open_under(tmp_path)
    assert sum(seen) == len(frame)
    order = np.concatenate(orders)
    expected = pd.concat([groups[bag] for bag in intake.parts.ids[order]])
    np.testing.assert_array_equal(taken.points[:, 0], expected.x)
    np.testing.assert_array_equal(taken.weights, expected.w)
    for name, column in taken.categories.items():
        assert column.levels[column.codes].tolist() == expected[name].tolist()
    np.testing.assert_array_equal(digest_bags(taken, intake.schema), intake.parts.digests[order])
    means = [np.average(group.y, weights=group.w) for group in groups.values()]
    np.testing.assert_allclose(intake.parts.fields["y"], means)
    np.testing.assert_allclose(intake.parts.masses, [group.w.sum() for group in groups.values()])


@given(st.integers(0, 1000))
def test_the_order_of_rows_and_columns_changes_nothing(read, seed):
    frame = random_frame(seed)
    first = read(frame, **ROLES)
    second = read(frame.sample(frac=1, random_state=seed).iloc[:, ::-1], first.schema)
    assert digests_by_bag(first) == digests_by_bag(second)
    assert first.sources[0].digest == second.sources[0].digest
    np.testing.assert_array_equal(first.sources[0].sketch, second.sources[0].sketch)


@given(st.integers(0, 1000), st.integers(1, 199))
def test_splitting_a_file_changes_no_bag(read, seed, cut):
    frame = random_frame(seed)
    whole = read(frame, **ROLES)
    split = read([frame[:cut], frame[cut:]], whole.schema, memory=2_000)
    assert digests_by_bag(whole) == digests_by_bag(split)
    assert sorted(whole.rows) == sorted(split.rows)


@pytest.mark.parametrize(
    ("column", "value", "components"),
    [
        ("x", 9.0, [0, 1, 2]),
        ("kind", "z", [0, 1, 2]),
        ("w", 9.0, [0, 1, 2]),
        ("site", "z", [2]),
        ("y", 9.0, []),
    ],
)
def test_which_components_of_a_digest_each_column_changes(read, column, value, components):
    frame = random_frame(0)
    before = read(frame, **ROLES)
    frame.loc[0, column] = value
    after = read(frame, before.schema)
    assert np.flatnonzero(before.parts.digests[0] != after.parts.digests[0]).tolist() == components
    assert before.sources[0].digest != after.sources[0].digest


def test_digests_are_the_same_for_equal_values_and_in_every_release(read):
    plain = read({"bag": ["a"], "x": [0.0], "z": [0.5], "kind": ["u"]})
    other = {"bag": ["b"], "x": np.float32([-0.0]), "z": np.float32([0.5]), "kind": ["u"], "w": [1]}
    assert read(other, weight="w").parts.digests.tolist() == plain.parts.digests.tolist()
    assert plain.parts.digests.tolist() == [[1947471022696081999, 2965065402298060463, 0]]


def test_the_sketch_tells_a_grown_file_from_a_new_one(read, save):
    frame = random_frame(0)
    path = save(frame[:150].to_csv(index=False))
    known = {str(path): read(path).sources[0].sketch}
    assert len(known[str(path)]) == 64
    for content, overlap in ((frame, 1), (frame.assign(bag=frame.bag + "x"), 0)):
        path = save(content.to_csv(index=False))
        assert read(path, known_sketches=known).sources[0].overlap == overlap


def test_a_bad_source_is_skipped_whole(read, save, monkeypatch):
    monkeypatch.setattr(limits, "batch_rows", lambda columns: 2)
    other_columns = {"bag": list("zzz"), "u": [1, 2, None], "v": [1, 2, 3]}
    bad_at_the_end = {"bag": list("aab"), "x": [7, 8, None]}
    sources = [other_columns, {"bag": ["a"], "x": [1]}, bad_at_the_end, {"bag": ["c"], "x": [2]}]
    result = read(sources, skip_bad=True, memory=1)
    assert result.rows == [("a", 1), ("c", 2)]
    assert (result.parts.source.tolist(), len(result.skipped)) == ([0, 1], 2)
    nothing = read(save(b"PAR1", "half.parquet"), skip_bad=True)
    assert (nothing.schema, len(nothing.parts)) == (None, 0)


def test_a_target_must_be_constant_within_a_bag(read, save):
    with pytest.raises(InputError, match=r"row 4, column 'y' \(bag 'a'\).*--aggregate mean"):
        read(save("bag,x,y\na,1,5\nb,1,6\na,2,7\n"), target="y")


def test_a_bag_takes_its_label_from_the_rows_that_have_one(read, save):
    result = read([{"bag": ["z"], "x": [0]}, save("bag,x,y\na,1,\na,2,cat\nb,3,NA\n")], target="y")
    assert result.field("y") == ["", "cat", ""]
    assert "2 bags" in result.warnings


def test_weights_may_be_zero_but_not_negative_or_missing(read, save):
    assert read(save("bag,x,w\na,1,0\na,2,3\n"), weight="w").bags.weights.tolist() == [0, 3]
    with pytest.raises(InputError, match=r"row 3, column 'w' \(bag 'b'\).*negative"):
        read(save("bag,x,w\na,1,1\nb,2,-1\n"), weight="w")
    with pytest.raises(InputError, match="never imputed"):
        read(save("bag,x,w\na,1,1\nb,2,\n"), weight="w", missing="impute")


@pytest.mark.parametrize(
    "spelling", ["", "NA", "n/a", "#N/A", "NaN", "NULL", "None", "?", "-", " . "]
)
def test_missing_numbers_are_refused_dropped_or_imputed(read, save, spelling):
    path = save(f"bag,x,kind\na,1,u\na,{spelling},u\nb,{spelling},NA\nc,3,\n")
    with pytest.raises(InputError, match=r"row 3, column 'x' \(bag 'a'\).*2 missing values"):
        read(path)
    dropped = read(path, missing="drop")
    assert dropped.rows == [("a", 1, "u"), ("c", 3, "")]
    assert dropped.counts["dropped_rows"] == 2
    assert "no row is left of 1 bag: 'b'" in dropped.warnings
    imputed = read(path, missing="impute")
    np.testing.assert_array_equal(imputed.bags.points[:, 0], [1, np.nan, np.nan, 3])
    assert (imputed.counts["imputed_values"], imputed.text("kind")) == (2, ["u", "u", "", ""])


def test_any_column_can_be_kept_as_text(read):
    result = read({"bag": ["a", "a"], "male": [-0.5, 1.0]}, keep=["Male"])
    assert (result.text("Male"), result.schema.numeric) == (["-0.5", "1"], ("male",))


def test_the_fast_path_copies_nothing_and_agrees_with_a_scan(read):
    bags = Bags.from_frame(random_frame(0).assign(weight=1.5), weight="w", ignore="site")
    direct = read(bags)
    assert np.shares_memory(direct.bags.points, bags.points)
    scanned = read([bags[:5], bags[5:]])
    assert (direct.rows, digests_by_bag(direct)) == (scanned.rows, digests_by_bag(scanned))
    with pytest.raises(InputError, match="is repeated"):
        read(bags[[0, 0]])


def test_unnamed_bags_need_the_right_dimension(read):
    schema = read(Bags.from_arrays([np.ones((2, 3))])).schema
    assert schema.numeric == ("x1", "x2", "x3")
    with pytest.raises(InputError, match="4 columns per point, and the earlier data has 3"):
        read(Bags.from_arrays([np.ones((2, 4))]), schema)
