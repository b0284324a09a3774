"""Finding out which of a group's arrays is what, and how its points are divided into bags."""

from __future__ import annotations

import posixpath
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, TypeAlias

from distreg_dask.errors import InputError, counted, listing
from distreg_dask.readers import limits
from distreg_dask.readers.formats.arrays.variables import Variable, check_storage
from distreg_dask.readers.formats.context import ReadContext

Division: TypeAlias = Literal["offsets", "counts", "padded", "members", "rows"]
OpenNode: TypeAlias = Callable[[str], Any]  # It opens the array or group at a path.

_COUNT_NAMES = ("counts", "lengths", "sizes", "n_points", "row_counts", "row_size", "rowSize")
_SAMPLED_MEMBERS = 16


@dataclass(frozen=True)
class Arrangement:
    """The role of each array of a group, by its path. It can be stored as JSON.

    Attributes
    ----------
    division : what divides the points into bags. ``offsets`` and ``counts`` cut the rows of ragged
        arrays, ``padded`` arrays have a bag per row, and ``members`` are an array or a group per
        bag. With ``rows``, only an id per point can tell
    points : the matrix of points, or None if each column is an array. For ``members``, the path
        within a member, which is empty if that is an array
    names : the array of the names of the matrix's columns
    bounds : the array of the offsets, the counts or the padded bags' lengths. For ``members``,
        their group
    ids : the array of ids, which has one per point with ``rows``
    per_point, per_bag : the other columns' arrays, by the column's name. For ``members``, a
        `per_bag` column is an attribute
    lead : the name of the dimension along which bags follow one another
    dim : for ``members``, the number of columns
    bag, weight, targets, non_features : as in `SourceTable`
    is_raw : whether the arrays are read as they are stored, with no decoding and no padding
    """

    division: Division
    bag: str
    points: str | None = None
    names: str | None = None
    bounds: str | None = None
    ids: str | None = None
    per_point: Mapping[str, str] = field(default_factory=dict)
    per_bag: Mapping[str, str] = field(default_factory=dict)
    lead: str | None = None
    dim: int = 0
    weight: str | None = None
    targets: Sequence[str] = ()
    non_features: Sequence[str] = ()
    is_raw: bool = False


def detect_arrangement(
    context: ReadContext, paths: Sequence[str], open_node: OpenNode, notes: list[str]
) -> Arrangement:
    """Examine the arrays and groups at some sorted `paths`, and add any warnings to `notes`."""
    if raw := _raw_arrangement(context, paths, open_node):
        notes += _warn_of_raw_reading(context, paths, open_node, raw)
        return raw
    require_named_points(context, paths, open_node)
    detector = _Detector(context, paths, open_node, notes)
    return detector.members() or detector.shared_arrays()


def require_named_points(context: ReadContext, paths: Sequence[str], open_node: OpenNode) -> None:
    """Refuse to guess between a slide's features and its tiles' places, which are not two bags."""
    if context.options.points or "points" in paths or not {"coords", "coordinates"} & {*paths}:
        return
    shapes = {path: getattr(open_node(path), "shape", ()) for path in children(paths, "")}
    places = shapes.get("coords") or shapes.get("coordinates") or ()
    alike = [path for path, shape in shapes.items() if len(shape) == 2 and shape[:1] == places[:1]]
    if len(places) == 2 and len(alike) > 1:
        raise no_array_error(context.display_name, "points", alike, "points")


def no_array_error(display_name: str, name: str, choices: Iterable[str], option: str) -> InputError:
    """Return the error for an array that is absent, with the `choices` for its `option`."""
    return InputError(
        f"{display_name} has no array {name!r}. Choose from {listing(choices)} with --{option}."
    )


def _raw_arrangement(
    context: ReadContext, paths: Sequence[str], open_node: OpenNode
) -> Arrangement | None:
    """Return the arrangement that release 0.1.0 saw, if it made the study and could read this."""
    options, schema = context.options, context.schema
    if not (schema and schema.raw_arrays):
        return None
    with suppress(InputError):
        raw = _Detector(context, paths, open_node, [], is_raw=True).shared_arrays()
        has_bags = raw.division != "rows" or raw.ids or options.bag_from or schema.bag_from
        if has_bags and raw.points in ("", options.points or "points"):
            return raw
    return None


