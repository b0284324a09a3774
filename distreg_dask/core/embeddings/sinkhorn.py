"""The Sinkhorn embedding."""

from dataclasses import dataclass
from typing import ClassVar, Literal

import numpy as np
from numpy.typing import ArrayLike

from distreg_dask.core.arrays import Array
from distreg_dask.core.bags import BagArray
from distreg_dask.core.embeddings.base import BaseEmbedding, total_variance
from distreg_dask.core.embeddings.k_means import fit_k_means
from distreg_dask.core.embeddings.protocol import Sample, State
from distreg_dask.core.sinkhorn.derivative import potential_derivative
from distreg_dask.core.sinkhorn.potentials import SOLVERS, compute_potentials
from distreg_dask.errors import counted

_EPSILON_FRACTION = 0.05  # The default ε is this fraction of the points' total variance.


@dataclass(eq=False)
class Sinkhorn(BaseEmbedding):
    """The Sinkhorn embedding: a bag's dual potential of entropic transport to a reference measure.

    The reference measure U has m points with weights b. The cost is ½‖x − y‖², and entropy is
    relative to the product of the two measures. The embedding is √bⱼ·gⱼ, where g is the potential
    on U, centred under b. The distance between two bags is therefore that of L²(U).

    Parameters
    ----------
    epsilon : float or "auto", default "auto"
        The weight ε of the entropy, in the squared units of the standardised points. "auto" is 5%
        of the training points' variance, summed over columns.
    n_reference : int, default 128
        The number m of reference points to choose, unless `reference` is an array.
    reference : {"fitted", "uniform"} or (m, d) array, default "fitted"
        "fitted" takes k-means centres of the training points, weighted by their clusters.
        "uniform" draws points from the box that holds the training points. An array gives the
        points in the input's units.
    reference_weights : (m,) array, optional
        The weights of a `reference` that is an array. They are normalised, and equal by default.
    max_iterations : int, default 1000
        The most iterations that each solver may spend on a bag.
    solver : {"newton", "pot"}, default "newton"
        "newton" is distreg's solver, which uses ε-scaling and Newton's method. "pot" is the
        log-domain Sinkhorn solver of the POT library, which is slower, needs more iterations, and
        refuses a bag whose size times m exceeds 2²¹. With either, a potential is accepted only if
        a float64 Newton step from it is below ε/1000.

    Examples
    --------
    >>> import numpy as np
    >>> from distreg_dask import BagTransformer, Sinkhorn
    >>> bags = list(np.random.default_rng(0).normal(size=(3, 50, 2)))
    >>> vectors = BagTransformer(Sinkhorn(n_reference=16)).fit_transform(bags)
    >>> vectors.shape
    (3, 16)
    >>> by_pot = BagTransformer(Sinkhorn(n_reference=16, solver="pot")).fit_transform(bags)
    >>> np.allclose(by_pot, vectors, atol=1e-5)
    True
    """

    name: ClassVar[str] = "sinkhorn"

    epsilon: float | Literal["auto"] = "auto"
    n_reference: int = 128
    reference: ArrayLike | Literal["fitted", "uniform"] | None = "fitted"
    reference_weights: ArrayLike | None = None
    max_iterations: int = 1000
    solver: Literal["newton", "pot"] = "newton"

    def fit(self, sample: Sample, rng: np.random.Generator) -> State:
        """Check the settings, and choose ε and the reference measure.

        Parameters
        ----------
        sample : Sample
            A summary of the encoded training points.
        rng : numpy.random.Generator
            The source of all randomness.

        Returns
        -------
        dict of arrays
            The encoded reference points, their normalised weights, and ε.
        """
        self._check_count("max_iterations")
        self._check_choice("solver", SOLVERS)
        epsilon = self._check_scale("epsilon", _EPSILON_FRACTION * total_variance(sample))
        if self.reference is None or isinstance(self._get_scalar("reference"), str):
            points, weights = self._choose_reference(sample, rng)
        else:
            points, weights = self._encode_reference(sample)
        return {
            "reference": points,
            "reference_weights": weights / weights.sum(),
            "epsilon": np.array(epsilon),
        }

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
        (n, m) float64 array
            The values √bⱼ·gⱼ, which are 0 at reference points of zero weight.

        Raises
        ------
        UnconvergedBags
            After every bag has been tried, if any potential has not converged.
        InputError
            If the solver is "pot", and a bag is too large for it.
        """
        used = state["reference_weights"] > 0
        potentials = compute_potentials(
            bags,
            state["reference"][used],
            state["reference_weights"][used],
            state["epsilon"].item(),
            self._check_count("max_iterations"),
            self._check_choice("solver", SOLVERS),
        )
        if used.all():
            return potentials
        vectors = np.zeros((len(bags), len(used)))
        vectors[:, used] = potentials
        return vectors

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
        used = state["reference_weights"] > 0
        reference = state["reference"][used], state["reference_weights"][used]
        embedded, epsilon = self.transform(bags, state)[:, used], state["epsilon"].item()
        return potential_derivative(bags, embedded, *reference, epsilon, gradient[:, :, used], at)

    def _choose_reference(self, sample: Sample, rng: np.random.Generator) -> tuple[Array, Array]:
        """Return the points and weights of a fitted or uniform reference."""
        count = self._check_count("n_reference")
        if self.reference_weights is not None:
            fix = "Give the reference points too, or leave the weights out."
            raise self._setting_error("reference", "an array when reference_weights is given", fix)
        if (
            self.reference is None
            or self._check_choice("reference", ("fitted", "uniform")) == "fitted"
        ):
            return fit_k_means(sample.points, count, rng)
        low, high = sample.points.min(axis=0), sample.points.max(axis=0)
        return rng.uniform(low, high, (count, len(low))), np.ones(count)

    def _encode_reference(self, sample: Sample) -> tuple[Array, Array]:
        """Return the points and weights of the given reference, in the encoded units."""
        points = (self._check_rows("reference", len(sample.mean)) - sample.shift) / sample.scale
        if self.reference_weights is None:
            return points, np.ones(len(points))
        weights = self._check_array("reference_weights")
        if weights.shape != (len(points),) or weights.min() < 0 or weights.max() == 0:
            rule = f"{counted(len(points), 'number')}, none negative and not all zero"
            raise self._setting_error(
                "reference_weights", rule, "Give one for each reference point."
            )
        return points, weights
