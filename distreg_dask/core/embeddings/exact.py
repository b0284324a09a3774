"""The kernel mean embedding, with no approximation."""

from dataclasses import dataclass
from typing import ClassVar, Literal

import numpy as np

from distreg_dask.core.arrays import Array
from distreg_dask.core.bags import BagArray
from distreg_dask.core.embeddings.base import BaseEmbedding, total_variance
from distreg_dask.core.embeddings.projections import mean_derivative
from distreg_dask.core.embeddings.protocol import Sample, State
from distreg_dask.core.hilbert import Measures
from distreg_dask.core.simd.ragged import as_ragged, bag_means

POINT_KERNELS = ("gaussian", "laplace", "linear")


def default_bandwidth(sample: Sample) -> float:
    """Return half the root mean square distance between two training points."""
    return float(np.sqrt(total_variance(sample) / 2))


@dataclass(eq=False)
class ExactMeanEmbedding(BaseEmbedding):
    """The kernel mean embedding ∫ k(·, t) dμ(t), computed with no approximation.

    The squared distance between two bags is the plug-in estimate of their MMD². The embedding has
    no finite vector, so each bag is kept as its points. One distance costs the product of the two
    bags' sizes, or much less if the bags share their points.

    Parameters
    ----------
    kernel : {"gaussian", "laplace", "linear"}, default "gaussian"
        The kernel k(s, t) between points. With r = ‖s − t‖ / `bandwidth`, the first two are
        exp(−r²/2) and exp(−r). The linear kernel is s·t, and its embedding is the bag's mean.
    bandwidth : float or "auto", default "auto"
        The kernel's width, in the units of the standardised points. "auto" is half the root mean
        square distance between two training points.

    Examples
    --------
    >>> import numpy as np
    >>> from distreg_dask import DistributionRegressor, ExactMeanEmbedding
    >>> rng = np.random.default_rng(0)
    >>> spreads = np.linspace(0.5, 2, 40)
    >>> bags = [rng.normal(0, spread, (100, 2)) for spread in spreads]
    >>> model = DistributionRegressor(ExactMeanEmbedding()).fit(bags[::2], spreads[::2])
    >>> bool(model.score(bags[1::2], spreads[1::2]) > 0.8)
    True
    """

    name: ClassVar[str] = "exact"

    kernel: str = "gaussian"
    bandwidth: float | Literal["auto"] = "auto"

    def fit(self, sample: Sample, rng: np.random.Generator) -> State:
        """Check the settings, and choose the bandwidth.

        Parameters
        ----------
        sample : Sample
            A summary of the encoded training points.
        rng : numpy.random.Generator
            The source of all randomness.

        Returns
        -------
        dict of arrays
            The bandwidth and the number of columns.
        """
        self._check_choice("kernel", POINT_KERNELS)
        bandwidth = self._check_scale("bandwidth", default_bandwidth(sample))
        return {"bandwidth": np.array(bandwidth), "dim": np.array(len(sample.mean))}

    def transform(self, bags: BagArray, state: State) -> Measures | Array:
        """Embed bags.

        Parameters
        ----------
        bags : Bags
            n bags of encoded points.
        state : dict of arrays
            The result of `fit`.

        Returns
        -------
        Measures or (n, d) array
            The bags as weighted points or, for the linear kernel, their means.
        """
        points, offsets, weights = checked = as_ragged(bags, state["dim"].item())
        kernel = self._check_choice("kernel", POINT_KERNELS)
        if kernel == "linear":
            return bag_means(checked)
        weights = weights if len(weights) else np.ones(len(points))
        return Measures.of(points, offsets, weights, kernel, state["bandwidth"].item())

    def derivative(self, bags: BagArray, state: State, gradient: Array, at: BagArray) -> Array:
        """Differentiate functions of the embedding, as weight moves towards each of some points.

        Parameters
        ----------
        bags, state, gradient, at
            As for `Differentiable.derivative`. Unless the kernel is linear, the gradient is a
            function of a point, which is given by its (P, K) values `at` the points.

        Returns
        -------
        (P, K) array
        """
        return mean_derivative(gradient, at) if self.kernel == "linear" else gradient
