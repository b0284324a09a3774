"""Finding the header and the data among the rows of a text file or of a workbook's sheet."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from distreg_dask.errors import InputError, counted, listing
from distreg_dask.readers import limits
from distreg_dask.readers.cell_parser import is_number
from distreg_dask.readers.column_lookup import fold_name
from distreg_dask.readers.formats.context import ReadContext
from distreg_dask.readers.table import RowBatch, column_names

TextRow = tuple[int, list[str]]  # The row's number in the file, and its cells.

PREVIEW_ROWS = 60


@dataclass(frozen=True)
class Header:
    """The names of a table's columns, and the number of the first row that may hold data."""

    names: tuple[str, ...]
    start: int


def filled_width(cells: Sequence[str]) -> int:
    """Return the number of cells up to and including the last that is not empty."""
    width = len(cells)
    while width and not cells[width - 1].strip():
        width -= 1
    return width


def is_comment(cells: Sequence[str]) -> bool:
    """Return whether a row is a comment. ``#12,0.5`` is not: ids and ``#N/A`` start with # too."""
    first = cells[0].lstrip()
    return first.startswith("#") and (filled_width(cells) == 1 or first[1:2] in (" ", "#", "\t"))


def find_header(
    rows: list[TextRow],
    context: ReadContext,
    notes: list[str],
    delimiter: str = "",
    quoted: Collection[int] = (),
) -> Header:
    """Find the header among the first rows of a file, below any titles and comments.

    A warning is appended to `notes` for any title or row of units that is skipped.
    `quoted` has the numbers of the rows whose first cell is in quotes.
    """
    options = context.options
    rows = [row for row in rows if filled_width(row[1])]
    body = [row for row in rows if not is_comment(row[1])]
    if not body:
        raise InputError(f"{context.display_name} has no rows of data.")
    width = Counter(len(cells) for _, cells in reversed(body)).most_common(1)[0][0]
    limits.check_columns(context.display_name, width)
    is_header_given = options.skip_rows is not None
    if options.no_header or _is_headerless_targets(body, context):
        filled = max(filled_width(cells) for _, cells in body if len(cells) == width)
        line = next(
            n
            for n, cells in body
            if is_header_given or len(cells) == width or filled_width(cells) > 1
        )
        header = Header(tuple(f"c{position + 1}" for position in range(filled)), line)
    else:
        line, cells = rows[0] if is_header_given else _find_header_row(rows, body, width, context)
        cells = [re.sub(r"^#+\s+", "", cells[0]), *cells[1:]]
        below = [row for row in body if row[0] > line]
        data = [cells for _, cells in below]
        if _lacks_cell_for_row_names(cells, data):
            if not _is_written_by_r((line, cells), below, context, delimiter, quoted):
                raise _short_header_error((line, cells), below, context, delimiter)
            cells = ["", *cells]
            notes.append(
                f"{context.display_name}: the header is one cell short, so the first column is "
                "read as row names, as R writes them."
            )
        header = Header(column_names(cells[: filled_width(cells)]), line + 1)
        if _starts_with_units(data, header.names, context):
            notes.append(f"{context.display_name}: skipped row {below[0][0]} as a row of units.")
            header = Header(header.names, below[1][0])
    if titles := [cells for number, cells in body if number < line]:
        notes.append(
            f"{context.display_name}: skipped {counted(len(titles), 'row')} above the table, "
            f"starting with {' '.join(titles[0]).strip()!r:.60}."
        )
    return header


def _is_headerless_targets(body: list[TextRow], context: ReadContext) -> bool:
    """Return whether --targets-id gives a position, such as c1, that no cell of the table holds."""
    name = (*context.options.targets_id_columns, "")[0]
    is_position = context.is_target_table and re.fullmatch(r"c\d+", name)
    return bool(is_position) and not any(name in map(fold_name, cells) for _, cells in body)


def _starts_with_units(rows: list[list[str]], names: Sequence[str], context: ReadContext) -> bool:
    """Return whether the first row gives units.

    Such a row has words above numbers. Its id is blank or in brackets or, if the table has no
    column of ids, all its cells are.
    """
    if len(rows) < 2 or any(map(is_number, rows[0])):
        return False
    first = [cell.strip() for cell in rows[0]]
    if not any(cell and is_number(under) for cell, under in zip(first, rows[1], strict=False)):
        return False
    ids = [n for n, name in enumerate(names) if fold_name(name) == fold_name(context.bag)]
    ids = ids or [0] * context.is_target_table
    plain = [n for n, cell in enumerate(first) if not re.fullmatch(r"[-–—]*|[(\[]\D.*[)\]]", cell)]
    if ids:
        return ids[0] not in plain
    return not plain and any(cell.startswith(("(", "[")) for cell in first)


