"""The columns' roles, fixed by the first files that a study reads."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from distreg_dask.errors import InputError
from distreg_dask.readers.transforms import Transform


@dataclass(frozen=True)
class Schema:
    """What each column is for, and how later files are to be read.

    Attributes
    ----------
    bag : the name of the id column, in input and output
    weight : the name of the weight column, or None
    numeric, categorical : the features of a point, in the order in which they are stored
    targets, covariates : the columns with one value per bag, together called fields
    extras : columns that are not features, but are kept as text to group or split by
    ignored : the other columns of the first file
    kinds : "number" or "text", for each field that has had a value
    transforms : the rule applied to each transformed column, such as ``"arcsinh:150"``
    width : the number of columns of the first file if they have no names, else 0
    arrays : the options that named arrays inside the first file, such as ``obsm``
    aggregate, missing, bag_from, no_header : as in `ReadOptions`
    """

    bag: str = "bag"
    weight: str | None = None
    numeric: tuple[str, ...] = ()
    categorical: tuple[str, ...] = ()
    targets: tuple[str, ...] = ()
    covariates: tuple[str, ...] = ()
    extras: tuple[str, ...] = ()
    ignored: tuple[str, ...] = ()
    kinds: Mapping[str, str] = field(default_factory=dict)
    transforms: Mapping[str, str] = field(default_factory=dict)
    width: int = 0
    arrays: Mapping[str, str] = field(default_factory=dict)
    aggregate: str | None = None
    missing: str = "error"
    bag_from: str | None = None
    no_header: bool = False

    @property
    def features(self) -> tuple[str, ...]:
        """The numeric and then the categorical columns."""
        return self.numeric + self.categorical

    @property
    def fields(self) -> tuple[str, ...]:
        """The targets and then the covariates."""
        return self.targets + self.covariates

    def describe(self) -> list[str]:
        """The roles, a line each, for people to check."""

        def marked(names: Iterable[str]) -> list[str]:
            return [name + " (text)" * (self.kinds.get(name) == "text") for name in names]

        roles = {
            "bag": [f"one per {self.bag_from}, named after it" if self.bag_from else self.bag],
            "weight": [self.weight] if self.weight else [],
            "numeric": list(self.numeric),
            "categorical": list(self.categorical),
            "transformed": [f"{name} ({rule})" for name, rule in self.transforms.items()],
            "targets": marked(self.targets),
            "covariates": marked(self.covariates),
            "ignored": [*self.extras, *self.ignored],
        }
        return [f"{role}: {_abridged(names)}" for role, names in roles.items() if names]

    def to_json(self) -> dict[str, Any]:
        """A dictionary of JSON values."""
        items = asdict(self).items()
        return {key: list(value) if isinstance(value, tuple) else value for key, value in items}

    @classmethod
    def from_json(cls, record: Mapping[str, Any]) -> Schema:
        """Rebuild a schema from `to_json`, validating it, since a model file may be untrusted."""
        from pydantic import TypeAdapter, ValidationError

        try:
            schema = TypeAdapter(cls).validate_python(record, extra="forbid")
        except ValidationError as error:
            place = "".join(f" at {key!r:.40}" for key in error.errors()[0]["loc"][:1])
            raise InputError(f"The stored roles of the columns are damaged{place}.") from None
        for rule in schema.transforms.values():
            Transform.parse(rule)
        return schema


def _abridged(names: list[str], limit: int = 12) -> str:
    if len(names) <= limit:
        return ", ".join(names)
    return f"{', '.join(names[: limit - 2])}, …, {names[-1]} ({len(names):,} columns)"
