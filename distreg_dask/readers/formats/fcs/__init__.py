"""Flow cytometry's FCS files, versions 2.0 to 3.2, in list mode.

`segments` finds the keywords and the events, `channels` decodes them, `spillover` compensates
them, and `naming` says which channel is which of a study's columns.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from distreg_dask.core.arrays import Array
from distreg_dask.errors import InputError, listing
from distreg_dask.readers.formats.context import ReadContext
from distreg_dask.readers.formats.fcs.channels import Channel, parse_channels
from distreg_dask.readers.formats.fcs.naming import detector_names, name_channels
from distreg_dask.readers.formats.fcs.segments import DataSet
from distreg_dask.readers.formats.fcs.spillover import Compensation, has_spillover
from distreg_dask.readers.formats.matrix import matrix_table
from distreg_dask.readers.table import SourceTable


@dataclass(frozen=True)
class ChannelTable(SourceTable):
    """The table of an FCS file, which also knows the detector of each column."""

    detectors: Mapping[str, str] = field(default_factory=dict)


def open_fcs(context: ReadContext) -> ChannelTable:
    """Open a file's first data set, with a column per channel."""
    file, data_set = context.file, DataSet.read(context.file, context.display_name)
    notes: list[str] = []  # They name no file, so that a cohort warns only once.
    channels = _settle_gains(context, list(parse_channels(data_set)), notes)
    width = sum(channel.size for channel in channels)
    start, length = data_set.locate_events(width)
    names = name_channels(context, channels, notes)
    compensation = Compensation.of(data_set, channels) if context.options.compensate else None
    if compensation is None and has_spillover(data_set.keywords):
        notes.append(
            "The FCS files carry a spillover matrix, which is not applied. If their values are not "
            "compensated yet, start the study with --compensate, or export them compensated."
        )
    if data_set.keywords.get("$NEXTDATA", "0").strip("0"):
        notes.append("Some FCS files hold several data sets. Only the first of each is read.")

    def points(first: int, stop: int) -> Array:
        file.seek(start + first * width)
        events = np.frombuffer(file.read((stop - first) * width), np.uint8).reshape(-1, width)
        codes = context.options.missing_code
        values = np.column_stack([channel.values(events, codes) for channel in channels])
        if compensation is not None:
            compensation.apply(values)
        return values

    return ChannelTable(
        context.display_name,
        names,
        matrix_table(context.display_name, length, names, points, {}).read,
        non_features=tuple(n for n, own in zip(names, channels, strict=True) if own.is_clock),
        is_one_bag=True,
        notes=notes,
        detectors=dict(zip(names, detector_names(channels), strict=True)),
    )


def _settle_gains(context: ReadContext, channels: list[Channel], notes: list[str]) -> list[Channel]:
    """Keep the gains, unless the study's first points were not divided by theirs."""
    if context.schema is None or context.schema.divides_gains:
        if faulty := [channel.detector for channel in channels if math.isnan(channel.gain)]:
            raise InputError(
                f"{context.display_name}: the gain ($PnG) of {listing(faulty)} is not a positive "
                "number. Export it again."
            )
        return channels
    if amplified := [channel.detector for channel in channels if channel.gain != 1]:
        notes.append(
            f"The gain ($PnG) of {listing(amplified)} is not divided out, because the study's "
            "first points were taken as they are stored. If the gains differ between its files, "
            "start a new study from the FCS files."
        )
    return [replace(channel, gain=1) for channel in channels]
