"""Warnings about input that can be read, but may not be what the user meant."""

import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np
import pyarrow as pa

from distreg_dask.core.arrays import Array
from distreg_dask.core.labels import is_given
from distreg_dask.core.table import slices
from distreg_dask.errors import counted, listing
from distreg_dask.readers.cell_parser import CellParser, is_text
from distreg_dask.readers.column_lookup import fold_name
from distreg_dask.readers.events.times import holds_dates
from distreg_dask.readers.missing_codes import likely_codes
from distreg_dask.readers.options import ReadOptions
from distreg_dask.readers.schema.definition import Schema
from distreg_dask.readers.table import RowBatch, SourceTable

FEW_ROWS = 20  # With fewer, any column may look like ids or codes by chance.
_NAMED_TARGETS = 3  # So many targets with gaps get a warning each, and the rest share one.

_ID_NAME = re.compile(r"(^|[ .])(id|index|idx|row|rowid|rownames|serial|key)$")
_SPLIT_NAME = re.compile(r"((cv|data|train test) )?split|(cv ?|k ?)?fold")
_SPLIT_VALUE = re.compile(r"train(ing)?|test(ing)?|val(id(ation)?)?|dev|hold.?out|held.?out")
_WEIGHT = "(wt|wgt|weight)"
_REPLICATE = (
    rf"((?<!\bp)rep(l|lic|licates?|lication)?|boot(strap)?|jk[nr]?|brr)(?={_WEIGHT}|[^a-z]|$)"
)
_REPLICATE_NAME = re.compile(rf"{_REPLICATE}.*{_WEIGHT}|{_WEIGHT}.*{_REPLICATE}|wgtp|^bsw")
# Lists as Python, NumPy, PostgreSQL and R print them. "(0, 10]" is an interval.
_NUMBERS = r"(?=.*\d[.,;\s]*[,;\s]\s*[-+.]*\d)(?:[-+\d.,;\s]|e[-+]?\d|nan|inf)+"
_VECTOR = re.compile(rf"\[{_NUMBERS}\]|\{{{_NUMBERS}\}}|c?\({_NUMBERS}\)", re.I | re.S)
_LAST_NUMBER = re.compile(r"\d+(?=\D*$)")
_DURATION_IN_WORDS = re.compile(
    r"-?([\d.]+ ?([mµun]?s|m|h|d|(sec(ond)?|min(ute)?|h(ou)?r|day|week)s?)\b,? ?|\d+[dhm](?=\d))+"
)


def is_split(name: str, texts: Iterable[str]) -> bool:
    """Return whether a column assigns bags to folds, or to training and test sets."""
    values = {text.lower() for text in texts} - {""}
    if _SPLIT_NAME.fullmatch(fold_name(name)):
        return not any(re.search(r"\d[.,]\d", value) for value in values)
    return bool(values) and all(map(_SPLIT_VALUE.fullmatch, values))


def sample_warnings(
    table: SourceTable, parser: CellParser, sample: RowBatch, schema: Schema, options: ReadOptions
) -> Iterator[str]:
    """Warn of what a table's first rows show: codes for missing values, and doubtful features.

    A column that the user named as a feature is not doubted, nor are a format's own points.
    """
    # An average hides the codes among its terms. Other fields are checked for all bags, later.
    averaged = (*schema.targets, *schema.covariates) if schema.aggregate else ()
    named = filter(None, map(table.lookup.find, filter(None, [schema.weight, *averaged])))
    columns = [*schema.numeric, *(name for name in named if parser.kind(sample, name) == "number")]
    numbers = {name: parser.numbers(sample, name, schema.missing_code) for name in columns}
    yield from _code_warnings(numbers)
    if table.self_describing:
        return
    requested = set(map(table.lookup.find, options.features))
    texts = {
        name: parser.categories(sample, name)[1]
        for name in schema.categorical
        if name not in requested
    }
    numeric = [name for name in schema.numeric if name not in requested]
    durations = [name for name in numeric if _holds_durations(parser, sample, name)]
    if durations:
        yield (
            f"The features {listing(durations)} hold durations or times of day, and are read as "
            "seconds. If they do not describe the points, leave them out with --ignore."
        )
    forced = table.lookup.matching(*options.categorical)
    if spelled_out := [n for n in texts if n not in forced and _are_durations_in_words(texts[n])]:
        yield (
            f"The features {listing(spelled_out)} look like durations, but are read as categories. "
            "Write them as numbers in one unit, or name them with --categorical."
        )
    if vectors := [name for name in texts if name not in forced and _are_vectors(texts[name])]:
        yield (
            f"The features {listing(vectors)} look like vectors written as text, but are read as "
            "categories. Give each number a column, or save the table as Parquet or JSON Lines."
        )
    covariates = [name for name in table.lookup.matching(*schema.covariates) if name not in forced]
    if dates := [name for name in covariates if holds_dates(parser, sample, name)]:
        yield (
            f"The covariates {listing(dates)} hold dates or times, and each is read as a category. "
            "If one says when a bag happened, name it with --time instead."
        )
    features = {name: numbers[name] for name in numeric if name not in durations}
    weight = schema.weight and table.lookup.find(schema.weight)
    yield from _replicate_warnings(features, numbers.get(weight or ""))
    yield from _role_warnings(features, texts, len(sample))


def _code_warnings(columns: Mapping[str, Array]) -> Iterator[str]:
    """Warn of numbers such as -9999 that lie far from all the others in their column."""
    if found := {name: codes for name in columns if (codes := likely_codes(columns[name]))}:
        codes = tuple(dict.fromkeys(code for some in found.values() for code in some))[:6]
        flags = " ".join(f"--missing-code={code}" for code in codes)
        yield (
            f"In {listing(found)}, far from all other values, {', '.join(codes)} may stand for "
            f"a missing value. If so, start the study with {flags}."
        )


