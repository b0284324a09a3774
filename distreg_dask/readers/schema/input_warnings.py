"""Warnings about input that can be read, but may not be what the user meant."""

import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from distreg_dask.core.arrays import Array
from distreg_dask.errors import counted, listing
from distreg_dask.readers.cell_parser import CellParser
from distreg_dask.readers.column_lookup import fold_name
from distreg_dask.readers.schema.definition import Schema
from distreg_dask.readers.table import RowBatch

FEW_ROWS = 20  # With fewer, any column may look like ids or codes by chance.

_ID_NAME = re.compile(r"(^|[ .])(id|index|idx|row|rowid|rownames|serial|key)$")
_SPLIT_NAME = re.compile(r"((cv|data|train test) )?split|(cv ?|k ?)?fold")
_SPLIT_VALUE = re.compile(r"train(ing)?|test(ing)?|val(id(ation)?)?|dev|hold.?out|held.?out")


def is_split(name: str, texts: Iterable[str]) -> bool:
    """Return whether a column assigns bags to folds, or to training and test sets."""
    values = {text.lower() for text in texts} - {""}
    if _SPLIT_NAME.fullmatch(fold_name(name)):
        return not any(re.search(r"\d[.,]\d", value) for value in values)
    return bool(values) and all(map(_SPLIT_VALUE.fullmatch, values))


def feature_warnings(
    parser: CellParser, sample: RowBatch, schema: Schema, requested: Sequence[str]
) -> Iterator[str]:
    """Warn of features that look like a split, row ids or integer codes for categories.

    The columns in `requested`, which the user named as features, get no warning.
    """
    for name in schema.categorical:
        if name not in requested and is_split(name, parser.categories(sample, name)[1]):
            yield (
                f"Column {name!r} is used as a feature, but it looks like a split. If it is, "
                "give --ignore, which keeps it for `evaluate --split`."
            )
    row_ids, codes = [], []
    for name in schema.features if len(sample) >= FEW_ROWS else ():
        if name in requested:
            continue
        if name in schema.categorical:
            if len(parser.categories(sample, name)[1]) > 0.9 * len(sample):
                row_ids.append(name)
            continue
        values = parser.numbers(sample, name)
        values = np.unique(values[np.isfinite(values)])
        if len(values) < 3 or (values != np.round(values)).any():
            continue
        span = values[-1] - values[0] + 1
        if _ID_NAME.search(fold_name(name)) or len(values) == len(sample) > 0.9 * span:
            row_ids.append(name)
        elif len(values) <= 12 and span <= 1.5 * len(values) and values[0] in (0, 1):
            codes.append(name)
    if row_ids:
        yield (
            f"These columns are used as features, but they look like ids: {listing(row_ids)}. "
            "If they are, leave them out with --ignore."
        )
    if codes:
        yield (
            "These columns are read as numbers, but they look like codes for categories: "
            f"{listing(codes)}. If they are, name them with --categorical."
        )


def category_warnings(name: str, levels: Iterable[str]) -> Iterator[str]:
    """Warn of categories that differ only in letter case, character width or a final full stop."""
    spellings: dict[str, set[str]] = {}
    for level in set(levels):
        plain = unicodedata.normalize("NFKC", level).casefold().removesuffix(".")
        spellings.setdefault(plain, set()).add(level)
    if similar := [sorted(group) for group in spellings.values() if len(group) > 1]:
        yield (
            f"Column {name!r} has the separate categories {listing(min(similar))}. "
            "If they mean the same, spell them alike."
        )


def target_warnings(name: str, values: Array) -> Iterator[str]:
    """Warn of a target that only some bags have, or whose classes have several spellings."""
    is_text = values.dtype == object
    unlabelled = int((values == "" if is_text else np.isnan(values)).sum())
    if 0 < unlabelled < len(values):
        yield f"Target {name!r} is empty or marked as missing for {counted(unlabelled, 'bag')}."
    if is_text:
        yield from category_warnings(name, values)


def id_warnings(display_name: str, ids: Iterable[str]) -> Iterator[str]:
    """Warn of ids that a spreadsheet has rounded, which may have merged several bags."""
    if rounded := [bag for bag in ids if "E+" in bag and re.fullmatch(r"\d(\.\d+)?E\+\d+", bag)]:
        yield (
            f"{display_name}: ids such as {rounded[0]!r} look rounded by a spreadsheet, which "
            "merges bags. Export the column as text."
        )
