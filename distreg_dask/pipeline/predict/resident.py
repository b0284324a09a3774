"""A model that stays in memory between small predictions, when its study is in an object store.

Loading a model there takes a lease and some twenty requests. Learning that it is still the one to
use takes three and no lease, since nothing else is read.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence, Sized
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import Any

from distreg_dask.artifacts import models, service
from distreg_dask.artifacts.catalogs import Catalog
from distreg_dask.artifacts.keys import MODELS, SERVICE
from distreg_dask.core.bags import BagArray
from distreg_dask.pipeline.predict import model_file
from distreg_dask.pipeline.predict.predictor import Predictor, support
from distreg_dask.pipeline.recovery import with_recovery
from distreg_dask.pipeline.run import Run
from distreg_dask.readers import Source
from distreg_dask.runtime.executor import Executor
from distreg_dask.runtime.monitor import Monitor
from distreg_storage import DamagedError, Store, ZarrStore
from distreg_storage.remote import RemoteFiles, concurrently

# The most that a resident model's embeddings may take in the store.
RESIDENT_BYTES = 256 << 20
# Larger input is worth a cluster, and the requests are few beside its work.
_SMALL_BYTES, _SMALL_ROWS = 4 << 20, 100_000


@dataclass(frozen=True)
class _Copy:
    """The model with a `number`, in a `store` in memory, or None for one that is too large."""

    stamp: object
    number: int
    store: Store | None
    executor: Executor
    monitor: Monitor


class ResidentModel:
    """Keeps a copy of the last model that was used, for as long as the study would give the same.

    `open_study` yields a run in this process, with a lease on the `store`.
    """

    def __init__(
        self, store: ZarrStore, open_study: Callable[[], AbstractContextManager[Run]]
    ) -> None:
        self._store, self._open_study = store, open_study
        self._copy: _Copy | None = None

    def predictor(self, sources: Sequence[Source], number: int | None) -> Predictor | None:
        """Return a predictor that needs no study, or None if the study itself must be used."""
        files = self._store.files
        if not (isinstance(files, RemoteFiles) and sources and _are_small(sources)):
            return None
        # The ETags tell one study's entries from those of another, or of a backup, in its place.
        requests: list[Callable[[], Any]] = [
            partial(models.pinned, self._store),
            *(partial(files.stamps, folder) for folder in (MODELS, SERVICE)),
        ]
        try:
            pin, *ledgers = concurrently(operator.call, requests)
        except DamagedError:
            return None
        number = pin if number is None else number
        copy, stamp = self._copy, (number, ledgers)
        if copy is None or copy.stamp != stamp:
            self._copy = None
            with self._open_study() as run:
                copy = self._copy = with_recovery(run, partial(self._load, run, number, stamp))
        if copy.store is None:
            return None
        model = models.load(copy.store, copy.number)
        return Predictor(Run(copy.store, copy.executor, copy.monitor), model, Catalog())

    def _load(self, run: Run, number: int | None, stamp: object) -> _Copy:
        # The pin is not read again, since it may be set and cleared without changing the stamp.
        model = models.load(run.store, service.read(run.store).model if number is None else number)
        if sum(map(self._store.files.size, model.space.folders.values())) > RESIDENT_BYTES:
            return _Copy(stamp, model.number, None, run.executor, run.monitor)
        support(run, model, Catalog())
        store = model_file.detached(run.store, model)
        return _Copy(stamp, model.number, store, run.executor, run.monitor)


def _are_small(sources: Sequence[Source]) -> bool:
    """Return whether some sources are small. A file of unknown size is not."""
    in_memory = [source.content for source in sources if source.layout == "memory"]
    sizes = [source.size or math.inf for source in sources if source.layout != "memory"]
    return sum(sizes) <= _SMALL_BYTES and sum(map(_count_rows, in_memory)) <= _SMALL_ROWS


def _count_rows(content: object) -> float:
    """Count the points of bags, a frame or a dict of columns. Any other content counts as large."""
    if isinstance(content, dict):
        content = next(iter(content.values()), ())
    points = content.points if isinstance(content, BagArray) else content
    return len(points) if isinstance(points, Sized) else math.inf
