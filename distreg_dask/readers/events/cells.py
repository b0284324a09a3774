"""The columns of a batch of rows, read as a filter, a time or a part of an id needs them."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from distreg_dask.core.arrays import Array
from distreg_dask.errors import InputError
from distreg_dask.readers.cell_parser import CellParser, as_codes, as_ids
from distreg_dask.readers.column_lookup import normalize_text
from distreg_dask.readers.events.filters import UNKNOWN
from distreg_dask.readers.events.times import Clock, holds_dates
from distreg_dask.readers.table import RowBatch, SourceTable

_TRUTHS = {"true": 1.0, "1": 1.0, "false": 0.0, "0": 0.0, "": UNKNOWN}


@dataclass(frozen=True)
class BatchCells:
    """The `Cells` of a batch. `spellings` gives the table's column for a name in the filter."""

    table: SourceTable
    parser: CellParser
    batch: RowBatch
    clock: Clock
    spellings: dict[str, str]

    def numbers(self, name: str) -> Array:
        if holds_dates(self.parser, self.batch, name := self.spellings.get(name, name)):
            raise InputError(
                f"{self.table.display_name}: column {name!r} holds times, and --where compares it "
                "with a number. Put the date in quotes, as in '2024-03-31'."
            )
        return self.parser.numbers(self.batch, name)

    def numbers_or_times(self, name: str) -> Array:
        name = self.spellings.get(name, name)
        if holds_dates(self.parser, self.batch, name):
            return self.times(name)
        return self.parser.numbers(self.batch, name)

    def times(self, name: str) -> Array:
        name = self.spellings.get(name, name)
        seconds = self.clock.read(self.parser.column(self.batch, name))
        if (unread := np.isnan(seconds)).any():
            row = first_row(unread & (self.texts(name) != ""))
            if row is not None:
                raise self._not_a_time_error(row, name)
        return seconds

    def moment(self, text: str) -> float:
        return self.clock.moment(text, "A text that --where compares by order")

    def texts(self, name: str) -> Array:
        codes, texts = self.parser.categories(self.batch, self.spellings.get(name, name))
        return np.asarray(np.array(texts, object)[codes])

    def equals(self, name: str, text: str) -> Array:
        codes, written = as_codes(self.parser.column(self.batch, self.spellings.get(name, name)))
        truths = {"": UNKNOWN, normalize_text(text): 1.0}
        return np.asarray(np.array([truths.get(each, 0.0) for each in written])[codes])

    def truths(self, name: str) -> Array:
        codes, texts = self.parser.categories(self.batch, name := self.spellings.get(name, name))
        truths: Array = np.array([_TRUTHS.get(text, np.nan) for text in texts])[codes]
        if (row := first_row(np.isnan(truths))) is not None:
            raise InputError(
                f"{self.locate(row, name)}: {texts[codes[row]]!r:.60} is neither true nor false. "
                "In --where, compare the column with a number or with quoted text."
            )
        return truths

    def id_part(self, name: str) -> tuple[Array, list[str]]:
        """Return a column as codes into its texts. A typed time is written as a date would be."""
        codes, texts = as_codes(self.parser.column(self.batch, name), as_ids)
        if "" in texts:
            raise InputError(
                f"{self.locate(int(np.argmax(codes == texts.index(''))), name)}: a part of the "
                "bag's id is empty. Give every row its id, and remove rows of totals or notes."
            )
        return codes, texts

    def locate(self, row: int, name: str) -> str:
        return self.table.locate(self.batch, row, name)

    def _not_a_time_error(self, row: int, name: str) -> InputError:
        start = f"{self.locate(row, name)}: {self.texts(name)[row]!r:.60} is not a time"
        if self.clock.format:
            return InputError(
                f"{start} in the format {self.clock.format!r}. Correct it, or --time-format."
            )
        return InputError(
            f"{start} in the ISO form, as 2024-03-31 18:00 is. Other forms leave the order of day "
            "and month, the zone or the unit in doubt. Describe them with --time-format, as in "
            "'%d/%m/%Y %H:%M', or as s or ms for a count since 1970."
        )


def first_row(mask: Array) -> int | None:
    """Return the first row at which a mask is true, if there is one."""
    return int(mask.argmax()) if mask.any() else None
