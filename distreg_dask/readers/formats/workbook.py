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
from distreg_dask.readers.column_lookup import fold_name
from distreg_dask.readers.formats.context import ReadContext
from distreg_dask.readers.formats.text_rows import (
    PREVIEW_ROWS,
    TextRow,
    filled_width,
    find_header,
    to_batch,
)
from distreg_dask.readers.table import NativeNumber, RowBatch, SourceTable, index_columns

# The last row of each merged cell, by its first row and then its column.
MergedCells = dict[int, dict[int, int]]

_MERGED = re.compile(rb'mergeCell ref="([A-Z]{1,3})(\d+):\1(\d+)"')
# This matches a formula with no saved value. A formula whose value is "" has the type "str".
_UNCALCULATED = re.compile(
    rb'<c r="(\w+)"(?![^>]*t="str")[^>]*><f[^>]*>[^<]*</f>(?:<v ?/>|<v></v>)?</c>'
)


def open_workbook(context: ReadContext) -> SourceTable:
    """Open one sheet of a workbook as a table."""
    display_name, notes = context.display_name, list[str]()
    with zipfile.ZipFile(context.file) as archive:
        unpacked = limits.check_archive(display_name, archive)
        if "[Content_Types].xml" not in archive.namelist():
            raise InputError(
                f"{display_name} is a zip archive, not an .xlsx workbook. "
                "Unpack it, or save it as .xlsx."
            )
    if unpacked > limits.WORKBOOK_BYTES:
        raise InputError(
            f"{display_name} unpacks to more than the limit of {limits.WORKBOOK_BYTES >> 20:,} MiB "
            "for a workbook. Save the sheet as CSV."
        )
    with warnings.catch_warnings(action="ignore"):  # They concern styles, which are not read.
        openpyxl = context.import_extra("openpyxl", "xlsx")
        book = openpyxl.load_workbook(context.file, read_only=True, data_only=True)
    context.resources.callback(book.close)
    sheet = _choose_sheet(book, context)
    for (cell,) in islice(_search_xml(sheet, _UNCALCULATED), 1):
        notes.append(
            f"{display_name}: formulas such as that in {cell} have no saved value, and are read as "
            "empty. Open the workbook in a spreadsheet program, and save it."
        )
    preview = _take_preview(_read_rows(sheet, display_name, {}), context.options.skip_rows or 0)
    width = max((len(cells) for _, cells in preview), default=0)
    header = find_header([_pad_row(row, width) for row in preview], context, notes)
    names = header.names
    merged = {
        row: cells
        for row, cells in _find_merged_cells(sheet, openpyxl).items()
        if row >= header.start
    }

    empty_rows: list[int] = []

    def read(columns: Sequence[str]) -> Iterator[RowBatch]:
        empty_rows.clear()
        last = header.start - 1
        filled = _read_rows(sheet, display_name, merged)
        rows = (_pad_row(row, len(names)) for row in filled if row[0] >= header.start)
        while block := list(islice(rows, limits.batch_rows(8 * len(names)))):
            for line, _ in block if context.numbers_rows else ():
                empty_rows.extend(range(last + 1, last := line))
            native_numbers = frozenset(
                name
                for _, cells in block
                for name, cell in zip(names, cells, strict=False)
                if isinstance(cell, NativeNumber)
            )
            yield replace(
                to_batch(block, names, display_name, notes), native_numbers=native_numbers
            )

    return SourceTable(
        display_name,
        names,
        read,
        non_features=index_columns(names),
        unnamed=names if context.options.no_header else (),
        notes=notes,
        empty_rows=empty_rows,
    )


def _choose_sheet(book: Any, context: ReadContext) -> Any:
    """Return the named sheet, else the only one with cells, else the one with expected columns."""
    option = "--targets-sheet" if context.is_target_table else "--sheet"
    sheets = {sheet.title: sheet for sheet in book.worksheets}
    if (name := context.options.sheet) is not None:
        if found := [title for title in sheets if fold_name(title) == fold_name(name)]:
            return sheets[name if name in sheets else found[0]]
        raise InputError(
            f"{context.display_name} has no sheet {name!r}. {suggestion(name, sheets)}"
        )
    previews = {
        title: _take_preview(_read_rows(sheet, context.display_name, {}), 0)
        for title, sheet in sheets.items()
    }
    titles = [title for title, rows in previews.items() if rows]
    if len(titles) > 1:
        expected = {fold_name(name) for name in context.expected_names}
        words = {
            title: {fold_name(cell) for _, cells in previews[title] for cell in cells}
            for title in titles
        }
        titles = [title for title in titles if words[title] & expected] or titles
    if len(titles) > 1:
        raise InputError(
            f"{context.display_name} has the sheets {listing(titles)}. Choose one with {option}."
        )
    if not titles:
        raise InputError(f"{context.display_name} has no rows of data.")
    return sheets[titles[0]]


def _take_preview(rows: Iterator[TextRow], skipped: int) -> list[TextRow]:
    return list(islice((row for row in rows if row[0] > skipped), PREVIEW_ROWS))


def _find_merged_cells(sheet: Any, openpyxl: Any) -> MergedCells:
    """Find the cells that are merged downwards, which openpyxl omits when it streams."""
    merged: MergedCells = {}
    for letters, first, last in _search_xml(sheet, _MERGED):
        column = openpyxl.utils.column_index_from_string(letters) - 1
        merged.setdefault(int(first), {})[column] = int(last)
    return merged


def _search_xml(sheet: Any, pattern: re.Pattern[bytes]) -> Iterator[list[str]]:
    """Yield the groups of each match in a sheet's XML. A match may be yielded twice."""
    with sheet._get_source() as xml:
        tail = b""
        while block := xml.read(2**20):
            for match in pattern.finditer(tail + block):
                yield [group.decode() for group in match.groups()]
            tail = block[-1024:]


def _read_rows(sheet: Any, display_name: str, merged: MergedCells) -> Iterator[TextRow]:
    """Yield the non-empty rows as text. A merged cell is repeated in each row that it spans."""
    sheet.reset_dimensions()  # Programs other than Excel misstate them.
    cell_count, spanning = 0, dict[int, tuple[int, str]]()
    for line, row in enumerate(sheet.iter_rows(), 1):
        cell_count += len(row) + 10
        if cell_count > limits.WORKBOOK_CELLS:
            raise InputError(
                f"{display_name} has more than the limit of {limits.WORKBOOK_CELLS:,} cells for a "
                "sheet. Save it as CSV."
            )
        cells = [_cell_text(cell) for cell in row]
        if width := filled_width(cells):
            spanning = {column: span for column, span in spanning.items() if span[0] >= line}
            for column, last in merged.get(line, {}).items():
                spanning[column] = last, cells[column] if column < width else ""
            cells += [""] * (max(spanning, default=0) + 1 - len(cells))
            for column, (_, text) in spanning.items():
                cells[column] = text
            yield line, cells[: filled_width(cells)]


def _pad_row(row: TextRow, width: int) -> TextRow:
    return row[0], row[1] + [""] * (width - len(row[1]))


def _cell_text(cell: Any) -> str:
    value = cell.value
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return value.date().isoformat()
    if type(value) is int and re.fullmatch("00+", cell.number_format):
        return str(value).zfill(len(cell.number_format))  # An id that is shown as 007.
    if isinstance(value, float):
        return NativeNumber(repr(value).removesuffix(".0"))
    return "" if value is None else str(value).strip()
