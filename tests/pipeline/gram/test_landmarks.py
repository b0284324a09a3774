import numpy as np
import pytest

from distreg_dask import DistributionRegressor, SlicedWasserstein, Study
from distreg_dask.artifacts import catalogs, embeddings, keys, models, shards
from distreg_dask.pipeline.gram.plan import landmark_count
from distreg_dask.settings import RegressionSettings
from distreg_storage import ZarrStore
from tests.examples import gaussian_bags, kernel_matrix, long_table, relative_error

BAGS, Y = gaussian_bags(520)
SLICED = SlicedWasserstein(n_directions=6, n_quantiles=6)
FIXED = {"kernel": "laplace", "length_scale": 2.0, "ridge": 1e-4, "block_size": 48}


def filled(folder, count=500, **compute):
    study = Study(folder / "study", **compute)
    study.add(long_table(BAGS[:count], y=Y[:count]), target="y")
    return study


def nystrom(study):
    """Least squares on the model's landmarks, by a dense solve."""
    store = ZarrStore.at(study.location)
    bags, vectors = catalogs.load(store), study.embeddings().compute()
    labels, chosen = bags.fields["y"], np.isin(bags.bag_keys, models.load(store).bag_keys)
    cross = kernel_matrix("laplace", 2, vectors, vectors[chosen])
    normal = cross.T @ cross + len(labels) * 1e-4 * cross[chosen]
    return labels.mean() + cross @ np.linalg.solve(normal, cross.T @ (labels - labels.mean()))


@pytest.mark.parametrize(
    ("gram", "precision"), [("memory", "float64"), ("disk", "float32"), ("recompute", "float32")]
)
def test_landmarks_match_a_dense_nystrom_solve(gram, precision, tmp_path, client):
    study = filled(tmp_path, client=client)
    result = study.fit(SLICED, landmarks=70, gram=gram, precision=precision, **FIXED)
    assert (result.n_bags, result.settings["landmarks"], result.computed["tiles"]) == (
        500,
        70,
        2 * 9,
    )
    assert relative_error(study.predict()["y"], nystrom(study), Y) < 1e-3


@pytest.mark.parametrize(("gram", "precision"), [("disk", "float64"), ("recompute", "float32")])
def test_landmarks_serve_l1_distances_too(gram, precision, tmp_path):
    study = filled(tmp_path)
    study.fit("marginal", landmarks=70, gram=gram, precision=precision, **FIXED)
    assert relative_error(study.predict()["y"], nystrom(study), Y) < 1e-3


def test_labels_that_are_sent_in_several_rounds_give_the_same_answer(tmp_path, monkeypatch):
    monkeypatch.setattr("distreg_dask.pipeline.gram.landmarks._ROUND_BYTES", 2500)
    study = filled(tmp_path)
    study.fit(SLICED, landmarks=70, **FIXED)
    assert relative_error(study.predict()["y"], nystrom(study), Y) < 1e-3


def test_tiny_bags_share_large_tasks_and_are_stored_in_small_pieces(tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "TASK_BAGS", 16)
    study = filled(tmp_path)
    store = ZarrStore.at(study.location)
    catalog, rows = catalogs.load(store), np.arange(500)
    assert [len(shards.select(catalog, rows, bounded=b)) < 32 for b in (True, False)] == [0, 1]
    assert study.fit(SLICED, landmarks=70, **FIXED).computed["bags_embedded"] == 500
    assert relative_error(study.predict()["y"], nystrom(study), Y) < 1e-3
    (folder,) = store.children("embeddings")
    pieces = [key for key in store.children(folder) if not keys.is_preferred(key)]
    assert max(len(embeddings.bag_keys_in(store, key)) for key in pieces) == 16


def test_the_run_and_the_model_say_that_the_answer_is_approximate(tmp_path):
    study = filled(tmp_path)
    assert not study.fit(SLICED, **FIXED).solver["approximate"]
    assert "approximate" in study.fit(SLICED, landmarks=70, **FIXED).notes[0]
    assert [entry["settings"]["solver"] for entry in study.status().models] == [
        "exact",
        "landmarks",
    ]
    study.export(tmp_path / "models.zip")
    loaded = DistributionRegressor.load(tmp_path / "models.zip")
    assert loaded.solver_["approximate"]
    np.testing.assert_allclose(loaded.predict(BAGS[:500]), study.predict()["y"], atol=1e-6)


def test_with_every_bag_a_landmark_the_answer_is_exact(tmp_path):
    study = filled(tmp_path, 100)
    study.fit(SLICED, **FIXED)
    study.fit(SLICED, solver="landmarks", **FIXED)
    assert relative_error(study.predict()["y"], study.predict(model=1)["y"], Y) < 1e-6


def test_new_and_removed_bags_cost_only_their_tiles(tmp_path):
    study = filled(tmp_path)
    study.fit(SLICED, landmarks=70, **FIXED)
    study.add(long_table(BAGS[500:], y=Y[500:]))
    study.remove(BAGS.ids[:30])
    study.gc()
    result = study.fit(SLICED, landmarks=70, **FIXED)
    assert (result.computed["bags_embedded"], result.computed["tiles"]) == (20, 2)
    assert result.settings["landmarks"] < 70
    assert relative_error(study.predict()["y"], nystrom(study), Y) < 1e-3


def test_landmarks_are_drawn_again_once_many_are_gone(tmp_path):
    study = filled(tmp_path)
    study.fit(SLICED, landmarks=70, **FIXED)
    study.remove(BAGS.ids[:300])
    assert study.fit(SLICED, landmarks=70, **FIXED).settings["landmarks"] == 70
    assert relative_error(study.predict()["y"], nystrom(study), Y) < 1e-3


def test_auto_turns_to_landmarks_only_for_large_studies():
    assert landmark_count(RegressionSettings(), 100_000) == 0
    assert landmark_count(RegressionSettings(), 1_000_000) == 4096
    assert landmark_count(RegressionSettings(solver="exact"), 1_000_000) == 0
