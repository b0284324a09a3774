"""The sizes beyond which input is refused, and the sizes of batches. See docs/inputs.md."""

from zipfile import ZipFile

from distreg_dask.errors import InputError

COLUMNS = 100_000
LINE_CHARACTERS = 4 * 2**20
CATEGORY_LEVELS = 10_000

# Extras are the ignored columns that are kept to group or split by.
EXTRA_COLUMNS = 16
EXTRA_LEVELS = 1_000_000

# Tables compress up to about 50 times. Files made to exhaust memory compress about 1,000 times.
EXPANSION = 500
EXPANSION_ALLOWANCE = 8 * 2**20

# Workbooks, tables of targets and Zarr chunks are held in memory whole.
WORKBOOK_BYTES = 2**30
WORKBOOK_CELLS = 50_000_000
TARGET_CELLS = 100_000_000
CHUNK_BYTES = 2**31

BATCH_ROWS = 2**18
BATCH_CELLS = 2**21
BATCH_TEXT_BYTES = 2**26

# Columns that would take more than this to unpack together are read in strips of the second size.
UNPACKED_BYTES = 3 * 2**26
STRIP_BYTES = 2**25

# A task scans about this much, or less so that every worker has several, down to the second size.
PORTION_BYTES = 40 * 2**20
LEAST_TASK_BYTES = 2**18
# Less input than this is scanned on one thread.
THREADED_BYTES = 2**23


def portion_rows(columns: int) -> int:
    """Return the most rows for a portion of a table, so that they make about one shard."""
    return max(1, PORTION_BYTES // (8 * (columns + 1)))


def batch_rows(columns: int, text_bytes: int = 0) -> int:
    """Return the number of rows per batch, where a row may hold `text_bytes` of text."""
    fitting = BATCH_CELLS // max(columns, 1)
    # A batch has a fixed cost per column, so very wide tables get larger ones.
    rows = min(BATCH_ROWS, max(fitting, min(1024, 2 * fitting)))
    return max(1, min(rows, BATCH_TEXT_BYTES // max(text_bytes, 1)))


def check_columns(display_name: str, count: int) -> None:
    """Raise `InputError` if a table has too many columns."""
    if count > COLUMNS:
        raise InputError(
            f"{display_name} has {count:,} columns, and the limit is {COLUMNS:,}. "
            "Give a row per point and a column per feature."
        )


def check_expansion(display_name: str, packed: int, unpacked: int) -> None:
    """Raise `InputError` if `packed` bytes decompress to an implausibly large `unpacked`."""
    if unpacked > max(EXPANSION_ALLOWANCE, EXPANSION * packed):
        raise InputError(
            f"{display_name} unpacks to more than the limit of {EXPANSION} times its size. "
            "If you trust it, save it uncompressed."
        )


def check_archive(display_name: str, archive: ZipFile) -> int:
    """Apply `check_expansion` to a whole zip archive, and return its unpacked size."""
    members = archive.infolist()
    unpacked = sum(member.file_size for member in members)
    check_expansion(display_name, sum(member.compress_size for member in members), unpacked)
    return unpacked
