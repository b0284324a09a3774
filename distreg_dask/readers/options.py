"""What the user says about their files."""

from __future__ import annotations

import codecs
from collections.abc import Iterable
from dataclasses import dataclass, fields
from typing import Any, Literal

from distreg_dask.errors import InputError, listing, suggestion
from distreg_dask.readers.transforms import Transform

ARRAY_OPTIONS = ("points", "offsets", "ids", "obsm")

_CHOICES = {
    "bag_from": ("file", "folder"),
    "unmatched": ("error", "skip"),
    "aggregate": ("mean",),
    "missing": ("error", "drop", "impute"),
    "decimal": (".", ","),
}
_DELIMITERS = {"tab": "\t", "\\t": "\t", "space": " ", "comma": ",", "semicolon": ";", "bar": "|"}


@dataclass(frozen=True)
class ReadOptions:
    """How to read points and targets. Every default means "not given".

    Attributes
    ----------
    bag : str, optional
        The column that says which bag a row belongs to. By default, the one named "bag".
    bag_from : {"file", "folder"}, optional
        Make each file one bag, named after the file or after its folder.
    target : tuple of str
        A column to predict, of the points or of the --targets table.
    weight : str, optional
        The column of the points' weights.
    covariate : tuple of str
        A column that describes a whole bag, of the points or of the --targets table.
    targets : path or frame, optional
        A table with a row per bag that holds targets and covariates.
    targets_id : str, optional
        The column of the --targets table that holds the bags' ids.
    unmatched : {"error", "skip"}
        What to do with a row of the --targets table whose id is no bag.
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
    transform : tuple of str
        Transform matching columns, as in 'CD*=arcsinh:150'; also log, log2, log10, log1p, sqrt.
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
        The array of points in a Zarr group or .npz file. By default, "points".
    offsets : str, optional
        The array of the bags' n + 1 boundaries in a Zarr group or .npz file.
    ids : str, optional
        The array of the bags' ids in a Zarr group or .npz file.
    obsm : str, optional
        Take AnnData's points from this obsm key instead of X.
    """

    bag: str | None = None
    bag_from: Literal["file", "folder"] | None = None
    target: tuple[str, ...] = ()
    weight: str | None = None
    covariate: tuple[str, ...] = ()
    targets: Any = None
    targets_id: str | None = None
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

    @classmethod
    def of(cls, **keywords: Any) -> ReadOptions:
        """Options from loose keywords: None means not given, and one name may stand for a tuple."""
        defaults = {field.name: field.default for field in fields(cls)}
        for key in keywords:
            if key not in defaults:
                raise InputError(f"There is no reading option {key!r}. {suggestion(key, defaults)}")
        given = {key: value for key, value in keywords.items() if value is not None}
        return cls(**{key: _coerced(key, value, defaults[key]) for key, value in given.items()})

    def __post_init__(self) -> None:
        for key, choices in _CHOICES.items():
            if (value := getattr(self, key)) not in (None, *choices):
                raise InputError(f"{flag(key)} is {value!r}. Choose from {listing(choices)}.")
        for text in self.transform:
            Transform.parse(text)
        if self.bag and self.bag_from:
            raise InputError("--bag and --bag-from both say what the bags are. Give one of them.")
        if self.separator is not None and (len(self.separator) != 1 or self.separator in '"\r\n'):
            raise InputError(f"--delimiter is {self.delimiter!r}. Give one character, or 'tab'.")
        if self.encoding is not None:
            try:
                codecs.encode("", self.encoding).decode(self.encoding)
            except (LookupError, TypeError, AttributeError):
                raise InputError(
                    f"--encoding is {self.encoding!r}. Give a name such as 'utf-8' or 'cp1250'."
                ) from None

    @property
    def separator(self) -> str | None:
        """The character that `delimiter` stands for."""
        return None if self.delimiter is None else _DELIMITERS.get(self.delimiter, self.delimiter)


def flag(key: str) -> str:
    """The command line's spelling of an option."""
    return "--" + key.replace("_", "-")


def _coerced(key: str, value: Any, default: object) -> Any:
    if key == "targets":
        return value
    if isinstance(default, tuple):
        names = (
            list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
        )
        if all(isinstance(name, str) for name in names):
            return tuple(dict.fromkeys(names))
        wanted = "a name or a list of names"
    elif key == "no_header":
        if isinstance(value, bool):
            return value
        wanted = "true or false"
    elif key == "skip_rows":
        if isinstance(value, int) and value >= 0:
            return value
        wanted = "a whole number, 0 or more"
    else:
        if isinstance(value, str):
            return value
        wanted = "text"
    raise InputError(f"{flag(key)} must be {wanted}, not {value!r:.60}.")
