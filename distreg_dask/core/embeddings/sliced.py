"""The sliced Wasserstein embedding."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from numpy.typing import ArrayLike

from distreg_dask.core.arrays import Array
from distreg_dask.core.bags import BagArray
from distreg_dask.core.embeddings.base import BaseEmbedding
from distreg_dask.core.embeddings.directions import draw_directions
from distreg_dask.core.embeddings.protocol import Sample, State
from distreg_dask.core.embeddings.quantiles import centred_quantiles
from distreg_dask.core.jit import compiled
from distreg_dask.core.simd.ragged import bag_means, ragged


@dataclass(eq=False)
class SlicedWasserstein(BaseEmbedding):
    """The quantile functions of L projections, each averaged over Q equal cells of [0, 1].

    Squared distance is a lower bound on SW₂² along those directions. It tightens as Q grows,
    and is exact for unweighted bags whose sizes divide Q.

    Parameters
    ----------
    n_directions : int
        L, the number of directions to draw.
    n_quantiles : int
        Q, the number of cells.
    directions : (L, d) array, optional
        Used instead of drawn ones, as given: they are not normalised.
    levels : (Q,) increasing array in [0, 1], optional
        Take the quantiles at these levels instead of cell averages. A quantile is the least
        projection at which the bag's cumulative weight reaches the level.
    """

    name: ClassVar[str] = "sliced"

    n_directions: int = 64
    n_quantiles: int = 32
    directions: ArrayLike | None = None
    levels: ArrayLike | None = None

    def fit(self, sample: Sample, rng: np.random.Generator) -> State:
        """Check the settings, and draw the directions."""
        dim = len(sample.mean)
        if self.directions is None:
            directions = draw_directions(self._count("n_directions"), dim, rng)
        else:
            directions = self._rows("directions", dim)
        if self.levels is None:
            return {"directions": directions, "n_quantiles": np.array(self._count("n_quantiles"))}
        levels = self._numbers("levels")
        if levels.ndim != 1 or levels[0] < 0 or levels[-1] > 1 or (np.diff(levels) < 0).any():
            fix = "Give a list such as [0.1, 0.5, 0.9]."
            raise self._refusal("levels", "increasing numbers from 0 to 1", fix)
        return {"directions": directions, "n_quantiles": np.array(len(levels)), "levels": levels}

    def transform(self, bags: BagArray, state: State) -> Array:
        """The (n, L·Q) quantiles, direction by direction, scaled by 1/√(LQ)."""
        directions, n_quantiles = state["directions"], state["n_quantiles"].item()
        checked = ragged(bags, directions.shape[1])
        means = bag_means(checked)
        levels = state.get("levels", np.empty(0))
        quantiles = centred_quantiles(checked, means, directions, n_quantiles, levels)
        _restore_means(quantiles, means, directions)
        return quantiles.reshape(len(bags), len(directions) * n_quantiles)


@compiled
def _restore_means(quantiles: Array, means: Array, directions: Array) -> None:
    n_bags, n_directions, n_quantiles = quantiles.shape
    scale = 1 / np.sqrt(n_directions * n_quantiles)
    for bag in range(n_bags):
        for direction in range(n_directions):
            mean = 0.0
            for k in range(means.shape[1]):
                mean += means[bag, k] * directions[direction, k]
            for q in range(n_quantiles):
                quantiles[bag, direction, q] = scale * (quantiles[bag, direction, q] + mean)
