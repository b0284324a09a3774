"""Finding the table among rows of text cells, as a text file or a workbook's sheet has them."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from distreg_dask.errors import InputError, counted, listing
from distreg_dask.readers import limits
from distreg_dask.readers.cells import is_number
from distreg_dask.readers.formats.request import Request
from distreg_dask.readers.names import folded
from distreg_dask.readers.table import Batch, column_names

Row = tuple[int, list[str]]  # The row's number in the file, and its cells.

PREVIEW_ROWS = 60


@dataclass(frozen=True)
class Header:
    """The names of a table's columns, and the number of the first row that may hold data."""

    names: tuple[str, ...]
    start: int


def filled_width(cells: Sequence[str]) -> int:
    """The number of cells up to the last that is not empty."""
    width = len(cells)
    while width and not cells[width - 1].strip():
        width -= 1
    return width


def is_comment(cells: Sequence[str]) -> bool:
    """Whether a row is a remark. ``#12,0.5`` is not one: ids and missing values start so too."""
    first = cells[0].lstrip()
    return first.startswith("#") and (filled_width(cells) == 1 or first[1:2] in (" ", "#", "\t"))


def find_header(rows: list[Row], request: Request, notes: list[str]) -> Header:
    """The header among the first rows of a file, below any titles and comments."""
    options = request.options
    rows = [row for row in rows if filled_width(row[1])]
    body = [row for row in rows if not is_comment(row[1])]
    if not body:
        raise InputError(f"{request.label} has no rows of data.")
    width = Counter(len(cells) for _, cells in reversed(body)).most_common(1)[0][0]
    limits.check_columns(request.label, width)
    stated = options.skip_rows is not None
    if options.no_header or _is_headerless_targets(body, request):
        filled = max(filled_width(cells) for _, cells in body if len(cells) == width)
        line = next(
            n for n, cells in body if stated or len(cells) == width or filled_width(cells) > 1
        )
        header = Header(tuple(f"c{position + 1}" for position in range(filled)), line)
    else:
        line, cells = rows[0] if stated else _header_row(rows, body, width, request)
        cells = [re.sub(r"^#+\s+", "", cells[0]), *cells[1:]]
        header = Header(column_names(cells[: filled_width(cells)]), line + 1)
        below = [row for row in body if row[0] > line]
        if _starts_with_units([cells for _, cells in below], header.names, request):
            notes.append(f"{request.label}: passed over row {below[0][0]} as a row of units.")
            header = Header(header.names, below[1][0])
    if titles := [cells for number, cells in body if number < line]:
        notes.append(
            f"{request.label}: passed over {counted(len(titles), 'row')} above the table, "
            f"starting with {' '.join(titles[0]).strip()!r:.60}."
        )
    return header


def _is_headerless_targets(body: list[Row], request: Request) -> bool:
    """Whether --targets-id gives a position, such as c1, that is not a name in the table."""
    name = request.options.targets_id or ""
    is_position = request.of_targets and re.fullmatch(r"c\d+", name)
    return bool(is_position) and not any(name in map(folded, cells) for _, cells in body)


def _starts_with_units(rows: list[list[str]], names: Sequence[str], request: Request) -> bool:
    """Whether the first row has words above numbers, and no id or only words in brackets."""
    if len(rows) < 2 or any(map(is_number, rows[0])):
        return False
    first = [cell.strip() for cell in rows[0]]
    if not any(cell and is_number(under) for cell, under in zip(first, rows[1], strict=False)):
        return False
    ids = [n for n, name in enumerate(names) if folded(name) == folded(request.bag)]
    ids = ids or [0] * request.of_targets
    plain = [n for n, cell in enumerate(first) if not re.fullmatch(r"[-–—]*|[(\[]\D.*[)\]]", cell)]
    if ids:
        return ids[0] not in plain
    return not plain and any(cell.startswith(("(", "[")) for cell in first)


def _header_row(rows: list[Row], body: list[Row], width: int, request: Request) -> Row:
    """The first row that holds an expected name, or else the first full row, if it is words."""
    filled = Counter(filled_width(cells) for _, cells in reversed(body)).most_common(1)[0][0]
    first = _first_full_row(body, filled, width)
    numbers = [cell.strip() for cell in first[1] if is_number(cell)]
    expected = {folded(name) for name in request.expected}
    # A remark can mention a name, so it is the header only if the first full row cannot be.
    for line, cells in rows if numbers else body:
        names = {folded(cell.lstrip("# ")) for cell in cells if not is_number(cell)}
        if filled_width(cells) >= filled and names & expected:
            return line, cells
        if line > first[0] and any(map(is_number, cells)):
            break
    counts_from_zero = len(numbers) > 3 and numbers == [str(n) for n in range(len(numbers))]
    known = request.schema is not None and set(numbers) <= set(request.schema.features)
    if not numbers or counts_from_zero or known:  # pandas numbers the columns of an array.
        return first
    remarks = [row for row in rows if row[0] < first[0] and is_comment(row[1])]
    if remarks and len(remarks[-1][1]) == width > 1:  # As numpy.savetxt writes a header.
        return remarks[-1]
    remedy = (
        "Add one, or call the columns c1, c2 and so on, as in --targets-id c1."
        if request.of_targets
        else f"Give --no-header or, if that row is the header, --skip-rows {first[0] - 1}."
    )
    raise InputError(
        f"{request.label} seems to have no header: row {first[0]} holds {listing(numbers, 3)}. "
        + remedy
    )


def _first_full_row(body: list[Row], filled: int, width: int) -> Row:
    """The first row that is no title. A title fills fewer cells than the table's rows do."""
    for line, cells in body:
        used = sum(bool(cell.strip()) for cell in cells)
        holds_data = len(cells) == width and used > 1 and 2 * used > filled
        if holds_data or used >= filled > 1 or filled == 1:
            return line, cells
    return body[0]


def to_batch(rows: Iterable[Row], names: Sequence[str], label: str, notes: list[str]) -> Batch:
    """The rows that hold data, which must have a cell for each column and nothing beyond."""
    lines, records = [], []
    for line, cells in rows:
        filled = filled_width(cells)
        if not filled or is_comment(cells):
            if filled == len(names) > 1 and any(map(is_number, cells)):
                notes.append(f"{label}: rows that start with '# ' are passed over as comments.")
            continue
        if len(cells) < len(names) or filled > len(names):
            if cells[0].lstrip().startswith("#") and not any(map(is_number, cells[1:])):
                continue
            count = filled if filled > len(names) else len(cells)
            raise InputError(
                f"{label}, row {line} has {counted(count, 'cell')}, and the table has "
                f"{counted(len(names), 'column')}. It starts with {cells[0]!r:.40}. Complete or "
                "remove the row, and put quotes around any cell that holds the delimiter."
            )
        lines.append(line)
        records.append(cells[: len(names)])
    columns = zip(*records, strict=True) if records else [()] * len(names)
    arrays = [pa.array(column, pa.string()) for column in columns]
    return Batch(dict(zip(names, arrays, strict=True)), np.array(lines, np.int64))
