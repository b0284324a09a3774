import numpy as np
import pytest
from scipy.spatial.distance import cdist


@pytest.fixture
def distances_and_norms():
    """Turn vectors for each view into the squared distances and norms that the search takes."""

    def compute(views):
        distances = {name: cdist(view, view, "sqeuclidean") for name, view in views.items()}
        return distances, {name: np.sum(view**2, axis=1) for name, view in views.items()}

    return compute


@pytest.fixture
def rng():
    return np.random.default_rng(0)
