"""The options that say how to read a user's files, and their validation."""

from __future__ import annotations

import codecs
import math
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, fields
from datetime import timedelta
from functools import cache
from typing import TYPE_CHECKING, Annotated, Any, Literal, get_type_hints
from zoneinfo import ZoneInfo

from distreg_dask.core.durations import parse_duration
from distreg_dask.errors import InputError, suggestion
from distreg_dask.readers.transforms import Transform

if TYPE_CHECKING:
    from pydantic import BaseModel

# The options that name an array inside a file. A study remembers them for later files.
ARRAY_OPTIONS = ("points", "offsets", "ids", "obsm", "layer")

_ONE_OR_SEVERAL = ("bag", "targets_id")  # One name stays text, and is not made a tuple.
_DELIMITERS = {"tab": "\t", "\\t": "\t", "space": " ", "comma": ",", "semicolon": ";", "bar": "|"}


@dataclass(frozen=True)
class ReadOptions:
    """How to read the points and their targets. Every option may be left out.

    Each option is also a flag of ``distreg add`` and a key of a config file. An option that takes
    several names accepts one name or any iterable of them. A bad value raises `InputError`.

    Parameters
    ----------
    bag : str or tuple of str, optional
        The column that says which bag a row belongs to. By default, the column named "bag". Repeat
        it for an id that is made of several.
    bag_from : {"file", "folder", "path"}, optional
        Make each file one bag, named after the file, its folder or its path, as in plate1/A01.
    target : tuple of str
        A column to predict, in the points or the --targets table. Repeat it for several.
    weight : str, optional
        The column that holds the points' weights. By default, the weights are equal.
    covariate : tuple of str
        A column that describes a whole bag, in the points or the --targets table.
    group : str, optional
        A column, in the points or the --targets table, whose value related bags share, such as
        their patient. Those bags are held out together.
    bag_weight : str, optional
        A column, in the points or the --targets table, that says how much each bag counts.
    time : str, optional
        A column of times, in the points or the --targets table. A bag's time is its latest, and
        models are then judged on later bags than they were fitted to.
    window : str or timedelta, optional
        Cut the bags by --time, into windows of this length: such as 15m, 6h, 1d, 1w or 1mo.
    time_zone : str, optional
        The zone, such as Europe/Paris, whose clock cuts the windows. By default, UTC.
    time_format : str, optional
        How times are written, if not with the year first: such as '%d/%m/%Y %H:%M', or s, ms, us
        or ns for a count since 1970.
    close_after : str or timedelta, optional
        Use a window only once it has been over for this long, such as 2h. By default, at once.
    where : str, optional
        Read only the rows for which this is true, as in "hour < 12 and carrier != 'UA'".
    min_points : int, optional
        Use a bag only once it has this many points.
    targets : path or frame, optional
        A table with a row per bag that holds targets and covariates.
    targets_id : str or tuple of str, optional
        The column of the --targets table that holds the bags' ids. Repeat it for their parts.
    unmatched : {"error", "skip"}
        What to do with a row of the --targets table whose id matches no bag.
    aggregate : {"mean"}, optional
        Use the weighted mean of a target that varies within a bag.
    features : tuple of str
        Use only the columns that match this pattern as features.
    ignore : tuple of str
        Do not use the columns that match this pattern as features.
    categorical : tuple of str
        Read the columns that match this pattern as categories, even if they hold numbers.
    missing : {"error", "drop", "impute"}, optional
        What to do with a missing number: stop (the default), drop its row, or use the mean.
    missing_code : tuple of str
        A number that stands for a missing one, such as -9999. Repeat it for several.
    transform : tuple of str
        Transform the columns that match a pattern, as in 'CD*=arcsinh:150'. The other functions
        are log, log2, log10, log1p and sqrt.
    no_header : bool
        The files have no header row. Their columns are c1, c2 and so on.
    delimiter : str, optional
        The character between cells, or "tab" or "space". Detected by default.
    decimal : {".", ","}, optional
        The decimal mark. Detected by default.
    encoding : str, optional
        The text encoding, if it is not UTF-8, UTF-16 or Windows-1252.
    skip_rows : int, optional
        The number of rows above the header of the points. Detected by default.
    sheet : str, optional
        The workbook sheet that holds the points.
    targets_sheet : str, optional
        The workbook sheet that holds the --targets table.
    points : str, optional
        The name of the array of points in a Zarr group, .npz or HDF5 file. By default, "points".
    offsets : str, optional
        The name of the array of the bags' n + 1 boundaries, or of their n lengths, in such a file.
    ids : str, optional
        The name of the array of the bags' ids in such a file.
    obsm : str, optional
        Take AnnData's points from this obsm key instead of X.
    layer : str, optional
        Take AnnData's points from this layer instead of X.
    compensate : bool
        Apply each FCS file's own spillover matrix, before any --transform.
    channels : {"marker", "detector"}, optional
        Match FCS files' channels by their marker (the default) or by their detector.

    Examples
    --------
    >>> ReadOptions(bag="county", ignore=["row", "notes*"]).ignore
    ('row', 'notes*')
    """

    bag: tuple[str, ...] | str | None = None
    bag_from: Literal["file", "folder", "path"] | None = None
    target: tuple[str, ...] = ()
    weight: str | None = None
    covariate: tuple[str, ...] = ()
    targets: Any = None
    targets_id: tuple[str, ...] | str | None = None
    unmatched: Literal["error", "skip"] = "error"
    aggregate: Literal["mean"] | None = None
    features: tuple[str, ...] = ()
    ignore: tuple[str, ...] = ()
    categorical: tuple[str, ...] = ()
    missing: Literal["error", "drop", "impute"] | None = None
    transform: tuple[str, ...] = ()
    no_header: bool = False
    delimiter: str | None = None
    decimal: Literal[".", ","] | None = None
    encoding: str | None = None
    skip_rows: int | None = None
    sheet: str | None = None
    targets_sheet: str | None = None
    points: str | None = None
    offsets: str | None = None
    ids: str | None = None
    obsm: str | None = None
    group: str | None = None
    bag_weight: str | None = None
    time: str | None = None
    window: str | timedelta | None = None
    time_zone: str | None = None
    time_format: str | None = None
    close_after: str | timedelta | None = None
    where: str | None = None
    min_points: int | None = None
    layer: str | None = None
    missing_code: tuple[str, ...] = ()
    compensate: bool = False
    channels: Literal["marker", "detector"] | None = None

    @classmethod
    def of(cls, **keywords: Any) -> ReadOptions:
        """Build options from keywords, where None stands for an option's default.

        Parameters
        ----------
        **keywords
            Any fields of `ReadOptions`. An unknown name raises `InputError`, with a suggestion.

        Returns
        -------
        ReadOptions
            The validated options.

        Examples
        --------
        >>> options = ReadOptions.of(target="vote", unmatched=None)
        >>> options.target, options.unmatched
        (('vote',), 'error')
        """
        known = [field.name for field in fields(cls)]
        for key in keywords:
            if key not in known:
                raise InputError(f"There is no reading option {key!r}. {suggestion(key, known)}")
        return cls(**keywords)

    def __post_init__(self) -> None:
        # The command line builds default options as it starts, which must not import pydantic.
        if any(getattr(self, field.name) is not field.default for field in fields(self)):
            vars(self).update(_validate(vars(self)))

    @property
    def bag_columns(self) -> tuple[str, ...]:
        """The names that `bag` gives."""
        return _as_tuple(self.bag or ())

    @property
    def targets_id_columns(self) -> tuple[str, ...]:
        """The names that `targets_id` gives."""
        return _as_tuple(self.targets_id or ())

    @property
    def separator(self) -> str | None:
        """The character that `delimiter` stands for, such as a tab for "tab"."""
        return None if self.delimiter is None else _DELIMITERS.get(self.delimiter, self.delimiter)


