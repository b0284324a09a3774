"""The kernel mean embedding, with no approximation."""

from dataclasses import dataclass
from typing import ClassVar, Literal

import numpy as np

from distreg_dask.core.arrays import Array
from distreg_dask.core.bags import BagArray
from distreg_dask.core.embeddings.base import BaseEmbedding, total_variance
from distreg_dask.core.embeddings.protocol import Sample, State
from distreg_dask.core.hilbert import Measures
from distreg_dask.core.simd.ragged import bag_means, ragged

KERNELS = ("gaussian", "laplace", "linear")


def default_bandwidth(sample: Sample) -> float:
    """Half the root mean square distance between two points."""
    return float(np.sqrt(total_variance(sample) / 2))


@dataclass(eq=False)
class ExactMeanEmbedding(BaseEmbedding):
    """∫ k(·, t) dμ(t), kept as the points themselves. Squared distance is the plug-in MMD².

    A distance costs the product of two bags' sizes, or much less if bags share their points.

    Parameters
    ----------
    kernel : "gaussian", "laplace" or "linear"
        exp(−r²/2) or exp(−r), where r = ‖s − t‖ / `bandwidth`, or s·t.
    bandwidth : float or "auto"
        By default, half the root mean square distance between two training points.
    """

    name: ClassVar[str] = "exact"

    kernel: str = "gaussian"
    bandwidth: float | Literal["auto"] = "auto"

    def fit(self, sample: Sample, rng: np.random.Generator) -> State:
        """Check the settings, and choose the bandwidth."""
        self._choice("kernel", KERNELS)
        bandwidth = self._scale("bandwidth", default_bandwidth(sample))
        return {"bandwidth": np.array(bandwidth), "dim": np.array(len(sample.mean))}

    def transform(self, bags: BagArray, state: State) -> Measures | Array:
        """The bags as `Measures`, or for the linear kernel their (n, d) means."""
        points, offsets, weights = checked = ragged(bags, state["dim"].item())
        kernel = self._choice("kernel", KERNELS)
        if kernel == "linear":
            return bag_means(checked)
        weights = weights if len(weights) else np.ones(len(points))
        return Measures.of(points, offsets, weights, kernel, state["bandwidth"].item())
