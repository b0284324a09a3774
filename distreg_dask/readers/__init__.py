"""Users' files, frames and arrays to bags.

A source is opened as a table of Arrow columns (`formats`), its columns get their roles (`roles`),
its cells become checked rows (`cells`, `scan`), and the rows are grouped by bag (`intake`).

The names below load on first use, so that the command line starts without Arrow and Numba.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from distreg_dask.readers.options import ReadOptions
from distreg_dask.readers.schema.definition import Schema

if TYPE_CHECKING:
    from distreg_dask.readers.grouping.digests import digest_bags
    from distreg_dask.readers.grouping.intake import Intake, SourceRecord, gather
    from distreg_dask.readers.grouping.parts import Parts
    from distreg_dask.readers.memory import as_bags
    from distreg_dask.readers.sources import Source, expand
    from distreg_dask.readers.targets import TargetTable, read_targets

__all__ = [
    "Intake",
    "Parts",
    "ReadOptions",
    "Schema",
    "Source",
    "SourceRecord",
    "TargetTable",
    "as_bags",
    "digest_bags",
    "expand",
    "gather",
    "read_targets",
]

_MODULES = {
    "Intake": "grouping.intake",
    "Parts": "grouping.parts",
    "Source": "sources",
    "SourceRecord": "grouping.intake",
    "TargetTable": "targets",
    "as_bags": "memory",
    "digest_bags": "grouping.digests",
    "expand": "sources",
    "gather": "grouping.intake",
    "read_targets": "targets",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
