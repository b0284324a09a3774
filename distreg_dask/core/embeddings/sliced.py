"""The sliced Wasserstein embeddings, for the distances W₂ and W₁."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from numpy.typing import ArrayLike

from distreg_dask.core.arrays import Array, row_by_row
from distreg_dask.core.bags import BagArray
from distreg_dask.core.embeddings.base import BaseEmbedding
from distreg_dask.core.embeddings.directions import draw_directions
from distreg_dask.core.embeddings.projections import Projections
from distreg_dask.core.embeddings.protocol import Sample, State
from distreg_dask.core.embeddings.quantiles import centred_quantiles
from distreg_dask.core.hilbert import L1Coordinates
from distreg_dask.core.simd.ragged import as_ragged, bag_means


@dataclass(eq=False)
class _Sliced(BaseEmbedding):
    """A base class for embeddings that keep the quantile functions of a bag's projections."""

    n_directions: int = 64
    n_quantiles: int = 32
    directions: ArrayLike | None = None
    levels: ArrayLike | None = None

    def fit(self, sample: Sample, rng: np.random.Generator) -> State:
        """Check the settings, and draw the directions.

        Parameters
        ----------
        sample : Sample
            A summary of the encoded training points.
        rng : numpy.random.Generator
            The source of all randomness.

        Returns
        -------
        dict of arrays
            The directions, Q, and the levels if they were given.
        """
        dim = len(sample.mean)
        if self.directions is None:
            directions = draw_directions(self._check_count("n_directions"), dim, rng)
        else:
            directions = self._check_rows("directions", dim)
        if self.levels is None:
            return {
                "directions": directions,
                "n_quantiles": np.array(self._check_count("n_quantiles")),
            }
        levels = self._check_array("levels")
        if levels.ndim != 1 or levels[0] < 0 or levels[-1] > 1 or (np.diff(levels) < 0).any():
            fix = "Give a list such as [0.1, 0.5, 0.9]."
            raise self._setting_error("levels", "increasing numbers from 0 to 1", fix)
        return {"directions": directions, "n_quantiles": np.array(len(levels)), "levels": levels}


@dataclass(eq=False)
class SlicedWasserstein(_Sliced):
    """The sliced Wasserstein embedding: the quantile functions of a bag's projections.

    Each bag is projected on L directions, and each projection's quantile function is averaged over
    Q equal cells of [0, 1]. The squared distance between two bags is a lower bound on SW₂² along
    those directions. It tightens as Q grows, and is exact for unweighted bags whose sizes divide Q.

    Parameters
    ----------
    n_directions : int, default 64
        The number L of directions to draw.
    n_quantiles : int, default 32
        The number Q of cells.
    directions : (L, d) array, optional
        Directions to use instead of drawing them. They are not normalised.
    levels : (Q,) increasing array in [0, 1], optional
        Levels at which to take the quantiles, instead of averaging over cells. A quantile is the
        least projection at which the bag's cumulative weight reaches the level.

    Examples
    --------
    Moving a bag along a line by 3 puts it at a distance of 3:

    >>> import numpy as np
    >>> from distreg_dask import BagTransformer, SlicedWasserstein
    >>> transformer = BagTransformer(SlicedWasserstein(), standardize=False)
    >>> first, second = transformer.fit_transform([[0, 1, 5], [3, 4, 8]])
    >>> round(float(np.linalg.norm(first - second)), 4)
    3.0
    """

    name: ClassVar[str] = "sliced"

    def transform(self, bags: BagArray, state: State) -> Array:
        """Embed bags.

        Parameters
        ----------
        bags : Bags
            n bags of encoded points.
        state : dict of arrays
            The result of `fit`.

        Returns
        -------
        (n, L·Q) float64 array
            The Q values of each direction in turn, scaled by 1/√(LQ).
        """
        return _scaled_quantiles(bags, state, power=2)

    def derivative(self, bags: BagArray, state: State, gradient: Array, at: BagArray) -> Array:
        """Differentiate functions of the embedding, as weight moves towards each of some points.

        Parameters
        ----------
        bags, state, gradient, at
            As for `Differentiable.derivative`.

        Returns
        -------
        (P, K) array
        """
        return _quantile_derivative(bags, state, gradient / gradient.shape[2] ** 0.5, at)


@dataclass(eq=False)
class SlicedW1(_Sliced):
    """The embedding whose *squared* distance is the sliced Wasserstein distance SW₁.

    It keeps what `SlicedWasserstein` keeps, and compares bags by the L¹ distance between those
    values. With the Gaussian outer kernel that gives exp(−SW₁ / length_scale²), the kernel of
    Meunier, Pontil and Ciliberto (2022).

    Parameters
    ----------
    n_directions, n_quantiles, directions, levels
        As for `SlicedWasserstein`.

    Examples
    --------
    >>> import numpy as np
    >>> from distreg_dask import DistributionRegressor, SlicedW1
    >>> spreads = np.linspace(0.5, 2, 40)
    >>> bags = [np.random.default_rng(i).normal(0, s, (100, 2)) for i, s in enumerate(spreads)]
    >>> model = DistributionRegressor(SlicedW1(8, 8)).fit(bags[::2], spreads[::2])
    >>> bool(model.score(bags[1::2], spreads[1::2]) > 0.9)
    True
    """

    name: ClassVar[str] = "sliced-w1"

    def transform(self, bags: BagArray, state: State) -> L1Coordinates:
        """Embed bags.

        Parameters
        ----------
        bags : Bags
            n bags of encoded points.
        state : dict of arrays
            The result of `fit`.

        Returns
        -------
        L1Coordinates
            The Q values of each direction in turn, divided by LQ.
        """
        return L1Coordinates(_scaled_quantiles(bags, state, power=1))

    def derivative(self, bags: BagArray, state: State, gradient: Array, at: BagArray) -> Array:
        """Differentiate functions of the embedding, as weight moves towards each of some points.

        Parameters
        ----------
        bags, state, gradient, at
            As for `Differentiable.derivative`.

        Returns
        -------
        (P, K) array
        """
        return _quantile_derivative(bags, state, gradient / gradient.shape[2], at)


def _quantile_derivative(bags: BagArray, state: State, gradient: Array, at: BagArray) -> Array:
    """Differentiate the quantiles before they are scaled."""
    along = Projections.of(bags, at, state["directions"])
    each = gradient.reshape(*gradient.shape[:2], len(state["directions"]), -1)
    return along.of_quantiles(each, state["levels"]) if "levels" in state else along.of_cells(each)


def _scaled_quantiles(bags: BagArray, state: State, power: int) -> Array:
    """Return the (n, L·Q) quantiles, scaled so that a sum of their `power`s is a mean."""
    directions, n_quantiles = state["directions"], state["n_quantiles"].item()
    checked, width = as_ragged(bags, directions.shape[1]), len(directions) * n_quantiles
    means = bag_means(checked)
    levels = state.get("levels", np.empty(0))
    quantiles = centred_quantiles(checked, means, directions, n_quantiles, levels)
    quantiles += row_by_row(means, directions)[:, :, None]
    quantiles *= 1 / width ** (1 / power)
    return quantiles.reshape(len(bags), width)
