"""The kernel mean embedding, by random Fourier features."""

from dataclasses import dataclass
from typing import ClassVar, Literal

import numpy as np

from distreg_dask.core.arrays import Array
from distreg_dask.core.bags import BagArray
from distreg_dask.core.embeddings.base import BaseEmbedding
from distreg_dask.core.embeddings.directions import draw_directions
from distreg_dask.core.embeddings.exact import POINT_KERNELS, default_bandwidth
from distreg_dask.core.embeddings.fourier import mean_fourier_features, sum_fourier_features
from distreg_dask.core.embeddings.projections import mean_derivative
from distreg_dask.core.embeddings.protocol import Sample, State
from distreg_dask.core.simd.ragged import as_ragged, bag_means


@dataclass(eq=False)
class MeanEmbedding(BaseEmbedding):
    """The kernel mean embedding ∫ k(·, t) dμ(t), approximated by D random Fourier features.

    As D grows, the squared distance between two bags tends to the plug-in estimate of their MMD².

    Parameters
    ----------
    kernel : {"gaussian", "laplace", "linear"}, default "gaussian"
        The kernel k(s, t) between points. With r = ‖s − t‖ / `bandwidth`, the first two are
        exp(−r²/2) and exp(−r). The linear kernel is s·t, and its embedding is the bag's mean.
    bandwidth : float or "auto", default "auto"
        The kernel's width, in the units of the standardised points. "auto" is half the root mean
        square distance between two training points.
    n_features : int, default 1024
        The length D of the embedding: a cosine and a sine for each of D/2 frequencies.

    Examples
    --------
    >>> import numpy as np
    >>> from distreg_dask import BagTransformer, MeanEmbedding
    >>> bags = list(np.random.default_rng(0).normal(size=(3, 50, 2)))
    >>> BagTransformer(MeanEmbedding(n_features=64)).fit_transform(bags).shape
    (3, 64)
    """

    name: ClassVar[str] = "mean"

    kernel: str = "gaussian"
    bandwidth: float | Literal["auto"] = "auto"
    n_features: int = 1024

    def fit(self, sample: Sample, rng: np.random.Generator) -> State:
        """Check the settings, and draw frequencies from the kernel's spectrum.

        Parameters
        ----------
        sample : Sample
            A summary of the encoded training points.
        rng : numpy.random.Generator
            The source of all randomness.

        Returns
        -------
        dict of arrays
            The points' centre and, unless the kernel is linear, the frequencies, the bandwidth
            and D.
        """
        kernel = self._check_choice("kernel", POINT_KERNELS)
        n_features = self._check_count("n_features")
        bandwidth = self._check_scale("bandwidth", default_bandwidth(sample))
        centre = np.array(sample.mean, np.float64)
        if kernel == "linear":
            return {"centre": centre}
        count, dim = (n_features + 1) // 2, len(centre)
        lengths = np.sqrt(rng.chisquare(dim, count)) / bandwidth
        if kernel == "laplace":  # Its spectrum is the multivariate Cauchy distribution.
            lengths /= np.abs(rng.standard_normal(count))
        return {
            "centre": centre,
            "frequencies": lengths[:, None] * draw_directions(count, dim, rng),
            "bandwidth": np.array(bandwidth),
            "n_features": np.array(n_features),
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
        (n, D) float64 array
            Each bag's means of cos ω·(x − centre) and sin ω·(x − centre), in pairs, divided by
            √(D/2). For the linear kernel, the (n, d) means of the points.
        """
        checked = as_ragged(bags, len(state["centre"]))
        if "frequencies" not in state:
            return bag_means(checked)
        n_features = state["n_features"].item()
        features = mean_fourier_features(
            checked, state["centre"], state["frequencies"], state["bandwidth"].item()
        )
        if n_features % 2:  # The last pair becomes one unbiased feature, (cos + sin) / √2.
            last = n_features - 1
            features[:, last] = (features[:, last] + features[:, last + 1]) / 2**0.5
        features *= (2 / n_features) ** 0.5
        return np.ascontiguousarray(features[:, :n_features])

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
        if "frequencies" not in state:
            return mean_derivative(gradient, at)
        pairs = gradient * (2 / gradient.shape[2]) ** 0.5
        if gradient.shape[2] % 2:
            pairs = np.dstack([pairs[:, :, :-1], np.repeat(pairs[:, :, -1:] / 2**0.5, 2, axis=2)])
        spectrum = state["centre"], state["frequencies"], state["bandwidth"].item()
        return sum_fourier_features(as_ragged(at, at.dim), *spectrum, pairs)
