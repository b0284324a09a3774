"""Parsing cells into numbers and categories, in the many ways that people write them."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from uuid import UUID

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distreg_dask.core.arrays import Array
from distreg_dask.errors import InputError
from distreg_dask.readers.column_lookup import normalize_text
from distreg_dask.readers.missing_codes import blank_codes, codes_in
from distreg_dask.readers.table import Column, RowBatch, SourceTable

MISSING_TEXT = frozenset({"", "na", "n/a", "#n/a", "<na>", "nan", "null", "\\n", "?", "."})
# Among numbers, these further spellings can only mean "missing". Elsewhere they may be categories.
MISSING_NUMBER = MISSING_TEXT | {
    "none",
    "nil",
    "missing",
    "n.a.",
    "-nan",
    "nat",
    "-",
    "--",
    "–",
    "—",
    "..",
}

_GROUP_SEPARATORS = " '’\u00a0\u202f\u2009"
_UNITS = "[$€£¥%]"
_NO_UNIT = pa.array([""])
_OTHER_MARK = {".": ",", ",": "."}
_INFINITE = r"^[+-]?inf(inity)?$"
# As pandas, Python and spreadsheets write it: "-1 days +23:30:00", "1 day, 2:00:00", "26:00:00".
_DURATION = (
    r"^(?:(?P<days>-?\d+) days?,? ?)?"
    r"(?:(?P<sign>[+-]?)(?P<hours>\d+):(?P<minutes>[0-5]\d):(?P<seconds>[0-5]\d(?:\.\d+)?))$"
)
PER_SECOND = {"s": 1.0, "ms": 1e3, "us": 1e6, "ns": 1e9}


def _number_pattern(mark: str) -> str:
    group = f"[{_OTHER_MARK[mark]}{_GROUP_SEPARATORS}]"
    whole = rf"(\d+|[1-9]\d{{0,2}}({group}\d{{3}})+|[1-9]\d?({group}\d\d)+{group}\d{{3}})"
    return rf"^[+-]?({whole}([{mark}]\d*)?|[{mark}]\d+)(e[+-]?\d+)?$"


_NUMBER = {mark: _number_pattern(mark) for mark in _OTHER_MARK}


def is_number(text: str) -> bool:
    """Return whether one cell is a number, with either decimal mark."""
    return any(re.match(pattern, text.strip().lower()) for pattern in _NUMBER.values())


def is_text(column: Column) -> bool:
    """Return whether a column is stored as plain strings."""
    return bool(pa.types.is_string(column.type) or pa.types.is_large_string(column.type))


def decode_column(column: Column) -> Column:
    """Undo dictionary encoding, and convert bytes, UUIDs and the like to plain strings."""
    if pa.types.is_dictionary(column.type):
        return decode_column(column.dictionary).take(column.indices)
    if column.type in (pa.binary(), pa.large_binary(), pa.string_view(), pa.binary_view()):
        return column.cast(pa.large_string())
    if pa.types.is_fixed_size_binary(column.type):
        return _spell_bytes(column, lambda value: _as_text(value) or value.hex())
    if pa.types.is_decimal(column.type) and column.type.bit_width < 128:  # Few kernels take these.
        return column.cast(pa.decimal128(column.type.precision, column.type.scale))
    if pa.types.is_run_end_encoded(column.type):
        return decode_column(pc.run_end_decode(column))
    match getattr(column.type, "extension_name", None):
        case "arrow.uuid":
            return _spell_bytes(column.storage, lambda value: str(UUID(bytes=value)))
        case "arrow.bool8":
            return column.storage.cast(pa.bool_())
        case "pandas.period" | "pandas.interval":
            return pa.array(column.to_pandas().astype("str"), pa.large_string())
    return column


def as_strings(column: Column) -> list[str]:
    """Return each value as normalized text. A null gives "", and a whole number has no ".0"."""
    if pa.types.is_floating(column.type):
        numbers = column.to_numpy(zero_copy_only=False)
        return ["" if np.isnan(number) else str(number).removesuffix(".0") for number in numbers]
    if pa.types.is_decimal(column.type):
        plain = ("" if number is None else f"{number:f}" for number in column.to_pylist())
        return [text.rstrip("0").rstrip(".") if "." in text else text for text in plain]
    return [normalize_text(text or "") for text in column.cast(pa.large_string()).to_pylist()]


def as_ids(column: Column) -> list[str]:
    """Do as `as_strings` does, but write a typed time without its final zeros."""
    texts = as_strings(column)
    if pa.types.is_timestamp(column.type):
        return [*map(short_time, texts)]
    return texts


def short_time(text: str) -> str:
    """Leave out a timestamp's fraction of a second if it is 0, and any midnight."""
    return re.sub(r"( 00:00:00)?(\.0+)?$", "", text, count=1)


