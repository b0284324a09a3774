"""Decoding a text file into blocks of whole lines, in bounded memory."""

from __future__ import annotations

import io
import json
import re
from collections.abc import Iterator
from contextlib import suppress

import charset_normalizer

from distreg_dask.errors import InputError
from distreg_dask.readers import limits
from distreg_dask.readers.formats.context import ReadContext

BLOCK_CHARACTERS = limits.LINE_CHARACTERS

_NON_ASCII = re.compile(r"([\x80-\xff]+)")


def read_blocks(context: ReadContext, notes: list[str]) -> Iterator[tuple[int, str]]:
    """Yield the number of each block's first line, and its text, with "\\n" ending every line.

    A warning is appended to `notes` if any of the text is read as Windows-1252.
    """
    stream = context.open_decompressed()
    # Despite its module, this serves any text that starts with an ASCII character or a byte-order
    # mark: it tells UTF-16 and UTF-32 by the mark, or by where the zero bytes are.
    encoding = context.options.encoding or json.detect_encoding(stream.read(4))
    stream.seek(0)
    # Latin-1 passes each byte on unchanged, to be decoded once the block has been cut.
    is_8_bit = context.options.encoding is None and encoding.startswith("utf-8")
    reader = io.TextIOWrapper(stream, "latin-1" if is_8_bit else encoding)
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
            if is_8_bit and not text.isascii():
                text = _decode_8_bit(text, context.display_name, line, notes)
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


def _decode_8_bit(block: str, display_name: str, first_line: int, notes: list[str]) -> str:
    """Decode a block that holds one byte per character, as UTF-8 or as Windows-1252.

    Each stretch of non-ASCII bytes is decoded on its own, so that rows which two programs have
    appended to one file, each in its own encoding, are all read correctly.
    """
    pieces = _NON_ASCII.split(block)
    stretches, decoded, encodings = pieces[1::2], {}, set()
    for stretch in dict.fromkeys(stretches):
        # With no sample to score, the library takes the first encoding in which the bytes are
        # valid. Its scores are made for prose, and on tables they reject or misread good UTF-8.
        match = charset_normalizer.from_bytes(
            stretch.encode("latin-1"),
            cp_isolation=["utf_8", "cp1252"],
            steps=1,
            chunk_size=0,
            preemptive_behaviour=False,
        ).best()
        if match is None:
            row = first_line + "".join(pieces[: pieces.index(stretch)]).count("\n")
            raise InputError(
                f"{display_name}, row {row} is neither UTF-8 nor Windows-1252 text. Save the file "
                "as UTF-8, or name its encoding with --encoding."
            )
        decoded[stretch] = str(match)
        encodings.add(match.encoding)
    if "cp1252" in encodings:
        notes.append(
            f"{display_name} is not UTF-8, and was read as Windows-1252. "
            "If it is something else, give --encoding."
        )
    pieces[1::2] = map(decoded.__getitem__, stretches)
    return "".join(pieces)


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
