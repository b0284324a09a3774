"""Count a scheduled study's requests at an S3 server: ``python -m benchmarks.s3_requests``.

The study, its inbox and its predictions are all on MinIO, whose program must be on the PATH. A
relay in front of the server counts each HTTP request. Every setting is left to the search. Each run
opens the study anew, as a new process does, and the prediction is repeated on one `Study`.
"""

import argparse
import re
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from distreg_dask import Study
from distreg_dask.config import Config
from tests.services import FIXED, counting_relay, long_table, minio_bucket, write_config

FILES, NEW_BAGS = 7, 10


def measure(
    folder: Path, bucket: str, requests: list[str], bags: int, nights: int, auto: bool
) -> Iterator[tuple[str, list[str]]]:
    """Yield each piece of work, with what it added to a server's log of `requests`."""
    unset = {"name": None, "n_directions": None, "n_quantiles": None}
    config = Config.load(
        write_config(
            folder,
            data={"study": f"{bucket}/study", "files": f"{bucket}/inbox/*.csv"},
            embedding=unset if auto else {},
            regression=dict.fromkeys(FIXED) if auto else {},
            predict={"output": f"{bucket}/predictions.csv"},
        )
    )

    def run() -> list[str]:
        requests.clear()
        assert not Study(config.study, 0).refresh(config).breaches
        return list(requests)

    def deliver(first: int, count: int) -> None:
        long_table(first, count).to_csv(f"{bucket}/inbox/{first}.csv", index=False)

    for index in range(FILES):
        deliver(index * (bags // FILES), bags // FILES)
    run()
    for night in range(nights):
        deliver(bags + night * NEW_BAGS, NEW_BAGS)
        yield "a run with one new file", run()
        yield "an idle run", run()

    study, bag = Study(config.study, 0), long_table(10**6, 1).drop(columns="y")
    for work in ("a first one-bag predict", "a repeated one-bag predict"):
        requests.clear()
        study.predict(bag)
        yield work, list(requests)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bags", type=int, default=700)
    parser.add_argument("--nights", type=int, default=8, help="how many files come, one a run")
    parser.add_argument("--fixed", action="store_true", help="one embedding, and no search")
    parser.add_argument("--list", action="store_true", help="list the requests, by key")
    asked = parser.parse_args()
    counted: dict[str, list[list[str]]] = {}
    with (
        tempfile.TemporaryDirectory() as folder,
        minio_bucket(Path(folder)) as bucket,
        counting_relay() as requests,
    ):
        for work, made in measure(
            Path(folder), bucket, requests, asked.bags, asked.nights, not asked.fixed
        ):
            counted.setdefault(work, []).append(made)
    print(f"Requests to MinIO for {asked.bags:,} bags, counted by a relay in front of it")
    for work, runs in counted.items():
        most = max(runs, key=len)
        print(f"| {work} | {len(most)} | the most of {', '.join(str(len(r)) for r in runs)} |")
        kinds = Counter(re.sub(r"[0-9a-f]{8,}", "*", line.replace(bucket[5:], "")) for line in most)
        for kind, count in sorted(kinds.items()) if asked.list else ():
            print(f"    {count:4} {kind}")


if __name__ == "__main__":
    main()
