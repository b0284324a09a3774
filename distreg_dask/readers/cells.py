"""Cells to numbers and text, as people write them."""

from __future__ import annotations

import re
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distreg_dask.core.arrays import Array
from distreg_dask.errors import InputError
from distreg_dask.readers.names import tidy
from distreg_dask.readers.table import Batch, Column, SourceTable

MISSING_TEXT = frozenset({"", "na", "n/a", "#n/a", "<na>", "nan", "null", "\\n", "?", "."})
# Among numbers these can only mean "missing". Among categories they may be one.
MISSING_NUMBER = MISSING_TEXT | {
    "none",
    "nil",
    "missing",
    "n.a.",
    "-nan",
    "-",
    "--",
    "–",
    "—",
    "..",
}

_GAPS = " '’\u00a0\u202f\u2009"
_UNITS = "[$€£¥%]"
_NO_UNIT = pa.array([""])
_OTHER_MARK = {".": ",", ",": "."}
_INFINITE = r"^[+-]?inf(inity)?$"


def _number_pattern(mark: str) -> str:
    group = f"[{_OTHER_MARK[mark]}{_GAPS}]"
    whole = rf"(\d+|[1-9]\d{{0,2}}({group}\d{{3}})+|[1-9]\d?({group}\d\d)+{group}\d{{3}})"
    return rf"^[+-]?({whole}([{mark}]\d*)?|[{mark}]\d+)(e[+-]?\d+)?$"


_NUMBER = {mark: _number_pattern(mark) for mark in _OTHER_MARK}


def is_number(text: str) -> bool:
    """Whether one cell is a number, with either decimal mark."""
    return any(re.match(pattern, text.strip().lower()) for pattern in _NUMBER.values())


def is_text(column: Column) -> bool:
    """Whether a column is stored as plain strings."""
    return bool(pa.types.is_string(column.type) or pa.types.is_large_string(column.type))


def decoded(column: Column) -> Column:
    """A column without dictionary encoding, with bytes and string views as plain strings."""
    if pa.types.is_dictionary(column.type):
        return decoded(column.dictionary).take(column.indices)
    if column.type in (pa.binary(), pa.large_binary(), pa.string_view(), pa.binary_view()):
        return column.cast(pa.large_string())
    return column


def as_strings(column: Column) -> list[str]:
    """Each value as tidy text: "" for none, and a whole number without ".0"."""
    if pa.types.is_floating(column.type):
        numbers = column.to_numpy(zero_copy_only=False)
        return ["" if np.isnan(number) else str(number).removesuffix(".0") for number in numbers]
    return [tidy(text or "") for text in column.cast(pa.large_string()).to_pylist()]


