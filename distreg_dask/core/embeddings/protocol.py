"""What an embedding is, and what it may look at when it is fitted."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol, TypeAlias, runtime_checkable

import numpy as np

from distreg_dask.core.arrays import Array
from distreg_dask.core.bags import BagArray
from distreg_dask.core.hilbert import Embedded

State: TypeAlias = Mapping[str, Array]


@dataclass(frozen=True, eq=False)
class Sample:
    """The training points after encoding, pooled with every bag weighing the same.

    Nothing in it depends on the order of rows or bags, or on the scale of the weights.

    Attributes
    ----------
    points : (m, d) float64 array
        A few thousand equally weighted draws in a canonical order, with repeats if need be.
    mean, variance : (d,) arrays
        Of all the training points, not only those drawn.
    shift, scale : (d,) arrays
        A point x in the input's units is encoded as ``(x - shift) / scale``.
    """

    points: Array
    mean: Array
    variance: Array
    shift: Array
    scale: Array


@runtime_checkable
class Embedding(Protocol):
    """A map from bags to a Hilbert space.

    The object holds settings only. Whatever is drawn or learnt is returned by `fit` as plain
    arrays, which distreg freezes, stores and hands back to `transform`. A model file records
    `name` and `get_params`, and finds the class again in the entry-point group
    ``distreg.embeddings``.
    """

    name: ClassVar[str]

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """The constructor's arguments: JSON values or arrays."""

    def fit(self, sample: Sample, rng: np.random.Generator) -> State:
        """Check the settings, and choose all that `transform` needs."""

    def transform(self, bags: BagArray, state: State) -> Array | Embedded:
        """Embed bags of encoded float64 points, whose weights are positive or None.

        Returns an (n, D) array in which Euclidean distance is the Hilbert distance or, if there
        is no finite vector, an `Embedded`. A bag's result must not depend on the other bags.
        """
