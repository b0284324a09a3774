"""The argument that every format's ``open_<format>`` function takes."""

from __future__ import annotations

import bz2
import gzip
import io
import lzma
from contextlib import ExitStack
from dataclasses import dataclass
from importlib import import_module
from types import ModuleType
from typing import IO, cast

from distreg_dask.errors import InputError
from distreg_dask.readers.options import ReadOptions
from distreg_dask.readers.schema.definition import Schema
from distreg_dask.readers.sources import Source
from distreg_dask.readers.table import Portion

_DECOMPRESSORS: dict[bytes, ModuleType] = {b"\x1f\x8b": gzip, b"BZh": bz2, b"\xfd7zXZ": lzma}


@dataclass(frozen=True)
class ReadContext:
    """A source that is being opened, and what its format's reader needs to open it.

    Attributes
    ----------
    source, options : what to read, and how
    schema : the roles fixed so far, or None for a study's first source
    is_target_table : whether the source is the table of targets, rather than points
    resources : an exit stack that is closed when the table is no longer needed
    handle : the open file, if the source is a single file
    portion : the only rows that the table is to yield, as its ``split`` gave them
    """

    source: Source
    options: ReadOptions
    schema: Schema | None
    is_target_table: bool
    resources: ExitStack
    handle: IO[bytes] | None
    portion: Portion | None = None

    @property
    def display_name(self) -> str:
        """The source's name in messages."""
        return self.source.display_name

    @property
    def file(self) -> IO[bytes]:
        """The open file."""
        assert self.handle is not None
        return self.handle

    @property
    def size(self) -> int:
        """The open file's length in bytes."""
        position = self.file.tell()
        size = self.file.seek(0, io.SEEK_END)
        self.file.seek(position)
        return size

    @property
    def bag(self) -> str:
        """The name of the column of ids, or of the first that they are made of."""
        schema = self.schema or Schema()
        return (*self.options.bag_columns, *schema.keys, schema.bag)[0]

    @property
    def numbers_rows(self) -> bool:
        """Whether each row's place in the source is wanted."""
        return self.schema is not None and self.schema.numbered

    @property
    def expected_names(self) -> list[str]:
        """Names that the header is likely to hold."""
        options, schema = self.options, self.schema or Schema()
        names = [self.bag, options.weight, options.time or schema.time]
        names += [*options.target, *options.features]
        return [name for name in (*names, *schema.features[:5]) if name]

    def open_decompressed(self) -> IO[bytes]:
        """Return the file from its start, decompressed if it is gzip, bzip2 or xz."""
        self.file.seek(0)
        start = self.file.read(8)
        self.file.seek(0)
        for signature, module in _DECOMPRESSORS.items():
            if start.startswith(signature):
                return cast(IO[bytes], self.resources.enter_context(module.open(self.file)))
        return self.file

    def import_extra(self, module: str, extra: str) -> ModuleType:
        """Import a library that only some formats need, or say how to install it."""
        try:
            return import_module(module)
        except ImportError:
            raise InputError(
                f"Reading {self.display_name} needs the {extra!r} extra. Install it from the "
                f'project\'s folder with: pip install ".[{extra}]"'
            ) from None
