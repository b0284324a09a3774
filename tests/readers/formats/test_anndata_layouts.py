"""AnnData as each release of anndata wrote it. That library is the oracle."""

import anndata
import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import zarr

from distreg_dask.errors import InputError
from distreg_dask.readers import limits

pytestmark = pytest.mark.filterwarnings("ignore")
POINTS = np.arange(1, 13, dtype=np.float32).reshape(6, 2)
DONORS, CODES = ["10", "2", "0"], np.int8([2, 2, 0, 0, 1, 1])
STATES = ["well", "ill"]


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr(limits, "batch_rows", lambda columns: 4)


@pytest.fixture(autouse=True)
def texts_as_objects():
    with pd.option_context("future.infer_string", False):
        yield


def save(adata, path):
    adata.write_zarr(path) if path.suffix == ".zarr" else adata.write_h5ad(path)
    return path


def cells(bag="a", **obsm):
    obs = pd.DataFrame({"bag": [bag] * 6}, list("uvwxyz"))
    frames = {key: pd.DataFrame(value).set_axis(obs.index) for key, value in obsm.items()}
    return anndata.AnnData(scipy.sparse.csr_matrix(POINTS), obs, obsm=frames)


def write_as_release_07(path):
    is_zarr = path.suffix == ".zarr"
    root = zarr.open_group(path, zarr_format=2) if is_zarr else h5py.File(path, "w")

    def put(name, values):
        values = np.asarray(values)
        is_text = values.dtype.kind == "U"
        if is_zarr:
            dtype = str if is_text else values.dtype
            root.create_array(name, shape=values.shape, dtype=dtype)[:] = values
        else:
            root[name] = values.astype(object) if is_text else values
        return root[name]

    put("X", POINTS)
    put("var/_index", ["CD4", "CD8"])
    put("obs/_index", list("uvwxyz"))
    for name, codes, levels in [("donor", CODES, DONORS), ("state", CODES - 1, STATES)]:
        categories = put(f"obs/__categories/{name}", levels)
        categories.attrs["ordered"] = name == "state"
        link = f"__categories/{name}" if is_zarr else categories.ref
        put(f"obs/{name}", codes).attrs["categories"] = link
    for name, order in [("obs", ["donor", "state"]), ("var", [])]:
        encoding = {"encoding-type": "dataframe", "encoding-version": "0.1.0"}
        root[name].attrs.update({"_index": "_index", "column-order": order, **encoding})
    if not is_zarr:
        root.close()


def write_as_release_06(path):
    with h5py.File(path, "w") as root:
        matrix = scipy.sparse.csr_matrix(POINTS)
        for part in ("data", "indices", "indptr"):
            root[f"X/{part}"] = getattr(matrix, part)
        root["X"].attrs.update({"h5sparse_format": "csr", "h5sparse_shape": (6, 2)})
        columns = [np.array(list("uvwxyz"), "S"), CODES, CODES - 1]
        root["obs"] = np.rec.fromarrays(columns, names="index,donor,state")
        root["var"] = np.rec.fromarrays([np.array(["CD4", "CD8"], "S")], names="index")
        root["obsm"] = np.array([(-row,) for row in POINTS], [("X_pca", "f4", (2,))])
        root["uns/donor_categories"] = np.array(DONORS, "S")
        root["uns/state_categories"] = np.array(STATES, "S")


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("a.h5ad", write_as_release_07),
        ("a.zarr", write_as_release_07),
        ("a.h5ad", write_as_release_06),
    ],
)
def test_older_layouts_give_labels_and_not_codes(read, tmp_path, name, write):
    write(path := tmp_path / name)
    adata = anndata.read_zarr(path) if name == "a.zarr" else anndata.read_h5ad(path)
    result, expected = (read(source, bag="donor", target="state") for source in (path, adata))
    assert result.bags.ids.tolist() == ["0", "10", "2"]
    assert (result.rows, result.schema) == (expected.rows, expected.schema)
    assert result.field("state") == expected.field("state")
    assert result.field("state")[::2] == ["ill", "well"]


