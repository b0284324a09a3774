"""Naming an FCS file's channels, and matching them to those of a study's first file."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache

from distreg_dask.errors import InputError, listing
from distreg_dask.readers.column_lookup import ColumnLookup, fold_name
from distreg_dask.readers.formats.context import ReadContext
from distreg_dask.readers.formats.fcs.channels import Channel
from distreg_dask.readers.schema.definition import Schema
from distreg_dask.readers.table import distinct_names


def detector_names(channels: Sequence[Channel]) -> tuple[str, ...]:
    """Return a distinct name for each channel's detector."""
    return _distinct(*(channel.detector for channel in channels))


def name_channels(
    context: ReadContext, channels: Sequence[Channel], notes: list[str]
) -> tuple[str, ...]:
    """Return the name of each channel's column, and add any warning to `notes`."""
    schema, detectors = context.schema, detector_names(channels)
    by_detector = context.options.channels == "detector"
    names = detectors if by_detector else _marker_names(channels)
    if schema is None:
        return names
    if by_detector:
        known = {fold_name(detector): name for name, detector in schema.detectors.items()}
        names = _distinct(*(known.get(fold_name(name), name) for name in names))
    else:
        renamed = _match_markers(context.display_name, schema, names, detectors)
        names = tuple(renamed.get(name, name) for name in names)
        if features := [name for name in renamed.values() if name in schema.features]:
            notes.append(
                f"Some FCS files are matched to {listing(features)} by detector, because a marker "
                "is blank or spelled otherwise. Check that they have the study's panel."
            )
    if not (schema.detectors or schema.width):
        role = "a feature of the study; to match by detector, start one with --channels detector"
        lookup = ColumnLookup(names, context.display_name)
        for name in schema.features:
            lookup.require(name, role)
    return names


def _match_markers(
    display_name: str, schema: Schema, names: Sequence[str], detectors: Sequence[str]
) -> dict[str, str]:
    """Return the study's name for each channel that it knows by detector, but not by marker."""
    own, own_detectors = ColumnLookup(names, display_name), ColumnLookup(detectors, display_name)
    matches = {name: own.find(name) for name in (*schema.features, *schema.detectors)}
    claimed, renamed = set(matches.values()), dict[str, str]()
    for name in (name for name, column in matches.items() if column is None):
        if (detector := own_detectors.find(schema.detectors.get(name, name))) is None:
            continue
        found = names[detectors.index(detector)]
        is_blank = fold_name(detector) in (fold_name(name), fold_name(found))
        if found not in claimed and (is_blank or _letters(found) == _letters(name)):
            renamed[found] = name
        elif name in schema.features:
            # The detector may have measured another marker, which only the user can rule out.
            raise InputError(
                f"{display_name} has no marker {name!r} (a feature of the study), and its detector "
                f"{detector!r} has {found!r}. If the panel is the same, give --channels detector "
                "to match the channels by detector."
            )
    return renamed


def _marker_names(channels: Sequence[Channel]) -> tuple[str, ...]:
    markers = [channel.marker or channel.detector for channel in channels]
    uses = Counter(markers)
    pairs = [(marker, channel.detector) for marker, channel in zip(markers, channels, strict=True)]
    twins = {pair[0] for pair, n in Counter(pairs).items() if n == uses[pair[0]]}
    return _distinct(*(name if name in twins else f"{name} ({place})" for name, place in pairs))


@lru_cache(maxsize=16)  # A cohort's files mostly have one panel.
def _distinct(*names: str) -> tuple[str, ...]:
    return distinct_names(names)


def _letters(name: str) -> str:
    """Return a key that "HLA-DR" and "HLADR" share. A final sign, as in "CD4-", is kept."""
    return re.sub(r"[- ./]+(?=\w)", "", fold_name(name))
