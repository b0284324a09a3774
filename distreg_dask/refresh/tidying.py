"""Keeping a study's disk use bounded while nobody watches."""

from contextlib import suppress

from distreg_dask.artifacts import catalogs
from distreg_dask.artifacts.keys import MODELS, SERVICE, VERSIONS
from distreg_dask.artifacts.models import pinned
from distreg_dask.config import Config
from distreg_dask.refresh.run_state import read_note, write_note
from distreg_dask.upkeep import collect
from distreg_dask.workspace import Workspace, translate_storage_errors
from distreg_storage import DamagedError, Document, Ledger, Store


def tidy(workspace: Workspace, config: Config) -> None:
    """Collect garbage, unless the study is as the last collection left it and nothing is due."""
    store, grace = workspace.store, config.data.keep_removed

    def note(collected: Store) -> None:
        since = None
        with suppress(DamagedError):  # A damaged version stays only if its deletion is refused.
            waiting = catalogs.unerased(collected, Ledger(collected, VERSIONS).numbers())
            since = min(waiting.values(), default=None)
        write_note(collected, "gc", _state(collected, config) | {"removed_since": since})

    def work() -> None:
        state, last = _state(store, config), dict(read_note(store, "gc"))
        since = last.pop("removed_since", None)
        if last == state and not (since and catalogs.has_passed(since, grace)):
            return
        if busy := collect(workspace, state["keep"], False, grace, note).busy:
            workspace.monitor.note(f"Nothing is freed this time: {busy}.")

    with translate_storage_errors():
        workspace.monitor.stage("gc", work)


def _state(store: Store, config: Config) -> Document:
    numbers, pin = Ledger(store, MODELS).numbers(), pinned(store)
    keep, wanted = config.data.keep_models, config.predict.model
    if wanted is not None and wanted != pin:  # The next run predicts with it too.
        keep = max(keep, sum(number >= wanted for number in numbers))
    heads = {"version": Ledger(store, VERSIONS).head(), "service": Ledger(store, SERVICE).head()}
    return {**heads, "models": numbers, "pin": pin, "keep": keep}
