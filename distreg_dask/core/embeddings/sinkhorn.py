"""The Sinkhorn embedding."""

import warnings
from dataclasses import dataclass
from typing import ClassVar, Literal

import numpy as np
from numpy.typing import ArrayLike

from distreg_dask.core.arrays import Array
from distreg_dask.core.bags import BagArray
from distreg_dask.core.embeddings.base import BaseEmbedding, total_variance
from distreg_dask.core.embeddings.protocol import Sample, State
from distreg_dask.core.jit import compiled
from distreg_dask.core.simd.ragged import Ragged, bag_means, ragged
from distreg_dask.core.sinkhorn.dual import solve_dual
from distreg_dask.core.sinkhorn.failures import UnconvergedBags
from distreg_dask.core.sinkhorn.float64 import conjugate, make_problem
from distreg_dask.errors import counted

_DEFAULT_EPSILON = 0.05  # Of the total variance.
_LLOYD_ROUNDS = 10
_DENSE_LIMIT = 2**21  # POT holds several points × reference matrices of this many entries.


@dataclass(eq=False)
class Sinkhorn(BaseEmbedding):
    """The dual potential g of entropic transport between a bag and a reference measure U.

    The cost is ½‖x − y‖², and entropy is relative to the product of the two measures. g is
    centred under U, and distance is that of L²(U).

    Parameters
    ----------
    epsilon : float or "auto"
        The weight of the entropy. By default, 5% of the training points' total variance.
    n_reference : int
        m, the number of reference points to choose.
    reference : (m, d) array, "fitted" or "uniform"
        Points in the input's units; or k-means centres of the training points, weighted by their
        clusters; or uniform draws from the box that holds the training points.
    reference_weights : (m,) array, optional
        For a given `reference`. They are normalised, and equal by default.
    max_iterations : int
        The most passes over a bag's points that each solver may make.
    """

    name: ClassVar[str] = "sinkhorn"

    epsilon: float | Literal["auto"] = "auto"
    n_reference: int = 128
    reference: ArrayLike | Literal["fitted", "uniform"] | None = "fitted"
    reference_weights: ArrayLike | None = None
    max_iterations: int = 1000

    def fit(self, sample: Sample, rng: np.random.Generator) -> State:
        """Check the settings, and choose ε and the reference measure."""
        self._count("max_iterations")
        epsilon = self._scale("epsilon", _DEFAULT_EPSILON * total_variance(sample))
        if self.reference is None or isinstance(self._scalar("reference"), str):
            points, weights = self._chosen_reference(sample, rng)
        else:
            points, weights = self._given_reference(sample)
        return {
            "reference": points,
            "reference_weights": weights / weights.sum(),
            "epsilon": np.array(epsilon),
        }

    def transform(self, bags: BagArray, state: State) -> Array:
        """The (n, m) values √bⱼ·gⱼ, where b are the reference weights.

        Raises
        ------
        UnsettledBags
            After trying every bag, if any potential is uncertain.
        """
        used = state["reference_weights"] > 0
        reference, shares = state["reference"][used], state["reference_weights"][used]
        epsilon, limit = state["epsilon"].item(), self._count("max_iterations")
        checked = ragged(bags, reference.shape[1])
        means = bag_means(checked)
        origin = bag_means(Ragged(reference, np.array([0, len(reference)]), shares))[0]

        potentials = np.zeros((len(bags), len(reference)))
        settled = _settle_bags(
            checked, means, reference, shares, origin, epsilon, limit, potentials
        )
        for bag in np.flatnonzero(~settled):
            rows = slice(checked.offsets[bag], checked.offsets[bag + 1])
            side = checked.points[rows], checked.weights[rows], means[bag]
            settled[bag] = _last_resort(
                side, (reference, shares, origin), epsilon, limit, potentials[bag]
            )
        if not settled.all():
            raise UnconvergedBags(bags.ids[~settled], epsilon, limit)

        _restore_costs(potentials, means - origin, reference - origin, shares)
        if used.all():
            return potentials
        vectors = np.zeros((len(bags), len(used)))
        vectors[:, used] = potentials
        return vectors

    def _chosen_reference(self, sample: Sample, rng: np.random.Generator) -> tuple[Array, Array]:
        count = self._count("n_reference")
        if self.reference_weights is not None:
            fix = "Give the reference points too, or leave the weights out."
            raise self._refusal("reference", "an array when reference_weights is given", fix)
        if self.reference is None or self._choice("reference", ("fitted", "uniform")) == "fitted":
            return _quantise(sample.points, count, rng)
        low, high = sample.points.min(axis=0), sample.points.max(axis=0)
        return rng.uniform(low, high, (count, len(low))), np.ones(count)

    def _given_reference(self, sample: Sample) -> tuple[Array, Array]:
        points = (self._rows("reference", len(sample.mean)) - sample.shift) / sample.scale
        if self.reference_weights is None:
            return points, np.ones(len(points))
        weights = self._numbers("reference_weights")
        if weights.shape != (len(points),) or weights.min() < 0 or weights.max() == 0:
            rule = f"{counted(len(points), 'number')}, none negative and not all zero"
            raise self._refusal("reference_weights", rule, "Give one for each reference point.")
        return points, weights


