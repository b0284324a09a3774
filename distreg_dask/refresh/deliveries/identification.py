"""Pairing each file that was read with the tracked file that it follows, if there is one."""

from __future__ import annotations

from dataclasses import dataclass

from distreg_dask.artifacts.catalogs import Catalog
from distreg_dask.core.arrays import Array
from distreg_dask.core.table import grouped
from distreg_dask.readers import Intake, Source
from distreg_dask.refresh.deliveries.tracking import Differences, TrackedFile, find_renamed


@dataclass(eq=False)
class Arrival:
    """A file that has been read.

    Attributes
    ----------
    owner : its ``owner`` in the `PartPool`
    predecessor : the tracked file that had its name, or that it is a renaming of
    unchanged : whether it has the points that its predecessor had
    has_generated_ids : whether its bags are known only by their positions or their arrays' names
    is_named_bag : whether it is one bag, whose id is its name or path
    """

    source: Source
    owner: int
    digest: str
    predecessor: TrackedFile | None
    unchanged: bool
    has_generated_ids: bool
    is_named_bag: bool

    @property
    def accepted(self) -> bool:
        """Whether a person has accepted this content after it was held."""
        return self.predecessor is not None and self.predecessor.decided("accepted", self.digest)

    @property
    def appended(self) -> bool:
        """Whether a person has said of this content, after it was held, that its rows are new."""
        return self.predecessor is not None and self.predecessor.decided("appended", self.digest)

    @property
    def rewrites(self) -> TrackedFile | None:
        """Its predecessor, if no run has seen that one deleted or it has the same points."""
        file = self.predecessor
        return file if file and (file.state == "present" or self.unchanged) else None


_MIN_TWIN_ROWS = 20  # Smaller files of different bags could be equal by chance.


def identify(
    catalog: Catalog, intake: Intake, contents_read: Array, differences: Differences
) -> list[Arrival]:
    """Pair each file that was read with the one that had its name, or else its content.

    `contents_read` has the ``content`` of each, as the catalog records it.
    """
    listed = {s.name: (s, f) for s, f in differences.listed}
    contents = dict(
        zip(catalog.parts["origin"].tolist(), catalog.parts["content"].tolist(), strict=True)
    )
    # A file that went long ago may be equalled by chance, which only its rows can show.
    renamed = find_renamed(
        file for file in differences.missing if file.state != "gone" or file.decision
    )
    arrivals = []
    totals, new_totals = _totals(catalog, intake)
    by_rows = {totals.get(file.number): file for file in differences.just_left}
    for index, record in enumerate(intake.sources):
        (source, file), rows = listed[record.name], new_totals.get(index)
        earlier = renamed.get(record.digest)
        if earlier is None and rows and (twin := by_rows.get(rows)):
            earlier = twin if twin.stamp == source.stamp or rows[0] >= _MIN_TWIN_ROWS else None
        if file is None and (file := differences.claim(source, earlier)):
            file.stamp = ""  # If it is held, the next run must read it again.
        content = int(contents_read[index])
        unchanged = file is not None and (
            file.digest == record.digest
            or contents.get(file.number) == content
            or (rows is not None and totals.get(file.number) == rows)
        )
        naming = record.has_generated_ids, record.is_named_bag
        arrivals.append(Arrival(source, -1 - index, record.digest, file, unchanged, *naming))
    return arrivals


def _totals(
    catalog: Catalog, intake: Intake
) -> tuple[dict[int, tuple[int, int]], dict[int, tuple[int, int]]]:
    """Return the size and the digest of the rows of each tracked file, and of each read one.

    They serve only where bags are named after files, so that renaming a file renames its bag.
    """
    if catalog.roles.bag_from is None or not intake.sources:
        return {}, {}

    def totals(owners: Array, sizes: Array, digests: Array) -> dict[int, tuple[int, int]]:
        groups = grouped(owners)
        return {o: (int(sizes[at].sum()), int(digests[at, 0].sum())) for o, at in groups}

    old, new = catalog.parts, intake.parts
    return (
        totals(old["origin"], old["size"], old["digest"]),
        totals(new.source, new.sizes, new.digests),
    )
