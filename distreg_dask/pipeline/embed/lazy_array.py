"""The result of `Study.embeddings` and `Study.gram`: a Dask array with the ids of its bags."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from distreg_dask.core.arrays import Array


@dataclass(frozen=True, eq=False)
class LazyArray:
    """An array with a row per bag that is computed on demand, as by ``numpy.asarray``.

    Attributes
    ----------
    ids : (n,) array of str
        The id of the bag in each row.
    array : dask.array.Array
        The values. They are read from the study, and stay valid until its next `Study.gc`.
    """

    ids: Array
    array: Any

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the array."""
        return tuple(self.array.shape)

    def compute(self) -> Array:
        """Compute the whole array, and return it in memory."""
        return np.asarray(self.array)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self.array, dtype)

    def __getitem__(self, index: Any) -> Any:
        return self.array[index]
