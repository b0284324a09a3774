"""Checking later options against the roles that the first table fixed."""

from dataclasses import replace
from typing import Any

from distreg_dask.errors import InputError, listing
from distreg_dask.readers.column_lookup import ColumnLookup, fold_name
from distreg_dask.readers.options import ARRAY_OPTIONS, ReadOptions, flag
from distreg_dask.readers.schema.definition import Schema
from distreg_dask.readers.schema.inference import resolve_transforms
from distreg_dask.readers.table import feature_lookup


def update_schema(schema: Schema, options: ReadOptions, *, has_points: bool = True) -> Schema:
    """Check that the options do not contradict the schema, and add any new targets to it.

    A table of targets that comes without points may have codes for missing values of its own.
    """
    _check_named_roles(schema, options)
    _check_features(schema, options)
    _check_values(schema, options, only_targets=options.targets is not None and not has_points)
    new: tuple[str, ...] = ()
    if options.targets is None:
        known = ColumnLookup(schema.targets, "the study")
        new = tuple(name for name in options.target if known.find(name) is None)
    others = ColumnLookup(
        (schema.bag, schema.weight or "", *schema.features, *schema.covariates, *schema.design), ""
    )
    for name in new:
        if others.find(name) is not None:
            raise _contradiction_error(f"--target {name}", "that column has another role")
    named = {fold_name(name) for name in options.target if options.targets is None}
    return replace(
        schema,
        targets=schema.targets + new,
        ignored=tuple(name for name in schema.ignored if fold_name(name) not in named),
        aggregate=options.aggregate or schema.aggregate,
        # Once values have been imputed, stored points may hold NaN, so that choice is permanent.
        missing="impute" if schema.missing == "impute" else options.missing or schema.missing,
    ).with_options(options)


def inherit_options(options: ReadOptions, schema: Schema | None) -> ReadOptions:
    """Fill in the options that were not given with the values that the schema remembers."""
    if schema is None:
        return options
    remembered: dict[str, Any] = {key: schema.arrays.get(key) for key in ARRAY_OPTIONS}
    remembered |= {
        "weight": schema.weight,
        "missing": schema.missing,
        "no_header": schema.no_header,
        "missing_code": schema.missing_code,
        "compensate": schema.compensate,
        "channels": schema.channels,
    }
    return replace(
        options, **{key: getattr(options, key) or old for key, old in remembered.items()}
    )


def _check_named_roles(schema: Schema, options: ReadOptions) -> None:
    bag = "/".join(schema.keys) if schema.id_parts else schema.bag
    names = [("bag", "/".join(options.bag_columns), bag), ("weight", options.weight, schema.weight)]
    for key, given, fixed in [*names, ("time", schema.time and options.time, schema.time)]:
        if given and fold_name(given) != fold_name(fixed or ""):
            lacking = "it has no weights" if key == "weight" else "its bags are windows alone"
            reason = f"its {key} column is {fixed!r}" if fixed else lacking
            raise _contradiction_error(f"{flag(key)} {given}", reason)
    zone = (schema.time_zone or "UTC") if schema.time else options.time_zone
    for key, fixed in (("window", schema.window), ("where", schema.where), ("time_zone", zone)):
        if (given := getattr(options, key)) not in (None, fixed):
            reason = f"it has {flag(key)} {fixed!r}" if fixed else f"it has no {flag(key)}"
            raise _contradiction_error(f"{flag(key)} {given!r}", reason)
    if options.no_header and not schema.width:
        raise _contradiction_error("--no-header", "its columns are matched by name")
    covariates = ColumnLookup(schema.covariates, "the study")
    for name in options.covariate if options.targets is None else ():
        if covariates.find(name) is None:
            raise _contradiction_error(f"--covariate {name}", "it has no such covariate")


def _check_features(schema: Schema, options: ReadOptions) -> None:
    if dropped := ColumnLookup(schema.features, "the study").matching(*options.ignore):
        raise _contradiction_error("--ignore", f"its features include {listing(dropped)}")
    if options.features:
        features = feature_lookup(schema.features)
        chosen = set(features.matching(*options.features))
        if left_out := [name for name in schema.features if name not in chosen]:
            raise _contradiction_error("--features", f"its features include {listing(left_out)}")
        for pattern in options.features:
            if not features.matching(pattern):
                raise _contradiction_error(
                    "--features", f"none of its features matches {pattern!r}"
                )
    numbers = [*schema.numeric, *(name for name, kind in schema.kinds.items() if kind == "number")]
    if recast := ColumnLookup(numbers, "the study").matching(*options.categorical):
        raise _contradiction_error("--categorical", f"it reads {listing(recast)} as numbers")
    if options.transform and resolve_transforms(options, schema.numeric) != schema.transforms:
        fixed = listing(f"{name}={rule}" for name, rule in schema.transforms.items())
        raise _contradiction_error("--transform", f"its transforms are {fixed or 'none'}")


def _check_values(schema: Schema, options: ReadOptions, only_targets: bool) -> None:
    """Refuse options under which the same file would give other values than it did at first."""
    given, known = set(options.missing_code), set(schema.missing_code)
    if given and given != known and not (only_targets and given > known):
        fixed = ", ".join(schema.missing_code)
        reason = f"its codes for missing values are {fixed}" if fixed else "it has no such code"
        raise _contradiction_error(f"--missing-code {', '.join(options.missing_code)}", reason)
    if options.compensate and not schema.compensate:
        raise _contradiction_error("--compensate", "its points are not compensated")
    if options.channels == "marker" and schema.channels == "detector":
        raise _contradiction_error("--channels marker", "its channels are named by detector")


def _contradiction_error(option: str, reason: str) -> InputError:
    return InputError(
        f"{option} contradicts the study: {reason}. The first add fixes the columns' roles, "
        "so leave the option out, or start a new study."
    )
