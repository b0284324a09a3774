"""What a person can do about deliveries: accept or reject held files, and withdraw the others."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, replace

import numpy as np

from distreg_dask.artifacts import catalogs
from distreg_dask.artifacts.catalogs import Catalog
from distreg_dask.core.arrays import Array
from distreg_dask.core.bags import BagArray
from distreg_dask.core.table import Table, blank, grouped, positions
from distreg_dask.errors import InputError, counted
from distreg_dask.pipeline.ingest import displaced, fields, shard_writer
from distreg_dask.pipeline.ingest.add_remove import AddResult, commit, finish_fields
from distreg_dask.pipeline.ingest.change_plan import Change
from distreg_dask.pipeline.ingest.statements import hash_name, in_force, statements_of
from distreg_dask.pipeline.run import Run
from distreg_dask.readers.grouping.blocks import StoredParts
from distreg_dask.refresh.deliveries.labels import apply_aggregates
from distreg_dask.refresh.deliveries.overlap import find_overlap
from distreg_dask.refresh.deliveries.pool import PartPool
from distreg_dask.refresh.deliveries.tracking import DELETION, FileTracker, TrackedFile


@dataclass(frozen=True, eq=False)
class Delivery:
    """What one file changed in one version of the data.

    Attributes
    ----------
    file, number : the file's latest name, and its number in `Catalog.files`
    catalog_rows : the bags whose points or fields it changed, of those that are still there
    """

    file: str
    number: int
    version: int
    catalog_rows: Array


def deliveries_since(catalog: Catalog, version: int) -> list[Delivery]:
    """Return the deliveries after a version of the data that are still in force, oldest first."""
    parts, said = catalog.parts, catalog.statements.take(catalog.statements["since"] > version)
    stands, owners = in_force(catalog, said), np.searchsorted(catalog.ordinals, parts["ordinal"])
    changes = Table.stack(
        [
            Table(number=parts["origin"], version=parts["since"], row=owners),
            Table(number=said["origin"], version=said["since"], row=stands).take(stands >= 0),
            *(
                Table(number=t["by"], version=t["until"], row=positions(t["id"], catalog.ids))
                for t in (
                    catalog.displaced_parts.take(catalog.displaced_parts["lost"]),
                    catalog.displaced_fields,
                )
            ),
        ]
    )
    changes = changes.take((changes["number"] > 0) & (changes["version"] > version))
    tracker, deliveries = FileTracker(catalog), []
    for key, members in grouped(changes["version"] << 32 | changes["number"]):
        (since, number), rows = divmod(key, 1 << 32), np.unique(changes["row"][members])
        deliveries.append(Delivery(tracker[number].name, number, since, rows[rows >= 0]))
    return deliveries


def held_files(catalog: Catalog) -> list[dict[str, str]]:
    """Return the ``file`` and the ``reason`` of each that awaits a person's decision."""
    held = catalog.files.take(catalog.files["decision"] == "held")
    pairs = zip(held["name"], held["reason"], strict=True)
    return [{"file": name, "reason": reason} for name, reason in pairs]


def accept_held(run: Run, append: bool = False) -> list[str]:
    """Have the next run take in the held files as they are now, and return their names.

    Their rows take the place of those that they may repeat or, with `append`, are added to them.
    That is no leave to remove rows, so a file that would remove too many is held again.
    """

    def accept(file: TrackedFile) -> None:
        file.decision = "appended" if append else "accepted"

    return _decide(run, accept)


def reject_held(run: Run, names: Collection[str] = ()) -> list[str]:
    """Ignore the held files as they are now, keep the rows of deleted ones, and name them all.

    If `names` are given, the other files stay held.
    """

    def reject(file: TrackedFile) -> None:
        if file.subject == DELETION:
            file.state = "kept"
            file.clear_decision()
        else:
            file.decision = "rejected"

    return _decide(run, reject, names)


def _decide(
    run: Run, decide: Callable[[TrackedFile], None], names: Collection[str] = ()
) -> list[str]:
    while True:
        head = catalogs.load(run.store)
        tracker = FileTracker(head)
        held = [file for file in tracker if file.decision == "held"]
        held = [file for file in held if file.name in names or not names]
        for file in held:
            decide(file)
        if not held or commit(run, tracker.store(head), AddResult()):
            return [file.name for file in held]


def withdraw(run: Run, deliveries: Iterable[Delivery]) -> AddResult:
    """Undo each file's changes from its delivery on, and restore what those displaced.

    Later runs ignore the files for as long as they have their present content.
    """
    starts: dict[int, int] = {}
    for delivery in deliveries:
        starts[delivery.number] = min(
            delivery.version, starts.get(delivery.number, delivery.version)
        )
    while True:
        head = catalogs.load(run.store)
        if not starts:
            return AddResult(version=head.version, n_bags=len(head))
        result, catalog = _withdrawn(run, head, starts)
        if committed := commit(run, catalog, result):
            return committed


