"""Excel workbooks (.xlsx)."""

from __future__ import annotations

import datetime
import re
import warnings
import zipfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

from distreg_dask.errors import InputError, listing, suggestion
from distreg_dask.readers import limits
from distreg_dask.readers.formats.grid import PREVIEW_ROWS, Row, filled_width, find_header, to_batch
from distreg_dask.readers.formats.request import Request
from distreg_dask.readers.names import folded
from distreg_dask.readers.table import Batch, StoredFraction, Table, index_columns


def open_workbook(request: Request) -> Table:
    """One sheet: the one named, the only one with cells, or the only one with the columns."""
    label, notes = request.label, list[str]()
    with zipfile.ZipFile(request.file) as archive:
        unpacked = limits.check_archive(label, archive)
    if unpacked > limits.WORKBOOK_BYTES:
        raise InputError(
            f"{label} unpacks to more than the limit of {limits.WORKBOOK_BYTES >> 20:,} MiB for a "
            "workbook. Save the sheet as CSV."
        )
    with warnings.catch_warnings(action="ignore"):  # They concern styles, which are not read.
        openpyxl = request.library("openpyxl", "xlsx")
        book = openpyxl.load_workbook(request.file, read_only=True, data_only=True)
    request.resources.callback(book.close)
    sheet = _chosen_sheet(book, request)
    preview = _preview(sheet, label, request.options.skip_rows or 0)
    width = max((len(cells) for _, cells in preview), default=0)
    header = find_header([_padded(row, width) for row in preview], request, notes)
    names = header.names

    def read(columns: Sequence[str]) -> Iterator[Batch]:
        rows = (_padded(row, len(names)) for row in _rows(sheet, label) if row[0] >= header.start)
        while block := list(islice(rows, limits.batch_rows(8 * len(names)))):
            stored = frozenset(
                name
                for _, cells in block
                for name, cell in zip(names, cells, strict=False)
                if isinstance(cell, StoredFraction)
            )
            yield replace(to_batch(block, names, label, notes), stored=stored)

    return Table(
        label,
        names,
        read,
        aside=index_columns(names),
        unnamed=names if request.options.no_header else (),
        notes=notes,
    )


def _chosen_sheet(book: Any, request: Request) -> Any:
    option = "--targets-sheet" if request.of_targets else "--sheet"
    sheets = {sheet.title: sheet for sheet in book.worksheets}
    if (name := request.options.sheet) is not None:
        if found := [title for title in sheets if folded(title) == folded(name)]:
            return sheets[name if name in sheets else found[0]]
        raise InputError(f"{request.label} has no sheet {name!r}. {suggestion(name, sheets)}")
    previews = {title: _preview(sheet, request.label, 0) for title, sheet in sheets.items()}
    titles = [title for title, rows in previews.items() if rows]
    if len(titles) > 1:
        expected = {folded(name) for name in request.expected}
        words = {
            title: {folded(cell) for _, cells in previews[title] for cell in cells}
            for title in titles
        }
        titles = [title for title in titles if words[title] & expected] or titles
    if len(titles) > 1:
        raise InputError(
            f"{request.label} has the sheets {listing(titles)}. Choose one with {option}."
        )
    if not titles:
        raise InputError(f"{request.label} has no rows of data.")
    return sheets[titles[0]]


def _preview(sheet: Any, label: str, skipped: int) -> list[Row]:
    return list(islice((row for row in _rows(sheet, label) if row[0] > skipped), PREVIEW_ROWS))


def _rows(sheet: Any, label: str) -> Iterator[Row]:
    """The rows that are not empty, as text."""
    sheet.reset_dimensions()  # Programs other than Excel misstate them.
    seen = 0
    for line, row in enumerate(sheet.iter_rows(), 1):
        seen += len(row) + 10
        if seen > limits.WORKBOOK_CELLS:
            raise InputError(
                f"{label} has more than the limit of {limits.WORKBOOK_CELLS:,} cells for a sheet. "
                "Save it as CSV."
            )
        cells = [_text(cell) for cell in row]
        if width := filled_width(cells):
            yield line, cells[:width]


def _padded(row: Row, width: int) -> Row:
    return row[0], row[1] + [""] * (width - len(row[1]))


def _text(cell: Any) -> str:
    value = cell.value
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return value.date().isoformat()
    if type(value) is int and re.fullmatch("00+", cell.number_format):
        return str(value).zfill(len(cell.number_format))  # An id that is shown as 007.
    if isinstance(value, float):
        return StoredFraction(repr(value).removesuffix(".0"))
    return "" if value is None else str(value).strip()