def _quantise(points: Array, count: int, rng: np.random.Generator) -> tuple[Array, Array]:
    """At most `count` k-means centres, started from distinct points, and their clusters' sizes."""
    mean = points.mean(axis=0)
    distinct, repeats = np.unique(points, axis=0, return_counts=True)
    if len(distinct) <= count:
        return distinct, repeats.astype(np.float64)
    distinct = distinct - mean
    centres = rng.choice(distinct, count, replace=False, p=repeats / repeats.sum())
    for _ in range(_LLOYD_ROUNDS):
        nearest = np.argmax(distinct @ centres.T - (centres**2).sum(axis=1) / 2, axis=1)
        sizes, sums = np.bincount(nearest, repeats, len(centres)), np.zeros_like(centres)
        np.add.at(sums, nearest, repeats[:, None] * distinct)
        centres = sums[sizes > 0] / sizes[sizes > 0, None]
    return centres + mean, sizes[sizes > 0]


@compiled
def _settle_bags(
    bags: Ragged,
    means: Array,
    reference: Array,
    shares: Array,
    origin: Array,
    epsilon: float,
    limit: int,
    potentials: Array,
) -> Array:
    settled = np.empty(len(means), np.bool_)
    for bag in range(len(means)):
        start, stop = bags.offsets[bag], bags.offsets[bag + 1]
        points, weights = bags.points[start:stop], bags.weights[start:stop]
        # A step costs the cube of the number of sites, so the smaller side plays that part.
        if len(points) >= len(reference):
            problem = make_problem(points, weights, means[bag], reference, shares, origin)
            settled[bag] = solve_dual(problem, epsilon, limit, potentials[bag], True)
        else:
            problem = make_problem(reference, shares, origin, points, weights, means[bag])
            opposite = np.zeros(len(points))
            settled[bag] = solve_dual(problem, epsilon, limit, opposite, True)
            conjugate(problem, epsilon, opposite, potentials[bag])
    return settled


def _last_resort(
    bag: tuple[Array, Array, Array],
    reference: tuple[Array, Array, Array],
    epsilon: float,
    limit: int,
    potential: Array,
) -> bool:
    """Start again from POT's log-domain answer, which stands only if a Newton step confirms it."""
    if len(bag[0]) * len(potential) > _DENSE_LIMIT:
        return False
    import ot

    problem = make_problem(*bag, *reference)
    weights = problem.weights if len(problem.weights) else np.ones(len(problem.points))
    with warnings.catch_warnings(action="ignore"):
        _, log = ot.bregman.sinkhorn_log(
            weights / weights.sum(), problem.shares, -problem.products, epsilon, limit, log=True
        )
    potential[:] = epsilon * (log["log_v"] - np.log(problem.shares))
    return solve_dual(problem, epsilon, limit, potential, False)


@compiled
def _restore_costs(potentials: Array, means: Array, reference: Array, shares: Array) -> None:
    """Add the part ½‖y‖² − mean·y of the cost that the solver leaves out; centre and scale."""
    for bag in range(len(potentials)):
        potential, level = potentials[bag], 0.0
        for j in range(len(shares)):
            for k in range(reference.shape[1]):
                potential[j] += (reference[j, k] / 2 - means[bag, k]) * reference[j, k]
            level += shares[j] * potential[j]
        for j in range(len(shares)):
            potential[j] = np.sqrt(shares[j]) * (potential[j] - level)
