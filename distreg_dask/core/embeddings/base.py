"""An embedding's settings: scikit-learn's parameter interface, and their checks."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from numbers import Real
from reprlib import repr as abridged
from typing import Any, ClassVar, Self

import numpy as np

from distreg_dask.core.arrays import Array
from distreg_dask.core.embeddings.protocol import Sample
from distreg_dask.errors import InputError, suggestion


@dataclass(eq=False)
class BaseEmbedding:
    """A base for embeddings whose dataclass fields are their settings."""

    name: ClassVar[str]

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """The constructor's arguments."""
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def set_params(self, **params: Any) -> Self:
        """Change settings in place. They are checked by `fit`."""
        known = self.get_params()
        for key in params.keys() - known.keys():
            hint = suggestion(key, known) if known else "It takes none."
            raise InputError(f"The {self.name} embedding has no setting {key!r}. {hint}")
        for key, value in params.items():
            setattr(self, key, value)
        return self

    def _refusal(self, key: str, rule: str, fix: str) -> InputError:
        value = getattr(self, key)
        shown = abridged(value.tolist() if isinstance(value, np.ndarray) else value)
        return InputError(f"The {self.name} embedding's {key} must be {rule}, not {shown}. {fix}")

    def _scalar(self, key: str) -> Any:
        value = getattr(self, key)
        return value.item() if isinstance(value, np.ndarray) and value.ndim == 0 else value

    def _count(self, key: str) -> int:
        value = self._scalar(key)
        if not _is_positive(value) or value != int(value):
            fix = "Give one, or leave it out for the default."
            raise self._refusal(key, "a whole number of at least 1", fix)
        return int(value)

    def _scale(self, key: str, auto: float) -> float:
        value = self._scalar(key)
        if isinstance(value, str) and value == "auto":
            return auto
        if not _is_positive(value):
            fix = "Give one, or 'auto' to scale it with the data."
            raise self._refusal(key, "a positive, finite number", fix)
        return float(value)

    def _choice(self, key: str, choices: Sequence[str]) -> str:
        value = self._scalar(key)
        if not isinstance(value, str) or value not in choices:
            rule = " or ".join(map(repr, choices))
            raise self._refusal(key, rule, suggestion(str(value), choices))
        return value

    def _numbers(self, key: str) -> Array:
        fix = "Give an array, or lists of equal length."
        refusal = self._refusal(key, "an array of finite numbers", fix)
        try:
            array = np.array(getattr(self, key), dtype=np.float64, order="C")
        except (TypeError, ValueError):
            raise refusal from None
        if array.ndim == 0 or array.size == 0 or not np.isfinite(array).all():
            raise refusal
        return array

    def _rows(self, key: str, dim: int) -> Array:
        array = self._numbers(key)
        if array.ndim == 1 and dim == 1:
            array = array[:, None]
        if array.ndim != 2 or array.shape[1] != dim:
            raise InputError(
                f"The {self.name} embedding's {key} must have shape (any, {dim}), not "
                f"{array.shape}. Give one row each, with a column for every numeric feature and "
                "every level of a category."
            )
        return array


def total_variance(sample: Sample) -> float:
    """The scale of the defaults: the points' variance summed over columns, or 1 if it is 0."""
    return float(np.sum(sample.variance)) or 1.0


def _is_positive(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and 0 < float(value) < np.inf
