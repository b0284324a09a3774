"""CSV and its relatives.

Arrow parses each block of text in which every line is a row. A block with anything else in it
(blank lines, comments, stray delimiters, cells that span lines) goes through Python's parser.
Both give text, so that `CellParser` alone decides what is a number.
"""

from __future__ import annotations

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from distreg_dask.errors import InputError
from distreg_dask.readers import limits
from distreg_dask.readers.formats.context import ReadContext
from distreg_dask.readers.formats.json_lines import open_json_lines
from distreg_dask.readers.formats.text import read_blocks
from distreg_dask.readers.formats.text_rows import (
    PREVIEW_ROWS,
    Header,
    TextRow,
    find_header,
    to_batch,
)
from distreg_dask.readers.table import RowBatch, SourceTable, index_columns

# If two fit equally well the earlier wins, since it is less likely to occur inside a cell.
_DELIMITERS = "\t;|,"

# Below this, handing a block to Arrow's threads costs more than parsing it in Python.
ARROW_CHARACTERS = 2**14


def open_delimited(context: ReadContext) -> SourceTable:
    """Open a text table, detecting its delimiter and header from the start of the file."""
    csv.field_size_limit(max(csv.field_size_limit(), limits.LINE_CHARACTERS))
    notes: list[str] = []
    start = next(read_blocks(context, notes), (1, ""))[1]
    if re.match(r'\s*(\[\s*)?\{\s*"', start):  # It is JSON, whatever the file's name says.
        return open_json_lines(context)
    skipped = context.options.skip_rows or 0
    if declared := re.match(r'"?sep=(.)"?\n', start):  # Excel declares its delimiter so.
        skipped = max(skipped, 1)
    lines = list(islice(io.StringIO(start), skipped, skipped + 1000))
    delimiter = context.options.separator or (declared[1] if declared else _detect_delimiter(lines))
    preview = _take_preview(
        _parse_rows("".join(lines), skipped + 1, delimiter, context.display_name, strict=False)
    )
    quoted = {number for number, line in enumerate(lines, skipped + 1) if line.startswith('"')}
    header = find_header(preview, context, notes, delimiter, quoted)

    empty_rows: list[int] = []

    def read(columns: Sequence[str]) -> Iterator[RowBatch]:
        empty_rows.clear()
        for line, text in read_blocks(context, notes):
            if line < header.start:
                above = header.start - line
                line, text = header.start, "".join(text.split("\n", above)[above:])
            if context.numbers_rows:
                empty_rows.extend(_find_empty_rows(text, line, delimiter))
            is_large = len(text) >= ARROW_CHARACTERS
            batch = _parse_with_arrow(text, line, delimiter, header) if is_large else None
            if batch is None:
                rows = _parse_rows(text, line, delimiter, context.display_name, strict=True)
                batch = to_batch(rows, header.names, context.display_name, notes)
            yield batch

    return SourceTable(
        context.display_name,
        header.names,
        read,
        non_features=index_columns(header.names),
        unnamed=header.names if context.options.no_header else (),
        # Semicolons are usual in countries where 1.234 means 1234, so no mark is assumed.
        decimal=None if delimiter == ";" else ".",
        notes=notes,
        empty_rows=empty_rows,
    )


def _find_empty_rows(text: str, line: int, delimiter: str) -> Iterator[int]:
    """Yield the lines that have cells, all of which are empty. A line with nothing is no row."""
    marks, start = re.escape(delimiter.strip(" ")), 0
    for match in re.finditer(rf'\n *(?:""|[{marks}\0])[{marks} "]*(?=\n)', f"\n{text}"):
        line, start = line + text.count("\n", start, match.start()), match.start()
        yield line


def _take_preview(rows: Iterator[TextRow]) -> list[TextRow]:
    """Return the first rows, with enough below any comments to show the table's shape."""
    preview, wanted = [], PREVIEW_ROWS
    for row in rows:
        preview.append(row)
        wanted -= bool(row[1]) and not row[1][0].startswith("#")
        if not wanted:
            break
    return preview


def _detect_delimiter(lines: list[str]) -> str:
    """Return the delimiter that splits the most lines into the same number of cells."""
    lines = [line for line in lines if line.strip() and not line.startswith("#")][:PREVIEW_ROWS]
    text = re.sub(r'"[^"]*"', "x", "".join(lines))

    def agreement(delimiter: str) -> int:
        counts = Counter(line.rstrip("\n").count(delimiter) for line in text.split("\n"))
        return max((lines for count, lines in counts.items() if count), default=0)

    best = max(_DELIMITERS, key=agreement)
    if 2 * agreement(best) >= text.count("\n"):
        return best
    spaced = sum(len(line.split()) > 1 for line in text.split("\n"))
    return " " if 2 * spaced > text.count("\n") else best


def _parse_rows(
    text: str, first: int, delimiter: str, display_name: str, strict: bool
) -> Iterator[TextRow]:
    """Parse text with Python's csv module, numbering its lines from `first`."""
    # A quotation mark in a comment would swallow the next lines.
    lines = (line.replace('"', "") if line.startswith("# ") else line for line in io.StringIO(text))
    if delimiter == " ":
        lines = (re.sub(r"^# +", "#\t", line.strip(" \n")) + "\n" for line in lines)
    elif '" ' in text:
        padding = re.compile(rf'" +(?={re.escape(delimiter)}|$)')
        lines = (padding.sub('"', line) for line in lines)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)
    line = first
    try:
        for cells in reader:
            yield line, cells
            line = first + reader.line_num
    except csv.Error as error:
        raise InputError(
            f"{display_name}, row {line}: a quoted cell is not closed properly ({error}). Close "
            'the quotes, and write a quotation mark inside them as "".'
        ) from None


def _parse_with_arrow(text: str, line: int, delimiter: str, header: Header) -> RowBatch | None:
    """Parse a block with Arrow, or return None unless each of its lines is exactly one row."""
    if not text or delimiter == " " or ("#" in text and re.search(r'(?m)^[ "]*#', text)):
        return None
    if '"' in text and (f'{delimiter} "' in text or text.count('"') % 2):
        return None
    data = text.encode()
    with suppress(pa.ArrowInvalid):
        table = pyarrow.csv.read_csv(
            pa.BufferReader(data),
            pyarrow.csv.ReadOptions(
                column_names=header.names, use_threads=False, block_size=len(data) + 1
            ),
            pyarrow.csv.ParseOptions(delimiter=delimiter),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(header.names, pa.string())),
        )
        if len(table) == data.count(b"\n"):
            columns = dict(
                zip(header.names, table.combine_chunks().to_batches()[0].columns, strict=True)
            )
            return _drop_blank_rows(RowBatch(columns, range(line, line + len(table))))
    return None


def _drop_blank_rows(batch: RowBatch) -> RowBatch:
    blank = np.ones(len(batch), bool)
    for column in batch.columns.values():
        blank &= pc.binary_length(pc.ascii_trim_whitespace(column)).to_numpy() == 0
        if not blank.any():
            return batch
    return batch.where(~blank)
