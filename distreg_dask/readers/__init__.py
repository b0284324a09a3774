"""Reading users' files, frames and arrays into bags.

`expand` turns paths into a list of `Source`. `gather` reads them, as `ReadOptions` say, into an
`Intake`: checked rows, grouped by bag. A source passes through these folders in this order:

formats/
    Opens a source of any format as a `SourceTable`, which yields batches of Arrow columns.
schema/
    Gives each column its role (id, weight, feature, target or covariate). The first table fixes the
    `Schema`, and later tables and options are checked against it.
events/
    Has what a schema needs to make bags of raw events: times, windows, composite ids and filters.
grouping/
    Checks and hashes each row, and sorts the rows by bag, on disk if they exceed the memory budget.
    Tasks do that for portions of the sources, and the driver adds up their summaries.

Beside them, `targets` reads tables with a row per bag, and `memory` builds bags from arrays. The
folders share `sources`, `filesystems`, `options`, `table`, `column_lookup`, `cell_parser`,
`transforms` and `limits`.

Most names here are imported on first use, so that the command line starts without Arrow and Numba.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from distreg_dask.readers.options import ReadOptions
from distreg_dask.readers.schema.definition import Schema

if TYPE_CHECKING:
    from distreg_dask.readers.grouping.digests import digest_bags
    from distreg_dask.readers.grouping.gathering import gather
    from distreg_dask.readers.grouping.intake import Intake, SourceRecord
    from distreg_dask.readers.grouping.parts import Parts
    from distreg_dask.readers.memory import as_bags
    from distreg_dask.readers.sources import Listing, Source, expand, list_sources
    from distreg_dask.readers.targets import TargetTable, read_targets

__all__ = [
    "Intake",
    "Listing",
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
    "list_sources",
    "read_targets",
]

_MODULES = {
    "Intake": "grouping.intake",
    "Listing": "sources",
    "Parts": "grouping.parts",
    "Source": "sources",
    "SourceRecord": "grouping.intake",
    "TargetTable": "targets",
    "as_bags": "memory",
    "digest_bags": "grouping.digests",
    "expand": "sources",
    "gather": "grouping.gathering",
    "list_sources": "sources",
    "read_targets": "targets",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
