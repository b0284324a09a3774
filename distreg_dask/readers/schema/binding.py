"""Matching the columns of a schema to the columns of one table."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from distreg_dask.errors import InputError, counted
from distreg_dask.readers.options import ReadOptions
from distreg_dask.readers.schema.definition import Schema
from distreg_dask.readers.table import SourceTable


@dataclass(frozen=True)
class ColumnBinding:
    """Which column of a table plays each role of a schema.

    The mappings go from the schema's name for a column to the table's own spelling of it.

    Attributes
    ----------
    bag : the column of ids, or None if the whole table is one bag
    weight : the column of weights, or None for equal weights
    numeric : the numeric columns that are stored, in the schema's order
    categories : the categorical features, extras and kept columns, with None for an absent extra
    fields : the targets and covariates that the table has
    """

    bag: str | None
    weight: str | None
    numeric: Mapping[str, str]
    categories: Mapping[str, str | None]
    fields: Mapping[str, str]

    @property
    def columns(self) -> list[str]:
        """The names of all the columns that must be read."""
        named = [*self.numeric.values(), *self.categories.values(), *self.fields.values()]
        return [name for name in dict.fromkeys([self.bag, self.weight, *named]) if name is not None]


def bind_columns(
    table: SourceTable, schema: Schema, options: ReadOptions, keep: Sequence[str]
) -> ColumnBinding:
    """Match a table's columns to a schema by name, or by position if they have no names.

    `keep` names further columns to read as categories. A required column that is absent raises
    `InputError`.
    """
    lookup = table.lookup
    role = "a feature of the study"
    numeric = _match_by_position(table, schema) or {
        name: lookup.require(name, role) for name in schema.numeric
    }
    numeric |= {name: name for name in schema.stored_numeric[len(schema.numeric) :]}
    categories: dict[str, str | None] = {
        name: lookup.require(name, role) for name in schema.categorical
    }
    categories |= {name: lookup.find(name) for name in schema.extras}
    categories |= {name: lookup.require(name, "to group by") for name in keep}

    in_points = [name for name in schema.targets if name not in schema.ignored]
    if options.targets is None:
        for name in schema.covariates:
            lookup.require(name, "a covariate of the study, which --targets can also bring")
    wanted = [*(in_points if options.targets is None else ()), *schema.covariates, *schema.design]
    fields = {name: column for name in wanted if (column := lookup.find(name))}
    return ColumnBinding(
        _find_bag_column(table, schema, options),
        _find_weight_column(table, schema),
        numeric,
        categories,
        fields,
    )


def unknown_columns(table: SourceTable, schema: Schema, binding: ColumnBinding) -> list[str]:
    """Return the table's columns that the schema does not know, and that are left out."""
    known = {
        *binding.columns,
        *table.non_features,
        *map(table.lookup.find, schema.ignored + schema.targets),
    }
    return [name for name in table.columns if name not in known]


def _find_bag_column(table: SourceTable, schema: Schema, options: ReadOptions) -> str | None:
    if options.bag_from and not schema.id_parts:
        return None
    column = table.bag or table.lookup.find(schema.bag)
    if column is None and not (schema.bag_from or table.is_one_bag):
        table.lookup.require(schema.bag, "the bags' ids; give --bag-from file if it is one bag")
    return column


def _find_weight_column(table: SourceTable, schema: Schema) -> str | None:
    if table.self_describing:
        return table.weight
    return schema.weight and table.lookup.require(schema.weight, "the weights")


def _match_by_position(table: SourceTable, schema: Schema) -> dict[str, str] | None:
    """Check the width of a table whose columns have no names, and pair them with the features.

    Return None if the columns can be matched by name, as generated names such as c1 and x1 can.
    """
    width = len(table.unnamed)
    if not width:
        return None
    headerless = table.unnamed[0] == "c1"
    same_names = headerless or all(re.fullmatch(r"x\d+", name) for name in schema.numeric)
    expected = schema.width if schema.width and same_names else len(schema.numeric)
    # Only targets at the end of a row can be absent without shifting the other columns.
    while headerless and expected > width and f"c{expected}" in schema.targets:
        expected -= 1
    if width != expected:
        raise InputError(
            f"{table.display_name} has {counted(width, 'column')} per point, and the earlier data "
            f"has {expected:,}. Columns without names must be the same ones, in the same order."
        )
    if headerless or set(schema.numeric) <= set(table.unnamed):
        return None
    return dict(zip(schema.numeric, table.unnamed, strict=True))
