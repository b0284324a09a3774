"""Which model is in service, and which breaches keep newer data or models out of service.

Making a model does not serve it. The newest entry of the ``service`` ledger is the whole state, and
each change commits the next entry, so that two writers never undo one another's decisions.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from functools import partial

from distreg_dask.artifacts.keys import MODELS, SERVICE
from distreg_storage import DamagedError, Document, Ledger, Store


@dataclass(frozen=True)
class Breach:
    """A limit that some changes to the data have passed, or that the model fitted to them has.

    Attributes
    ----------
    sentence : what was measured, as the run reported it
    version : the newest version of the data that it covers
    deliveries : the ``number`` and the ``version`` of each delivery that it blames
    by_hand : whether it also blames changes that came in no delivery
    candidate : the number of the model that it holds back, if it is about a model
    """

    sentence: str
    version: int
    deliveries: list[dict[str, int]] = field(default_factory=list)
    by_hand: bool = False
    candidate: int | None = None


@dataclass(frozen=True)
class Service:
    """One entry of the ``service`` ledger: the models that were served, and the open breaches.

    Attributes
    ----------
    served : the kept models that have entered service, in the order in which they did
    version : the newest version of the data to which the last of them was found to be up to date
    accepted : the version up to which the data has passed the checks, or a person has accepted it
    rejected : the newest model that a person has rejected, or 0
    breaches : those that the last run found in the data and its candidate
    held_files : the reason for each file that the last run did not take in
    skipped : fingerprints of the unusable files, if they were too many for the last run
    excused : fingerprints of the unusable files that a person has chosen to do without
    """

    served: list[int] = field(default_factory=list)
    version: int = 0
    accepted: int = 0
    rejected: int = 0
    breaches: list[Breach] = field(default_factory=list)
    held_files: list[str] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    excused: list[str] = field(default_factory=list)

    @property
    def model(self) -> int:
        """The model that is in service unless another is pinned, or 0."""
        return self.served[-1] if self.served else 0

    @property
    def held(self) -> int | None:
        """The candidate that a breach keeps out of service, if there is one."""
        return next((breach.candidate for breach in self.breaches if breach.candidate), None)

    def serving(self, model: int, version: int) -> Service:
        """Return the state with a model of some data in service, unless newer data is served."""
        if version < self.version:
            return self
        return replace(
            self,
            served=[*(number for number in self.served if number != model), model],
            version=version,
            accepted=max(self.accepted, version),
            breaches=[],
        )


def read(store: Store) -> Service:
    """Return the state. In a store that has no ledger, each model was served when it was made."""
    return _newest(store)[1]


def is_served(store: Store, model: int, version: int) -> bool:
    """Return whether a model is known to have been served last, for this version of the data."""
    with suppress(DamagedError):
        state = read(store)
        return (state.model, state.version) == (model, version)
    return False


def update(store: Store, change: Callable[[Service], Service]) -> Service:
    """Commit a change to the newest state, unless it changes nothing, and return the result."""
    while True:
        number, state = _newest(store)
        changed = change(state)
        if changed == state or Ledger(store, SERVICE).commit(number + 1, asdict(changed)):
            return changed


def carry_over(store: Store, old: int, new: int) -> None:
    """Record that what holds for the `old` version holds for a `new` one with the same data.

    Otherwise the next scheduled run, though idle, would have this to commit and to collect.
    """

    def carried(state: Service) -> Service:
        version, accepted = (new if v == old else v for v in (state.version, state.accepted))
        return replace(state, version=version, accepted=accepted)

    with suppress(DamagedError):
        if _newest(store)[0]:
            update(store, carried)


def open_ledger(store: Store) -> None:
    """Make sure that there is a readable entry. Without one, every new model counts as served."""
    try:
        number, state = _newest(store)
    except DamagedError:
        Ledger(store, SERVICE).append(asdict(Service()))
    else:
        if not number:
            Ledger(store, SERVICE).commit(1, asdict(state))


def _newest(store: Store) -> tuple[int, Service]:
    return store.recall("the state of service", partial(_read_newest, store))


def _read_newest(store: Store) -> tuple[int, Service]:
    # The models are listed after the entries, so that they include any model that an entry names.
    ledger, models = Ledger(store, SERVICE), Ledger(store, MODELS)
    number = max(ledger.numbers(fresh=True), default=0)
    kept = models.numbers(fresh=True)
    if not number:
        # Another writer may have just opened the ledger and added a candidate, which `kept` would
        # then hold, so the ledger is checked again.
        return _read_newest(store) if ledger.numbers(fresh=True) else (0, _implied(models, kept))
    entry = ledger.read(number)
    if entry is None:
        raise DamagedError(ledger.key(number), "it is missing")
    return number, _restore(entry, kept)


def _implied(models: Ledger, kept: list[int]) -> Service:
    version = 0
    with suppress(DamagedError):
        version = (models.read(kept[-1]) or {}).get("version", 0) if kept else 0
    return Service(kept, version, version)


def _restore(entry: Document, kept: list[int]) -> Service:
    """Rebuild an entry without its deleted models, so that the last remaining one is served."""
    breaches = [Breach(**breach) for breach in entry["breaches"]]
    return replace(
        Service(**entry),
        served=[number for number in entry["served"] if number in kept],
        breaches=[breach for breach in breaches if breach.candidate in (None, *kept)],
    )
