"""Keeping one model in service, whatever is fitted later."""

from functools import partial

from distreg_dask.pipeline import model as models
from distreg_dask.pipeline.healing import healing
from distreg_dask.workspace import Workspace


def pin(workspace: Workspace, number: int | None) -> None:
    """Pin a model, which must be readable. None unpins."""
    workspace.require()
    with workspace.ingesting() as (run, _):
        if number is None:
            run.store.delete(models.PIN)
            return
        healing(run, partial(models.load, run.store, number))
        run.confirm()
        run.store.write(models.PIN, {"model": number})
