"""AnnData goes in as an object or a file, and its influences go back into its obs."""

import anndata
import numpy as np
import pandas as pd
import pytest
import scipy.sparse

from distreg_dask import Bags, DistributionClassifier, InputError, Study
from tests.commands import distreg, refusal
from tests.examples import gaussian_bags, long_table

BAGS, Y = gaussian_bags(16, dim=3)
TABLE = long_table(BAGS, disease=np.where(np.median(Y) < Y, "ill/worse", "well"))
TABLE = TABLE.rename(columns={"bag": "donor"}).sample(frac=1, random_state=0)
GENES, NAMES = ["x1", "x2", "x3"], ["disease_influence_ill/worse", "disease_influence_well"]
FIXED = {"n_directions": 4, "n_quantiles": 4, "kernel": "laplace", "length_scale": 2, "ridge": 1e-3}

pytestmark = pytest.mark.filterwarnings(
    "ignore::anndata.ImplicitModificationWarning", "ignore::pandas.errors.Pandas4Warning"
)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pd.option_context("future.infer_string", False):  # anndata 0.12 cannot write Arrow text.
        yield


def cells(form=np.asarray):
    """Return cells whose layer and embedding hold the table's values, and whose X is scaled."""
    obs = pd.DataFrame({name: TABLE[name].tolist() for name in ("donor", "disease")})
    obs.index = [f"cell {row}" for row in TABLE.index]
    values = TABLE[GENES].to_numpy()
    var, layers = pd.DataFrame(index=GENES), {"counts": form(values)}
    return anndata.AnnData(form(100 * values), obs, var, layers=layers, obsm={"X_pca": values})


def fitted(data, name="study", **options):
    study = Study(name, workers=0)
    study.add(data, bag="donor", target="disease", **options)
    study.fit("sliced", **FIXED)
    return study


@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_matrix, scipy.sparse.csc_matrix])
def test_an_object_a_view_and_a_file_give_the_bags_of_the_table(form):
    adata, expected = cells(form), Bags.from_frame(TABLE, bag="donor", ignore="disease")
    adata.write_h5ad("cells.h5ad")
    backed = anndata.read_h5ad("cells.h5ad", backed="r")
    for data in (adata, adata[np.arange(len(adata))], backed, "cells.h5ad"):
        for options, factor in (({}, 100), ({"layer": "counts"}, 1), ({"obsm": "X_pca"}, 1)):
            bags = Bags.from_anndata(data, bag="donor", **options)
            assert bags.ids.tolist() == expected.ids.tolist()
            assert np.array_equal(bags.points, factor * expected.points)
    assert Bags.from_anndata(adata, bag="donor").columns == tuple(GENES)
    backed.file.close()


def test_a_study_and_its_model_file_remember_the_layer():
    study, reference = fitted(cells(), layer="counts"), fitted(TABLE, "reference")
    expected = reference.predict(TABLE)
    cells().write_h5ad("cells.h5ad")
    assert study.add("cells.h5ad").unchanged == 16
    study.export("model.zip")
    model = DistributionClassifier.load("model.zip")
    for data in (cells(), "cells.h5ad", ["cells.h5ad"]):
        assert model.predict_proba(data)[:, 1] == pytest.approx(expected.disease_p_well)
    pd.testing.assert_frame_equal(model.predict_table("cells.h5ad"), expected)
    by_bag = reference.explain(TABLE).groupby("donor", sort=False)[NAMES]
    for found, (_, own) in zip(model.explain("cells.h5ad"), by_bag, strict=True):
        assert found == pytest.approx(own.to_numpy())


def test_influences_go_into_obs_with_gaps_for_the_cells_left_out():
    study, adata = fitted(cells(), layer="counts"), cells()
    found = study.explain(adata, obs=True, where="x1 < 1")
    expected = fitted(TABLE, "reference").explain(TABLE, where="x1 < 1")
    assert found.cell.tolist() == found.index.tolist() == [f"cell {row}" for row in expected.index]
    assert adata.obs[NAMES].dropna().to_numpy() == pytest.approx(expected[NAMES].to_numpy())
    assert adata.obs[NAMES[0]].isna().tolist() == (TABLE.x1 >= 1).tolist()
    with pytest.raises(InputError, match="AnnData in memory"):
        study.explain(TABLE, obs=True)


def test_a_new_file_is_the_old_one_with_influences(monkeypatch):
    monkeypatch.setattr("distreg_dask.pipeline.explain.rows._TABLE_NUMBERS", 200)
    (adata := cells(scipy.sparse.csr_matrix)).write_h5ad("cells.h5ad")
    distreg("add study cells.h5ad --bag donor --target disease --layer counts")
    Study("study").fit("sliced", **FIXED)
    distreg("explain study cells.h5ad --where 'x1 < 1' -o first.h5ad")
    Study("study").explain(adata, obs=True, where="x1 < 1")
    written = anndata.read_h5ad("first.h5ad")
    pd.testing.assert_frame_equal(
        written.obs, adata.obs.rename(columns=lambda n: n.replace("/", "_"))
    )
    assert (written.X != adata.X).nnz == 0
    distreg("explain study first.h5ad -o second.h5ad")
    again = anndata.read_h5ad("second.h5ad").obs
    assert list(again) == list(written.obs)
    assert again.notna().all(axis=None)
    assert "another name" in refusal("explain study cells.h5ad -o cells.h5ad")


def test_cells_of_several_files_are_named():
    study, adata = fitted(cells()), cells()
    adata[:100].copy().write_h5ad("a.h5ad")
    adata[100:].copy().write_h5ad("b.h5ad")
    found = study.explain("a.h5ad", "b.h5ad")
    assert found.cell.tolist() == adata.obs_names.tolist()
    assert found.groupby("file").row.max().to_dict() == {"a.h5ad": 99, "b.h5ad": len(adata) - 101}


def test_refusals():
    with pytest.raises(InputError, match=r"no layer 'count'.*'counts'"):
        Bags.from_anndata(cells(), bag="donor", layer="count")
    with pytest.raises(InputError, match="both say where the points"):
        Bags.from_anndata(cells(), bag="donor", layer="counts", obsm="X_pca")
    with pytest.raises(InputError, match=r"Bags\.from_anndata"):
        DistributionClassifier().fit(cells(), Y > 1)


def test_an_estimator_reads_files_as_its_bags_were_read():
    (adata := cells()).write_h5ad("cells.h5ad")
    options = {"bag": "donor", "layer": "counts", "transform": "x1=arcsinh:0.1", "min_points": 12}
    with pytest.warns(match="fewer than 12 points"):
        bags = Bags.from_anndata(adata, **options)
    labels = TABLE.groupby("donor").disease.first()[bags.ids]
    DistributionClassifier("sliced").fit(bags[::-1], labels[::-1]).save("model.zip")
    model = DistributionClassifier.load("model.zip")
    every = Bags.from_anndata(adata, **options | {"min_points": None})
    for data in (adata, "cells.h5ad"):
        assert model.predict_proba(data) == pytest.approx(model.predict_proba(every))
    with pytest.raises(InputError, match="given twice"):
        model.predict(["cells.h5ad"] * 2)
    with pytest.raises(InputError, match="one kind at a time"):
        model.predict_table(adata, bags)
