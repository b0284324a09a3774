"""The result of reading some sources: checked rows, grouped by bag."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from distreg_dask.core.arrays import Array
from distreg_dask.core.table import factorize
from distreg_dask.errors import counted, listing
from distreg_dask.readers.grouping.blocks import StoredParts
from distreg_dask.readers.grouping.numbering import NumberedSource
from distreg_dask.readers.grouping.parts import Parts
from distreg_dask.readers.schema.definition import Schema
from distreg_dask.readers.sources import Source


@dataclass(frozen=True)
class SourceRecord:
    """What is remembered of a source that was read, in order to recognise it later.

    Attributes
    ----------
    name, stamp : str
        As in `Source`.
    digest : str
        A hash of all that was read from it, ids and targets included, whatever the order of rows.
    sketch : array of uint64
        The smallest distinct hashes of its rows (see `MinHash`).
    overlap : float
        The fraction of the earlier sketch under the same name that is found among its rows.
    has_generated_ids : bool
        Whether its bags' ids are only their positions or their arrays' names.
    is_named_bag : bool
        Whether it is one bag, whose id is the file's name or path.

    Examples
    --------
    >>> from distreg_dask.readers import ReadOptions, expand, gather
    >>> with gather(expand({"bag": ["a", "b"], "x": [1, 2]}), ReadOptions()) as intake:
    ...     len(intake.sources[0].sketch)
    2
    """

    name: str
    stamp: str
    digest: str
    sketch: Array
    overlap: float
    has_generated_ids: bool = False
    is_named_bag: bool = False


@dataclass(frozen=True)
class Intake:
    """The result of `gather`: checked rows, grouped into parts.

    A part is the rows of one bag that came from one source.

    Attributes
    ----------
    schema : Schema or None
        The columns' roles. It is None if no schema was given and no source could be read.
    parts : Parts
        The id, size, digest and fields of each part.
    sources : list of SourceRecord
        The sources that were read.
    skipped : list of (Source, str)
        The sources that could not be read, each with the reason.
    notes : list of str
        Warnings for the user.
    counts : mapping
        The numbers of "dropped_rows" and "imputed_values".
    take : StoredParts
        Where the parts' rows lie. Called with indices of parts, it returns a `BagArray` with one
        bag for each. It is thread-safe.
    numbered : sequence of NumberedSource
        The sources in the order of their rows' numbers, if the schema asks for those.

    Examples
    --------
    >>> from distreg_dask.readers import ReadOptions, expand, gather
    >>> with gather(expand({"bag": ["a", "b", "a"], "x": [1, 2, 3]}), ReadOptions()) as intake:
    ...     intake.take([0]).points.tolist()
    [[1.0], [3.0]]
    """

    schema: Schema | None
    parts: Parts
    sources: list[SourceRecord]
    skipped: list[tuple[Source, str]]
    notes: list[str]
    counts: Mapping[str, int]
    take: StoredParts
    numbered: Sequence[NumberedSource] = ()

    def files_by_bag(self) -> dict[str, list[str]]:
        """Return the names of the files that each bag has rows in."""
        files: dict[str, list[str]] = {}
        for bag, source in zip(self.parts.ids.tolist(), self.parts.source.tolist(), strict=True):
            files.setdefault(bag, []).append(self.sources[source].name)
        return files

    def without_small_bags(self) -> Intake:
        """Leave out, with a warning, the bags that have fewer points than the schema asks for."""
        if self.schema is None or not (least := self.schema.min_points):
            return self
        ids, owners = factorize(self.parts.ids)
        if not (is_small := np.bincount(owners, self.parts.sizes) < least).any():
            return self
        rows = np.flatnonzero(~is_small[owners])
        note = (
            f"Left out {counted(int(is_small.sum()), 'bag')} with fewer than {least:,} points "
            f"(--min-points): {listing(ids[is_small])}."
        )
        parts, take = self.parts.take(rows), self.take.subset(rows)
        return replace(self, parts=parts, take=take, notes=[*self.notes, note])
