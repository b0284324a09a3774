"""Applying the transforms that the settings give the targets."""

from collections.abc import Mapping

import numpy as np

from distreg_dask.artifacts.catalogs import Catalog
from distreg_dask.core.labels import Labels, target_columns
from distreg_dask.errors import InputError, counted, listing, suggestion


def transformed(labels: Labels, catalog: Catalog, asked: str | Mapping[str, str] | None) -> Labels:
    """Transform the numeric targets as ``regression.target_transform`` asks, or say why not."""
    if asked in (None, "none"):
        return labels
    numeric = [target.name for target in labels.targets if not target.classes]
    transforms = dict.fromkeys(numeric, asked) if isinstance(asked, str) else asked or {}
    if not numeric:
        raise InputError("Classes cannot be transformed. Leave out --target-transform.")
    unfitted = set(catalog.roles.targets) - {target.name for target in labels.targets}
    for name in transforms.keys() - {*numeric, *unfitted}:
        raise InputError(
            f"regression.target_transform names {name!r}, which is not a numeric target. "
            f"{suggestion(name, numeric)}"
        )
    result = labels.transformed({name: f for name, f in transforms.items() if f != "none"})
    for target, columns in target_columns(result.targets):
        before, after = (each.matrix[:, columns.start] for each in (labels, result))
        if (lost := np.isnan(after) & ~np.isnan(before)).any():
            raise InputError(
                f"The target {target.name!r} has no {target.transform} in "
                f"{counted(int(lost.sum()), 'bag')} ({listing(catalog.ids[lost])}), where it goes "
                f"down to {before[lost].min():g}. Correct those labels, or give --target-transform "
                f"{'log1p' if before[lost].min() == 0 else 'arcsinh'}. `distreg reject FILE` "
                "withdraws a file that a scheduled run took in."
            )
    return result
