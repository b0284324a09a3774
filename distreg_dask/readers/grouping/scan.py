"""One pass over one table: its rows are checked, hashed, tallied by bag and handed on."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import chain

import numpy as np

from distreg_dask.core.arrays import Array
from distreg_dask.errors import InputError, counted, listing
from distreg_dask.readers import limits
from distreg_dask.readers.cells import Cells
from distreg_dask.readers.grouping.codes import IdCodes, Vocabulary
from distreg_dask.readers.grouping.digests import MinHash, hash_rows
from distreg_dask.readers.grouping.parts import Constant, Mean, Parts, Tally
from distreg_dask.readers.options import ReadOptions
from distreg_dask.readers.schema.binding import Binding
from distreg_dask.readers.schema.definition import Schema
from distreg_dask.readers.schema.input_warnings import doubtful_ids
from distreg_dask.readers.table import Batch, SourceTable
from distreg_dask.readers.transforms import Transform

_TOTALS = re.compile(r"(grand )?totals?:?|sum:?|average:?", re.IGNORECASE)


@dataclass
class Scan:
    """Reads a table once. Iterating gives each batch's part codes and its arrays for a `Spool`.

    Attributes
    ----------
    only_id : the bag's id, if the table is one bag
    levels : the texts of each category, shared with the other sources
    kinds : whether each field is a "number" or "text", filled in as they show it
    counts : of "dropped_rows" and "imputed_values"
    """

    table: SourceTable
    schema: Schema
    options: ReadOptions
    binding: Binding
    only_id: str
    levels: Mapping[str, Vocabulary]
    kinds: dict[str, str]
    sketch: MinHash
    counts: Counter[str] = field(default_factory=Counter)
    notes: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._ids = IdCodes()
        self._tally = Tally()
        self._fields: dict[str, Constant | Mean] = {}
        self._field_texts = Vocabulary()
        self._emptied: set[str] = set()
        self._gaps = Counter[str]()
        self._last_row = 0
        self._batches = (batch for batch in self.table.read(self.binding.columns) if len(batch))
        first = next(self._batches, None)
        if first is None:
            raise InputError(f"{self.table.label} has no rows. Give a row per point.")
        self._cells = Cells(self.table, first, self.options.decimal)
        self._batches = (batch for batch in chain([first], self._batches))

    def __iter__(self) -> Iterator[tuple[Array, dict[str, Array]]]:
        for batch in self._batches:
            batch, numbers = self._complete_rows(batch)
            if not len(batch):
                continue
            codes = self._part_codes(batch)
            count, self._last_row = len(self._ids.vocabulary), batch.rows[-1]
            points, weights = self._points(batch, numbers), self._weights(batch, numbers)
            categories = {name: self._category(batch, name) for name in self.binding.categories}
            features, extras = (
                [self.levels[name].hashes[categories[name]] for name in names]
                for names in (self.schema.categorical, self.schema.extras)
            )
            hashes = hash_rows(points, weights, features, extras)
            self._tally.add(codes, hashes, weights, count)
            self.sketch.add(self._ids.vocabulary.hashes[:, 0][codes], hashes)
            for name in self.binding.fields:
                self._add_field(batch, name, codes, weights)
            arrays = {"points": points}
            if weights is not None:
                arrays["weights"] = weights[:, None]
            if categories:
                arrays["categories"] = np.column_stack(list(categories.values()))
            yield codes, arrays

    def parts(self, source: int) -> Parts:
        """What the finished pass found, for the source with this index."""
        ids = np.array(self._ids.vocabulary.texts, object)
        count = len(ids)
        if not count:
            raise InputError(f"{self.table.label} has a missing value in every row. Fill them in.")
        self._note_gaps()
        self.notes += doubtful_ids(self.table.label, ids)
        self._refuse_totals(ids)
        sizes = self._tally.sizes[:count]
        masses = self._tally.masses.result(count) if self.binding.weight else sizes.astype(float)
        fields = {name: self._field(name, count) for name in self._fields}
        return Parts(
            ids, np.full(count, source), sizes, masses, self._tally.digests[:count], fields
        )

    def _numbers(self, batch: Batch) -> dict[str, Array]:
        """The columns in which a missing number matters: features, weight and covariates."""
        columns = [*self.binding.numeric.values(), *filter(None, [self.binding.weight])]
        for name in self.schema.covariates:
            if name in self.binding.fields and self._kind(batch, name) != "text":
                columns.append(self.binding.fields[name])
        return {column: self._cells.numbers(batch, column) for column in columns}

    def _complete_rows(self, batch: Batch) -> tuple[Batch, dict[str, Array]]:
        """The batch and its numbers, once the rule for missing values has been applied."""
        numbers = self._numbers(batch)
        flawed = {name: values for name, values in numbers.items() if not np.isfinite(values).all()}
        if not flawed:
            return batch, numbers
        for column, values in flawed.items():
            self._refuse(np.isinf(values), batch, column, "is infinite. Correct it or empty it.")
        gaps = {column: np.isnan(values) for column, values in flawed.items()}
        if self.options.missing == "impute":
            if (weight := self.binding.weight) in gaps:
                rule = "is missing, and weights are never imputed. Fill it in, or --missing drop."
                self._refuse(gaps[weight], batch, weight, rule)
            self._gaps.update({column: int(gap.sum()) for column, gap in gaps.items()})
            return batch, numbers
        incomplete = np.logical_or.reduce(list(gaps.values()))
        if self.options.missing != "drop":
            raise self._missing_values(batch, gaps, int(incomplete.argmax()))
        self.counts["dropped_rows"] += int(incomplete.sum())
        self._emptied.update(self._bag_ids(batch.where(incomplete)))
        return batch.where(~incomplete), {name: v[~incomplete] for name, v in numbers.items()}

    def _missing_values(self, batch: Batch, gaps: dict[str, Array], row: int) -> InputError:
        column = next(column for column, gap in gaps.items() if gap[row])
        count = sum(int(gap.sum()) for gap in gaps.values())
        for later in self._batches:
            count += sum(int(np.isnan(values).sum()) for values in self._numbers(later).values())
        return InputError(
            f"{self._place(batch, row, column)}: a number is missing or NaN "
            f"({counted(count, 'missing value')} in all). Fill them in, or give --missing drop to "
            "leave out their rows, or --missing impute to use the column's mean."
        )

    def _part_codes(self, batch: Batch) -> Array:
        if self.binding.bag is None:
            return np.repeat(self._ids.vocabulary.encode([self.only_id]), len(batch))
        codes = self._ids.encode(self._cells.column(batch, self.binding.bag))
        if "" in self._ids.vocabulary:
            row = int(np.argmax(codes == self._ids.vocabulary.encode([""])))
            raise InputError(
                f"{self.table.place(batch, row, self.binding.bag)}: the bag's id is empty. "
                "Give every row its id, and remove rows of totals or notes."
            )
        return codes

    def _points(self, batch: Batch, numbers: dict[str, Array]) -> Array:
        columns = []
        for name, column in self.binding.numeric.items():
            values = numbers[column]
            if rule := self.schema.transforms.get(name):
                raw, values = values, Transform.parse(rule)(values).astype(values.dtype)
                reason = (
                    f"has no finite {rule}. Choose a transform such as arcsinh for this column."
                )
                self._refuse(np.isfinite(raw) & ~np.isfinite(values), batch, column, reason)
            columns.append(values)
        if not columns:
            return np.empty((len(batch), 0), np.float32)
        return np.ascontiguousarray(np.array(columns).T)

    def _weights(self, batch: Batch, numbers: dict[str, Array]) -> Array | None:
        if self.binding.weight is None:
            return None
        weights = numbers[self.binding.weight].astype(np.float64)
        self._refuse(weights < 0, batch, self.binding.weight, "is negative. Weights are 0 or more.")
        return weights

    def _category(self, batch: Batch, name: str) -> Array:
        levels, column = self.levels[name], self.binding.categories[name]
        if column is None:
            return np.repeat(levels.encode([""]), len(batch))
        codes, texts = self._cells.labels(batch, column)
        if name in self.schema.extras and len(levels) > limits.EXTRA_LEVELS:
            self.notes.append(
                f"Column {name!r} has over {limits.EXTRA_LEVELS:,} distinct values. "
                "Further ones are not kept, so do not group by it."
            )
            texts = [text if text in levels else "" for text in texts]
        encoded: Array = levels.encode(texts)[codes]
        if name in self.schema.categorical and len(levels) > limits.CATEGORY_LEVELS:
            raise InputError(
                f"{self.table.label}: column {column!r} has more than the limit of "
                f"{limits.CATEGORY_LEVELS:,} categories. Leave it out with --ignore, or merge them."
            )
        return encoded

    def _kind(self, batch: Batch, name: str) -> str | None:
        if name not in self.kinds:
            column = self.binding.fields[name]
            forced = column in self.table.names.matching(*self.options.categorical)
            if kind := "text" if forced else self._cells.kind(batch, column):
                self.kinds[name] = kind
        return self.kinds.get(name)

    def _add_field(self, batch: Batch, name: str, codes: Array, weights: Array | None) -> None:
        column, kind = self.binding.fields[name], self._kind(batch, name)
        if kind is None:
            return
        if kind == "text":
            indices, texts = self._cells.labels(batch, column)
            values = np.where(
                [bool(text) for text in texts], self._field_texts.encode(texts), np.nan
            )
            values = values[indices]
        else:
            values = self._cells.numbers(batch, column)
            self._refuse(np.isinf(values), batch, column, "is infinite. Correct it or empty it.")
        averaged = kind == "number" and self.schema.aggregate == "mean"
        summary = self._fields.setdefault(name, Mean() if averaged else Constant())
        count = len(self._ids.vocabulary)
        if (row := summary.add(codes, values, weights, count)) is not None:
            earlier = self._field(name, count)[codes[row] : codes[row] + 1].tolist()[0]
            advice = ", or give --aggregate mean to average it" if kind == "number" else ""
            raise InputError(
                f"{self._place(batch, row, column)}: {batch.columns[column][row].as_py()!r:.60} "
                f"differs from the bag's earlier {earlier!r:.60}. A target or covariate must be "
                f"constant within a bag. Correct it{advice}."
            )

    def _field(self, name: str, count: int) -> Array:
        values = self._fields[name].result(count)
        if self.kinds[name] == "number":
            return values
        texts = np.array([*self._field_texts.texts, ""], object)
        return np.asarray(texts[np.nan_to_num(values, nan=-1).astype(int)])

    def _refuse_totals(self, ids: Array) -> None:
        """A last row that sums up the others would pass for a bag of one point."""
        last = len(ids) - 1
        if last and self._tally.sizes[last] == 1 and _TOTALS.fullmatch(ids[last]):
            raise InputError(
                f"{self.table.label}, row {self._last_row}: {ids[last]!r} looks like a row of "
                "totals. Remove it, or rename it if it is a bag."
            )

    def _note_gaps(self) -> None:
        label = self.table.label
        if dropped := self.counts["dropped_rows"]:
            self.notes.append(f"{label}: dropped {counted(dropped, 'row')} with missing values.")
        if gone := sorted(bag for bag in self._emptied if bag not in self._ids.vocabulary):
            self.notes.append(
                f"{label}: no row is left of {counted(len(gone), 'bag')}: {listing(gone)}."
            )
        if imputed := self._gaps.total():
            self.counts["imputed_values"] = imputed
            self.notes.append(
                f"{label}: the column's mean stands in for {counted(imputed, 'missing value')} "
                f"of {listing(self._gaps)}."
            )

    def _refuse(self, faults: Array, batch: Batch, column: str, reason: str) -> None:
        if faults.any():
            row = int(faults.argmax())
            value = batch.columns[column][row].as_py()
            raise InputError(f"{self._place(batch, row, column)}: {value!r:.60} {reason}")

    def _place(self, batch: Batch, row: int, column: str) -> str:
        bag = self._bag_ids(batch.where(np.arange(len(batch)) == row))[0]
        return f"{self.table.place(batch, row, column)} (bag {bag!r:.60})"

    def _bag_ids(self, batch: Batch) -> list[str]:
        if self.binding.bag is None:
            return [self.only_id]
        return self._cells.ids(batch, self.binding.bag)
