"""Bags as points of a Hilbert space, which promises distances but not always vectors."""

from collections.abc import Mapping, Sequence
from typing import Protocol, Self

from numpy.typing import DTypeLike

from distreg_dask.core.arrays import Array


class Embedded(Protocol):
    """n embedded bags."""

    @property
    def nbytes(self) -> int:
        """The memory that they occupy."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: slice | Array) -> Self: ...

    @classmethod
    def concatenate(cls, groups: Sequence[Self]) -> Self:
        """Join groups end to end."""

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Array]) -> Self:
        """The inverse of `to_arrays`."""

    def to_arrays(self) -> dict[str, Array]:
        """Everything that must be stored."""

    def squared_norms(self) -> Array:
        """The (n,) float64 squared distances from the origin."""

    def squared_distances(self, other: Self, dtype: DTypeLike) -> Array:
        """The C-ordered (n, m) matrix ‖a − b‖², accurate near zero and 0 between equal bags."""
