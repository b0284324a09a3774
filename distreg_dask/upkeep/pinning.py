"""Keeping one model in service, whatever is fitted later."""

from functools import partial

from distreg_dask.artifacts import models
from distreg_dask.artifacts.keys import PIN
from distreg_dask.pipeline.recovery import with_recovery
from distreg_dask.workspace import Workspace


def pin(workspace: Workspace, number: int | None) -> None:
    """Pin the model with this number, which must be readable, or unpin if it is None."""
    workspace.require_study()
    with workspace.open_for_ingest() as (run, _):
        if number is None:
            run.store.delete(PIN)
            return
        with_recovery(run, partial(models.load, run.store, number))
        run.confirm()
        run.store.write(PIN, {"model": number})
