"""Where workers regroup the input of a prediction, if its bags' rows are scattered."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from distreg_dask.output.folders import OutputFolder
from distreg_dask.pipeline.run import Run
from distreg_dask.runtime.executor import holds_everywhere
from distreg_storage import Store, ZarrStore

_TOKEN = "token.json"


@contextmanager
def scratch_store(run: Run, folder: OutputFolder | None) -> Iterator[Store | None]:
    """Yield a store that this process and every worker can write, or None if there is none.

    It is the study, or else lies in the output `folder` or in this machine's temporary folder.
    """
    if isinstance(run.store, ZarrStore) and not run.is_read_only:
        yield run.store
        return
    with tempfile.TemporaryDirectory(prefix="distreg-") as temporary:
        places = [f"{folder.staging.files.root}/{folder.staging.folder}"] if folder else []
        for store in map(ZarrStore.at, [*places, temporary]):
            store.write(_TOKEN, {})
            if holds_everywhere(run.executor, partial(_is_writable, store)):
                yield store
                return
        yield None


def _is_writable(store: ZarrStore) -> bool:
    try:
        return store.read(_TOKEN) is not None and store.write(_TOKEN, {})
    except OSError:
        return False
