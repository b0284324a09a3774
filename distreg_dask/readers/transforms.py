"""Functions applied to numeric columns as they are read."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

from distreg_dask.errors import InputError, suggestion

if TYPE_CHECKING:
    from distreg_dask.core.arrays import Array

_FUNCTIONS = ("arcsinh", "log", "log2", "log10", "log1p", "sqrt", "none")


@dataclass(frozen=True)
class Transform:
    """The map x ↦ function(x / cofactor), applied to the columns that match `pattern`."""

    pattern: str
    function: str
    cofactor: float = 1.0

    @classmethod
    def parse(cls, text: str) -> Transform:
        """Parse ``PATTERN=FUNCTION[:COFACTOR]``. Without a pattern it covers every column."""
        pattern, _, rule = text.rpartition("=")
        function, _, number = (part.strip() for part in rule.partition(":"))
        if function not in _FUNCTIONS:
            raise InputError(
                f"--transform {text!r} must look like 'CD*=arcsinh:150', and {function!r} is not "
                f"one of its functions. {suggestion(function, _FUNCTIONS)}"
            )
        try:
            cofactor = float(number or 1)
        except ValueError:
            cofactor = math.nan
        if not 0 < cofactor < math.inf:
            raise InputError(f"--transform {text!r}: the cofactor must be a positive number.")
        return cls(pattern.strip() or "*", function, cofactor)

    @property
    def rule(self) -> str:
        """The function and its cofactor, in the canonical spelling that a schema stores."""
        return self.function if self.cofactor == 1 else f"{self.function}:{self.cofactor:.15g}"

    def __call__(self, values: Array) -> Array:
        """Transform in float64. A value outside the function's domain becomes NaN or infinite."""
        import numpy as np

        with np.errstate(all="ignore"):
            result: Array = getattr(np, self.function)(values.astype(np.float64) / self.cofactor)
        return result
