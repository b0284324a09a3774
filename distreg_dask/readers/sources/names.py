"""What a file's name or first bytes say: its format, and whether it holds data at all."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Container, Iterable
from pathlib import PurePosixPath

COMPRESSIONS = {".gz", ".bz2", ".xz"}
FORMATS = {
    **dict.fromkeys([".csv", ".tsv", ".tab", ".psv", ".txt", ".dat", ".data"], "delimited"),
    **dict.fromkeys([".jsonl", ".ndjson"], "json_lines"),
    **dict.fromkeys([".parquet", ".pq"], "parquet"),
    **dict.fromkeys([".feather", ".arrow", ".arrows", ".ipc"], "feather"),
    **dict.fromkeys([".xlsx", ".xlsm"], "workbook"),
    **dict.fromkeys([".fcs", ".lmd"], "fcs"),
    ".npy": "npy",
    ".npz": "npz",
    **dict.fromkeys([".h5ad", ".h5", ".hdf5"], "h5ad"),
    ".zarr": "zarr",
}
_SIGNATURES = {
    b"PAR1\x15": "parquet",
    b"ARROW1\0": "feather",
    b"\xff\xff\xff\xff": "feather",
    b"\x93NUMPY": "npy",
    b"\x89HDF": "h5ad",
    b"PK\x03\x04": "workbook",
    b"FCS2.0  ": "fcs",
    b"FCS3.": "fcs",
    # These are netCDF's classic, 64-bit offset and CDF-5 formats, all of which are refused.
    **dict.fromkeys([b"CDF\x01", b"CDF\x02", b"CDF\x05"], "netcdf3"),
}
_BARE_NAME = re.compile(r"[^.]+(\.c\d{3})?")
# The names that warehouses give to shards with no extension. Any other name may be that of a copy
# or an unfinished download, whose rows would count twice.
SHARD_NAME = re.compile(
    r"""0\d{5}_\d+(_copy_\d+)?                                # Hive
    | [^.]*0{6}\d{6}                                          # BigQuery
    | \d{8}_\d{6}_\d{5}_[a-z\d]{5}[_-](bucket-)?[\da-f_-]+    # Trino and Athena
    | [^.]*\d{4}_part_\d+                                     # Redshift
    | part-([mr]-)?\d+(-(tid-)?[\da-f-]+)?(\.c\d{3})?         # Spark and Hadoop
    """,
    re.VERBOSE,
)
_LEFTOVER = re.compile(
    r".*(~|[._ -](te?mp|bak|backup|old|orig|copy|part|partial|crdownload|inprogress)_?)", re.I
)
NOT_DATA = re.compile(
    r""".*\.(png|jpe?g|gif|bmp|svg|tiff?|webp|svs|ndpi | md5|sha\d*|crc|sig|asc
        | toml|ya?ml|ini|cfg|conf|lock|log | md|rst|pdf|docx?|pptx?|html? | py|r|sh|sql|ipynb)
    | (readme|license)(\..*)? | notes(\.txt)? | (md5|sha\d+)sums?(\.txt)? | thumbs\.db | makefile
    """,
    re.VERBOSE | re.IGNORECASE,
)


def split_name(path: str) -> tuple[str, str | None]:
    """Split a path into its stem and format: ``a/b.csv.gz`` gives ``("b", "delimited")``."""
    file = PurePosixPath(path.replace("\\", "/"))
    if file.suffix.lower() in COMPRESSIONS or file.name.lower().endswith(".zarr.zip"):
        file = PurePosixPath(file.stem)
    kind = FORMATS.get(file.suffix.lower())
    return (file.stem if kind else file.name), kind


def format_of(start: bytes) -> str | None:
    """Return the format that a file's first eight bytes show, if they show one."""
    return next((kind for mark, kind in _SIGNATURES.items() if start.startswith(mark)), None)


def is_hidden(relative_path: str) -> bool:
    """Return whether a path holds no data, but a lock, a marker or a download in progress."""
    return any(
        part.startswith((".", "~$"))
        or part.endswith("_$folder$")
        or (part.startswith("_") and not split_name(part)[1] and "=" not in part)
        for part in relative_path.split("/")
    )


def may_be_backup(path: str, others: Container[str]) -> bool:
    """Return whether a file is a zip archive, is named as copies are, or packs one of `others`."""
    unpacked, ending = posixpath.splitext(path)
    if ending.lower() in COMPRESSIONS:
        return unpacked in others or bool(_LEFTOVER.fullmatch(f"_{split_name(path)[0]}"))
    return ending.lower() == ".zip" or bool(_LEFTOVER.fullmatch(posixpath.basename(path)))


def is_parquet(path: str) -> bool:
    """Return whether a file is named as Parquet is, with its extension or as a bare shard."""
    name = posixpath.basename(path)
    return split_name(name)[1] == "parquet" or bool(_BARE_NAME.fullmatch(name))


def table_files(root: str, paths: Iterable[str]) -> list[str]:
    """Return those of the files below a folder of Parquet that hold its rows.

    A file with an unusual name counts only in a partition that has no file with a usual one.
    """
    places = {path: posixpath.split(path) for path in paths if not is_hidden(path[len(root) :])}
    named = {place for place in places.values() if split_name(place[1])[1] == "parquet"}
    twins = {(folder, name.partition(".")[0]) for folder, name in named}
    usual = named | ({place for place in places.values() if SHARD_NAME.fullmatch(place[1])} - twins)
    filled = {folder for folder, _ in usual}
    return [
        path
        for path, (folder, name) in places.items()
        if (folder, name) in usual
        or not (
            folder in filled
            or (usual and "=" not in posixpath.basename(folder))
            or _LEFTOVER.fullmatch(name)
            or NOT_DATA.fullmatch(name)
        )
    ]
