import h5py
import numpy as np
import pytest
import scipy.sparse
import zarr

from distreg_dask.errors import InputError
from distreg_dask.readers import limits

POINTS = np.arange(1, 13, dtype=np.float32).reshape(6, 2)
RAGGED = {"points": POINTS, "offsets": np.array([0, 2, 6])}


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr(limits, "batch_rows", lambda columns: 4)


@pytest.fixture(params=["zarr 2", "zarr 3", "npz"])
def group(request, tmp_path):
    def group(arrays):
        if request.param == "npz":
            np.savez_compressed(tmp_path / "bags.npz", **arrays)
            return tmp_path / "bags.npz"
        root = zarr.open_group(tmp_path / "bags", mode="w", zarr_format=int(request.param[-1]))
        for name, values in arrays.items():
            dtype = str if values.dtype.kind == "U" else values.dtype
            root.create_array(name, shape=values.shape, dtype=dtype)[:] = values
        return tmp_path / "bags"

    return group


def test_a_ragged_group(read, group):
    extra = {"ids": np.array(["007", "b"]), "weights": np.arange(6), "targets/y": np.array([1, 2])}
    result = read(group(RAGGED | extra))
    assert result.bags.points.dtype == np.float32
    np.testing.assert_array_equal(result.bags.points, POINTS)
    assert result.bags.ids.tolist() == ["007", "b"]
    assert (result.parts.masses.tolist(), result.field("y")) == ([1, 14], [1, 2])


def test_ids_per_point_or_under_the_bag_columns_name(read, group):
    per_point = read(group({"points": POINTS, "ids": np.array([5, 7, 5, 7, 5, 7])}))
    assert (per_point.bags.ids.tolist(), per_point.bags.sizes.tolist()) == (["5", "7"], [3, 3])
    named = read(group(RAGGED | {"donor": np.array(["u", "v"])}), bag="donor")
    assert named.bags.ids.tolist() == ["u", "v"]


def test_a_stack_with_arrays_under_other_names(read, group):
    arrays = {"X": POINTS.reshape(2, 3, 2), "w": np.ones((2, 3)), "label": np.array(["u", "v"])}
    result = read(group(arrays), points="X", weight="w", target="label")
    np.testing.assert_array_equal(result.bags[1], POINTS[3:])
    assert (result.bags.ids.tolist(), result.field("label")) == (["0", "1"], ["u", "v"])
    assert read(group(arrays), result.schema).rows == result.rows


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"offsets": np.array([0, 2, 5])}, "offsets must be"),
        ({"offsets": np.array([0, 4, 2, 6], np.uint8)}, "offsets must be"),
        ({"offsets": np.array([0, 2, 2, 6])}, "bag '1' is empty"),
        ({"ids": np.array(["a", "a"])}, "'a' is repeated"),
        ({"ids": np.array(["a"])}, "2 bags but 1 id"),
        ({"weights": np.ones(5)}, r"shape \(5,\), but there are 6 points"),
        ({"targets/y": np.ones(3)}, "there are 2 bags"),
        ({"points": np.where(POINTS == 8, np.nan, POINTS)}, r"row 3, column 'x2' \(bag '1'\)"),
    ],
)
def test_a_faulty_group_is_refused(read, group, change, message):
    with pytest.raises(InputError, match=message):
        read(group(RAGGED | change))


def test_a_lost_chunk_gets_a_warning_or_an_error(read, tmp_path):
    path = tmp_path / "stack.zarr"
    zarr.create_array(path, data=POINTS.reshape(3, 2, 2), chunks=(1, 2, 2))
    assert not read(path).notes
    (path / "c/1/0/0").unlink()
    assert "lacks 1 chunk" in read(path).warnings
    (path / "c/2/0/0").unlink()
    with pytest.raises(InputError, match="lacks 2 of its 3 chunks"):
        read(path)


def test_bags_without_ids_from_two_files_are_not_merged(read, tmp_path):
    for name in "ab":
        np.save(tmp_path / name, POINTS.reshape(2, 3, 2))
    with pytest.raises(InputError, match="would both be bag '0'"):
        read(tmp_path)


def test_npy_files_are_a_bag_each_in_any_layout(read, tmp_path):
    np.save(tmp_path / "a", POINTS)
    np.save(tmp_path / "b", np.asfortranarray(POINTS).astype(">f8"))
    result = read(tmp_path)
    assert result.bags.ids.tolist() == ["a", "b"]
    np.testing.assert_array_equal(result.bags.points, np.vstack([POINTS, POINTS]))


@pytest.mark.parametrize("names", ["a b", "s1/a s2/a", "bags/a bags/b", "bag counts"])
def test_an_archive_with_an_array_per_bag(read, tmp_path, names):
    first, second = names.split()
    np.savez(tmp_path / "bags.npz", **{first: POINTS[:1], second: POINTS[1:2]})
    assert read(tmp_path / "bags.npz").rows == [(first, 1, 2), (second, 3, 4)]


