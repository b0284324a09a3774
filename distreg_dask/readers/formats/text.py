"""A text file as blocks of whole lines."""

from __future__ import annotations

import codecs
import io
from collections.abc import Iterator
from contextlib import suppress

from distreg_dask.errors import InputError
from distreg_dask.readers import limits
from distreg_dask.readers.formats.request import Request

BLOCK_CHARACTERS = limits.LINE_CHARACTERS

# Bytes that are not UTF-8 arrive as lone surrogates, and are taken for Windows-1252.
_WINDOWS_1252 = {
    0xDC00 + byte: bytes([byte]).decode("cp1252", "replace") for byte in range(128, 256)
}


def blocks(request: Request, notes: list[str]) -> Iterator[tuple[int, str]]:
    """The number of each block's first line, and its text with "\\n" at the end of every line."""
    stream = request.unpacked()
    encoding = request.options.encoding or _encoding(stream.read(4))
    stream.seek(0)
    lenient = request.options.encoding is None and encoding == "utf-8"
    reader = io.TextIOWrapper(stream, encoding, "surrogateescape" if lenient else "strict")
    try:
        line, unpacked = 1, 0
        while text := reader.read(BLOCK_CHARACTERS):
            text += _rest_of_line(reader, text, request.label, line)
            text += _rest_of_quotation(reader, text)
            unpacked += len(text)
            limits.check_expansion(request.label, request.file.tell(), unpacked)
            if "\0" in text:
                raise InputError(
                    f"{request.label} is not text, or is damaged: it holds zero bytes. Save it "
                    "as CSV or Parquet, or give --encoding."
                )
            if not text.isascii() and lenient and (mended := text.translate(_WINDOWS_1252)) != text:
                text = mended
                notes.append(
                    f"{request.label} is not UTF-8, and was read as Windows-1252. "
                    "If it is something else, give --encoding."
                )
            text = text.removeprefix("\ufeff").rstrip("\x1a")
            yield line, text if text.endswith("\n") else text + "\n"
            line += text.count("\n")
    except UnicodeError:
        raise InputError(f"{request.label} is not valid {encoding}. Check --encoding.") from None
    finally:
        with suppress(ValueError):  # The file stays open for the next pass, unless it is closed.
            reader.detach()


def _encoding(start: bytes) -> str:
    if start.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    if start[1::2] == b"\0\0":
        return "utf-16-le"
    return "utf-16-be" if start[::2] == b"\0\0" else "utf-8"


def _rest_of_line(reader: io.TextIOWrapper, text: str, label: str, line: int) -> str:
    if text.endswith("\n"):
        return ""
    rest = reader.readline(limits.LINE_CHARACTERS)
    if len(text) - text.rfind("\n") + len(rest) > limits.LINE_CHARACTERS:
        row = line + text.count("\n")
        raise InputError(
            f"{label}, row {row} is longer than the limit of {limits.LINE_CHARACTERS:,} "
            "characters. Give a line per point, or save the table as Parquet."
        )
    return rest


def _rest_of_quotation(reader: io.TextIOWrapper, text: str) -> str:
    """The lines up to the end of a quoted cell that the block would otherwise cut in two."""
    lines: list[str] = []
    quotes, length = text.count('"'), 0
    while quotes % 2 and length < limits.LINE_CHARACTERS:
        if not (line := reader.readline(2 * limits.LINE_CHARACTERS)):
            break
        lines.append(line)
        quotes, length = quotes + line.count('"'), length + len(line)
    return "".join(lines)
