"""Simulated bags, generated on the workers: straight into a study, or as a long table."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

import numpy as np

from distreg_dask.artifacts import catalogs, shards
from distreg_dask.artifacts.catalogs import Catalog
from distreg_dask.core import simulate as generators
from distreg_dask.core.arrays import Array
from distreg_dask.core.bags import BagArray
from distreg_dask.core.table import Table
from distreg_dask.errors import InputError, RunError
from distreg_dask.pipeline.ingest.add_remove import AddResult
from distreg_dask.pipeline.ingest.shard_writer import shard_columns
from distreg_dask.pipeline.run import Run
from distreg_dask.readers import Schema, digest_bags
from distreg_storage import Store


@dataclass(frozen=True)
class Simulation:
    """One of the published experiments: counting ``modes``, or ``entropy`` in two dimensions."""

    name: Literal["modes", "entropy"]
    bags: int
    points: int
    dim: int = 2
    max_modes: int = 2
    seed: int = 0

    def __post_init__(self) -> None:
        if self.name not in ("modes", "entropy"):
            raise InputError(f"There is no simulation {self.name!r}. Choose 'modes' or 'entropy'.")
        for key, least in {"bags": 1, "points": 1, "dim": 1, "max_modes": 1, "seed": 0}.items():
            if getattr(self, key) < least:
                raise InputError(
                    f"--{key.replace('_', '-')} is {getattr(self, key)}, but should be at least "
                    f"{least}."
                )
        if self.name == "entropy" and self.dim != 2:
            raise InputError("The entropy simulation has two dimensions. Leave out --dim.")

    @property
    def schema(self) -> Schema:
        """The roles of its columns."""
        numeric = tuple(f"x{index + 1}" for index in range(self.dim))
        return Schema(numeric=numeric, targets=("y",), kinds={"y": "number"})

    def cuts(self) -> list[slice]:
        """Cut its bags into shards."""
        return list(shards.cut(np.full(self.bags, self.points), self.schema))

    def generate(self, cut: slice) -> tuple[BagArray, Array]:
        """Generate some of its bags, and their labels."""
        indices = np.arange(cut.start, cut.stop)
        if self.name == "entropy":
            return generators.entropy(indices, self.points, self.seed)
        return generators.modes(indices, self.points, self.dim, self.max_modes, self.seed)


def long_tables(run: Run, simulation: Simulation) -> Iterator[Table]:
    """Yield the columns ``bag``, ``x1`` … and ``y``, a shard at a time."""
    cuts = simulation.cuts()
    for bags, labels in run.map("Simulating", simulation.generate, cuts, _counts(cuts)):
        features = dict(zip(bags.columns, bags.points.T, strict=True))
        yield Table(
            bag=np.repeat(bags.ids, bags.sizes), **features, y=np.repeat(labels, bags.sizes)
        )


def into_study(run: Run, simulation: Simulation) -> AddResult:
    """Make a simulation the first version of a study. Doing so twice changes nothing."""
    head, cuts = catalogs.load(run.store), simulation.cuts()
    occupied = InputError("The study holds other data. Simulate into a new folder.")
    if head.version and (len(head), head.schema) != (simulation.bags, simulation.schema):
        raise occupied
    work = partial(_write, run.store, simulation)
    keys, tables = zip(*run.map("Simulating", work, enumerate(cuts), _counts(cuts)), strict=True)
    bags = Table.stack(tables)
    parts = catalogs.zero_table("parts", simulation.bags)
    parts |= {name: bags[name] for name in ("ordinal", "size", "digest")}
    parts["mass"] = bags["size"].astype(float)
    catalog = replace(
        Catalog(),
        schema=simulation.schema,
        bags=bags,
        parts=parts,
        shards=keys,
        next_ordinal=simulation.bags,
    )
    if head.version:
        if head.identity() != catalog.identity():
            raise occupied
        return AddResult(unchanged=len(head), version=head.version, n_bags=len(head))
    run.confirm()
    if catalogs.commit(run.store, catalog, {"added": simulation.bags}) is None:
        raise RunError("Another process wrote to the study meanwhile. Simulate into a new folder.")
    return AddResult(added=simulation.bags, version=1, n_bags=simulation.bags)


def _counts(cuts: list[slice]) -> list[int]:
    return [cut.stop - cut.start for cut in cuts]


def _write(store: Store, simulation: Simulation, task: tuple[int, slice]) -> tuple[str, Table]:
    shard, cut = task
    bags, labels = simulation.generate(cut)
    rows = Table(
        shard_columns(bags, shard),
        id=bags.ids,
        ordinal=np.arange(cut.start, cut.stop),
        size=bags.sizes,
        digest=digest_bags(bags, simulation.schema),
    )
    return shards.write(store, bags), Table(rows | {"field:y": labels.astype(np.float64)})
