"""Finding what there is to read.

===========  ==============================================================
module       job
===========  ==============================================================
`names`      which format a file has, by its name or its first bytes
`source`     one thing to read, and a listing of several
`search`     which files under one path, folder or pattern hold data
`expansion`  turning all that the user gave into a list of sources
===========  ==============================================================
"""

from distreg_dask.readers.sources.expansion import (
    as_partitioned,
    expand,
    list_sources,
    passed_over_warnings,
)
from distreg_dask.readers.sources.names import (
    FORMATS,
    format_of,
    may_be_backup,
    split_name,
    table_files,
)
from distreg_dask.readers.sources.source import (
    Listing,
    Source,
    describe_error,
    is_anndata_object,
    make_stamp,
)

__all__ = [
    "FORMATS",
    "Listing",
    "Source",
    "as_partitioned",
    "describe_error",
    "expand",
    "format_of",
    "is_anndata_object",
    "list_sources",
    "make_stamp",
    "may_be_backup",
    "passed_over_warnings",
    "split_name",
    "table_files",
]
