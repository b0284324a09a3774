"""The schema: the columns' roles, which the first files that a study reads fix."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field, replace
from functools import cache, cached_property
from typing import TYPE_CHECKING, Any

from distreg_dask.core.durations import parse_duration
from distreg_dask.errors import InputError
from distreg_dask.readers.column_lookup import ColumnLookup
from distreg_dask.readers.options import ReadOptions, flag
from distreg_dask.readers.transforms import Transform

if TYPE_CHECKING:
    from distreg_dask.readers.events.times import Clock

SECONDS_INTO_WINDOW = " seconds into window"  # No column of a table has an outer space.
ROW_NUMBER = (" row, high digits", " row, low digits")

# The roles that say how bags were sampled, each with the kind that its column is read as.
_DESIGN = {"group": "text", "bag_weight": "number", "time": "number"}
_RULES = ("time_zone", "time_format", "min_points")
_NEEDS = {"window": "time", "time_zone": "time", "time_format": "time", "close_after": "window"}


@dataclass(frozen=True)
class Schema:
    """The role of each column, which also says how later files are to be read.

    Attributes
    ----------
    bag : str
        The name of the id column, in input and output.
    keys : tuple of str
        The columns that a composite id is made of, before any window.
    weight : str or None
        The name of the weight column.
    numeric, categorical : tuple of str
        The features of a point, in the order in which they are stored.
    targets, covariates : tuple of str
        The columns with one value per bag that are predicted, and that are predicted from.
    group, bag_weight : str or None
        The columns with one value per bag that say which bags are related, and what each weighs.
    time : str or None
        The column of times. A bag's is the latest of its rows', or the start of its window.
    close_after : float
        The seconds for which a window must have been over before it is used.
    extras : tuple of str
        The columns that are not features, but are kept as text to group or split by.
    ignored : tuple of str
        The other columns of the first file.
    kinds : mapping
        "number" or "text", for each field that has had a value.
    orders : mapping
        The classes of each target that came as an ordered category, in their order.
    transforms : mapping
        The rule applied to each transformed column, such as ``"arcsinh:150"``.
    width : int
        The number of columns of the first file if they have no names, and otherwise 0.
    arrays : mapping
        The options that named arrays inside the first file, such as ``obsm``.
    aggregate, missing, bag_from, no_header, window, time_zone, time_format, where, min_points
        As in `ReadOptions`.
    missing_code : tuple of str
        The numbers that stand for missing ones.
    raw_arrays : bool
        Whether release 0.1.0 fixed these roles. It took arrays' values as they are stored, so the
        same bags would not be recognised if they were now decoded, trimmed or named otherwise.
        It also spelled typed ids and categories as `schema.spelling` describes.
    numbered : bool
        Whether points are read with their rows' numbers, as `grouping.numbering` describes.
    compensate, channels
        As in `ReadOptions`.
    detectors : mapping
        The detector of each channel, if the first file was an FCS file.
    divides_gains : bool
        Whether FCS values are divided by their gains, as those of the first file were.
    path_root, path_depth : str, int
        For ids that are paths: the name of the folder below which they start, and the most parts
        that the first ones had.

    Examples
    --------
    >>> Schema(numeric=("age", "income"), targets=("vote",)).describe()
    ['bag: bag', 'numeric: age, income', 'targets: vote']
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
    raw_arrays: bool = False
    group: str | None = None
    bag_weight: str | None = None
    orders: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    keys: tuple[str, ...] = ()
    time: str | None = None
    window: str | None = None
    time_zone: str | None = None
    time_format: str | None = None
    close_after: float = 0.0
    where: str | None = None
    min_points: int | None = None
    missing_code: tuple[str, ...] = ()
    numbered: bool = False
    compensate: bool = False
    channels: str = "marker"
    detectors: Mapping[str, str] = field(default_factory=dict)
    divides_gains: bool = False
    path_root: str = ""
    path_depth: int = 0

    @property
    def features(self) -> tuple[str, ...]:
        """The numeric and then the categorical columns."""
        return self.numeric + self.categorical

    @property
    def stored_numeric(self) -> tuple[str, ...]:
        """The numeric columns of stored points: the features, and then some that no model sees.

        The seconds into a window tell apart events that are alike in all else.
        """
        seconds = (SECONDS_INTO_WINDOW,) if self.window else ()
        return self.numeric + seconds + (ROW_NUMBER if self.numbered else ())

    @cached_property
    def fields(self) -> tuple[str, ...]:
        """The columns that have a role and one value per bag, with the targets first."""
        return tuple(dict.fromkeys(self.targets + self.covariates + self.design))

    @property
    def text_columns(self) -> tuple[str, ...]:
        """The columns whose values are kept as text: the id, the categories and some fields."""
        fields = (name for name, kind in self.kinds.items() if kind == "text")
        return (self.bag, *self.categorical, *self.extras, *fields)

    @property
    def design(self) -> tuple[str, ...]:
        """Any columns of groups, of bags' weights and of times."""
        return tuple(filter(None, (self.group, self.bag_weight, self.time)))

    @property
    def id_parts(self) -> tuple[str, ...]:
        """The names of the parts of a composite id. An id of one plain column has none."""
        return (
            (*filter(None, [self.bag_from, *self.keys, self.time]),) if self.window else self.keys
        )

    @property
    def clock(self) -> Clock:
        """The clock on which times are read and held."""
        from distreg_dask.readers.events.times import Clock

        return Clock(self.time_zone, self.time_format)

    def require_time(self, option: str) -> None:
        """Raise `InputError` if there is no column of times, which some `option` needs."""
        if self.time is None:
            raise InputError(
                f"{option} needs to know when each bag happened. Name the column of times with "
                "`distreg add STUDY --time COLUMN`, or as data.time in a config."
            )

    def first_open_window(self) -> float:
        """Return the start of the earliest window that has not closed by now."""
        from distreg_dask.readers.events.windows import Window

        return float(Window.parse(self.window).start(self.clock.now() - self.close_after))

    @property
    def aggregates(self) -> dict[str, str]:
        """The fields that may differ within a bag, each with its rule: ``mean`` or ``latest``."""
        means = dict.fromkeys(self.targets if self.aggregate else (), "mean")
        return means | ({self.time: "latest"} if self.time else {})

    def with_options(self, options: ReadOptions) -> Schema:
        """Return the schema with any group, bags' weight, time and rules that `options` give."""
        known = ColumnLookup([*self.fields, *self.features, *self.extras, *self.ignored], "")
        given: dict[str, Any] = {
            role: known.find(name) or name for role in _DESIGN if (name := getattr(options, role))
        }
        kinds = {name: _DESIGN[role] for role, name in given.items()}
        given |= {key: value for key in _RULES if (value := getattr(options, key))}
        if options.close_after is not None:
            given["close_after"] = parse_duration(options.close_after).total_seconds()
        schema = replace(self, **given, kinds={**kinds, **self.kinds})
        for role in given.keys() & _DESIGN.keys():
            others = [self.bag, *self.targets, *(getattr(schema, r) for r in _DESIGN if r != role)]
            if given[role] in others + [*self.keys, *self.covariates] * (role == "time"):
                raise InputError(
                    f"{flag(role)} {given[role]} has another role. Give a column of its own."
                )
        for key, needed in _NEEDS.items():
            if getattr(schema, key) and not getattr(schema, needed):
                raise InputError(f"{flag(key)} needs {flag(needed)}. Give that too.")
        return schema

    def describe(self) -> list[str]:
        """Return a line of text for each role, for the user to check."""

        def with_kinds(names: Iterable[str]) -> list[str]:
            return [name + " (text)" * (self.kinds.get(name) == "text") for name in names]

        bag = f"one per {self.bag_from}, named after it" if self.bag_from else self.bag
        bag = "one per file, named after its path" if self.bag_from == "path" else bag
        windows = f"in windows of {self.window}, " if self.window else ""
        with_roles = (*self.design, *self.keys)
        roles = {
            "bag": ["/".join(self.id_parts) or bag],
            "time": [f"{self.time} ({windows}{self.time_zone or 'UTC'})"] if self.time else [],
            "where": [self.where] if self.where else [],
            "min points": [f"{self.min_points:,}"] if self.min_points else [],
            "weight": [self.weight] if self.weight else [],
            "numeric": list(self.numeric),
            "categorical": list(self.categorical),
            "channels": ["by detector"] * (self.channels == "detector")
            + ["compensated"] * self.compensate,
            "transformed": [f"{name} ({rule})" for name, rule in self.transforms.items()],
            "targets": with_kinds(self.targets),
            "covariates": with_kinds(self.covariates),
            "group": [self.group] if self.group else [],
            "bag weight": [self.bag_weight] if self.bag_weight else [],
            "ignored": [name for name in (*self.extras, *self.ignored) if name not in with_roles],
        }
        return [f"{role}: {_abbreviate(names)}" for role, names in roles.items() if names]

    def to_json(self) -> dict[str, Any]:
        """Return the schema as a dictionary of JSON values."""
        items = asdict(self).items()
        record = {key: list(value) if isinstance(value, tuple) else value for key, value in items}
        record["orders"] = {name: list(classes) for name, classes in self.orders.items()}
        # The release wrote none of these keys, and its fingerprints must hold.
        unwritten: dict[str, Any] = {
            "raw_arrays": True,
            "orders": {},
            "keys": [],
            "missing_code": [],
            "close_after": 0.0,
            "numbered": False,
            "compensate": False,
            "channels": "marker",
            "detectors": {},
            "divides_gains": False,
            "path_root": "",
            "path_depth": 0,
            **dict.fromkeys([*_DESIGN, *_RULES, "window", "where"]),
        }
        return {
            key: value for key, value in record.items() if (key, value) not in unwritten.items()
        }

    @classmethod
    def from_json(cls, record: Mapping[str, Any]) -> Schema:
        """Rebuild a schema from `to_json`, validating it, since a model file may be untrusted."""
        from pydantic import ValidationError

        try:
            schema: Schema = _adapter().validate_python(record, extra="forbid")
        except ValidationError as error:
            place = "".join(f" at {key!r:.40}" for key in error.errors()[0]["loc"][:1])
            raise InputError(f"The stored roles of the columns are damaged{place}.") from None
        for rule in schema.transforms.values():
            Transform.parse(rule)
        checked = (*_RULES, "window", "where", "missing_code", "channels")
        ReadOptions.of(**{key: getattr(schema, key) for key in checked})
        return schema if "raw_arrays" in record else replace(schema, raw_arrays=True)


@cache
def _adapter() -> Any:
    """Build the validator once, since that takes longer than a task's reading of a link."""
    from pydantic import TypeAdapter

    return TypeAdapter(Schema)


def _abbreviate(names: list[str], limit: int = 12) -> str:
    if len(names) <= limit:
        return ", ".join(names)
    return f"{', '.join(names[: limit - 2])}, …, {names[-1]} ({len(names):,} columns)"