def as_codes(
    column: Column, spell: Callable[[Column], list[str]] = as_strings
) -> tuple[Array, list[str]]:
    """Return a plain column as integer codes, and the texts that they index."""
    if column.type == pa.null():
        return np.zeros(len(column), np.int32), [""]
    encoded = column.dictionary_encode(null_encoding="encode")
    return encoded.indices.to_numpy(), spell(encoded.dictionary)


class CellParser:
    """Parses the columns of one table, and holds each column to one decimal mark and one unit.

    A column's decimal mark is `decimal` if that is given. Otherwise it is inferred from the
    column's own cells or, failing that, from the other columns of `first_batch`. A cell such as
    ``1,234`` fits both marks. If nothing else decides, `fallback_mark` is used, and without one it
    is an error.
    """

    def __init__(
        self,
        table: SourceTable,
        first_batch: RowBatch,
        decimal: str | None = None,
        fallback_mark: str | None = None,
    ) -> None:
        self._table = table
        self._first_batch = first_batch
        self._given_mark = decimal
        self._fallback_mark = fallback_mark
        self._marks: dict[str, str] = {}
        self._units: dict[str, str] = {}

    def column(self, batch: RowBatch, name: str) -> Column:
        """Return a column as a plain array, or raise `InputError` if its type is unusable."""
        try:
            column = decode_column(batch.columns[name])
        except pa.ArrowInvalid:
            raise self._unusable_column_error(name, "bytes") from None
        if pa.types.is_nested(column.type) or isinstance(column.type, pa.BaseExtensionType):
            raise self._unusable_column_error(name, str(column.type))
        return column

    def kind(self, batch: RowBatch, name: str) -> str | None:
        """Return "number" or "text" for a column, or None if it has no value in this batch.

        A column of numbers with a few words in it counts as "number", so that `numbers` reports the
        words as errors.
        """
        column = self.column(batch, name)
        if pc.all(column.is_null(nan_is_null=True), min_count=0).as_py():
            return None
        if pa.types.is_dictionary(batch.columns[name].type):
            return "text"
        if pa.types.is_fixed_size_binary(batch.columns[name].type):
            if not all(map(_as_text, batch.columns[name].drop_null().unique().to_pylist())):
                raise self._unusable_column_error(name, "bytes")
            return "text"
        if not is_text(column):
            return "number" if _is_numeric(column) or _is_duration(column) else "text"
        if _parse_plain_numbers(column) is not None:
            return "number"
        values, counts = pc.value_counts(column).flatten()
        cells = _normalize_cells(values)
        numbers = _matches(cells, *_NUMBER.values(), _INFINITE, _DURATION)
        words = ~numbers & cells.is_valid().to_numpy(zero_copy_only=False)
        if not numbers.any():
            return None if not words.any() else "number" if _are_measurements(cells) else "text"
        counts = counts.to_numpy()
        mostly_numbers = numbers.sum() > words.sum() or counts[numbers].sum() >= counts[words].sum()
        return "number" if mostly_numbers else "text"

    def numbers(self, batch: RowBatch, name: str, missing_codes: Sequence[str] = ()) -> Array:
        """Return a column as float64, or as float32 if it is stored so. Missing is NaN.

        A duration, or a time of day, is its number of seconds. The `missing_codes` become NaN too.
        """
        column = self.column(batch, name)
        if pa.types.is_fixed_size_binary(batch.columns[name].type):
            raise self._unusable_column_error(name, "bytes")  # Hexadecimal can look like a number.
        if is_text(column):
            column = self._parse_numbers(batch, name, column)
        elif _is_duration(column):
            column = _duration_seconds(column)
        elif column.type in (pa.float16(), pa.float32()):
            column = column.cast(pa.float32())
        elif pa.types.is_decimal(column.type):
            column = column.cast(pa.string()).cast(pa.float64())  # The direct cast is inexact.
        elif _is_numeric(column) or column.type in (pa.bool_(), pa.null()):
            column = column.cast(pa.float64(), safe=False)
        else:
            raise self._unusable_column_error(name, f"{column.type} values, not numbers")
        codes = codes_in(batch.columns[name], missing_codes)
        return blank_codes(column.to_numpy(zero_copy_only=False), codes)

    def categories(self, batch: RowBatch, name: str) -> tuple[Array, list[str]]:
        """Return a column as integer codes, and the list of texts that they index.

        A value gets the same text whichever format it came from, and a missing value gets "".
        """
        codes, texts = as_codes(self.column(batch, name))
        return codes, [self._normalize_category(text) for text in texts]

    def orders(
        self, batch: RowBatch, columns: Mapping[str, str | None]
    ) -> dict[str, tuple[str, ...]]:
        """Return the levels of those `columns`, by name, that are typed as ordered categories."""
        typed = {name: batch.columns[column] for name, column in columns.items() if column}
        return {
            name: tuple(map(self._normalize_category, as_strings(decode_column(column.dictionary))))
            for name, column in typed.items()
            if pa.types.is_dictionary(column.type) and column.type.ordered
        }

    def ids(self, batch: RowBatch, name: str) -> list[str]:
        """Return a column as it is written. Unlike in `categories`, "NA" is not missing."""
        return as_ids(self.column(batch, name))

    def conventions(self) -> dict[tuple[str, str], str | None]:
        """Return the marks and units that it has settled on, to compare with another parser's."""
        return {
            ("table", "mark"): self._likely_mark,
            **{("mark", name): mark for name, mark in self._marks.items()},
            **{("unit", name): unit for name, unit in self._units.items()},
        }

    def _normalize_category(self, text: str) -> str:
        lower = text.lower()
        if lower in MISSING_TEXT:
            return ""
        if lower in ("true", "false"):
            return lower
        if "," in text and re.fullmatch(r"-?\d+,\d+", text) and self._common_mark == ",":
            text = text.replace(",", ".")
        return text[:-2] if text.endswith(".0") and re.fullmatch(r"-?\d+\.0", text) else text

    def _parse_numbers(self, batch: RowBatch, name: str, column: Column) -> Column:
        plain = _parse_plain_numbers(column)
        likely_mark = self._marks.get(name) or self._likely_mark
        if plain is not None and (likely_mark == "." or name in batch.native_numbers):
            self._remember_mark(name, column, ".")
            self._check_unit(batch, name, _NO_UNIT)
            return plain
        cells = _normalize_cells(column)
        if _contains(column, b":") and _matches(cells.drop_null(), _DURATION).all():
            self._check_unit(batch, name, pc.if_else(cells.is_valid(), ":", None))
            return _parse_durations(cells)
        mark = self._choose_mark(batch, name, cells)
        self._remember_mark(name, column, mark)
        valid = cells.is_valid().to_numpy(zero_copy_only=False)
        invalid = valid & ~_matches(cells, _NUMBER[mark], _INFINITE)
        if name in batch.native_numbers and mark == ",":
            invalid |= _matches(cells, r"^[^,]*\.[^,]*$")  # A native number has no grouping.
        if invalid.any():
            raise self._not_a_number_error(batch, name, int(invalid.argmax()), mark)
        units = pc.struct_field(pc.extract_regex(column, f"(?P<unit>{_UNITS}|$)"), "unit")
        self._check_unit(batch, name, pc.if_else(valid, units, None))
        cells = pc.replace_substring_regex(cells, f"[{_OTHER_MARK[mark]}{_GROUP_SEPARATORS}]", "")
        numbers = pc.replace_substring(cells, ",", ".").cast(pa.float64())
        return pc.divide(numbers, 100) if self._units.get(name) == "%" else numbers

    def _choose_mark(self, batch: RowBatch, name: str, cells: Column) -> str:
        if (
            mark := self._given_mark
            or self._marks.get(name)
            or _infer_mark(cells)
            or self._common_mark
        ):
            return mark
        ambiguous = _matches(cells, "," if self._table.decimal else "[.,]")
        ambiguous &= _matches(cells, _NUMBER["."])
        if ambiguous.any():
            if self._fallback_mark:
                return self._fallback_mark
            row = int(ambiguous.argmax())
            raise InputError(
                f"{self._table.locate(batch, row, name)}: in {cells[row].as_py()!r} the mark could "
                "be a decimal mark or a thousands separator. Give --decimal ',' or --decimal '.'."
            )
        return "."

    def _remember_mark(self, name: str, column: Column, mark: str) -> None:
        """Fix a column's decimal mark, at the first batch that holds a point or a comma."""
        if name not in self._marks and (_contains(column, b".") or _contains(column, b",")):
            self._marks[name] = mark

    @cached_property
    def _likely_mark(self) -> str | None:
        """The decimal mark to try first. A table without commas skips the costly inference."""
        if self._given_mark is None and self._table.decimal:
            texts = filter(is_text, self._first_batch.columns.values())
            if not any(_contains(column, b",") for column in texts):
                return self._table.decimal
        return self._common_mark or self._table.decimal

    @cached_property
    def _common_mark(self) -> str | None:
        """The decimal mark on which the table's columns of numbers agree, or None."""
        if self._given_mark:
            return self._given_mark
        texts = [
            column[:10_000] for column in self._first_batch.columns.values() if is_text(column)
        ]
        marks = set()
        for cells in (_normalize_cells(column).drop_null() for column in texts):
            if _matches(cells, *_NUMBER.values()).all():
                marks.add(_infer_mark(cells))
        marks.discard(None)
        return marks.pop() if len(marks) == 1 else None

    def _check_unit(self, batch: RowBatch, name: str, units: Column) -> None:
        for unit in units.drop_null().unique().to_pylist():
            if self._units.setdefault(name, unit) != unit:
                row = pc.index(units, unit).as_py()
                raise InputError(
                    f"{self._table.locate(batch, row, name)}: {batch.columns[name][row].as_py()!r} "
                    "has another unit than the numbers above it. Write them all in one unit."
                )

    def _not_a_number_error(self, batch: RowBatch, name: str, row: int, mark: str) -> InputError:
        text = batch.columns[name][row].as_py()
        start = f"{self._table.locate(batch, row, name)}: {text!r:.60} is not a number"
        if is_number(text):
            return InputError(
                f"{start} with the decimal mark {mark!r}. Write the column with one mark "
                "throughout, or name it with --decimal."
            )
        if self._may_be_units(batch, row):
            start += f". If row {batch.rows[row]} gives units, remove it or put each in brackets"
        return InputError(
            f"{start}. Correct the cell or empty it; if the column holds categories, give "
            f"--categorical {name!r} when it is first added."
        )

    def _may_be_units(self, batch: RowBatch, row: int) -> bool:
        """Return whether a row could give units: it is the first, and holds no number."""
        cells = (str(column[row].as_py()) for column in batch.columns.values())
        return batch.rows[row] == self._first_batch.rows[0] and not any(map(is_number, cells))

    def _unusable_column_error(self, name: str, content: str) -> InputError:
        return InputError(
            f"{self._table.display_name}: column {name!r} holds {content}. Give one number or "
            "category per cell, or leave it out with --ignore."
        )