def flag(key: str) -> str:
    """Return the command line's spelling of an option: ``skip_rows`` gives ``--skip-rows``."""
    return "--" + key.replace("_", "-")


def _validate(values: dict[str, Any]) -> dict[str, Any]:
    """Return the value of every option, or raise an `InputError` that names the first bad flag."""
    from pydantic import ValidationError

    given = {key: value for key, value in values.items() if value is not None}
    try:
        return vars(_build_model().model_validate(given))
    except ValidationError as error:
        fault = error.errors()[0]
    if fault["type"] == "value_error":  # The validators below write their own messages.
        raise InputError(str(fault["ctx"]["error"]))
    key = str(fault["loc"][0])
    if fault["type"] == "literal_error":
        raise InputError(f"{flag(key)} is {given[key]!r:.60}. Choose {fault['ctx']['expected']}.")
    rule = fault["msg"].removeprefix("Input should be ")
    if getattr(ReadOptions, key) == () or key in _ONE_OR_SEVERAL:
        rule = "a name or a list of names"
    raise InputError(f"{flag(key)} must be {rule}, not {given[key]!r:.60}.")


@cache
def _build_model() -> type[BaseModel]:
    """Build a pydantic model from the annotations of `ReadOptions` and a few further rules."""
    import pydantic
    from pydantic import AfterValidator, BeforeValidator, Field

    names = Annotated[tuple[str, ...], BeforeValidator(_as_tuple), AfterValidator(_drop_repeats)]
    hints = get_type_hints(ReadOptions)
    types = {key: names if hint == tuple[str, ...] else hint for key, hint in hints.items()}
    types |= {
        "transform": Annotated[names, AfterValidator(_check_transforms)],
        "missing_code": Annotated[names, BeforeValidator(_check_codes)],
        "delimiter": Annotated[str, AfterValidator(_check_delimiter)],
        "encoding": Annotated[str, AfterValidator(_check_encoding)],
        "skip_rows": Annotated[int, Field(ge=0, strict=False)],
        "min_points": Annotated[int, Field(ge=1, strict=False)],
        "window": Annotated[Any, AfterValidator(_check_window)],
        "close_after": Annotated[Any, AfterValidator(_check_close_after)],
        "time_zone": Annotated[str, AfterValidator(_check_time_zone)],
        "time_format": Annotated[str, AfterValidator(_check_time_format)],
        "where": Annotated[str, AfterValidator(_check_where)],
        **dict.fromkeys(_ONE_OR_SEVERAL, Annotated[names, AfterValidator(_unwrap_one)]),
    }
    definitions: dict[str, Any] = {key: (types[key], getattr(ReadOptions, key)) for key in hints}
    validators: dict[str, Any] = {"bags": pydantic.model_validator(mode="after")(_check_bag_source)}
    return pydantic.create_model(
        "ReadOptionsModel", __config__={"strict": True}, __validators__=validators, **definitions
    )