class Cells:
    """Reads the columns of one table, keeping to one way of writing numbers in each.

    A column's decimal mark is the one given, or else the one that its own cells show, or else the
    one that the other columns of the `first` batch show. ``1,234`` alone shows nothing, and is
    an error unless there is a `tie_break`.
    """

    def __init__(
        self,
        table: SourceTable,
        first: Batch,
        decimal: str | None = None,
        tie_break: str | None = None,
    ) -> None:
        self._table = table
        self._first = first
        self._given = decimal
        self._tie_break = tie_break
        self._marks: dict[str, str] = {}
        self._units: dict[str, str] = {}

    def column(self, batch: Batch, name: str) -> Column:
        """A column in a plain encoding."""
        try:
            column = decoded(batch.columns[name])
        except pa.ArrowInvalid:
            raise self._unusable(name, "bytes") from None
        if pa.types.is_nested(column.type) or isinstance(column.type, pa.BaseExtensionType):
            raise self._unusable(name, str(column.type))
        return column

    def kind(self, batch: Batch, name: str) -> str | None:
        """Whether a column holds a "number" or "text", or None if this batch has no value.

        A few words do not make text of a column of numbers: `numbers` reports them.
        """
        column = self.column(batch, name)
        if pc.all(column.is_null(nan_is_null=True), min_count=0).as_py():
            return None
        if pa.types.is_dictionary(batch.columns[name].type):
            return "text"
        if not is_text(column):
            return "number" if _is_numeric(column) else "text"
        if _plain_numbers(column) is not None:
            return "number"
        values, counts = pc.value_counts(column).flatten()
        cells = _bare(values)
        numbers = _matches(cells, *_NUMBER.values(), _INFINITE)
        words = ~numbers & cells.is_valid().to_numpy(zero_copy_only=False)
        if not numbers.any():
            return None if not words.any() else "number" if _are_measurements(cells) else "text"
        counts = counts.to_numpy()
        mostly = numbers.sum() > words.sum() or counts[numbers].sum() >= counts[words].sum()
        return "number" if mostly else "text"

    def numbers(self, batch: Batch, name: str) -> Array:
        """A column as float32 if it is stored so, and otherwise as float64. Missing is NaN."""
        column = self.column(batch, name)
        if is_text(column):
            column = self._parsed(batch, name, column)
        elif column.type in (pa.float16(), pa.float32()):
            column = column.cast(pa.float32())
        elif pa.types.is_decimal(column.type):
            column = column.cast(pa.string()).cast(pa.float64())  # The direct cast is inexact.
        elif _is_numeric(column) or column.type in (pa.bool_(), pa.null()):
            column = column.cast(pa.float64(), safe=False)
        else:
            raise self._unusable(name, f"{column.type} values, not numbers")
        values: Array = column.to_numpy(zero_copy_only=False)
        return values

    def labels(self, batch: Batch, name: str) -> tuple[Array, list[str]]:
        """A column as codes into a list of texts, spelled as any format would. Missing is ""."""
        column = self.column(batch, name)
        if column.type == pa.null():
            return np.zeros(len(batch), np.int32), [""]
        encoded = column.dictionary_encode(null_encoding="encode")
        texts = [self._label(text) for text in as_strings(encoded.dictionary)]
        return encoded.indices.to_numpy(), texts

    def ids(self, batch: Batch, name: str) -> list[str]:
        """A column as it is written. No spelling of an id means "missing"."""
        return as_strings(self.column(batch, name))

    def _label(self, text: str) -> str:
        lower = text.lower()
        if lower in MISSING_TEXT:
            return ""
        if lower in ("true", "false"):
            return lower
        if "," in text and re.fullmatch(r"-?\d+,\d+", text) and self._common_mark == ",":
            text = text.replace(",", ".")
        return text[:-2] if text.endswith(".0") and re.fullmatch(r"-?\d+\.0", text) else text

    def _parsed(self, batch: Batch, name: str, column: Column) -> Column:
        plain = _plain_numbers(column)
        usual = self._marks.get(name) or self._usual_mark
        if plain is not None and (usual == "." or name in batch.stored):
            self._settle(name, column, ".")
            self._check_unit(batch, name, _NO_UNIT)
            return plain
        cells = _bare(column)
        mark = self._mark(batch, name, cells)
        self._settle(name, column, mark)
        valid = cells.is_valid().to_numpy(zero_copy_only=False)
        stray = valid & ~_matches(cells, _NUMBER[mark], _INFINITE)
        if name in batch.stored and mark == ",":
            stray |= _matches(cells, r"^[^,]*\.[^,]*$")  # A stored 1.234 is not a thousand.
        if stray.any():
            raise self._not_a_number(batch, name, int(stray.argmax()), mark)
        units = pc.struct_field(pc.extract_regex(column, f"(?P<unit>{_UNITS}|$)"), "unit")
        self._check_unit(batch, name, pc.if_else(valid, units, None))
        cells = pc.replace_substring_regex(cells, f"[{_OTHER_MARK[mark]}{_GAPS}]", "")
        numbers = pc.replace_substring(cells, ",", ".").cast(pa.float64())
        return pc.divide(numbers, 100) if self._units.get(name) == "%" else numbers

    def _mark(self, batch: Batch, name: str, cells: Column) -> str:
        if mark := self._given or self._marks.get(name) or _mark_shown(cells) or self._common_mark:
            return mark
        doubtful = _matches(cells, "," if self._table.decimal else "[.,]")
        doubtful &= _matches(cells, _NUMBER["."])
        if doubtful.any():
            if self._tie_break:
                return self._tie_break
            row = int(doubtful.argmax())
            raise InputError(
                f"{self._table.place(batch, row, name)}: in {cells[row].as_py()!r} the mark could "
                "be a decimal mark or a thousands separator. Give --decimal ',' or --decimal '.'."
            )
        return "."

    def _settle(self, name: str, column: Column, mark: str) -> None:
        """Hold a column to a mark from the first batch in which the choice matters."""
        if name not in self._marks and (_contains(column, b".") or _contains(column, b",")):
            self._marks[name] = mark

    @cached_property
    def _usual_mark(self) -> str | None:
        """The decimal mark to try first. A table with no comma in any cell needs no survey."""
        if self._given is None and self._table.decimal:
            texts = filter(is_text, self._first.columns.values())
            if not any(_contains(column, b",") for column in texts):
                return self._table.decimal
        return self._common_mark or self._table.decimal

    @cached_property
    def _common_mark(self) -> str | None:
        """The decimal mark on which the table's columns of numbers agree."""
        if self._given:
            return self._given
        texts = [column[:10_000] for column in self._first.columns.values() if is_text(column)]
        marks = set()
        for cells in (_bare(column).drop_null() for column in texts):
            if _matches(cells, *_NUMBER.values()).all():
                marks.add(_mark_shown(cells))
        marks.discard(None)
        return marks.pop() if len(marks) == 1 else None

    def _check_unit(self, batch: Batch, name: str, units: Column) -> None:
        for unit in units.drop_null().unique().to_pylist():
            if self._units.setdefault(name, unit) != unit:
                row = pc.index(units, unit).as_py()
                raise InputError(
                    f"{self._table.place(batch, row, name)}: {batch.columns[name][row].as_py()!r} "
                    "has another unit than the numbers above it. Write them all in one unit."
                )

    def _not_a_number(self, batch: Batch, name: str, row: int, mark: str) -> InputError:
        text = batch.columns[name][row].as_py()
        start = f"{self._table.place(batch, row, name)}: {text!r:.60} is not a number"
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

    def _may_be_units(self, batch: Batch, row: int) -> bool:
        cells = (str(column[row].as_py()) for column in batch.columns.values())
        return batch.rows[row] == self._first.rows[0] and not any(map(is_number, cells))

    def _unusable(self, name: str, content: str) -> InputError:
        return InputError(
            f"{self._table.label}: column {name!r} holds {content}. Give one number or category "
            "per cell, or leave it out with --ignore."
        )


