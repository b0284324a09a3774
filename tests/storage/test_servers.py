"""A study on MinIO, whose locking is its own, and on emulators of Azure's and Google's stores."""

import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pandas as pd
import pytest

from distreg_dask import InputError, Study
from distreg_dask.artifacts import catalogs, shards
from distreg_dask.config import Config
from distreg_dask.readers import expand
from distreg_storage import Ledger, ZarrStore, chunks
from tests.services import PATIENCE, deliver, long_table, minio_bucket, write_config
from tests.storage.emulators import azurite_container, gcs_bucket
from tests.storage.writers import NUMBERS, ROUNDS, WRITERS, race

pytestmark = pytest.mark.xdist_group("servers")
SERVERS = {"minio": minio_bucket, "azurite": azurite_container, "gcs": lambda folder: gcs_bucket()}


@pytest.fixture(scope="module", params=SERVERS)
def server(request, tmp_path_factory):
    with SERVERS[request.param](tmp_path_factory.mktemp(request.param)) as url:
        yield url


def test_three_processes_that_commit_at_once_lose_nothing(server):
    url, context = f"{server}/raced", multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(WRITERS, context) as pool:
        together = manager.Barrier(WRITERS, timeout=PATIENCE)
        futures = [pool.submit(race, url, writer, together) for writer in range(WRITERS)]
        wins, versions, losses = zip(*(future.result() for future in futures), strict=True)

    ledger = Ledger(ZarrStore.at(f"{url}-ledger"), "log")
    winners = sorted((number, writer) for writer, won in enumerate(wins) for number in won)
    assert winners == [(number, ledger.read(number)["writer"]) for number in NUMBERS]
    assert sorted(np.concatenate(versions)) == list(range(1, WRITERS * ROUNDS + 1))
    assert sum(losses) >= (WRITERS - 1) * ROUNDS

    assert Study(url).gc().compacted["shards"] == WRITERS * ROUNDS
    store, expected = ZarrStore.at(url), long_table(0, 2 * WRITERS * ROUNDS)
    catalog = catalogs.load(store)
    bags = shards.read(store, catalog, np.arange(len(catalog)))
    assert sorted(catalog.ids) == sorted(set(expected["bag"]))
    for name, points in zip(catalog.ids, np.split(bags.points, bags.offsets[1:-1]), strict=True):
        np.testing.assert_array_equal(points, expected.loc[expected["bag"] == name, ["x1", "x2"]])
    assert Study(url).verify().ok


def test_scheduled_runs_give_what_they_give_on_a_disk(server, tmp_path, monkeypatch):
    """Each run adds, fits, predicts and collects garbage, with its files in the store too."""
    monkeypatch.setattr(chunks, "INLINE_BYTES", 1000)  # So some arrays have files of their own.
    roots, bag = (server, str(tmp_path)), long_table(100, 1).drop(columns="y")
    studies = {root: Study(f"{root}/study", 0) for root in roots}

    def run(root):
        data = {"study": f"{root}/study", "files": f"{root}/inbox/*.csv", "keep_models": 1}
        config = write_config(tmp_path, data=data, predict={"output": f"{root}/out.csv"})
        return Study(f"{root}/study", 0).refresh(Config.load(config))

    for model, first in enumerate((0, 10), 1):
        deliver(tmp_path, f"inbox/{first}.csv", long_table(first, 10))
        long_table(first, 10).to_csv(f"{server}/inbox/{first}.csv", index=False)
        assert [run(root).model for root in roots] == [model, model]
        tables = ((pd.read_csv(f"{root}/out.csv"), studies[root].predict(bag)) for root in roots)
        for remote, local in zip(*tables, strict=True):
            pd.testing.assert_frame_equal(remote, local, atol=1e-9)
    idle = run(server)
    assert (idle.add.added, idle.fit.created, idle.predict.written) == (0, False, False)
    assert [source.name for source in expand(f"{server}/inbox")] == [
        f"{server}/inbox/{first}.csv" for first in (0, 10)
    ]

    study = studies[server]
    study.export(f"{server}/model.zip")
    assert [entry["model"] for entry in study.status().models] == [2]
    ZarrStore.at(study.location).put("shards/orphan", {"points": np.zeros(1000)})
    assert study.gc().freed["shards"] > 8000
    assert (study.gc().freed_bytes, study.verify().ok) == (0, True)


def test_a_mistyped_bucket_is_named(server):
    with pytest.raises(InputError, match=f"There is no bucket {server}-x"):
        Study(f"{server}-x/study").add(long_table(0, 2), target="y")


@pytest.mark.parametrize(
    ("scheme", "module", "extra"), [("gs", "gcsfs", "gcs"), ("abfs", "adlfs", "azure")]
)
def test_a_url_whose_library_is_missing_names_the_extra(monkeypatch, scheme, module, extra):
    monkeypatch.setitem(sys.modules, module, None)
    monkeypatch.delitem(sys.modules["fsspec.registry"]._registry, scheme, raising=False)
    for call in (Study(f"{scheme}://bucket/study").status, lambda: expand(f"{scheme}://bucket/a")):
        with pytest.raises(InputError, match=rf'pip install "\.\[{extra}\]"'):
            call()
