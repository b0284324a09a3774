"""The patches of a fitted local model, which say whose each of its coefficients is."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, fields

from distreg_dask.core.arrays import Array
from distreg_dask.core.local.partition import Partition


@dataclass(frozen=True, eq=False)
class Patches:
    """P patches over a model's support. The model has a row of coefficients for each of `members`.

    Attributes
    ----------
    totals : (width,) array
        Each target's n in nλ: the number or weight of its bags when the partition was made.
    pivots : the places of the partition's pivots in the support
    members, offsets : int arrays
        Patch p has the bags at the increasing places ``members[offsets[p]:offsets[p + 1]]``.
    intercepts : (P, width) array
    checkpoints : (P,) array of str
        Where a study keeps each patch's solution, for the fits that follow.
    """

    partition: Partition
    totals: Array
    pivots: Array
    members: Array
    offsets: Array
    intercepts: Array
    checkpoints: Array

    def __len__(self) -> int:
        return len(self.partition)

    def members_between(self, patch: int, start: int, stop: int) -> slice:
        """Return the entries of `members` that a patch has at the places from `start` to `stop`."""
        first, last = self.offsets[patch : patch + 2]
        return slice(*(first + self.members[first:last].searchsorted([start, stop])).tolist())

    def to_arrays(self) -> dict[str, Array]:
        """Return everything that must be stored, as named arrays."""
        own = {field.name: getattr(self, field.name) for field in fields(self)[1:]}
        return {**vars(self.partition), **own}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Array]) -> Patches:
        """Rebuild the patches from the result of `to_arrays`."""
        partition = Partition(*(arrays[field.name] for field in fields(Partition)))
        return cls(partition, *(arrays[field.name] for field in fields(cls)[1:]))
