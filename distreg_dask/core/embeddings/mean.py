"""The kernel mean embedding, by random Fourier features."""

from dataclasses import dataclass
from typing import ClassVar, Literal

import numpy as np

from distreg_dask.core.arrays import Array
from distreg_dask.core.bags import BagArray
from distreg_dask.core.embeddings.base import BaseEmbedding
from distreg_dask.core.embeddings.directions import draw_directions
from distreg_dask.core.embeddings.exact import KERNELS, default_bandwidth
from distreg_dask.core.embeddings.fourier import mean_waves
from distreg_dask.core.embeddings.protocol import Sample, State
from distreg_dask.core.simd.ragged import bag_means, ragged


@dataclass(eq=False)
class MeanEmbedding(BaseEmbedding):
    """∫ k(·, t) dμ(t) in D features. Squared distance tends to the plug-in MMD² as D grows.

    Parameters
    ----------
    kernel : "gaussian", "laplace" or "linear"
        exp(−r²/2) or exp(−r), where r = ‖s − t‖ / `bandwidth`, or s·t, whose embedding is the
        plain mean.
    bandwidth : float or "auto"
        By default, half the root mean square distance between two training points.
    n_features : int
        D: a cosine and a sine for each of D/2 frequencies.
    """

    name: ClassVar[str] = "mean"

    kernel: str = "gaussian"
    bandwidth: float | Literal["auto"] = "auto"
    n_features: int = 1024

    def fit(self, sample: Sample, rng: np.random.Generator) -> State:
        """Check the settings, and draw frequencies from the kernel's spectrum."""
        kernel, n_features = self._choice("kernel", KERNELS), self._count("n_features")
        bandwidth = self._scale("bandwidth", default_bandwidth(sample))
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
        """The (n, D) means of cos ω·(x − centre) and sin ω·(x − centre), in pairs, over √(D/2)."""
        checked = ragged(bags, len(state["centre"]))
        if "frequencies" not in state:
            return bag_means(checked)
        n_features = state["n_features"].item()
        waves = mean_waves(
            checked, state["centre"], state["frequencies"], state["bandwidth"].item()
        )
        if n_features % 2:  # Alone, (cos + sin) / √2 is still an unbiased feature.
            waves[:, n_features - 1] = (waves[:, n_features - 1] + waves[:, n_features]) / 2**0.5
        waves *= (2 / n_features) ** 0.5
        return np.ascontiguousarray(waves[:, :n_features])
