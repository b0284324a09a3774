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
from distreg_dask.readers.table import Batch, SourceTable, StoredFraction, index_columns

Merged = dict[int, dict[int, int]]  # The last row of each merged cell, by first row and column.

_MERGED = re.compile(rb'mergeCell ref="([A-Z]{1,3})(\d+):\1(\d+)"')
# A formula with no value beside it. One whose value is the empty text has the type "str".
_UNCALCULATED = re.compile(
    rb'<c r="(\w+)"(?![^>]*t="str")[^>]*><f[^>]*>[^<]*</f>(?:<v ?/>|<v></v>)?</c>'
)


def open_workbook(request: Request) -> SourceTable:
    """One sheet: the one named, the only one with cells, or the only one with the columns."""
    label, notes = request.label, list[str]()
    with zipfile.ZipFile(request.file) as archive:
        unpacked = limits.check_archive(label, archive)
        if "[Content_Types].xml" not in archive.namelist():
            raise InputError(
                f"{label} is a zip archive, not an .xlsx workbook. Unpack it, or save it as .xlsx."
            )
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
    for (cell,) in islice(_matches(sheet, _UNCALCULATED), 1):
        notes.append(
            f"{label}: formulas such as that in {cell} have no saved value, and are read as empty. "
            "Open the workbook in a spreadsheet program, and save it."
        )
    preview = _preview(_rows(sheet, label, {}), request.options.skip_rows or 0)
    width = max((len(cells) for _, cells in preview), default=0)
    header = find_header([_padded(row, width) for row in preview], request, notes)
    names = header.names
    merged = {row: cells for row, cells in _merged(sheet, openpyxl).items() if row >= header.start}

    def read(columns: Sequence[str]) -> Iterator[Batch]:
        filled = _rows(sheet, label, merged)
        rows = (_padded(row, len(names)) for row in filled if row[0] >= header.start)
        while block := list(islice(rows, limits.batch_rows(8 * len(names)))):
            stored = frozenset(
                name
                for _, cells in block
                for name, cell in zip(names, cells, strict=False)
                if isinstance(cell, StoredFraction)
            )
            yield replace(to_batch(block, names, label, notes), stored=stored)

    return SourceTable(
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
    previews = {title: _preview(_rows(one, request.label, {}), 0) for title, one in sheets.items()}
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


def _preview(rows: Iterator[Row], skipped: int) -> list[Row]:
    return list(islice((row for row in rows if row[0] > skipped), PREVIEW_ROWS))


def _merged(sheet: Any, openpyxl: Any) -> Merged:
    """The cells that are merged downwards. openpyxl does not report them when it streams."""
    merged: Merged = {}
    for letters, first, last in _matches(sheet, _MERGED):
        column = openpyxl.utils.column_index_from_string(letters) - 1
        merged.setdefault(int(first), {})[column] = int(last)
    return merged


def _matches(sheet: Any, pattern: re.Pattern[bytes]) -> Iterator[list[str]]:
    """The groups of each match in a sheet's XML. A match may be given twice."""
    with sheet._get_source() as xml:
        tail = b""
        while block := xml.read(2**20):
            for match in pattern.finditer(tail + block):
                yield [group.decode() for group in match.groups()]
            tail = block[-1024:]


def _rows(sheet: Any, label: str, merged: Merged) -> Iterator[Row]:
    """The rows that are not empty, as text. A merged cell is in each of them that it spans."""
    sheet.reset_dimensions()  # Programs other than Excel misstate them.
    seen, spanning = 0, dict[int, tuple[int, str]]()
    for line, row in enumerate(sheet.iter_rows(), 1):
        seen += len(row) + 10
        if seen > limits.WORKBOOK_CELLS:
            raise InputError(
                f"{label} has more than the limit of {limits.WORKBOOK_CELLS:,} cells for a sheet. "
                "Save it as CSV."
            )
        cells = [_text(cell) for cell in row]
        if width := filled_width(cells):
            spanning = {column: span for column, span in spanning.items() if span[0] >= line}
            for column, last in merged.get(line, {}).items():
                spanning[column] = last, cells[column] if column < width else ""
            cells += [""] * (max(spanning, default=0) + 1 - len(cells))
            for column, (_, text) in spanning.items():
                cells[column] = text
            yield line, cells[: filled_width(cells)]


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
