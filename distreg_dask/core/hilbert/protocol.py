"""The interface of embedded bags, which have distances but not always finite vectors."""

from collections.abc import Mapping, Sequence
from typing import Protocol, Self

from numpy.typing import DTypeLike

from distreg_dask.core.arrays import Array


class Embedded(Protocol):
    """A sequence of n bags as points of a Hilbert space. Indexing it selects some of the bags."""

    @property
    def nbytes(self) -> int:
        """The number of bytes that the embedded bags occupy."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: slice | Array) -> Self: ...

    @classmethod
    def concatenate(cls, groups: Sequence[Self]) -> Self:
        """Join several groups of embedded bags into one, in order."""

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Array]) -> Self:
        """Rebuild the embedded bags from the result of `to_arrays`."""

    def to_arrays(self) -> dict[str, Array]:
        """Return everything that must be stored, as named numeric arrays."""

    def squared_norms(self) -> Array:
        """Return the (n,) float64 squared distances from the origin."""

    def squared_distances(self, other: Self, dtype: DTypeLike) -> Array:
        """Compute the C-ordered (n, m) matrix of squared distances to the m bags of `other`.

        Small distances keep their relative accuracy, and equal bags are at a distance of exactly 0.
        """
