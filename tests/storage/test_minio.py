"""Writers race on MinIO, whose answers differ from Moto's, and whose locking is its own."""

import threading
from concurrent.futures import ThreadPoolExecutor, as_completed

import numpy as np
import pytest

from distreg_dask import Study
from distreg_dask.artifacts import catalogs, shards
from distreg_storage import Ledger, ZarrStore
from distreg_storage.remote import RemoteFiles
from tests.services import PATIENCE, long_table, minio_bucket

pytestmark = pytest.mark.xdist_group("minio")
WRITERS = range(3)


@pytest.fixture(scope="module")
def minio(tmp_path_factory):
    with minio_bucket(tmp_path_factory.mktemp("minio")) as url:
        yield url


def run_writers(write, barrier):
    """Return each writer's result. If one fails, the others stop waiting for it."""
    with ThreadPoolExecutor(len(WRITERS)) as pool:
        futures = [pool.submit(write, writer) for writer in WRITERS]
        try:
            return [future.result() for future in as_completed(futures)]
        finally:
            barrier.abort()


def test_each_number_of_a_ledger_has_one_winner(minio):
    store, together = ZarrStore.at(f"{minio}/ledger"), threading.Barrier(len(WRITERS))
    ledger, numbers = Ledger(store, "log"), range(1, 21)

    def race(writer):
        won = {}
        for number in numbers:
            together.wait(PATIENCE)
            if store.write(ledger.key(number), {"writer": writer}, exclusive=True):
                won[number] = writer
        return won.items()

    wins = sorted(win for won in run_writers(race, together) for win in won)
    assert wins == [(number, ledger.read(number)["writer"]) for number in numbers]


def test_three_writers_lose_nothing(minio, monkeypatch):
    url, rounds = f"{minio}/study", 3
    together, write = threading.Barrier(len(WRITERS)), RemoteFiles.write
    has_collided, outcomes = threading.local(), []

    def colliding_write(files, path, *arguments, **options):
        """Hold the first commit of each round until all the writers have come that far."""
        is_commit = path.startswith("versions/") and path[-8:-5].isdecimal()
        if is_commit and not has_collided.value:
            has_collided.value = True
            together.wait(PATIENCE)
        written = write(files, path, *arguments, **options)
        outcomes.extend([written] * is_commit)
        return written

    def add_all(writer):
        versions = []
        for index in range(rounds):
            together.wait(PATIENCE)
            has_collided.value = False
            table = long_table(2 * (rounds * writer + index), 2)
            versions.append(Study(url, 0).add(table, target="y").version)
        return versions

    monkeypatch.setattr(RemoteFiles, "write", colliding_write)
    versions = sorted(number for own in run_writers(add_all, together) for number in own)
    monkeypatch.undo()
    assert versions == list(range(1, 10))
    assert outcomes.count(False) >= 2 * rounds

    assert Study(url).gc().compacted["shards"] == 9
    store = ZarrStore.at(url)
    catalog = catalogs.load(store)
    bags, expected = shards.read(store, catalog, np.arange(len(catalog))), long_table(0, 18)
    assert sorted(catalog.ids) == sorted(set(expected["bag"]))
    for name, points in zip(catalog.ids, np.split(bags.points, bags.offsets[1:-1]), strict=True):
        np.testing.assert_array_equal(points, expected.loc[expected["bag"] == name, ["x1", "x2"]])
    assert Study(url).verify().ok
