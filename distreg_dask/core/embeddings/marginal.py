"""Embeddings that look at each column on its own, at a cost that is linear in the columns."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from distreg_dask.core.arrays import Array
from distreg_dask.core.bags import BagArray
from distreg_dask.core.embeddings.base import BaseEmbedding
from distreg_dask.core.embeddings.projections import Projections, through_deviations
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
        cells = gradient.reshape(*gradient.shape[:2], bags.dim, -1) / gradient.shape[2]
        return Projections.of(bags, at).of_cells(cells)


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

    def derivative(self, bags: BagArray, state: State, gradient: Array, at: BagArray) -> Array:
        """Return the (P, K) derivatives, with a finite step for the extremes and quartiles."""
        each = gradient.reshape(*gradient.shape[:2], bags.dim, -1)
        columns, deviations = Projections.of(bags, at), np.sqrt(moments_by_bag(bags)[1])
        moments = columns.of_cells(each[..., :1], through_deviations(each[..., 1], deviations))
        result: Array = moments + columns.of_quantiles(each[..., 2:], _QUARTILES)
        return result


@dataclass(eq=False)
class ColumnSummaries(BaseEmbedding):
    """A view that keeps summaries of each column, whose L¹ distance is the squared distance.

    They are the mean, the standard deviation, the minimum, the maximum, the range, and the averages
    of the quantile function over Q equal cells. ``auto`` learns a weight for each.

    Parameters
    ----------
    n_quantiles : int, default 8
        The number Q of cells, which may be 0.
    n_components : int, optional
        If given, this many principal components of the points take the place of the columns.
    covariates : bool, default False
        Whether the bag's covariates follow the summaries.

    Examples
    --------
    >>> from distreg_dask import Bags
    >>> from distreg_dask.core.embeddings import ColumnSummaries
    >>> bags = Bags.from_arrays([[0.0, 0.0, 4.0, 4.0]])
    >>> ColumnSummaries(n_quantiles=2).transform(bags, {}).values.round(3).tolist()
    [[2.0, 2.0, 0.0, 4.0, 4.0, 0.0, 4.0]]
    """

    name: ClassVar[str] = "column-summaries"

    n_quantiles: int = 8
    n_components: int | None = None
    covariates: bool = False

    def fit(self, sample: Sample, rng: np.random.Generator) -> State:
        """Find the principal components, if any are wanted."""
        if self.n_components is None:
            return {}
        from sklearn.utils.extmath import randomized_svd  # It is slow to import.

        count, seed = self._check_count("n_components"), int(rng.integers(2**32))
        centred = sample.points - sample.points.mean(axis=0)
        return {"components": randomized_svd(centred, count, random_state=seed)[2]}

    def transform(self, bags: BagArray, state: State) -> L1Coordinates:
        """Return the summaries of each column in turn, and then any covariates."""
        bags = _in_components(bags, state)
        ragged, (means, variances) = as_ragged(bags, bags.dim), moments_by_bag(bags)
        lowest, highest = (
            extreme.reduceat(bags.points, bags.offsets[:-1]) for extreme in (np.minimum, np.maximum)
        )
        summaries = [means, np.sqrt(variances), lowest, highest, highest - lowest]
        if self.n_quantiles:
            summaries.append(column_quantiles(ragged, self.n_quantiles, np.empty(0)))
        values = np.dstack(summaries).reshape(len(bags), bags.dim * len(self._summaries))
        covariates = bags.covariates.values() if self.covariates else ()
        return L1Coordinates(np.column_stack([values, *covariates]).astype(np.float64, copy=False))

    def derivative(self, bags: BagArray, state: State, gradient: Array, at: BagArray) -> Array:
        """Return the (P, K) derivatives, with a finite step for the extremes."""
        bags, at = _in_components(bags, state), _in_components(at, state)
        each = gradient[:, :, : bags.dim * len(self._summaries)]
        each = each.reshape(*gradient.shape[:2], bags.dim, -1)
        (mean, deviation, lowest, highest, span), cells = (
            np.moveaxis(each[..., :5], 3, 0),
            each[..., 5:],
        )
        # The mean is that of the cells.
        cells = cells + mean[..., None] / self.n_quantiles if self.n_quantiles else mean[..., None]
        columns, deviations = Projections.of(bags, at), np.sqrt(moments_by_bag(bags)[1])
        smooth = columns.of_cells(cells, through_deviations(deviation, deviations))
        extremes = np.stack([lowest - span, highest + span], axis=3)
        result: Array = smooth + columns.of_quantiles(extremes, _QUARTILES[[0, -1]])
        return result

    def describe(
        self, state: State, columns: Sequence[str], covariates: Sequence[str]
    ) -> tuple[list[str], list[str]]:
        """Return the column that each coordinate is of, and the summary that it is."""
        columns = _component_names(state) if "components" in state else columns
        pairs = [(column, summary) for column in columns for summary in self._summaries]
        pairs += [(covariate, "covariate") for covariate in covariates if self.covariates]
        return [column for column, _ in pairs], [summary for _, summary in pairs]

    @property
    def _summaries(self) -> list[str]:
        cells = [f"cell {number}" for number in range(self.n_quantiles)]
        return ["mean", "sd", "min", "max", "range", *cells]


def _in_components(bags: BagArray, state: State) -> BagArray:
    if "components" not in state:
        return bags
    points = as_ragged(bags, state["components"].shape[1]).points @ state["components"].T
    return replace(bags, points=points, columns=_component_names(state))


def _component_names(state: State) -> tuple[str, ...]:
    return tuple(f"component {number + 1}" for number in range(len(state["components"])))
