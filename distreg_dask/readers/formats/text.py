"""Decoding a text file into blocks of whole lines, in bounded memory."""

from __future__ import annotations

import io
import json
import re
from collections.abc import Iterator
from contextlib import suppress

from distreg_dask.errors import InputError
from distreg_dask.readers import limits
from distreg_dask.readers.formats.context import ReadContext

BLOCK_CHARACTERS = limits.LINE_CHARACTERS

# The decoder hands on each byte that is not UTF-8 as one of these characters.
_ESCAPED = re.compile(r"[\udc80-\udcff]")
# Libraries choose one encoding for a file, and so misread rows that two programs have appended.
_WINDOWS_1252 = {
    0xDC00 + byte: bytes([byte]).decode("cp1252", "surrogateescape") for byte in range(128, 256)
}


def read_blocks(context: ReadContext, notes: list[str]) -> Iterator[tuple[int, str]]:
    """Yield the number of each block's first line, and its text, with "\\n" ending every line.

    A warning is appended to `notes` if any of the text is read as Windows-1252.
    """
    stream = context.open_decompressed()
    # Despite its module, this serves any text that starts with an ASCII character or a byte-order
    # mark: it tells UTF-16 and UTF-32 by the mark, or by where the zero bytes are.
    encoding = context.options.encoding or json.detect_encoding(stream.read(4))
    stream.seek(0)
    may_be_mixed = context.options.encoding is None and encoding.startswith("utf-8")
    reader = io.TextIOWrapper(stream, encoding, "surrogateescape" if may_be_mixed else "strict")
    try:
        line, unpacked = 1, 0
        while text := reader.read(BLOCK_CHARACTERS):
            text += _read_rest_of_line(reader, text, context.display_name, line)
            text += _read_rest_of_quoted_cell(reader, text)
            unpacked += len(text)
            limits.check_expansion(context.display_name, context.file.tell(), unpacked)
            if "\0" in text:
                raise InputError(
                    f"{context.display_name} is not text, or is damaged: it holds zero bytes. Save "
                    "it as CSV or Parquet, or give --encoding."
                )
            if not text.isascii() and _ESCAPED.search(text):
                text = _as_windows_1252(text, context.display_name, line, notes)
            text = text.removeprefix("\ufeff").rstrip("\x1a")
            yield line, text if text.endswith("\n") else text + "\n"
            line += text.count("\n")
    except UnicodeError:
        raise InputError(
            f"{context.display_name} is not valid {encoding}. Check --encoding."
        ) from None
    finally:
        with suppress(ValueError):  # The file stays open for the next pass, unless it is closed.
            reader.detach()


def _as_windows_1252(block: str, display_name: str, first_line: int, notes: list[str]) -> str:
    """Read as Windows-1252 each byte that is not UTF-8."""
    text = block.translate(_WINDOWS_1252)
    if invalid := _ESCAPED.search(text):
        row = first_line + text.count("\n", 0, invalid.start())
        raise InputError(
            f"{display_name}, row {row} is neither UTF-8 nor Windows-1252 text. Save the file "
            "as UTF-8, or name its encoding with --encoding."
        )
    notes.append(
        f"{display_name} is not UTF-8, and was read as Windows-1252. "
        "If it is something else, give --encoding."
    )
    return text


def _read_rest_of_line(reader: io.TextIOWrapper, text: str, display_name: str, line: int) -> str:
    if text.endswith("\n"):
        return ""
    rest = reader.readline(limits.LINE_CHARACTERS)
    if len(text) - text.rfind("\n") + len(rest) > limits.LINE_CHARACTERS:
        row = line + text.count("\n")
        raise InputError(
            f"{display_name}, row {row} is longer than the limit of {limits.LINE_CHARACTERS:,} "
            "characters. Give a line per point, or save the table as Parquet."
        )
    return rest


def _read_rest_of_quoted_cell(reader: io.TextIOWrapper, text: str) -> str:
    """Read the lines up to the end of a quoted cell that the block would otherwise cut in two."""
    lines: list[str] = []
    quotes, length = text.count('"'), 0
    while quotes % 2 and length < limits.LINE_CHARACTERS:
        if not (line := reader.readline(2 * limits.LINE_CHARACTERS)):
            break
        lines.append(line)
        quotes, length = quotes + line.count('"'), length + len(line)
    return "".join(lines)
