"""A large study stores its embeddings in float32, but only where that loses nothing of note."""

from pathlib import Path

import numpy as np
import pytest
import zarr
from scipy.spatial.distance import pdist

from distreg_dask import Bags, SlicedWasserstein, Study
from distreg_dask.pipeline.embed import bags as stage
from tests.examples import long_table

LEVELS = np.arange(1, 80, 2) / 80


@pytest.mark.parametrize(("offset", "dtype"), [(0.0, "float32"), (1e7, "float64")])
def test_bags_far_from_the_origin_keep_their_distances(tmp_path, monkeypatch, offset, dtype):
    monkeypatch.setattr(stage, "SMALL_STUDY", 10)
    rng = np.random.default_rng(0)
    points = rng.normal(rng.normal(size=(30, 1)), 1, (30, 40))
    study = Study(tmp_path / "study", workers=0)
    study.add(long_table(Bags.from_arrays(points + offset), y=points.mean(axis=1)), target="y")
    embedding = SlicedWasserstein(directions=[[1.0]], levels=LEVELS)
    study.fit(embedding, standardize=False, kernel="gaussian", length_scale=2.0, ridge=1e-3)

    wasserstein = pdist(np.sort(points, axis=1)) / np.sqrt(40)
    np.testing.assert_allclose(pdist(study.embeddings().compute()), wasserstein, rtol=1e-4)
    stored = Path(study.location).glob("embeddings/*/*/values")
    assert {zarr.open_array(path).dtype.name for path in stored} == {dtype}
