import itertools
import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from s3fs import S3FileSystem

from distreg_dask import InputError, Study
from distreg_dask.config import Config
from distreg_dask.output import atomic_write
from distreg_dask.readers import expand, list_sources
from tests.services import (
    ACCESS_KEY,
    PATIENCE,
    SECRET_KEY,
    OutsideCluster,
    deliver,
    distreg,
    long_table,
    write_config,
)


def refresh(folder, compute, **sections):
    config = Config.load(write_config(folder, **sections))
    with Study(config.study, **compute) as study:
        return study.refresh(config)


def test_the_pipeline_runs_from_s3_to_s3_on_an_outside_cluster(tmp_path, s3, bucket):
    for name, table in {"inbox/a.csv": long_table(0, 30), "new/n.csv": long_table(100, 5)}.items():
        table.to_csv(f"{bucket}/{name}", index=False)
        deliver(tmp_path, name, table)
    refresh(tmp_path, {"workers": 0}, predict={"files": "new", "output": "out.csv"})

    sections = {
        "data": {"study": f"{bucket}/study", "files": f"{bucket}/inbox/*.csv"},
        "predict": {"files": f"{bucket}/new", "output": f"{bucket}/out.csv"},
    }
    with OutsideCluster(tmp_path) as cluster:
        cluster.add_worker()
        compute = {"scheduler": cluster.address}
        refresh(tmp_path, compute, **sections)
        remote, local = (pd.read_csv(f"{root}/out.csv")["y"] for root in (bucket, tmp_path))
        np.testing.assert_allclose(remote, local, atol=1e-6)
        idle = refresh(tmp_path, compute, **sections)
        assert (idle.add.unchanged, idle.fit.created, idle.predict.written) == (0, False, False)

        long_table(30, 4).to_csv(f"{bucket}/inbox/b.csv", index=False)
        result = refresh(tmp_path, compute, **sections)
        assert (result.add.added, result.fit.computed["bags_embedded"]) == (4, 4)

        cluster.add_worker(AWS_ACCESS_KEY_ID="AKIADUMMYSTRANGER000")
        with (
            Study(f"{bucket}/study", **compute) as study,
            pytest.raises(InputError, match=f"cannot see the study at {bucket}/study"),
        ):
            study.predict()

    stored = s3.contents(bucket)
    written = b"".join([*stored, *(log.read_bytes() for log in tmp_path.glob("*.log"))])
    assert len(stored) > 20
    assert ACCESS_KEY.encode() not in written
    assert SECRET_KEY.encode() not in written


def test_three_writers_at_once_lose_no_bag(tmp_path, s3, bucket):
    files = [deliver(tmp_path, f"{index}.csv", long_table(5 * index, 5)) for index in range(3)]
    together = threading.Barrier(3)

    def collide(method, path):
        """Hold each writer's first commit until all three have come that far."""
        if method == "PUT" and path.endswith("versions/00000001.json"):
            together.wait(PATIENCE)

    def add(file):
        return distreg("add", f"{bucket}/study", file, "--target", "y", "--json")

    s3.interfere = collide
    with ThreadPoolExecutor(3) as pool:
        writers = list(pool.map(add, files))
    assert [writer.returncode for writer in writers] == [0, 0, 0], [w.stderr for w in writers]
    assert sorted(json.loads(writer.stdout)["version"] for writer in writers) == [1, 2, 3]
    status = Study(f"{bucket}/study").status()
    assert (status.n_bags, status.n_points) == (15, 15 * 30)


def test_a_file_that_s3_fails_to_serve_is_not_taken_for_a_bad_one(tmp_path, s3, bucket):
    long_table(0, 10).to_csv(f"{bucket}/inbox/a.csv", index=False)
    data = {"files": f"{bucket}/inbox/*.csv"}
    s3.interfere = lambda method, path: method == "GET" and path.endswith("a.csv")
    with pytest.raises(OSError, match="InternalError"):
        refresh(tmp_path, {"workers": 0}, data=data)
    s3.interfere = None
    result = refresh(tmp_path, {"workers": 0}, data=data)
    assert (result.add.added, result.skipped_files) == (10, [])


@pytest.mark.parametrize("pattern", ["inbox", "inbox/*/*.csv", "inbox/**/*.csv", "in*/day/a*"])
def test_a_failed_listing_is_neither_bad_input_nor_an_empty_inbox(s3, bucket, pattern):
    assert list_sources(f"{bucket}/{pattern}").sources == []
    S3FileSystem().pipe(f"{bucket}/inbox/day/a.csv", b"x\n1\n")
    listing = list_sources(f"{bucket}/{pattern}")
    (source,) = listing.sources
    assert source.name == f"{bucket}/inbox/day/a.csv"
    assert listing.root == (bucket if pattern.startswith("in*") else f"{bucket}/inbox")
    assert source.modified() == pytest.approx(time.time(), abs=PATIENCE)

    requests = []
    s3.interfere = lambda method, path: requests.append(method)
    list_sources(f"{bucket}/{pattern}")
    for failing in [index for index, method in enumerate(requests) if method == "GET"]:
        count = itertools.count()
        s3.interfere = lambda method, path, count=count, failing=failing: next(count) >= failing
        with pytest.raises(ConnectionError, match="could not be listed"):
            list_sources(f"{bucket}/{pattern}")


def test_a_mistyped_bucket_is_an_error_and_is_not_created(bucket):
    mistyped, message = f"{bucket}-x", f"There is no bucket {bucket}-x"
    for pattern in ("", "/inbox", "/inbox/*.csv", "/**/*.csv", "/a.csv"):
        for function in (list_sources, expand):
            with pytest.raises(InputError, match=message):
                function(mistyped + pattern)
    with pytest.raises(InputError, match=message), atomic_write(f"{mistyped}/out/a.csv") as file:
        file.write(b"x")
    with pytest.raises(InputError, match=message):
        Study(f"{mistyped}/study").add(long_table(0, 2), target="y")
    assert not S3FileSystem().exists(mistyped)


def test_credentials_in_a_studys_url_are_refused_and_not_repeated(bucket):
    done = distreg("status", bucket.replace("://", f"://{ACCESS_KEY}:{SECRET_KEY}@"))
    assert done.returncode == 2
    assert "AWS_SECRET_ACCESS_KEY" in done.stderr
    assert SECRET_KEY not in done.stderr
