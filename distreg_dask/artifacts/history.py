"""The record of a study's scheduled runs, and of the decisions that people took on their breaches.

Each entry is one numbered document. A run creates its entry when it starts, which gives the run its
number, and replaces it when it ends. The entry of a run that was killed thus stays ``unfinished``.
"""

from __future__ import annotations

from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal

from distreg_dask.artifacts.catalogs import now
from distreg_dask.artifacts.keys import HISTORY, history_key
from distreg_storage import DamagedError, Store

# An idle run's entry is deleted once this many entries have followed it.
IDLE_ENTRIES_KEPT = 100
RECORDED_SCORES = ("rmse", "r2", "accuracy", "auc")


@dataclass(frozen=True)
class Entry:
    """What one run or one decision did.

    Attributes
    ----------
    run : the entry's number
    time : when it began, in UTC
    command : ``run``, ``accept`` or ``reject``
    outcome : ``ok``, ``breach``, ``failed`` or ``unfinished``
    idle : whether the run changed nothing, and found just what the run before it had found
    version, n_bags : of the data afterwards
    changes : how many bags were ``added``, ``replaced``, ``relabelled`` and ``removed``
    files, n_files : the first of the files that came in or were withdrawn, and their number
    n_skipped_files : how many of the files that were present could not be used
    review : the figures of the model in service on the bags that were new to it
    candidate : the figures of the new model against the one in service
    breaches : those that the run found, or that the decision settled
    fitted : the model that the run made
    model : the model in service afterwards
    output : the predictions that the run wrote, or else the vectors
    error : why the run failed
    """

    run: int = 0
    time: str = field(default_factory=now)
    command: Literal["run", "accept", "reject"] = "run"
    outcome: Literal["ok", "breach", "failed", "unfinished"] = "unfinished"
    idle: bool = False
    version: int | None = None
    n_bags: int | None = None
    changes: dict[str, int] = field(default_factory=dict)
    files: list[str] = field(default_factory=list)
    n_files: int = 0
    n_skipped_files: int = 0
    review: dict[str, Any] | None = None
    candidate: dict[str, Any] | None = None
    breaches: list[str] = field(default_factory=list)
    fitted: int | None = None
    model: int | None = None
    output: str | None = None
    error: str | None = None


@dataclass(frozen=True)
class History:
    """A study's record.

    Attributes
    ----------
    runs : an `Entry` for each run and each decision, oldest first
    """

    runs: list[Entry]


def append(store: Store, entry: Entry) -> Entry:
    """Store an entry under the next number, and return it with that number."""
    entry = replace(entry, run=max(_numbers(store), default=0) + 1)
    while not store.write(history_key(entry.run), asdict(entry), exclusive=True):
        entry = replace(entry, run=entry.run + 1)
    if (old := _read(store, entry.run - IDLE_ENTRIES_KEPT)) is not None and old.idle:
        store.delete(history_key(old.run))
    return entry


def rewrite(store: Store, entry: Entry) -> None:
    """Replace the entry of a run that is under way or has just ended."""
    before = _read(store, entry.run - 1)
    idle = before is not None and _repeats(entry, before)
    store.write(history_key(entry.run), asdict(replace(entry, idle=idle)))


def read(store: Store, last: int | None = None) -> History:
    """Return the entries that can be read, or the `last` of them."""
    entries = (_read(store, number) for number in _numbers(store)[-last if last else 0 :])
    return History([entry for entry in entries if entry is not None])


def _repeats(entry: Entry, before: Entry) -> bool:
    findings = ("command", "outcome", "n_bags", "model", "n_skipped_files", "breaches", "error")
    return not (entry.n_files or entry.fitted or entry.output) and all(
        getattr(entry, name) == getattr(before, name) for name in findings
    )


def _read(store: Store, number: int) -> Entry | None:
    with suppress(DamagedError):
        if number > 0 and (document := store.read(history_key(number))) is not None:
            return Entry(**document)
    return None


def _numbers(store: Store) -> list[int]:
    names = (key.rpartition("/")[2].removesuffix(".json") for key in store.children(HISTORY))
    return [int(name) for name in names if name.isdecimal()]