def _spell_bytes(column: Column, spell: Callable[[bytes], str]) -> Column:
    encoded = column.dictionary_encode()
    texts = pa.array(map(spell, encoded.dictionary.to_pylist()), pa.large_string())
    return texts.take(encoded.indices)


def _as_text(value: bytes) -> str | None:
    """Return bytes of a fixed width as the text that they hold, if they hold one."""
    with suppress(UnicodeDecodeError):
        if (text := value.rstrip(b"\0").decode()).isprintable():
            return text
    return None


def _is_numeric(column: Column) -> bool:
    checks = (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal)
    return any(check(column.type) for check in checks)


def _is_duration(column: Column) -> bool:
    """Return whether a column is typed as lengths of time, or as times since midnight."""
    return bool(pa.types.is_duration(column.type) or pa.types.is_time(column.type))


def _duration_seconds(column: Column) -> Column:
    counts = column.view(pa.int32() if column.type.bit_width == 32 else pa.int64())
    return pc.divide(counts.cast(pa.float64(), safe=False), PER_SECOND[column.type.unit])


def _parse_durations(cells: Column) -> Column:
    """Convert cells that match `_DURATION` to seconds."""
    parts = pc.extract_regex(cells, _DURATION)
    days, hours, minutes, seconds = (
        pc.replace_substring_regex(pc.struct_field(parts, name), "^$", "0").cast(pa.float64())
        for name in ("days", "hours", "minutes", "seconds")
    )
    sign = pc.if_else(pc.equal(pc.struct_field(parts, "sign"), "-"), -1.0, 1.0)
    clock = pc.add(pc.multiply(pc.add(pc.multiply(hours, 60), minutes), 60), seconds)
    return pc.add(pc.multiply(days, 86_400), pc.multiply(sign, clock))


