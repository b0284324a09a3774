"""Reading any of the bags of a group of arrays as a table, without reading the others."""

from __future__ import annotations

import math
import posixpath
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distreg_dask.core.arrays import Array, batches, offsets_of, ranges
from distreg_dask.errors import InputError, counted, listing
from distreg_dask.readers import limits
from distreg_dask.readers.cell_parser import as_strings, is_text
from distreg_dask.readers.formats.arrays.arrangement import Arrangement, OpenNode, bounds_error
from distreg_dask.readers.formats.arrays.variables import Variable, check_storage
from distreg_dask.readers.formats.matrix import numbered_columns, to_column
from distreg_dask.readers.table import Column, RowBatch, SourceTable, column_names

# A range has at most this many bags, or members. A member costs requests of its own.
RANGE_BAGS = 2**16
RANGE_MEMBERS = 256
# Beside padded points, an array with one of these names may count something else.
_VAGUE_LENGTHS = ("counts", "sizes")


@dataclass(frozen=True, eq=False)
class BagRange:
    """A `Portion` of k consecutive bags: all that a task needs in order to read them.

    Attributes
    ----------
    first : the position of the first of them in the collection
    offsets : (k + 1,) their boundaries among the stored rows. Where the arrays are padded only the
        differences count, and for members not even those
    members : the paths of their arrays or groups, if they have one each
    n_files : how many chunk files each member's points have, if that was listed
    """

    arrangement: Arrangement
    first: int
    offsets: Array
    members: Sequence[str] = ()
    n_files: Sequence[int] = ()

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @property
    def rows(self) -> int:
        """The number of stored rows, which for members is a guess."""
        return int(self.offsets[-1] - self.offsets[0])

    @property
    def has_whole_bags(self) -> bool:
        """Whether the arrays say where bags begin and end."""
        return self.arrangement.division != "rows"

    def slice(self, start: int, stop: int) -> BagRange:
        """Return the portion of bags `start` to `stop` of these."""
        offsets, members = self.offsets[start : stop + 1], self.members[start:stop]
        return BagRange(
            self.arrangement, self.first + start, offsets, members, self.n_files[start:stop]
        )

    def cut(self, rows: int) -> list[BagRange]:
        """Cut it into portions of up to `rows` rows. A larger bag is one by itself."""
        most = RANGE_MEMBERS if self.members else RANGE_BAGS
        return [
            self.slice(start, min(start + most, run.stop))
            for run in batches(np.diff(self.offsets), rows)
            for start in range(run.start, run.stop, most)
        ]


