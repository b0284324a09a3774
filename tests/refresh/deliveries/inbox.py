"""A folder of deliveries with a scheduled study beside it."""

import os
from collections import Counter

import numpy as np
import pandas as pd

from distreg_dask import Study
from distreg_dask.artifacts import catalogs, shards
from distreg_dask.config import Config
from distreg_dask.refresh import deliveries
from distreg_dask.refresh.arrivals import take_in
from distreg_storage import ZarrStore
from tests.services import write_config


def ids(start, stop):
    return [f"b{number}" for number in range(start, stop)]


def rows_of(*tables):
    """Count each (bag, x1, x2) of some tables."""
    return Counter(row for t in tables for row in zip(t["bag"], t["x1"], t["x2"], strict=True))


class Inbox:
    """Writes files, runs the first step of a scheduled run, and reads the study's rows back."""

    def __init__(self, folder, seed=0, **sections):
        self.folder, self.sections = folder, sections
        self.rng, self.clock = np.random.default_rng(seed), 1_700_000_000
        (folder / "inbox").mkdir(parents=True)

    def set(self, section, **values):
        self.sections[section] = self.sections.get(section, {}) | values

    def draw(self, bags, points=12):
        """Draw measurements for some bags. A bag's label is its number."""
        table = pd.DataFrame({"bag": np.repeat(bags, points)})
        table["x1"], table["x2"] = self.rng.normal(size=(2, len(table))).round(6)
        return table.assign(y=table["bag"].str[1:].astype(float))

    def ratings(self, bags, points=12):
        """Draw rows that recur by chance."""
        table = self.draw(bags, points)
        table["x1"], table["x2"] = self.rng.integers(1, 4, (2, len(table))).astype(float)
        return table

    def path(self, name):
        return self.folder / "inbox" / name

    def put(self, name, *tables):
        self.path(name).parent.mkdir(exist_ok=True)
        pd.concat(tables).to_csv(self.path(name), index=False)
        self.touch(name)

    def touch(self, name):
        self.clock += 10
        os.utime(self.path(name), (self.clock, self.clock))

    def delete(self, *names):
        for name in names:
            self.path(name).unlink()

    def move_root(self):
        self.folder = self.folder.rename(self.folder.with_name(f"{self.folder.name}-moved"))

    @property
    def config(self):
        return Config.load(write_config(self.folder, **self.sections))

    @property
    def study(self):
        return Study(self.folder / "study", workers=0)

    @property
    def store(self):
        return ZarrStore.at(self.folder / "study")

    @property
    def catalog(self):
        return catalogs.load(self.store)

    def run(self):
        added, skipped = take_in(self.study._workspace, self.config)
        self.skipped = [os.path.basename(entry["file"]) for entry in skipped]
        return added

    def decide(self, decision, *arguments):
        with self.study._workspace.open_for_ingest() as (run, _):
            return decision(run, *arguments)

    def accept(self, append=False):
        assert self.decide(deliveries.accept_held, append)
        return self.run()

    def held(self):
        files = deliveries.held_files(self.catalog)
        return {os.path.basename(entry["file"]): entry["reason"] for entry in files}

    def rows(self):
        catalog = self.catalog
        if not len(catalog):
            return Counter()
        bags = shards.read(self.store, catalog, np.arange(len(catalog)))
        return Counter(zip(np.repeat(catalog.ids, bags.sizes), *bags.points.T, strict=True))

    def labels(self):
        catalog = self.catalog
        return pd.Series(catalog.fields["y"], catalog.ids).dropna().to_dict()

    def assert_holds(self, *tables, held=()):
        """Check the study's rows, and which files await a decision."""
        assert sorted(self.held()) == sorted(held), self.held()
        stored, expected = self.rows(), rows_of(*tables)
        assert (stored - expected, expected - stored) == ({}, {})