def _withdrawn(run: Run, head: Catalog, starts: dict[int, int]) -> tuple[AddResult, Catalog]:
    tracker = FileTracker(head)
    for number, version in starts.items():
        file = tracker[number]
        if version < file.undo_from:
            raise InputError(
                f"{file.name} cannot be withdrawn, since what it replaced is no longer kept. "
                "Deliver the earlier file again, or remove the bags with `distreg remove`."
            )
        file.decision, file.subject, file.reason = "rejected", file.digest, ""
        file.state = "present" if file.state == "present" else "kept"
    for file in tracker:
        if file.shares:  # The study may have held its rows from a file that is withdrawn.
            file.stamp = ""

    def start_of(numbers: Array) -> Array:
        return np.array([starts.get(n, head.version + 1) for n in numbers.tolist()], np.int64)

    parts, values, said = head.displaced_parts, head.displaced_fields, head.statements
    dropped = head.parts["since"] >= start_of(head.parts["origin"])
    undone = parts["until"] >= start_of(parts["by"])
    earlier = parts.take(undone & (parts["since"] < start_of(parts["by"])))
    change, take = _restoring(run, head, earlier, dropped)
    catalog = shard_writer.apply(run, head, change, take, np.zeros(len(change.ids), bool))

    unsaid, replaced = (
        said["since"] >= start_of(said["origin"]),
        values["until"] >= start_of(values["by"]),
    )
    catalog = _restore_fields(
        apply_aggregates(head, catalog, change.ids),
        said.take(unsaid),
        values.take(replaced),
        said.take(~unsaid & (said["origin"] > 0)),
    )
    catalog = replace(
        catalog,
        statements=said.take(~unsaid),
        displaced_parts=parts.take(~undone),
        displaced_fields=values.take(~replaced),
    )
    catalog, relabelled = finish_fields(head, catalog)
    result = replace(AddResult.of(head, change, head.schema), relabelled=relabelled)
    return result, tracker.store(catalog)


def _restoring(run: Run, head: Catalog, parts: Table, dropped: Array) -> tuple[Change, StoredParts]:
    """Plan for displaced `parts` to return, unless their rows have come again from elsewhere."""

    def take(rows: Array) -> BagArray:
        return displaced.read(run.store, parts.take(rows))

    count = len(parts["id"])
    new = Table({name: parts[name] for name in parts if name in head.parts or ":" in name})
    new |= {"id": parts["id"], "part": np.arange(count), "used": np.ones(count, bool)}
    new |= {"file": parts["origin"], "origin": np.where(parts["origin"] > 0, parts["by"], 0)}
    pool = PartPool.of(run.store, head, new, take)
    for first, second in find_overlap(pool, (), {}, np.zeros_like(pool.is_new)).certain:
        if pool.is_new[first] or not dropped[pool.table["part"][first]]:
            new["used"][pool.table["part"][second]] = False
    if skipped := int((~new["used"]).sum()):
        run.warn(
            f"Rows of {counted(skipped, 'bag')} have come again from another file, so those stay "
            "as they are."
        )
    return Change.of(head, new.take(new["used"]), dropped), StoredParts.of(
        take, parts["id"], parts["size"]
    )


def _restore_fields(catalog: Catalog, unsaid: Table, values: Table, standing: Table) -> Catalog:
    """Clear the cells that withdrawn statements set, and give blank cells their earlier values.

    A cell that had none keeps its value if one of the `standing` statements gives that too.
    """
    stands, seconded = in_force(catalog, unsaid), in_force(catalog, standing)
    for name, column in catalog.fields.items():
        rows = stands[(stands >= 0) & (unsaid["field"] == hash_name(name))]
        catalog = fields.assign(catalog, catalog.ids[rows], {name: blank(column, len(rows))}, True)
        # The earliest value of a cell comes last, and so wins.
        earlier = values.take(np.flatnonzero(values["field"] == name)[::-1])
        blanks = statements_of(earlier["id"], {name: blank(column, len(earlier["id"]))}, 0, 0)
        earlier = earlier.take(in_force(catalog, blanks) >= 0)
        restored = earlier["value"] if column.dtype == object else earlier["value"].astype(float)
        rows = seconded[(seconded >= 0) & (standing["field"] == hash_name(name))]
        catalog = fields.assign(catalog, catalog.ids[rows], {name: column[rows]}, erase=False)
        catalog = fields.assign(catalog, earlier["id"], {name: restored}, erase=False)
    return catalog
