"""Finding a schema's columns in one table."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from distreg_dask.errors import InputError, counted
from distreg_dask.readers.options import ReadOptions
from distreg_dask.readers.schema.definition import Schema
from distreg_dask.readers.table import SourceTable


@dataclass(frozen=True)
class Binding:
    """The table's own column for each role, by the schema's name for it.

    Attributes
    ----------
    bag : None if the whole table is one bag
    weight : None for equal weights
    numeric : in the schema's order
    categories : the categorical features, extras and kept columns; None for an absent extra
    fields : the targets and covariates that the table has
    """

    bag: str | None
    weight: str | None
    numeric: Mapping[str, str]
    categories: Mapping[str, str | None]
    fields: Mapping[str, str]

    @property
    def columns(self) -> list[str]:
        """Every column that is read."""
        named = [*self.numeric.values(), *self.categories.values(), *self.fields.values()]
        return [name for name in dict.fromkeys([self.bag, self.weight, *named]) if name is not None]


def bind(table: SourceTable, schema: Schema, options: ReadOptions, keep: Sequence[str]) -> Binding:
    """Match columns by name, or by position where they have none, or say which one is lacking."""
    names = table.names
    role = "a feature of the study"
    numeric = _by_position(table, schema) or {
        name: names.require(name, role) for name in schema.numeric
    }
    categories: dict[str, str | None] = {
        name: names.require(name, role) for name in schema.categorical
    }
    categories |= {name: names.find(name) for name in schema.extras}
    categories |= {name: names.require(name, "to group by") for name in keep}

    in_points = [name for name in schema.targets if name not in schema.ignored]
    if options.targets is None:
        for name in schema.covariates:
            names.require(name, "a covariate of the study, which --targets can also bring")
    wanted = [*(in_points if options.targets is None else ()), *schema.covariates]
    fields = {name: column for name in wanted if (column := names.find(name))}
    return Binding(
        _bag(table, schema, options), _weight(table, schema), numeric, categories, fields
    )


def unknown_columns(table: SourceTable, schema: Schema, binding: Binding) -> list[str]:
    """The columns that the schema does not know, and that are left out."""
    known = {
        *binding.columns,
        *table.aside,
        *map(table.names.find, schema.ignored + schema.targets),
    }
    return [name for name in table.columns if name not in known]


def _bag(table: SourceTable, schema: Schema, options: ReadOptions) -> str | None:
    if options.bag_from:
        return None
    column = table.bag or table.names.find(schema.bag)
    if column is None and not (schema.bag_from or table.one_bag):
        table.names.require(schema.bag, "the bags' ids; give --bag-from file if it is one bag")
    return column


def _weight(table: SourceTable, schema: Schema) -> str | None:
    if table.self_describing:
        return table.weight
    return schema.weight and table.names.require(schema.weight, "the weights")


def _by_position(table: SourceTable, schema: Schema) -> dict[str, str] | None:
    """Check the width of a table without names, and pair its columns with any other names."""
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
            f"{table.label} has {counted(width, 'column')} per point, and the earlier data has "
            f"{expected:,}. Columns without names must be the same ones, in the same order."
        )
    if headerless or set(schema.numeric) <= set(table.unnamed):
        return None
    return dict(zip(schema.numeric, table.unnamed, strict=True))
