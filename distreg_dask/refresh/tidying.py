"""Keeping a study's disk use bounded while nobody watches."""

from distreg_dask.artifacts.keys import MODELS, SERVICE, VERSIONS
from distreg_dask.artifacts.models import pinned
from distreg_dask.config import Config
from distreg_dask.refresh.run_state import read_note, write_note
from distreg_dask.upkeep import collect
from distreg_dask.workspace import Workspace, translate_storage_errors
from distreg_storage import Document, Ledger, Store


def tidy(workspace: Workspace, config: Config) -> None:
    """Collect garbage, unless the study is just as the last collection left it."""
    store = workspace.store

    def note(collected: Store) -> None:
        write_note(collected, "gc", _state(collected, config))

    def work() -> None:
        state = _state(store, config)
        if read_note(store, "gc") == state:
            return
        if busy := collect(workspace, state["keep"], False, config.data.keep_removed, note).busy:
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