def _warn_of_raw_reading(
    context: ReadContext, paths: Sequence[str], open_node: OpenNode, raw: Arrangement
) -> list[str]:
    """Say what a new study would make of the arrays, and a `raw` arrangement does not."""
    used = [raw.points or "", *raw.per_point.values(), *raw.per_bag.values()]
    unused = [
        f"the encoding of {p or 'points'!r}" for p in used if Variable(open_node(p)).is_encoded
    ]
    with suppress(InputError):
        full = _Detector(context, paths, open_node, []).shared_arrays()
        unused += [f"the ids in {full.ids!r}"] if full.ids != raw.ids else []
        unused += [f"the sizes in {full.bounds!r}"] if full.bounds != raw.bounds else []
    note = (
        f"{context.display_name} is read without {' or '.join(unused)}, as by release 0.1.0, "
        "which made this study or model. To use all that the arrays say, start a new study."
    )
    return [note] if unused else []


def children(paths: Sequence[str], group: str) -> list[str]:
    """Return those `paths` that are directly in a group."""
    return [path for path in paths if path and posixpath.dirname(path) == group]


class _Detector:
    def __init__(
        self,
        context: ReadContext,
        paths: Sequence[str],
        open_node: OpenNode,
        notes: list[str],
        is_raw: bool = False,
    ) -> None:
        self._context, self._options, self._name = context, context.options, context.display_name
        self._paths, self._open, self._notes, self._is_raw = paths, open_node, notes, is_raw
        design = filter(None, (self._options.group, self._options.bag_weight))
        known = context.schema.fields if context.schema else ()
        self._fields = (*self._options.target, *self._options.covariate, *design, *known)

    @cached_property
    def _arrays(self) -> dict[str, Variable]:
        """The arrays of the root and of its groups, and any deeper ones that an option names."""
        named = {self._options.points, self._options.offsets, self._options.ids}
        paths = (path for path in self._paths if path.count("/") < 2 or path in named)
        return {p: self._variable(p) for p in paths if getattr(self._open(p), "shape", ())}

    def _variable(self, path: str, lead: str | None = None) -> Variable:
        return Variable(self._open(path), lead, is_raw=self._is_raw)

    def members(self) -> Arrangement | None:
        """Return the arrangement of a group with an array or a group per bag, if this is one."""
        options, paths = self._options, self._paths
        name = options.points or "points"
        group = next((g for g in (name, "bags") if children(paths, g)), "")
        indices = {options.offsets, options.ids, self._context.bag, "ids", "offsets", *_COUNT_NAMES}
        if not group and {name, *indices}.intersection(paths):
            return None
        if group != name and name in paths:
            return None
        members = children(paths, group)[:_SAMPLED_MEMBERS]
        inner = name if members and f"{members[0]}/{name}" in paths else ""
        if not members or (options.points and name not in (group, inner)):
            return None
        nodes = [self._open(posixpath.join(member, inner).rstrip("/")) for member in members]
        arrays = [Variable(node) for node in nodes if getattr(node, "shape", ())]
        if not arrays or not (group or inner or _are_bags(arrays)):
            return None
        first = next((array for array in arrays if len(array.shape) > 1), arrays[0])
        schema = self._context.schema
        attributes = {key for path in members for key in getattr(self._open(path), "attrs", ())}
        attributes.update(schema.targets if schema and options.targets is None else ())
        coordinate = posixpath.join(group, first.dims[-1]) if first.dims[1:] else None
        weight = options.weight or "weights"
        is_weighted = bool(inner) and f"{members[0]}/{weight}" in paths
        return Arrangement(
            "members",
            self._context.bag,
            points=inner,
            names=coordinate if coordinate in paths else None,
            bounds=group,
            per_point={weight: weight} if is_weighted else {},
            per_bag={name: name for name in self._fields if name in attributes},
            dim=first.shape[-1] if len(first.shape) > 1 else 1,
            weight=weight if is_weighted else None,
        )

    def shared_arrays(self) -> Arrangement:
        """Return the arrangement of arrays that each hold something of all the bags."""
        arrays, options = self._arrays, self._options
        for key in ("points", "offsets", "ids"):
            if (name := getattr(options, key)) is not None and name not in {*arrays, *self._lone}:
                raise self._no_array_error(name, key)
        matrix, ids = self._find_matrix(), self._find_ids()
        leading = self._leading_arrays(matrix, ids)
        bounds = self._find_bounds(max(leading.values(), key=lambda array: array.shape))
        is_padded = len(next(iter(leading.values())).shape) == (2 if matrix is None else 3)
        bounds = None if is_padded and bounds == "offsets" else bounds
        lead, dims = self._lead(ids, bounds, is_padded), next(iter(leading.values())).dims
        is_lead_named = lead in dims
        if is_padded and dims and not is_lead_named:
            lead = dims[0]  # Another array may have the same dimensions in another order.
        leading = {path: self._variable(path, lead) for path in leading}
        main = max(leading.values(), key=lambda array: array.shape)
        shape = main.shape[: 1 + is_padded]
        if matrix is not None:
            self._check_matrix(main)
        division = "padded" if is_padded else self._ragged_division(bounds)
        n_bags = self._count_bags(division, shape, bounds)
        if ids is None and n_bags is not None:
            ids = self._coordinate(main.dims if is_padded else arrays[bounds or ""].dims)
        if ids is not None and n_bags is not None and arrays[ids].shape != (n_bags,):
            raise InputError(
                f"{self._name} has {counted(n_bags, 'bag')} but {counted(len(arrays[ids]), 'id')}."
            )

        weight = next((name for name in (options.weight, "weights") if name in arrays), None)
        targets = [p.removeprefix("targets/") for p in arrays if p.startswith("targets/")]
        fields = {
            name: path
            for name in (*targets, *self._fields)
            for path in (name, f"covariates/{name}", f"targets/{name}")
            if path in arrays
        }
        per_bag = {name: path for name, path in fields.items() if arrays[path].shape == (n_bags,)}
        per_point = {name: path for name, path in fields.items() if name not in per_bag}
        for path in fields.values() if is_padded else ():
            if len(along := arrays[path].dims) == 1 and along[0] in main.dims[1:]:
                raise InputError(
                    f"{self._name}: {path!r} lies along {along[0]!r}, and the bags along "
                    f"{lead!r}. If there is a bag for each {along[0]!r}, give --bag {along[0]}."
                )
        for path in per_point.values():
            self._require_per_point(path, lead, shape, n_bags)
        if matrix is None:
            per_point = self._columns(leading, main, n_bags, {ids, bounds, *fields}) | per_point
            if is_padded and not (ids or bounds or per_bag or is_lead_named):
                self._notes.append(
                    f"{self._name}: each array is read as a column, with a bag to each row. "
                    "If each array is a bag, put them in a group named 'bags'."
                )
        per_point |= {weight: weight} if weight else {}
        for path in (*per_point.values(), *([ids] if ids and n_bags is None else [])):
            self._require_per_point(path, lead, shape, None)
        return Arrangement(
            division,
            self._context.bag,
            matrix,
            None if matrix is None else self._column_names(main),
            bounds,
            ids,
            per_point,
            per_bag,
            lead,
            weight=weight,
            targets=[name for name in targets if name not in options.covariate],
            non_features=[
                name
                for name, path in per_point.items()
                if arrays[path].is_time or (path,) == arrays[path].dims
            ],
            is_raw=self._is_raw,
        )

    @property
    def _lone(self) -> list[str]:
        """The name of the points, if the root is their array."""
        return [self._options.points or "points"] if "" in self._arrays else []

    def _find_matrix(self) -> str | None:
        """Return the path of the matrix of points, or None if each column is an array."""
        name, arrays = self._options.points or "points", self._arrays
        if self._lone or name in arrays:
            return "" if self._lone else name
        data = {p: a for p, a in arrays.items() if p not in (self._options.weight, "weights")}
        stacks, flat = ([p for p, a in data.items() if len(a.shape) == n] for n in (3, 2))
        if len(stacks) > 1:
            raise self._no_array_error(name, "points")
        if stacks:
            return stacks[0]
        # Arrays of two dimensions are padded columns if other arrays show a bag to each row.
        bounds = self._find_bounds(None)
        is_ragged = bounds is not None and (
            bounds == "offsets"
            or "sample_dimension" in arrays[bounds].attrs
            or not any(len(arrays[bounds]) in data[path].shape for path in flat)
        )
        if is_ragged and len(flat) == 1:
            return flat[0]
        are_alike = len(flat) > 1 and len({data[path].shape for path in flat}) == 1
        if flat and (is_ragged or not (bounds or are_alike or data[flat[0]].dims)):
            raise self._no_array_error(name, "points")
        return None

    def _leading_arrays(self, matrix: str | None, ids: str | None) -> dict[str, Variable]:
        """Return the matrix, or else the arrays that may be columns."""
        if matrix is not None:
            return {matrix: self._arrays[matrix]}
        others = (ids, self._options.offsets, "offsets")
        found = {p: a for p, a in self._arrays.items() if "/" not in p and p not in others}
        if not found:
            raise self._no_array_error("points", "points")
        axes = max(len(array.shape) for array in found.values())
        return {path: array for path, array in found.items() if len(array.shape) == axes}

    def _find_ids(self) -> str | None:
        by_role = [p for p, a in self._arrays.items() if str(a.attrs.get("cf_role"))[-3:] == "_id"]
        names = (self._options.ids, self._context.bag, "ids", *by_role)
        return next((name for name in names if name in self._arrays), None)

    def _find_bounds(self, main: Variable | None) -> str | None:
        """Return the array of offsets or counts. A count per point of `main` is a column.

        Beside an id per point, an array's name alone does not make it the counts.
        """
        arrays, ids = self._arrays, self._find_ids()

        def is_per_point(path: str | None) -> bool:
            if main is None or path is None:
                return False
            return len(arrays[path]) == len(main) and not self._is_padded(main)

        declared = [path for path, array in arrays.items() if "sample_dimension" in array.attrs]
        likely = [
            name
            for name in (() if self._is_raw or is_per_point(ids) else _COUNT_NAMES)
            if name in arrays and name not in (*self._fields, self._options.weight)
            if arrays[name].dtype.kind in "iu" and len(arrays[name].shape) == 1
            if not is_per_point(name)
        ]
        names = (self._options.offsets, "offsets", *declared, *likely)
        return next((name for name in names if name in arrays), None)

    def _is_padded(self, main: Variable) -> bool:
        return len(main.shape) == (2 if self._find_matrix() is None else 3)

    def _lead(self, ids: str | None, bounds: str | None, is_padded: bool) -> str | None:
        if bounds is not None and not is_padded:
            return self._arrays[bounds].attrs.get("sample_dimension")
        named = (self._arrays[path].dims for path in (bounds, ids) if path is not None)
        return next((dims[0] for dims in named if dims), self._context.bag)

    def _ragged_division(self, bounds: str | None) -> Division:
        if bounds is None:
            return "rows"
        array = self._arrays[bounds]
        if bounds == "offsets" or "sample_dimension" in array.attrs or bounds in _COUNT_NAMES:
            return "offsets" if bounds == "offsets" else "counts"
        check_storage(self._name, bounds, self._open(bounds))
        return "counts" if array.stored(0, 1).any() else "offsets"  # No bag is empty.

    def _count_bags(self, division: str, shape: tuple[int, ...], bounds: str | None) -> int | None:
        if bounds is None:
            return shape[0] if division == "padded" else None
        array = self._arrays[bounds]
        n_bags = len(array) - (division == "offsets")
        if len(array.shape) > 1 or array.dtype.kind not in "iu" or n_bags < 1:
            raise bounds_error(self._name, division, bounds, shape[-1])
        if division == "padded" and n_bags != shape[0]:
            raise bounds_error(self._name, division, bounds, shape[-1])
        return n_bags

    def _coordinate(self, dims: Sequence[str]) -> str | None:
        """Return the array that labels the first of some dimensions, if there is one."""
        return dims[0] if dims and dims[0] in self._arrays else None

    def _column_names(self, matrix: Variable) -> str | None:
        """Return the text coordinate of the last dimension, unless the study goes by position."""

        def text_coordinate(axis: int) -> str | None:
            path = self._coordinate(matrix.dims[axis:]) if len(matrix.shape) > 1 else None
            return path if path and self._arrays[path].dtype.kind in "OSTU" else None

        if len(matrix.shape) == 3 and text_coordinate(1) and not text_coordinate(2):
            self._notes.append(
                f"{self._name}: the points run along {matrix.dims[1]!r} and the columns along "
                f"{matrix.dims[2]!r}. If it is the other way round, transpose the array."
            )
        axis = self._coordinate(matrix.dims[-1:]) if len(matrix.shape) > 1 else None
        if axis and (labels := self._arrays[axis]).is_numeric and len(labels) <= limits.COLUMNS:
            check_storage(self._name, axis, self._open(axis))
            values = labels.read(0, len(labels))
            if (values[1:] < values[:-1]).any():
                self._notes.append(
                    f"{self._name}: the numbers in {axis!r} are not in rising order, and columns "
                    "without names are matched by position. Sort them, or make them text."
                )
        schema = self._context.schema
        return None if schema and schema.width else text_coordinate(-1)

    def _columns(
        self, found: dict[str, Variable], main: Variable, n_bags: int | None, taken: set[Any]
    ) -> dict[str, str]:
        """Return the arrays that are columns. One of another length is kept, to be refused."""
        return {
            path: path
            for path, array in found.items()
            if path not in taken
            and (array.dims == main.dims or not array.dims)
            and (array.shape == main.shape or array.shape != (n_bags,))
        }

    def _check_matrix(self, points: Variable) -> None:
        if not points.is_numeric or len(points.shape) > 3 or 0 in points.shape:
            raise InputError(
                f"{self._name}: the points are {points.dtype} of shape {points.shape}. Give real "
                "numbers of shape (points, dimensions) or (bags, points, dimensions)."
            )

    def _require_per_point(
        self, path: str, lead: str | None, shape: tuple[int, ...], n_bags: int | None
    ) -> None:
        """Refuse an array without a value per point. With `n_bags`, one per bag would have done."""
        found, n_points = self._variable(path, lead).shape, shape[0] * (*shape, 1)[1]
        if found not in (shape, (n_points,)):
            unit, count = ("point", n_points) if n_bags is None else ("bag", n_bags)
            raise InputError(
                f"{self._name}: {path!r} has shape {found}, but there are "
                f"{counted(count, unit)}. Give one value per {unit}."
            )

    def _no_array_error(self, name: str, key: str) -> InputError:
        if not self._arrays:
            return InputError(
                f"{self._name} has no arrays in its root or its groups. Name a deeper one by its "
                "path with --points."
            )
        return no_array_error(self._name, name, self._arrays, key)


def bounds_error(display_name: str, division: str, path: str, rows: int) -> InputError:
    """Return the error for offsets, counts or lengths that do not fit arrays of `rows` rows."""
    rules = {
        "offsets": "the offsets must be n + 1 integers that rise from 0 to the number of points",
        "counts": f"the counts in {path!r} must be integers that add up to the number of points",
        "padded": f"the lengths in {path!r} must be one per bag, from 1 to the padded length",
    }
    return InputError(f"{display_name}: {rules[division]}, {rows:,}.")


def _are_bags(arrays: Sequence[Variable]) -> bool:
    """Return whether some arrays of a root are a bag each, rather than columns or a matrix."""
    rest, count = Counter(array.shape[1:] for array in arrays).most_common(1)[0]
    are_alike = len({(a.shape, frozenset(a.dims)) for a in arrays if a.shape[1:] == rest}) == 1
    if len(rest) > 1 or 2 * count <= len(arrays):
        return False
    return not (are_alike and arrays[0].dims) if rest else not (are_alike or arrays[0].dims)