def _as_tuple(value: Any) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)


def _drop_repeats(names: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(names))


def _unwrap_one(names: tuple[str, ...]) -> tuple[str, ...] | str | None:
    return names[0] if len(names) == 1 else names or None


def _check_window(value: Any) -> str:
    from distreg_dask.readers.events.windows import Window

    return str(Window.parse(value))


def _check_close_after(value: Any) -> timedelta:
    try:
        return parse_duration(value)
    except ValueError as error:
        raise ValueError(f"--close-after is {value!r:.60}, but {error}.") from None


def _check_time_zone(name: str) -> str:
    try:
        return ZoneInfo(name).key
    except (LookupError, ValueError, OSError):
        raise ValueError(
            f"--time-zone is {name!r:.60}. Give a name such as 'UTC' or 'America/New_York'."
        ) from None


def _check_time_format(text: str) -> str:
    from distreg_dask.readers.cell_parser import PER_SECOND
    from distreg_dask.readers.events.times import Clock

    with suppress(ValueError, re.error):
        Clock(format=text).parse(["1"])
        if text in PER_SECOND or "%y" in text.lower():
            return text
    raise ValueError(
        f"--time-format is {text!r:.60}. Give strftime's codes with a year among them, as in "
        "'%d/%m/%Y %H:%M', or one of s, ms, us and ns for a count since 1970."
    )


def _check_where(text: str) -> str:
    from distreg_dask.readers.events.filters import RowFilter

    RowFilter(text)
    return text


def _check_codes(value: Any) -> tuple[str, ...]:
    """Spell each code in one way, whether it came as a number or as text."""
    try:
        if all(math.isfinite(number) for number in [*map(float, _as_tuple(value))]):
            return tuple(repr(float(code)).removesuffix(".0") for code in _as_tuple(value))
    except (TypeError, ValueError):
        pass
    raise ValueError(f"--missing-code is {value!r:.60}. Give a number, such as -9999.")


def _check_transforms(texts: tuple[str, ...]) -> tuple[str, ...]:
    for text in texts:
        Transform.parse(text)
    return texts


def _check_delimiter(delimiter: str) -> str:
    if delimiter not in _DELIMITERS and (len(delimiter) != 1 or delimiter in '"\r\n'):
        raise ValueError(f"--delimiter is {delimiter!r}. Give one character, or 'tab'.")
    return delimiter


def _check_encoding(encoding: str) -> str:
    try:
        codecs.encode("", encoding).decode(encoding)
    except (LookupError, TypeError, AttributeError):
        raise ValueError(
            f"--encoding is {encoding!r}. Give a name such as 'utf-8' or 'cp1250'."
        ) from None
    return encoding


def _check_bag_source(options: Any) -> Any:
    if options.bag and options.bag_from:
        raise ValueError("--bag and --bag-from both say what the bags are. Give one of them.")
    return options
