"""Embeddings that look at each column on its own, at a cost that is linear in the columns."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from distreg_dask.core.arrays import Array
from distreg_dask.core.bags import BagArray
from distreg_dask.core.embeddings.base import BaseEmbedding
from distreg_dask.core.embeddings.protocol import Sample, State
from distreg_dask.core.embeddings.quantiles import column_quantiles
from distreg_dask.core.hilbert import L1Coordinates
from distreg_dask.core.scaling import moments_by_bag
from distreg_dask.core.simd.ragged import as_ragged

_QUARTILES = np.linspace(0, 1, 5)


@dataclass(eq=False)
class MarginalWasserstein(BaseEmbedding):
    """The embedding whose squared distance is the mean, over the columns, of their W₁ distances.

    Each column's quantile function is averaged over Q equal cells of [0, 1], and W₁ is the L¹
    distance between those. That is a lower bound, which is exact for unweighted bags whose sizes
    divide Q. How the columns depend on one another is not seen.

    Parameters
    ----------
    n_quantiles : int, default 16
        The number Q of cells.

    Examples
    --------
    >>> import numpy as np
    >>> from distreg_dask import DistributionRegressor, MarginalWasserstein
    >>> spreads = np.linspace(0.5, 2, 40)
    >>> bags = [np.random.default_rng(i).normal(0, s, (100, 2)) for i, s in enumerate(spreads)]
    >>> model = DistributionRegressor(MarginalWasserstein()).fit(bags[::2], spreads[::2])
    >>> bool(model.score(bags[1::2], spreads[1::2]) > 0.9)
    True
    """

    name: ClassVar[str] = "marginal"

    n_quantiles: int = 16

    def fit(self, sample: Sample, rng: np.random.Generator) -> State:
        """Check the settings.

        Parameters
        ----------
        sample : Sample
            A summary of the encoded training points.
        rng : numpy.random.Generator
            It is not used, since nothing is drawn.

        Returns
        -------
        dict of arrays
            The numbers of columns and of cells.
        """
        n_quantiles = self._check_count("n_quantiles")
        return {"n_columns": np.array(len(sample.mean)), "n_quantiles": np.array(n_quantiles)}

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
            The Q values of each of the d columns in turn, divided by dQ.
        """
        dim, n_quantiles = state["n_columns"].item(), state["n_quantiles"].item()
        quantiles = column_quantiles(as_ragged(bags, dim), n_quantiles, np.empty(0))
        return L1Coordinates(quantiles.reshape(len(bags), dim * n_quantiles) / (dim * n_quantiles))


@dataclass(eq=False)
class Aggregates(BaseEmbedding):
    """A view that keeps what a group-by would: the usual summaries of each column.

    They are the mean, the standard deviation, the minimum, the three quartiles and the maximum.

    Examples
    --------
    >>> from distreg_dask import BagTransformer
    >>> from distreg_dask.core.embeddings import Aggregates
    >>> transformer = BagTransformer(Aggregates(), standardize=False)
    >>> transformer.fit_transform([[0, 0, 4, 4]]).round(3).tolist()
    [[2.0, 2.0, 0.0, 0.0, 0.0, 4.0, 4.0]]
    """

    name: ClassVar[str] = "aggregates"
    summaries: ClassVar[tuple[str, ...]] = ("mean", "sd", "min", "q1", "median", "q3", "max")

    def fit(self, sample: Sample, rng: np.random.Generator) -> State:
        """Return an empty state."""
        return {}

    def transform(self, bags: BagArray, state: State) -> Array:
        """Return the (n, 7·d) summaries: those of each column in turn."""
        quartiles = column_quantiles(as_ragged(bags, bags.dim), 0, _QUARTILES)
        means, variances = moments_by_bag(bags)
        summaries = np.dstack([means, np.sqrt(variances), quartiles])
        return summaries.reshape(len(bags), bags.dim * len(self.summaries))