def test_an_array_beside_the_group_of_bags_is_no_bag(read, group):
    arrays = {"bags/a": POINTS[0], "bags/b": POINTS[1], "grid": POINTS[2]}
    assert read(group(arrays)).bags.ids.tolist() == ["a", "b"]


def test_an_id_per_point_outranks_an_array_that_is_named_like_counts(read, group):
    arrays = {"points": POINTS, "ids": np.array([*"ababab"]), "sizes": np.array([3, 3])}
    assert read(group(arrays)).bags.ids.tolist() == ["a", "b"]


def test_archives_of_one_bag_each_are_never_merged(read, tmp_path):
    for bag, point in zip("ab", POINTS, strict=False):
        np.savez(tmp_path / f"{bag}-unnamed", point[None])
        np.savez(tmp_path / f"{bag}-x", X=point[None])
    assert read(tmp_path / "*-unnamed.npz").rows == [("a-unnamed", 1, 2), ("b-unnamed", 3, 4)]
    with pytest.raises(InputError, match=r"both be bag 'X'.*--bag-from file"):
        read(tmp_path / "*-x.npz")
    assert read(tmp_path / "*-x.npz", bag_from="file").rows == [("a-x", 1, 2), ("b-x", 3, 4)]


def test_an_archive_that_exceeds_the_expansion_limit_is_refused(read, tmp_path):
    np.savez_compressed(tmp_path / "bags.npz", points=np.zeros((2, 2**20, 1)))
    with pytest.raises(InputError, match="unpacks to more than"):
        read(tmp_path / "bags.npz")


def test_a_structured_array_is_a_table(read, tmp_path):
    np.save(tmp_path / "t", np.array([("a", 1.5), ("b", 2)], [("bag", "U1"), ("x", "f8")]))
    assert read(tmp_path / "t.npy").rows == [("a", 1.5), ("b", 2)]


def test_nothing_is_unpickled(read, tmp_path):
    np.save(tmp_path / "a", np.array([POINTS, POINTS[:1]], object))
    with pytest.raises(InputError, match="pickled"):
        read(tmp_path / "a.npy")


def test_arrays_match_named_columns_by_position(read, tmp_path):
    schema = read({"bag": ["a"], "u": [0], "v": [0]}).schema
    np.save(tmp_path / "b", POINTS[:1])
    assert read(tmp_path / "b.npy", schema).rows == [("b", 1, 2)]
    np.save(tmp_path / "b", np.ones((1, 3)))
    with pytest.raises(InputError, match="3 columns per point, and the earlier data has 2"):
        read(tmp_path / "b.npy", schema)


def write_anndata(root, layout):
    """Six cells in AnnData's on-disk layout."""

    def put(name, values):
        values = np.asarray(values)
        if isinstance(root, h5py.File):
            root[name] = values.astype(object) if values.dtype.kind == "U" else values
        else:
            dtype = str if values.dtype.kind == "U" else values.dtype
            root.create_array(name, shape=values.shape, dtype=dtype)[:] = values

    if layout == "dense":
        put("X", POINTS)
    else:
        matrix = getattr(scipy.sparse, layout)(POINTS)
        for part in ("data", "indices", "indptr"):
            put(f"X/{part}", getattr(matrix, part))
        root["X"].attrs.update({"encoding-type": layout, "shape": [6, 2]})
    put("obsm/X_pca", -POINTS[:, :1])
    put("var/_index", ["CD4", "CD4"])
    put("obs/_index", list("uvwxyz"))
    put("obs/donor/codes", np.int8([1, 0, 1, 0, 1, 0]))
    put("obs/donor/categories", ["p1", "p2"])
    put("obs/age/values", [30, 0, 30, 0, 30, 0])
    put("obs/age/mask", [False, True] * 3)
    put("obs/batch", list("aabbcc"))
    root["var"].attrs["_index"] = "_index"
    root["obs"].attrs.update({"_index": "_index", "column-order": ["donor", "age", "batch"]})
    root.attrs["encoding-type"] = "anndata"


@pytest.mark.parametrize("layout", ["dense", "csr_matrix", "csc_matrix"])
@pytest.mark.parametrize("name", ["cells.h5ad", "cells.zarr"])
def test_anndata(read, tmp_path, name, layout):
    path = tmp_path / name
    if path.suffix == ".zarr":
        write_anndata(zarr.open_group(path, zarr_format=2), layout)
    else:
        with h5py.File(path, "w") as root:
            write_anndata(root, layout)
    result = read(path, bag="donor", target="age")
    assert (result.schema.features, result.schema.extras) == (("CD4", "CD4-1"), ("batch",))
    assert result.bags.ids.tolist() == ["p2", "p1"]
    np.testing.assert_array_equal(result.bags[1], POINTS[1::2])
    np.testing.assert_array_equal(result.field("age"), [30, np.nan])
    reduced = read(path, bag="donor", obsm="X_pca")
    assert read(path, reduced.schema).rows[:2] == [("p2", -1), ("p2", -5)]