class ArrayCollection:
    """The bags of a group of arrays, whose roles are known.

    Nothing here assumes that the arrays still fit one another, except `whole`: a writer may be
    appending to them, which does no harm to the bags that they had.
    """

    def __init__(
        self,
        display_name: str,
        arrangement: Arrangement,
        open_node: OpenNode,
        missing_codes: Sequence[str] = (),
    ) -> None:
        self._missing_codes = missing_codes
        self.display_name, self.arrangement, self._open = display_name, arrangement, open_node
        self.notes: list[str] = []
        self.is_padded = arrangement.division == "padded"
        # Whether only the values tell where a bag's points end.
        self.is_trimmed = self.is_padded and arrangement.bounds is None and not arrangement.is_raw

    def variable(self, path: str, of_points: bool = False) -> Variable:
        """Open one of the arrays."""
        return self._checked(path, self._open(path), of_points and self.is_trimmed)

    def _checked(self, path: str, node: Any, fill_is_missing: bool = False) -> Variable:
        roles = self.arrangement
        variable = Variable(node, roles.lead, fill_is_missing, roles.is_raw, self._missing_codes)
        check_storage(self.display_name, path, node)
        is_index = path in (roles.ids, roles.bounds)
        if 0 in variable.missing and variable.fill_value == 0 and not is_index:
            self.notes.append(
                f"{self.display_name}: the fill value of {path or 'points'!r} is 0, so its zeros "
                "count as missing, as in xarray. If they are values, give it another or none."
            )
        return variable

    @cached_property
    def point_variables(self) -> dict[str, Variable]:
        """The arrays with something of every point, by path. The first is the largest."""
        roles = self.arrangement
        paths = [*([] if roles.points is None else [roles.points]), *roles.per_point.values()]
        features = paths[: None if roles.points is None else 1]
        paths += [roles.ids] if roles.division == "rows" and roles.ids else []
        found = {path: self.variable(path, path in features) for path in paths}
        return dict(sorted(found.items(), key=lambda item: -len(item[1].shape)))

    @cached_property
    def width(self) -> int:
        """The number of stored rows to each index of the arrays' first axis."""
        return self._main.shape[1] if self.is_padded else 1

    @cached_property
    def names(self) -> tuple[str, ...]:
        """The names of the matrix's columns."""
        roles = self.arrangement
        if roles.points is None:
            return ()
        dim = roles.dim or (self._main.shape[-1] if len(self._main.shape) > 1 else 1)
        limits.check_columns(self.display_name, dim)
        if roles.names is None:
            return numbered_columns(dim)
        return column_names(as_strings(to_column(self.variable(roles.names).read(0, dim))))

    @property
    def length(self) -> int:
        """The number of stored rows that every array of points has."""
        lengths = [math.prod(v.shape[: 1 + self.is_padded]) for v in self.point_variables.values()]
        return min(lengths)

    @property
    def chunk_rows(self) -> int:
        """The number of stored rows in a chunk of the points."""
        return self._main.chunks[0] * self.width

    @property
    def _main(self) -> Variable:
        return next(iter(self.point_variables.values()))

    def offsets(self, first: int, row: int, count: int | None = None) -> Array:
        """Return the boundaries of the bags from the one at `first`, which starts at `row`.

        There are at most `count` bags. With an id per point, a bag is a run of equal ids.
        """
        roles, stop = self.arrangement, None if count is None else first + count
        if roles.division == "rows":
            return self._runs(row, count)
        if roles.bounds is None:
            return np.arange(first, len(range(len(self._main))[:stop]) + 1) * self.width
        bounds = self.variable(roles.bounds)
        if roles.division == "offsets":
            return bounds.stored(first, len(bounds) if stop is None else stop + 1).astype(np.int64)
        return row + offsets_of(bounds.stored(first, len(bounds) if stop is None else stop))

    def whole(self, first: int = 0, row: int = 0) -> BagRange:
        """Return all the bags from the one at `first`, after checking that the arrays agree."""
        roles, offsets = self.arrangement, self.offsets(first, row)
        sizes = np.diff(offsets)
        fits = sizes.max(initial=0) <= self.width if self.is_padded else offsets[-1] == self.length
        if not fits or offsets[0] != row or sizes.min(initial=0) < 0:
            rows = self.width if self.is_padded else self.length
            raise bounds_error(self.display_name, roles.division, roles.bounds or "", rows)
        portion = BagRange(roles, first, offsets)
        self._refuse_empty(portion, np.flatnonzero(sizes == 0))
        return portion

    def in_place_of(self, bags: BagRange) -> BagRange:
        """Return the bags that now lie where some did, as far as all the arrays have them."""
        offsets = self.offsets(bags.first, int(bags.offsets[0]), len(bags))
        count = max(0, min(len(offsets) - 1, self._most_bags - bags.first))
        sizes = np.diff(offsets[: count + 1])
        fits = sizes <= self.width if self.is_padded else offsets[1 : count + 1] <= self.length
        count = int(np.append(fits & (sizes > 0), False).argmin())
        return replace(bags, offsets=offsets[: count + 1] if count else bags.offsets[:1])

    def still_has(self, bags: BagRange) -> bool:
        """Return whether the arrays' shapes reach as far as some bags do."""
        has_rows = self.is_padded or bags.offsets[-1] <= self.length
        return bool(has_rows and bags.first + len(bags) <= self._most_bags)

    @cached_property
    def _most_bags(self) -> int:
        """The number of bags that the shortest array has room for."""
        roles, counts = self.arrangement, [self.length // self.width]
        for path in (roles.bounds, roles.ids, *roles.per_bag.values()):
            if path is not None:
                is_offsets = path == roles.bounds and roles.division == "offsets"
                counts.append(len(self.variable(path)) - is_offsets)
        return min(counts)

    def ids(self, portion: BagRange) -> Column:
        """Read the ids of some bags."""
        roles, first, stop = self.arrangement, portion.first, portion.first + len(portion)
        if roles.division == "members":
            names = [path.removeprefix(f"{roles.bounds}/") for path in portion.members]
            return pa.array(names, pa.string())
        if roles.ids is None:
            return pa.array(np.arange(first, stop))
        variable = self.variable(roles.ids)
        if roles.division != "rows":
            return to_column(variable.read(first, stop, as_ids=True))
        start, stop = portion.offsets[[0, -1]].tolist()
        return to_column(variable.read(start, stop, as_ids=True)[portion.offsets[:-1] - start])

    def fields(self, portion: BagRange) -> dict[str, Column]:
        """Read the targets and covariates that have a value per bag."""
        per_bag, first, stop = self.arrangement.per_bag, portion.first, portion.first + len(portion)
        if not portion.members:
            return {n: to_column(self.variable(p).read(first, stop)) for n, p in per_bag.items()}
        attributes = [getattr(self._open(path), "attrs", {}) for path in portion.members if per_bag]
        return {name: pa.array([each.get(name) for each in attributes]) for name in per_bag}

    def table(self, read: Callable[[Sequence[str]], Iterator[RowBatch]]) -> SourceTable:
        """Describe the table whose rows `read` yields."""
        roles = self.arrangement
        has_ids = roles.division != "rows" or roles.ids is not None
        others = [*([roles.bag] if has_ids else []), *roles.per_point, *roles.per_bag]
        return SourceTable(
            self.display_name,
            (*self.names, *others),
            read,
            bag=roles.bag if has_ids else None,
            weight=roles.weight,
            targets=tuple(roles.targets),
            non_features=tuple(roles.non_features),
            unnamed=self.names if roles.names is None else (),
            self_describing=True,
            has_generated_ids=has_ids and roles.ids is None,
            notes=self.notes,
        )

    def read(
        self,
        portion: BagRange,
        chosen: Array,
        per_bag: Mapping[str, Column],
        columns: Sequence[str],
    ) -> Iterator[RowBatch]:
        """Yield some columns of the `chosen` bags of a portion, whose indices increase.

        Each of the columns in `per_bag` has a value for every bag of the portion.
        """
        roles, wanted = self.arrangement, set(columns)
        paths = {name: path for name, path in roles.per_point.items() if name in wanted}
        if roles.division == "rows" and roles.ids and roles.bag not in per_bag:
            paths[roles.bag] = roles.ids
        blocks = self._member_blocks if portion.members else self._blocks
        for owners, rows, values in blocks(portion, chosen, list(paths.values())):
            cells = {name: to_column(values[path][:, 0]) for name, path in paths.items()}
            if roles.points is not None:
                matrix = zip(self.names, np.ascontiguousarray(values[roles.points].T), strict=True)
                cells |= {name: to_column(column) for name, column in matrix if name in wanted}
            cells |= {name: cell.take(owners) for name, cell in per_bag.items() if name in wanted}
            yield RowBatch(cells, rows)

    def _blocks(
        self, portion: BagRange, chosen: Array, paths: list[str]
    ) -> Iterator[tuple[Array, Any, dict[str, Array]]]:
        """Yield each row's bag and number, and some arrays' rows, a few chunks at a time."""
        roles, width = self.arrangement, self.width
        starts = (portion.first + chosen) * width if self.is_padded else portion.offsets[chosen]
        stops = starts + np.diff(portion.offsets)[chosen]
        features = [roles.points] if roles.points is not None else []
        if self.is_trimmed and not features:
            features = [path for path in roles.per_point.values() if path != roles.weight]
        for start, stop in self._spans(starts, stops):
            inside = slice(np.searchsorted(stops, start, "right"), np.searchsorted(starts, stop))
            begins = np.maximum(starts[inside], start)
            sizes = np.minimum(stops[inside], stop) - begins
            values = {path: self._rows(path, start, stop) for path in {*features, *paths}}
            if self.is_trimmed:
                sizes = self._trim([values[path] for path in features], (begins - start) // width)
                self._refuse_empty(portion, chosen[inside][sizes == 0])
            elif self.is_padded and roles.bounds in _VAGUE_LENGTHS and features:
                self._warn_of_cut_points(values[features[0]], begins - start, sizes)
            rows: Any = range(start, stop)
            if sizes.sum() < stop - start:
                rows = ranges(begins, sizes)
                values = {path: block[rows - start] for path, block in values.items()}
            yield np.repeat(chosen[inside], sizes), rows, values

    def _spans(self, starts: Array, stops: Array) -> Iterator[tuple[int, int]]:
        """Cover some ranges of rows with spans that share no chunk, and skip the other chunks."""
        chunk, width = self.chunk_rows, self.width
        columns = len(self.names) + len(self.arrangement.per_point)
        step = chunk * max(1, limits.batch_rows(columns) // chunk)
        gaps = np.flatnonzero(starts[1:] // chunk > (stops[:-1] - 1) // chunk + 1) + 1
        for first, last in pairwise([0, *gaps.tolist(), len(starts)] if len(starts) else []):
            start, stop = int(starts[first]), -(-int(stops[last - 1]) // width) * width
            yield from pairwise([start, *range(start // step * step + step, stop, step), stop])

    def _rows(self, path: str, start: int, stop: int) -> Array:
        """Read stored rows of an array, in the shape (rows, columns)."""
        variable = self.point_variables[path]
        width = self.width if len(variable.shape) > 1 else 1
        block = variable.read(start // width, stop // width, path == self.arrangement.ids)
        if len(block) * width != stop - start:
            raise InputError(f"{self.display_name}: {path!r} has lost some of its rows.")
        return block.reshape(stop - start, -1)

    def _trim(self, features: list[Array], bags: Array) -> Array:
        """Return the sizes of some padded bags of a block, less the rows of padding at their end.

        In such a row every float and date is missing, and any other column is zero or empty.
        """
        floats = [block for block in features if block.dtype.kind == "f"]
        others = [
            np.isnat(block) if block.dtype.kind == "M" else block == np.zeros((), block.dtype)
            for block in features
            if block.dtype.kind != "f"
        ]
        tests = [*map(np.isnan, floats), *others] if floats else [np.zeros((len(features[0]), 1))]
        padding = np.all([test.all(axis=1) for test in tests], axis=0).reshape(-1, self.width)[bags]
        ends = [block.reshape(-1, self.width, block.shape[1])[bags, -2:] for block in floats]
        if ends and self.width > 2 and (~np.dstack(ends).any(axis=(1, 2))).mean() >= 0.5:
            self.notes.append(
                f"{self.display_name}: many bags end in rows of zeros, which are read as points. "
                "If they are padding, add an array 'lengths' with each bag's size."
            )
        return np.where(padding.all(axis=1), 0, self.width - padding[:, ::-1].argmin(axis=1))

    def _warn_of_cut_points(self, points: Array, starts: Array, sizes: Array) -> None:
        """Warn if the first and the last row beyond a bag's size differ, which padding does not."""
        is_cut = sizes < self.width
        first, last = points[(starts + sizes)[is_cut]], points[starts[is_cut] + self.width - 1]
        if not np.array_equal(first, last, equal_nan=True):
            self.notes.append(
                f"{self.display_name}: {self.arrangement.bounds!r} is read as the bags' lengths, "
                "but the rows that it leaves out do not look like padding. If they are points, "
                "rename that array. If they are not, call it 'lengths'."
            )

    def _member_blocks(
        self, portion: BagRange, chosen: Array, paths: list[str]
    ) -> Iterator[tuple[Array, Any, dict[str, Array]]]:
        """Do as `_blocks` does where each bag has arrays of its own. Small ones are joined."""
        roles, step = self.arrangement, limits.batch_rows(self.arrangement.dim)
        paths, held = [roles.points or "", *paths], list[tuple[Array, ...]]()
        for bag in chosen.tolist():
            variables = self._member_variables(portion.members[bag], paths)
            length, chunk = len(variables[0]), variables[0].chunks[0]
            self._refuse_empty(portion, np.array([] if length else [bag], np.int64))
            if portion.n_files:
                expected = sum(1 for _ in variables[0].files(0, length))
                self.report_absent(
                    portion.members[bag], variables[0], portion.n_files[bag], expected
                )
            for start, stop in pairwise([*range(0, length, max(1, step // chunk) * chunk), length]):
                blocks = (each.read(start, stop).reshape(stop - start, -1) for each in variables)
                held.append((np.full(stop - start, bag), np.arange(start, stop), *blocks))
                if sum(len(each[0]) for each in held) >= step or (bag, stop) == (
                    chosen[-1],
                    length,
                ):
                    owners, rows, *values = map(np.concatenate, zip(*held, strict=True))
                    yield owners, rows, dict(zip(paths, values, strict=True))
                    held = []

    def report_absent(
        self, path: str, variable: Variable, stored: int, expected: int, of_points: bool = True
    ) -> None:
        """Warn of chunks that are not stored, since Zarr cannot tell a lost one from one of zeros.

        Points that lack most of their chunks are refused.
        """
        name = f"{self.display_name}: {path or 'points'!r}"
        if of_points and 2 * stored < expected:
            raise InputError(
                f"{name} lacks {expected - stored:,} of its {counted(expected, 'chunk')}. Copy it "
                "again or, if they are all zeros, save it with write_empty_chunks=True."
            )
        if stored < expected:
            self.notes.append(
                f"{name} lacks {counted(expected - stored, 'chunk')}, read as "
                f"{variable.fill_value}. Unless that is all they held, the copy is incomplete."
            )

    def _member_variables(self, member: str, paths: Sequence[str]) -> list[Variable]:
        """Open some arrays of a member, the first of which is its points."""
        nodes = [self._open(posixpath.join(member, path).rstrip("/")) for path in paths]
        shapes, dim = [getattr(node, "shape", None) or (-1, -1) for node in nodes], len(self.names)
        if (shapes[0][1:] or (1,)) != (dim,) or any(s != shapes[0][:1] for s in shapes[1:]):
            raise InputError(
                f"{self.display_name}: {member!r} is not a bag of {dim:,} columns like the others. "
                "Put the bags in a group of their own, and name that with --points."
            )
        return [self._checked(member, node) for node in nodes]

    def _runs(self, row: int, count: int | None) -> Array:
        """Return the boundaries of the runs of equal ids from a row on."""
        path, length = self.arrangement.ids, self.length
        if path is None:
            return np.unique([row, length])
        variable, found, last = self.variable(path), [np.empty(0, np.int64)], np.empty(0)
        step = variable.chunks[0] * max(1, limits.BATCH_ROWS // variable.chunks[0])
        for start, stop in pairwise([row, *range(row // step * step + step, length, step), length]):
            if start >= stop:
                break
            ids = variable.stored(start, stop)
            begins = np.concatenate([[not len(last) or last[0] != ids[0]], ids[1:] != ids[:-1]])
            if count is None:  # Rows in no order would otherwise make a boundary each.
                refuse_repeated(self.display_name, to_column(ids[begins]), scattered=True)
            found.append(start + np.flatnonzero(begins))
            last = ids[-1:]
            if count is not None and sum(map(len, found)) > count:
                break
        return np.concatenate([*found, [max(length, row)]])[: None if count is None else count + 1]

    def _refuse_empty(self, portion: BagRange, bags: Array) -> None:
        if len(bags):
            ids = self.ids(portion.slice(bags[0], bags[-1] + 1)).take(bags - bags[0])
            raise InputError(
                f"{self.display_name}: bag {listing(as_strings(ids))} is empty. Give each bag a "
                "point."
            )


def refuse_repeated(display_name: str, ids: Column, scattered: bool = False) -> None:
    """Refuse bags with equal ids. If `scattered`, each is a run of points that are to be linked."""
    ids = pc.utf8_trim_whitespace(ids) if is_text(ids) else ids
    if len(pc.unique(ids)) == len(ids):
        return
    values, counts = pc.value_counts(ids).flatten()
    repeated = listing(as_strings(values.filter(pc.greater(counts, 1))))
    raise InputError(
        f"{display_name} cannot be linked, because the rows of bag {repeated} are scattered. Sort "
        "the rows by bag, or leave out --link to copy them."
        if scattered
        else f"{display_name}: the id {repeated} is repeated. Give each bag its own."
    )
