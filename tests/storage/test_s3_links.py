"""A study on S3 that is linked to a store on S3, and whose tasks run on another process."""

import numpy as np
import pytest
from s3fs import S3FileSystem

from distreg_dask import RunError, Study
from tests.services import ACCESS_KEY, FIXED, SECRET_KEY, OutsideCluster
from tests.zarr_layouts import LAYOUTS, assert_holds, make_bags


def test_a_store_on_s3_is_linked_refreshed_and_only_read(tmp_path, s3, bucket):
    filesystem, local, source = S3FileSystem(), tmp_path / "bags.zarr", f"{bucket}/bags.zarr"

    def upload(bags):
        """Write every file again, as a copy does. Those with the same bytes keep their ETags."""
        LAYOUTS["sharded"](local, bags)
        files = (path for path in local.rglob("*") if path.is_file())
        filesystem.pipe({f"{source}/{p.relative_to(local)}": p.read_bytes() for p in files})
        requests.clear()

    requests = []
    s3.interfere = lambda method, path: "/bags.zarr" in path and requests.append((method, path))
    with OutsideCluster(tmp_path) as cluster:
        cluster.add_worker()
        with Study(f"{bucket}/study", scheduler=cluster.address) as study:
            upload(make_bags(5))
            assert study.add(source, link=True, target="y").added == 5

            upload(bags := make_bags(6))
            assert study.add(source, link=True).added == 1
            assert not [path for _, path in requests if path.endswith("points/c/0/0")]
            study.fit("sliced", n_directions=2, n_quantiles=4, **FIXED)
            assert np.isfinite(study.predict()["y"]).all()
            study.gc()
            assert {method for method, _ in requests} <= {"GET", "HEAD"}
            assert {method for method, path in requests if "/offsets/c/" in path} == {"GET"}
            assert_holds(f"{bucket}/study", bags)

            filesystem.rm(f"{source}/points/c/0/0")
            with pytest.raises(RunError, match=r"1 bag \('b00'\) changed or vanished.*s3://"):
                study.predict()
    stored = b"".join(s3.contents(bucket))
    assert ACCESS_KEY.encode() not in stored
    assert SECRET_KEY.encode() not in stored