def test_obsm_as_an_array_of_records(read, tmp_path):
    write_as_release_06(tmp_path / "a.h5ad")
    result = read(tmp_path / "a.h5ad", bag="donor", obsm="X_pca")
    np.testing.assert_array_equal(result.bags.points, -POINTS)


@pytest.mark.parametrize(
    ("element", "encoding", "version"),
    [
        ("X", "coo_matrix", "0.1.0"),
        ("X", "csr_matrix", "0.9.0"),
        ("obs", "dataframe", "0.3.0"),
        ("obs/bag", "run-length", "0.1.0"),
        ("obs/bag", "categorical", "0.3.0"),
    ],
)
def test_an_unknown_encoding_is_refused_by_name(read, tmp_path, element, encoding, version):
    with h5py.File(save(cells(), tmp_path / "a.h5ad"), "a") as root:
        root[element].attrs.update({"encoding-type": encoding, "encoding-version": version})
    with pytest.raises(InputError, match=f"'{element}' has .* '{encoding} {version}'"):
        read(tmp_path / "a.h5ad")


def test_a_matrix_that_has_not_a_row_per_cell_is_refused(read, tmp_path):
    with h5py.File(save(cells(), tmp_path / "a.h5ad"), "a") as root:
        root["obsm/short"] = POINTS[:4]
    with pytest.raises(InputError, match=r"shape \(4, 2\), and obs has 6 cells"):
        read(tmp_path / "a.h5ad", obsm="short")


@pytest.mark.parametrize("form", [".h5ad", ".zarr", "memory"])
def test_the_columns_of_a_frame_in_obsm_are_matched_by_name(read, tmp_path, form):
    u, v, kind = POINTS[:, 0], pd.array(POINTS[:, 1], "Int64"), pd.Categorical(list("pqpqpq"))
    sources = [
        cells("a", protein={"u": u, "v": v, "kind": kind}),
        cells("b", protein={"kind": kind, "v": v, "u": u}),
    ]
    if form != "memory":
        sources = [save(each, tmp_path / f"{n}{form}") for n, each in enumerate(sources)]
    result = read(sources, obsm="protein")
    assert result.schema.features == ("u", "v", "kind")
    assert result.rows == [(bag, *row) for bag in "ab" for row in zip(u, v, kind, strict=True)]


def test_a_study_or_option_that_numbers_the_columns_of_a_frame_goes_by_position(read, tmp_path):
    plain = cells()
    plain.obsm["protein"] = POINTS
    numbered = read(plain, obsm="protein")
    path = save(cells(protein={"u": POINTS[:, 0], "v": POINTS[:, 1]}), tmp_path / "a.h5ad")
    for result in (read(path, numbered.schema), read(path, obsm="protein", features="protein_*")):
        assert (result.schema.features, result.rows) == (("protein_1", "protein_2"), numbered.rows)
        assert "taken by their positions" in result.warnings


@pytest.mark.parametrize("array", ["X/indptr", "X/data", "obs/bag/codes"])
def test_a_chunk_over_the_limit_is_refused_before_it_is_read(read, tmp_path, array):
    path = save(cells(), tmp_path / "a.zarr")
    old = zarr.open_array(path / array)
    like = {"shape": old.shape, "dtype": old.dtype, "zarr_format": old.metadata.zarr_format}
    zarr.create_array(path / array, chunks=(2**40,), overwrite=True, **like)
    with pytest.raises(InputError, match=f"a.zarr: a chunk of '{array}' .* limit"):
        read(path)


def test_repeated_genes_are_named_as_anndata_names_them(read):
    genes = pd.DataFrame(index=["a", "a", "a-1", "a"])
    cells = anndata.AnnData(np.eye(4), pd.DataFrame({"bag": "p"}, index=[*"wxyz"]), genes)
    features = read(cells).schema.features
    cells.var_names_make_unique()
    assert features == tuple(cells.var_names)