def _is_numeric(column: Column) -> bool:
    checks = (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal)
    return any(check(column.type) for check in checks)


def _plain_numbers(column: Column) -> Column | None:
    """The column as numbers if every cell is written as a program would, else None."""
    try:
        column[:8].cast(pa.float64())  # Arrow is slow to fail on a whole column of words.
        return column.cast(pa.float64())
    except pa.ArrowInvalid:
        return None


def _bare(column: Column) -> Column:
    """Lower-case cells without padding and units, with a plain minus sign, and null if missing."""
    cells = pc.utf8_lower(pc.utf8_trim_whitespace(column))
    missing = pc.is_in(cells, pa.array(sorted(MISSING_NUMBER), cells.type))
    for pattern, replacement in (
        (rf"^([-+−–(]?){_UNITS}[{_GAPS}]*|[{_GAPS}]*{_UNITS}(\)?)$", r"\1\2"),
        (r"^(?:[−–](.+)|\((.+)\)|(.*\d)-)$", r"-\1\2\3"),
    ):
        cells = pc.replace_substring_regex(cells, pattern, replacement, max_replacements=1)
    return pc.if_else(missing, None, cells)


def _are_measurements(cells: Column) -> bool:
    """Whether distinct cells are like "4.5 kg": too many or too fine to be names of categories."""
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


def _mark_shown(cells: Column) -> str | None:
    """The decimal mark that more of the cells can only be read with, if there is one."""
    point, comma = (_matches(cells, _NUMBER[mark]) for mark in ".,")
    if (point == comma).all():
        return None
    return "." if point.sum() >= comma.sum() else ","