def _parse_plain_numbers(column: Column) -> Column | None:
    """Return the column as float64 if every cell is a plain literal like -1.5e3, else None."""
    try:
        column[:8].cast(pa.float64())  # Arrow is slow to fail on a whole column of words.
        return column.cast(pa.float64())
    except pa.ArrowInvalid:
        return None


def _normalize_cells(column: Column) -> Column:
    """Lower-case the cells, strip spaces and units, and write negatives with a leading minus.

    Missing values become null.
    """
    cells = pc.utf8_lower(pc.utf8_trim_whitespace(column))
    missing = pc.is_in(cells, pa.array(sorted(MISSING_NUMBER), cells.type))
    for pattern, replacement in (
        (
            rf"^([-+−–(]?){_UNITS}[{_GROUP_SEPARATORS}]*|[{_GROUP_SEPARATORS}]*{_UNITS}(\)?)$",
            r"\1\2",
        ),
        (r"^(?:[−–](.+)|\((.+)\)|(.*\d)-)$", r"-\1\2\3"),
    ):
        cells = pc.replace_substring_regex(cells, pattern, replacement, max_replacements=1)
    return pc.if_else(missing, None, cells)


def _are_measurements(cells: Column) -> bool:
    """Return whether distinct cells are numbers that share a unit, such as "4.5 kg".

    They must be too many to be the names of categories, or have decimals.
    """
    texts = cells.drop_null()
    if not _matches(texts, r"^-?[\d.,]+ ?[^\d\s]{1,8}$").all():
        return False
    units = pc.replace_substring_regex(texts, r"^-?[\d.,]+ ?", "").unique()
    return len(units) == 1 and (len(texts) > 20 or bool(_matches(texts, r"\d[.,]\d").any()))


def _matches(cells: Column, *patterns: str) -> Array:
    found = pc.match_substring_regex(cells, "|".join(patterns)).fill_null(False)
    mask: Array = found.to_numpy(zero_copy_only=False)
    return mask


def _contains(column: Column, character: bytes) -> bool:
    characters = column.buffers()[2]
    return characters is not None and character in characters.to_pybytes()


def _infer_mark(cells: Column) -> str | None:
    """Return the decimal mark under which more cells are numbers, or None if no cell tells."""
    point, comma = (_matches(cells, _NUMBER[mark]) for mark in ".,")
    if (point == comma).all():
        return None
    return "." if point.sum() >= comma.sum() else ","
