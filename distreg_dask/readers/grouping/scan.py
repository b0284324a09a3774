"""One pass over one table, which checks and hashes its rows and summarizes them by bag."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np
import pyarrow as pa

from distreg_dask.core.arrays import Array
from distreg_dask.errors import InputError, counted
from distreg_dask.readers import limits
from distreg_dask.readers.cell_parser import CellParser
from distreg_dask.readers.grouping.codes import IdCodes, Vocabulary
from distreg_dask.readers.grouping.digests import MinHash, hash_rows
from distreg_dask.readers.grouping.parts import (
    ConstantField,
    LatestField,
    MeanField,
    PartAccumulator,
)
from distreg_dask.readers.grouping.summaries import RowCounts, ScanSummary
from distreg_dask.readers.missing_codes import blank_coded_texts
from distreg_dask.readers.options import ReadOptions
from distreg_dask.readers.schema.binding import ColumnBinding
from distreg_dask.readers.schema.definition import Schema
from distreg_dask.readers.table import RowBatch, SourceTable
from distreg_dask.readers.transforms import Transform

_FIRST_ROWS = 4096


@dataclass
class TableScan:
    """Reads a table once, checking every cell that it uses.

    Iterating yields, for each batch, the code of each row's part and the arrays for an
    `ExternalSorter`. After that, `summary` returns what it found.

    Attributes
    ----------
    single_bag_id : the bag's id, if the table is one bag
    levels : the vocabulary of each categorical column, which other sources may share
    sketch : receives the hash of every row
    """

    table: SourceTable
    schema: Schema
    options: ReadOptions
    binding: ColumnBinding
    single_bag_id: str
    levels: Mapping[str, Vocabulary]
    sketch: MinHash

    def __post_init__(self) -> None:
        self._ids = IdCodes()
        self._accumulator = PartAccumulator()
        self._fields: dict[str, ConstantField | LatestField | MeanField] = {}
        self._field_texts = Vocabulary()
        self._kinds, self._undecided = dict(self.schema.kinds), set[str]()
        self._known_levels = {name: len(levels) for name, levels in self.levels.items()}
        self._counts, self._notes = RowCounts(), list[str]()
        self._dtype = np.dtype(np.float32)
        self._batches = self._read_batches()
        first = next(self._batches, RowBatch({}, []))
        self._parser = CellParser(self.table, first, self.options.decimal)
        self._batches = (batch for batch in chain([first], self._batches) if len(batch))

    def __iter__(self) -> Iterator[tuple[Array, dict[str, Array]]]:
        for batch in self._batches:
            self._counts.read += len(batch)
            batch, numbers = self._handle_missing(batch)
            if not len(batch):
                continue
            codes = self._encode_ids(batch)
            count, self._counts.last = len(self._ids.vocabulary), batch.rows[-1]
            points = self._build_points(batch, numbers)
            self._dtype = np.result_type(self._dtype, points.dtype)
            weights = self._check_weights(batch, numbers)
            categories = {
                name: self._encode_category(batch, name) for name in self.binding.categories
            }
            features, extras = (
                [self.levels[name].hashes[categories[name]] for name in names]
                for names in (self.schema.categorical, self.schema.extras)
            )
            hashes = hash_rows(points, weights, features, extras)
            self._accumulator.add(codes, hashes, weights, count)
            # Once a few rows have filled the sketch, it need not sort the others.
            for rows in (slice(_FIRST_ROWS), slice(_FIRST_ROWS, None)):
                self.sketch.add(self._ids.vocabulary.hashes[:, 0][codes[rows]], hashes[rows])
            for name in self.binding.fields:
                self._add_field(batch, name, codes, weights)
            arrays = {"points": points}
            if weights is not None:
                arrays["weights"] = weights[:, None]
            if categories:
                arrays["categories"] = np.column_stack(list(categories.values()))
            yield codes, arrays

    def summary(self) -> ScanSummary:
        """Return what the finished pass has found."""
        count, totals = len(self._ids.vocabulary), self._accumulator
        limited = (*self.schema.categorical, *self.schema.extras)
        return ScanSummary(
            ids=pa.array(self._ids.vocabulary.texts, pa.large_string()),
            sizes=totals.sizes[:count],
            digests=totals.digests[:count],
            masses=totals.masses.result(count) if self.binding.weight else None,
            fields={name: self._field_values(name, count) for name in self._fields},
            dtype=self._dtype,
            sketch=self.sketch,
            counts=replace(self._counts, empty=len(self.table.empty_rows)),
            kinds=self._kinds,
            undecided=frozenset(self._undecided),
            field_names=tuple(self.binding.fields),
            levels={name: self.levels[name].texts[self._known_levels[name] :] for name in limited},
            conventions=self._parser.conventions() if self._counts.read else {},
            is_one_bag=self.binding.bag is None,
            has_generated_ids=self.table.has_generated_ids,
            has_row_names=self.table.row_names is not None,
            notes=(*self.table.notes, *self._notes),
        )

    def _read_batches(self) -> Iterator[RowBatch]:
        for batch in self.table.read(self.binding.columns):
            self._counts.filtered += batch.filtered
            if len(batch):
                yield batch

    def _parse_numbers(self, batch: RowBatch) -> dict[str, Array]:
        """Parse the columns in which a missing number matters: features, weight and covariates."""
        columns = [*self.binding.numeric.values(), *filter(None, [self.binding.weight])]
        for name in self.schema.covariates:
            if name in self.binding.fields and self._field_kind(batch, name) != "text":
                columns.append(self.binding.fields[name])
        # The columns that the schema adds, such as the rows' numbers, hold no codes.
        added = self.schema.stored_numeric[len(self.schema.numeric) :]
        codes = self.schema.missing_code
        return {
            column: self._parser.numbers(batch, column, () if column in added else codes)
            for column in columns
        }

    def _handle_missing(self, batch: RowBatch) -> tuple[RowBatch, dict[str, Array]]:
        """Apply the --missing rule, and return the remaining rows and their numeric columns."""
        numbers = self._parse_numbers(batch)
        non_finite = {
            name: values for name, values in numbers.items() if not np.isfinite(values).all()
        }
        if not non_finite:
            return batch, numbers
        for column, values in non_finite.items():
            self._refuse_cells(
                np.isinf(values), batch, column, "is infinite. Correct it or empty it."
            )
        missing = {column: np.isnan(values) for column, values in non_finite.items()}
        if self.options.missing == "impute":
            if (weight := self.binding.weight) in missing:
                rule = (
                    "is missing, and weights are never imputed. Fill it in, or give --missing drop."
                )
                self._refuse_cells(missing[weight], batch, weight, rule)
            self._counts.imputed.update(
                {column: int(mask.sum()) for column, mask in missing.items()}
            )
            return batch, numbers
        incomplete = np.logical_or.reduce(list(missing.values()))
        if self.options.missing != "drop":
            raise self._missing_values_error(batch, missing, int(incomplete.argmax()))
        self._counts.dropped += int(incomplete.sum())
        self._counts.thinned.update(self._bag_ids(batch.where(incomplete)))
        return batch.where(~incomplete), {name: v[~incomplete] for name, v in numbers.items()}

    def _missing_values_error(
        self, batch: RowBatch, missing: dict[str, Array], row: int
    ) -> InputError:
        """Build the error for the first missing value, reading on to count all the others."""
        column = next(column for column, mask in missing.items() if mask[row])
        count = sum(int(mask.sum()) for mask in missing.values())
        for later in self._batches:
            count += sum(
                int(np.isnan(values).sum()) for values in self._parse_numbers(later).values()
            )
        return InputError(
            f"{self._locate(batch, row, column)}: a number is missing or NaN "
            f"({counted(count, 'missing value')} in all). Fill them in, or give --missing drop to "
            "leave out their rows, or --missing impute to use the column's mean."
        )

    def _encode_ids(self, batch: RowBatch) -> Array:
        if self.binding.bag is None:
            return np.repeat(self._ids.vocabulary.encode([self.single_bag_id]), len(batch))
        codes = self._ids.encode(self._parser.column(batch, self.binding.bag))
        if "" in self._ids.vocabulary:
            row = int(np.argmax(codes == self._ids.vocabulary.encode([""])))
            raise InputError(
                f"{self.table.locate(batch, row, self.binding.bag)}: the bag's id is empty. "
                "Give every row its id, and remove rows of totals or notes."
            )
        return codes

    def _build_points(self, batch: RowBatch, numbers: dict[str, Array]) -> Array:
        columns = []
        for name, column in self.binding.numeric.items():
            values = numbers[column]
            if rule := self.schema.transforms.get(name):
                raw, values = values, Transform.parse(rule)(values).astype(values.dtype)
                reason = (
                    f"has no finite {rule}. Choose a transform such as arcsinh for this column."
                )
                self._refuse_cells(np.isfinite(raw) & ~np.isfinite(values), batch, column, reason)
            columns.append(values)
        if not columns:
            return np.empty((len(batch), 0), np.float32)
        return np.ascontiguousarray(np.array(columns).T)

    def _check_weights(self, batch: RowBatch, numbers: dict[str, Array]) -> Array | None:
        if self.binding.weight is None:
            return None
        weights = numbers[self.binding.weight].astype(np.float64)
        self._refuse_cells(
            weights < 0, batch, self.binding.weight, "is negative. Weights must be 0 or more."
        )
        return weights

    def _encode_category(self, batch: RowBatch, name: str) -> Array:
        levels, column = self.levels[name], self.binding.categories[name]
        if column is None:
            return np.repeat(levels.encode([""]), len(batch))
        codes, texts = self._parser.categories(batch, column)
        if name in self.schema.extras and len(levels) > limits.EXTRA_LEVELS:
            self._notes.append(
                f"Column {name!r} has over {limits.EXTRA_LEVELS:,} distinct values. "
                "Further ones are not kept, so do not group by it."
            )
            texts = [text if text in levels else "" for text in texts]
        encoded: Array = levels.encode(texts)[codes]
        if name in self.schema.categorical and len(levels) > limits.CATEGORY_LEVELS:
            raise InputError(
                f"{self.table.display_name}: column {column!r} has more than the limit of "
                f"{limits.CATEGORY_LEVELS:,} categories. Leave it out with --ignore, or merge them."
            )
        return encoded

    def _field_kind(self, batch: RowBatch, name: str) -> str | None:
        if name not in self._kinds:
            column = self.binding.fields[name]
            forced = column in self.table.lookup.matching(*self.options.categorical)
            if kind := "text" if forced else self._parser.kind(batch, column):
                self._kinds[name] = kind
            elif name in self.schema.covariates or any(self._parser.categories(batch, column)[1]):
                self._undecided.add(name)
        return self._kinds.get(name)

    def _add_field(self, batch: RowBatch, name: str, codes: Array, weights: Array | None) -> None:
        """Add a batch's values of a target or covariate to the summary of each bag."""
        column, kind = self.binding.fields[name], self._field_kind(batch, name)
        if kind is None:
            return
        may_hold_codes = name not in (self.schema.group, self.schema.time)
        missing_codes = self.schema.missing_code if may_hold_codes else ()
        if kind == "text":
            indices, texts = self._parser.categories(batch, column)
            texts = blank_coded_texts(texts, missing_codes)
            values = np.where(
                [bool(text) for text in texts], self._field_texts.encode(texts), np.nan
            )
            values = values[indices]
        else:
            values = self._parser.numbers(batch, column, missing_codes)
            self._refuse_cells(
                np.isinf(values), batch, column, "is infinite. Correct it or empty it."
            )
        averaged = kind == "number" and self.schema.aggregate == "mean"
        rule = LatestField if name == self.schema.time else MeanField if averaged else ConstantField
        summary = self._fields.setdefault(name, rule())
        count = len(self._ids.vocabulary)
        if (row := summary.add(codes, values, weights, count)) is not None:
            earlier = self._field_values(name, count)[codes[row] : codes[row] + 1].tolist()[0]
            advice = ", or give --aggregate mean to average it" if kind == "number" else ""
            raise InputError(
                f"{self._locate(batch, row, column)}: {batch.columns[column][row].as_py()!r:.60} "
                f"differs from the bag's earlier {earlier!r:.60}. A target or covariate must be "
                f"constant within a bag. Correct it{advice}."
            )

    def _field_values(self, name: str, count: int) -> Array:
        values = self._fields[name].result(count)
        if self._kinds[name] == "number":
            return values
        texts = np.array([*self._field_texts.texts, ""], object)
        return np.asarray(texts[np.nan_to_num(values, nan=-1).astype(int)])

    def _refuse_cells(self, is_bad: Array, batch: RowBatch, column: str, reason: str) -> None:
        """Raise `InputError` for the first row at which `is_bad` is true, if there is one."""
        if is_bad.any():
            row = int(is_bad.argmax())
            value = batch.columns[column][row].as_py()
            raise InputError(f"{self._locate(batch, row, column)}: {value!r:.60} {reason}")

    def _locate(self, batch: RowBatch, row: int, column: str) -> str:
        bag = self._bag_ids(batch.where(np.arange(len(batch)) == row))[0]
        return f"{self.table.locate(batch, row, column)} (bag {bag!r:.60})"

    def _bag_ids(self, batch: RowBatch) -> list[str]:
        if self.binding.bag is None:
            return [self.single_bag_id]
        return self._parser.ids(batch, self.binding.bag)
