"""The base of the calibrations that a model stores."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, Self

import numpy as np

from distreg_dask.core.arrays import Array


@dataclass(frozen=True, eq=False)
class ArrayFields:
    """A base for dataclasses of floats and numeric arrays, which are saved as named arrays."""

    def to_arrays(self) -> dict[str, Array]:
        """Return every field as a float64 array, by name."""
        return {
            field.name: np.asarray(getattr(self, field.name), dtype=np.float64)
            for field in fields(self)
        }

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Array]) -> Self:
        """Rebuild an instance from the result of `to_arrays`. An absent field has its default."""
        values: dict[str, Any] = {}
        for field in fields(cls):
            if field.name in arrays:
                array = np.asarray(arrays[field.name])
                values[field.name] = array.item() if field.type is float else array
        return cls(**values)