def _holds_durations(parser: CellParser, sample: RowBatch, name: str) -> bool:
    """Return whether a numeric column is typed as durations, or is written as in 2:30:00."""
    column = parser.column(sample, name)
    if is_text(column):
        return any(":" in (cell or "") for cell in column[:FEW_ROWS].to_pylist())
    return bool(pa.types.is_temporal(column.type))


def _are_durations_in_words(texts: Sequence[str]) -> bool:
    """Return whether categories are such as "3 days" or "1h 30m", and too many to be groups."""
    given = [text for text in texts if text]
    return len(given) > 4 and all(len(t) < 40 and _DURATION_IN_WORDS.fullmatch(t) for t in given)


def _are_vectors(texts: Sequence[str]) -> bool:
    given = [text for text in texts[:FEW_ROWS] if text]
    return bool(given) and all(map(_VECTOR.fullmatch, given))


def _replicate_warnings(features: Mapping[str, Array], weights: Array | None) -> Iterator[str]:
    """Warn of numbered features that are named as replicate weights, or average to the weight."""
    families: dict[str, list[str]] = {}
    for name in features:
        families.setdefault(_LAST_NUMBER.sub("[0-9]*", name), []).append(name)
    for pattern, names in families.items():
        if len(names) >= 4 and (
            _REPLICATE_NAME.search(fold_name(pattern))
            or (weights is not None and _average_to([features[name] for name in names], weights))
        ):
            yield (
                f"The {len(names):,} columns {names[0]!r} to {names[-1]!r} are used as features, "
                "but they look like a survey's replicate weights. If they are, leave them out with "
                f"--ignore {pattern!r}."
            )


def _average_to(columns: Sequence[Array], weights: Array) -> bool:
    with np.errstate(all="ignore"):
        means = sum(column.astype(float) for column in columns) / len(columns)
        errors = np.abs(means - weights)
        known = np.isfinite(errors)
        if known.sum() < FEW_ROWS:
            return False
        deviations = np.abs(weights[known] - weights[known].mean())
        return bool(errors[known].mean() < deviations.mean() / 2)


def _role_warnings(
    numbers: Mapping[str, Array], texts: Mapping[str, Sequence[str]], rows: int
) -> Iterator[str]:
    """Warn of features that look like a split, row ids or integer codes for categories."""
    for name, levels in texts.items():
        if is_split(name, levels):
            yield (
                f"Column {name!r} is used as a feature, but it looks like a split. If it is, "
                "give --ignore, which keeps it for `evaluate --split`."
            )
    if rows < FEW_ROWS:
        return
    row_ids, codes = [], []
    for name, column in numbers.items():
        values = np.unique(column[np.isfinite(column)])
        if len(values) < 3 or (values != np.round(values)).any():
            continue
        span = values[-1] - values[0] + 1
        if _ID_NAME.search(fold_name(name)) or len(values) == rows > 0.9 * span:
            row_ids.append(name)
        elif len(values) <= 12 and span <= 1.5 * len(values) and values[0] in (0, 1):
            codes.append(name)
    row_ids += [name for name, levels in texts.items() if len(levels) > 0.9 * rows]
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


def field_warnings(name: str, values: Array) -> Iterator[str]:
    """Warn of a target or covariate with a class in several spellings, or a code such as -9999."""
    if values.dtype == object:
        return category_warnings(name, values)
    return _code_warnings({name: values})


def target_warnings(targets: Mapping[str, Array]) -> Iterator[str]:
    """Warn of the targets that only some bags have, and as `field_warnings` does."""
    gaps = {
        name: count
        for name, values in targets.items()
        if 0 < (count := int((~is_given(values)).sum())) < len(values)
    }
    for name in list(gaps)[:_NAMED_TARGETS]:
        yield f"Target {name!r} is empty or marked as missing for {counted(gaps[name], 'bag')}."
    if others := list(gaps)[_NAMED_TARGETS:]:
        yield f"Some bags also lack {counted(len(others), 'more target')}: {listing(others)}."
    for name, values in targets.items():
        yield from field_warnings(name, values)


def id_case_warnings(ids: Array) -> Iterator[str]:
    """Warn of ids that differ only in letter case. They may repeat, and may be millions."""
    texts = ("".join(ids[rows].tolist()) for rows in slices(len(ids)))
    if all(text == text.lower() for text in texts):
        return
    hashes = np.empty(len(ids), np.int64)
    for rows in slices(len(ids)):
        hashes[rows] = list(map(hash, map(str.lower, ids[rows].tolist())))
    ordered = np.sort(hashes)
    suspects = ids[np.isin(hashes, ordered[1:][ordered[1:] == ordered[:-1]])]
    spellings: dict[str, str] = {}
    alike = {
        spelling
        for rows in slices(len(suspects))
        for bag in set(suspects[rows].tolist())
        if (first := spellings.setdefault(bag.lower(), bag)) != bag
        for spelling in (first, bag)
    }
    if alike:
        examples = listing(sorted(alike, key=lambda bag: (bag.lower(), bag)), 4)
        yield (
            f"Ids that differ only in letter case are separate bags: {examples}. If they "
            "mean the same bag, spell them alike."
        )


def id_warnings(display_name: str, ids: Iterable[str]) -> Iterator[str]:
    """Warn of ids that a spreadsheet has rounded, which may have merged several bags."""
    if rounded := [bag for bag in ids if "E+" in bag and re.fullmatch(r"\d(\.\d+)?E\+\d+", bag)]:
        yield (
            f"{display_name}: ids such as {rounded[0]!r} look rounded by a spreadsheet, which "
            "merges bags. Export the column as text."
        )
