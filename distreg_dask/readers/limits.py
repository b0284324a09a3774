"""The sizes beyond which input is refused. docs/inputs.md lists them."""

from zipfile import ZipFile

from distreg_dask.errors import InputError

COLUMNS = 100_000
LINE_CHARACTERS = 4 * 2**20
CATEGORY_LEVELS = 10_000

EXTRA_COLUMNS = 16
EXTRA_LEVELS = 1_000_000

# Tables compress up to about 50 times. Files made to exhaust memory compress about 1,000 times.
EXPANSION = 500
EXPANSION_ALLOWANCE = 8 * 2**20

# These are read whole.
WORKBOOK_BYTES = 2**30
WORKBOOK_CELLS = 50_000_000
TARGET_CELLS = 100_000_000
CHUNK_BYTES = 2**31

BATCH_ROWS = 2**18
BATCH_CELLS = 2**21
BATCH_TEXT_BYTES = 2**26


def batch_rows(columns: int, text_bytes: int = 0) -> int:
    """How many rows of a table to hold at a time, if each may have this much text."""
    fitting = BATCH_CELLS // max(columns, 1)
    # A batch has a fixed cost per column, so very wide tables get larger ones.
    rows = min(BATCH_ROWS, max(fitting, min(1024, 8 * fitting)))
    return max(1, min(rows, BATCH_TEXT_BYTES // max(text_bytes, 1)))


def check_columns(label: str, count: int) -> None:
    """Refuse a table that is too wide."""
    if count > COLUMNS:
        raise InputError(
            f"{label} has {count:,} columns, and the limit is {COLUMNS:,}. "
            "Give a row per point and a column per feature."
        )


def check_expansion(label: str, packed: int, unpacked: int) -> None:
    """Refuse compressed data that unpacks to an implausible size."""
    if unpacked > max(EXPANSION_ALLOWANCE, EXPANSION * packed):
        raise InputError(
            f"{label} unpacks to more than the limit of {EXPANSION} times its size. "
            "If you trust it, save it uncompressed."
        )


def check_archive(label: str, archive: ZipFile) -> int:
    """Like `check_expansion`, for a whole zip archive. Returns its unpacked size."""
    members = archive.infolist()
    unpacked = sum(member.file_size for member in members)
    check_expansion(label, sum(member.compress_size for member in members), unpacked)
    return unpacked