def _find_header_row(
    rows: list[TextRow], body: list[TextRow], width: int, context: ReadContext
) -> TextRow:
    """Return the first row that holds an expected name, else the first full row if it is words.

    `body` is `rows` without the comments, and `width` is the usual number of cells in a row.
    """
    filled = Counter(filled_width(cells) for _, cells in reversed(body)).most_common(1)[0][0]
    first = _find_first_full_row(body, filled, width)
    numbers = [cell.strip() for cell in first[1] if is_number(cell)]
    expected = {fold_name(name) for name in context.expected_names}
    # A comment may mention a name, so it is the header only if the first full row cannot be.
    for line, cells in rows if numbers else body:
        names = {fold_name(cell.lstrip("# ")) for cell in cells if not is_number(cell)}
        if filled_width(cells) >= filled and names & expected:
            return line, cells
        if line > first[0] and any(map(is_number, cells)):
            break
    known = context.schema is not None and set(numbers) <= set(context.schema.features)
    position = body.index(first)
    data = [cells for _, cells in body[position:]]
    # pandas numbers the columns of an array.
    counts_from_zero = numbers == [str(n) for n in range(len(numbers))] and (
        len(numbers) > 3 or _leaves_index_unnamed(first[1], data[1:])
    )
    if numbers and (counts_from_zero or known):
        return first
    if position:
        # A header with no name for the index is no fuller than a title, but has data right below.
        above = body[position - 1][1]
        is_data = numbers or any(cells[1:] == data[0][1:] for cells in data[1:])
        if (is_data or expected & set(map(fold_name, above))) and (
            _leaves_index_unnamed(above, data) or _lacks_cell_for_row_names(above, data)
        ):
            return body[position - 1]
    if not numbers:
        return first
    comments = [row for row in rows if row[0] < first[0] and is_comment(row[1])]
    if comments and len(comments[-1][1]) == width > 1:  # As numpy.savetxt writes a header.
        return comments[-1]
    remedy = (
        "Add one, or call the columns c1, c2 and so on, as in --targets-id c1."
        if context.is_target_table
        else f"Give --no-header or, if that row is the header, --skip-rows {first[0] - 1}."
    )
    raise InputError(
        f"{context.display_name} seems to have no header: row {first[0]} holds "
        f"{listing(numbers, 3)}. " + remedy
    )


def _starts_with_row_names(rows: list[list[str]]) -> bool:
    """Return whether the rows' first cells are all filled, and all differ."""
    return len({cells[0].strip() for cells in rows} - {""}) == len(rows) > 0


def _leaves_index_unnamed(header: list[str], rows: list[list[str]]) -> bool:
    """Return whether a row names every column but a first of row names, as pandas does."""
    first, *names = (cell.strip() for cell in header[: filled_width(header)])
    is_counted = names == [str(n) for n in range(len(names))]
    are_names = all(names) and (is_counted or not any(map(is_number, names)))
    return not first and are_names and _starts_with_row_names(rows)


def _lacks_cell_for_row_names(header: list[str], rows: list[list[str]]) -> bool:
    """Return whether a header has a cell for every column but a first of row names, as R's has."""
    width = len(header) + 1
    return (
        all(cell.strip() for cell in header)
        and 2 * sum(len(cells) == width for cells in rows) > len(rows)
        and max(map(filled_width, rows)) == width
        and _starts_with_row_names(rows)
    )


def _is_written_by_r(
    header: TextRow,
    rows: list[TextRow],
    context: ReadContext,
    delimiter: str,
    quoted: Collection[int],
) -> bool:
    """Return whether the rows' first cells are row names, by their quotes or as they count up.

    A cell too many may also be half of a number such as 8,5 or a note, and the header a title.
    """
    line, names = header
    labels = [cells[0].strip() for _, cells in rows]
    if (line in quoted or is_number(names[0])) and all(number in quoted for number, _ in rows):
        are_ids = fold_name(names[0]) == fold_name(context.bag) and all(
            is_number(cell) for _, cells in rows for cell in cells[1:2]
        )
        return not are_ids or all(map(str.isdigit, labels))
    count_up = any(labels == [str(n + start) for n in range(len(rows))] for start in (0, 1))
    return count_up and delimiter in (" ", "\t") and len(names) > 1


def _short_header_error(
    header: TextRow, rows: list[TextRow], context: ReadContext, delimiter: str
) -> InputError:
    line, names = header
    number = next(number for number, cells in rows if filled_width(cells) > len(names))
    remedies = []
    if delimiter == ",":
        remedy = "give --delimiter ';'" if len(names) == 1 else "put them in quotes"
        remedies.append(f"If numbers have decimal commas, {remedy}.")
    remedies.append('If the first column holds row names, start the header with the name "".')
    if not context.is_target_table:
        remedies.append(f"If row {line} is a title, give --skip-rows {line} --no-header.")
    return InputError(
        f"{context.display_name}, row {number} has {len(names) + 1:,} cells, and the header in row "
        f"{line} has {len(names):,}. {' '.join(remedies)} Otherwise, name every column."
    )


def _find_first_full_row(body: list[TextRow], filled: int, width: int) -> TextRow:
    """Return the first row that is not a title. A title fills fewer cells than data rows do."""
    for line, cells in body:
        used = sum(bool(cell.strip()) for cell in cells)
        holds_data = len(cells) == width and used > 1 and 2 * used > filled
        if holds_data or used >= filled > 1 or filled == 1:
            return line, cells
    return body[0]


def to_batch(
    rows: Iterable[TextRow], names: Sequence[str], display_name: str, notes: list[str]
) -> RowBatch:
    """Convert rows to a batch, skipping blanks and comments, and refusing a wrong cell count."""
    lines, records = [], []
    for line, cells in rows:
        filled = filled_width(cells)
        if not filled or is_comment(cells):
            if filled == len(names) > 1 and any(map(is_number, cells)):
                notes.append(f"{display_name}: rows that start with '# ' are skipped as comments.")
            continue
        if len(cells) < len(names) or filled > len(names):
            if cells[0].lstrip().startswith("#") and not any(map(is_number, cells[1:])):
                continue
            count = filled if filled > len(names) else len(cells)
            raise InputError(
                f"{display_name}, row {line} has {counted(count, 'cell')}, and the table has "
                f"{counted(len(names), 'column')}. It starts with {cells[0]!r:.40}. Complete or "
                "remove the row, and put quotes around any cell that holds the delimiter."
            )
        lines.append(line)
        records.append(cells[: len(names)])
    columns = zip(*records, strict=True) if records else [()] * len(names)
    arrays = [pa.array(column, pa.string()) for column in columns]
    return RowBatch(dict(zip(names, arrays, strict=True)), np.array(lines, np.int64))
