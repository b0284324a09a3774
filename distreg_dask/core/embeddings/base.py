"""A base class for embeddings, with scikit-learn's parameter methods and checks of settings."""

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
    """A base class for embeddings whose settings are the fields of a dataclass.

    It supplies `get_params` and `set_params`, so that scikit-learn can clone the embedding and
    search over its settings. A subclass adds a `name`, its fields, and the `fit` and `transform`
    of `Embedding`. This class is also exported as ``Settings``.

    Attributes
    ----------
    name : str
        The name under which model files and ``--embedding`` find the subclass.

    Examples
    --------
    >>> from dataclasses import dataclass
    >>> import numpy as np
    >>> from distreg_dask import BagTransformer
    >>> from distreg_dask.core.embeddings import Settings
    >>> @dataclass
    ... class Maximum(Settings):
    ...     name = "maximum"
    ...     factor: float = 1.0
    ...
    ...     def fit(self, sample, rng):
    ...         return {}
    ...
    ...     def transform(self, bags, state):
    ...         return self.factor * np.maximum.reduceat(bags.points, bags.offsets[:-1])
    >>> embedding = Maximum().set_params(factor=2.0)
    >>> embedding.get_params()
    {'factor': 2.0}
    >>> BagTransformer(embedding, standardize=False).fit_transform([[1, 4], [3]]).tolist()
    [[8.0], [6.0]]
    """

    name: ClassVar[str]

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Return the settings, which are the constructor's arguments.

        Parameters
        ----------
        deep : bool
            Accepted for scikit-learn's sake. It has no effect.

        Returns
        -------
        dict
            Each setting by name, as a JSON value or an array.
        """
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def set_params(self, **params: Any) -> Self:
        """Change settings in place. Their values are not checked until `fit`.

        Parameters
        ----------
        **params
            The new value of each setting, by name.

        Returns
        -------
        self
        """
        known = self.get_params()
        for key in params.keys() - known.keys():
            hint = suggestion(key, known) if known else "It takes none."
            raise InputError(f"The {self.name} embedding has no setting {key!r}. {hint}")
        for key, value in params.items():
            setattr(self, key, value)
        return self

    def _setting_error(self, key: str, rule: str, fix: str) -> InputError:
        """Build the error for a setting that breaks a rule."""
        value = getattr(self, key)
        shown = abridged(value.tolist() if isinstance(value, np.ndarray) else value)
        return InputError(f"The {self.name} embedding's {key} must be {rule}, not {shown}. {fix}")

    def _get_scalar(self, key: str) -> Any:
        """Return a setting, as a Python scalar if it is an array of no dimensions."""
        value = getattr(self, key)
        return value.item() if isinstance(value, np.ndarray) and value.ndim == 0 else value

    def _check_count(self, key: str) -> int:
        """Return a setting that must be a positive whole number."""
        value = self._get_scalar(key)
        if not _is_positive(value) or value != int(value):
            fix = "Give one, or leave it out for the default."
            raise self._setting_error(key, "a whole number of at least 1", fix)
        return int(value)

    def _check_scale(self, key: str, auto: float) -> float:
        """Return a setting that must be a positive number, or `auto` if it is ``"auto"``."""
        value = self._get_scalar(key)
        if isinstance(value, str) and value == "auto":
            return auto
        if not _is_positive(value):
            fix = "Give one, or 'auto' to scale it with the data."
            raise self._setting_error(key, "a positive, finite number", fix)
        return float(value)

    def _check_choice(self, key: str, choices: Sequence[str]) -> str:
        """Return a setting that must be one of `choices`."""
        value = self._get_scalar(key)
        if not isinstance(value, str) or value not in choices:
            rule = " or ".join(map(repr, choices))
            raise self._setting_error(key, rule, suggestion(str(value), choices))
        return value

    def _check_array(self, key: str) -> Array:
        """Return a setting that must be a non-empty array of finite numbers, as float64."""
        fix = "Give an array, or lists of equal length."
        error = self._setting_error(key, "an array of finite numbers", fix)
        try:
            array = np.array(getattr(self, key), dtype=np.float64, order="C")
        except (TypeError, ValueError):
            raise error from None
        if array.ndim == 0 or array.size == 0 or not np.isfinite(array).all():
            raise error
        return array

    def _check_rows(self, key: str, dim: int) -> Array:
        """Return a setting that must be an (any, dim) array. If `dim` is 1, it may be flat."""
        array = self._check_array(key)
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
    """Return the points' variance summed over columns, or 1 if that is 0.

    The default bandwidth and ε scale with it.
    """
    return float(np.sum(sample.variance)) or 1.0


def _is_positive(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and 0 < float(value) < np.inf
