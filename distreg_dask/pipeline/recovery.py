"""Recovery from damaged derived data, which is deleted so that it is computed again."""

from collections.abc import Callable
from typing import TypeVar

from distreg_dask.artifacts.keys import (
    DERIVED,
    FITS,
    MODELS,
)
from distreg_dask.errors import RunError
from distreg_dask.pipeline.run import Run
from distreg_storage import DamagedError, Store

Result = TypeVar("Result")


def with_recovery(run: Run, work: Callable[[], Result]) -> Result:
    """Run checkpointed work, and run it again each time that it meets new damage."""
    seen: set[str] = set()
    while True:
        try:
            return work()
        except DamagedError as error:
            folder = error.key.partition("/")[0]
            if folder in (MODELS, FITS):
                raise RunError(
                    f"The model cannot be read ({error}). Run `distreg fit` again."
                ) from None
            if folder not in DERIVED or error.key in seen:
                raise
            seen.add(error.key)
            run.warn(f"{error}. It is being computed again.")
            # Its neighbours are checked too, since each restart costs a listing of every stage.
            for key in run.store.children(error.key.rpartition("/")[0]):
                if key == error.key or find_damage(run.store, key):
                    run.store.delete(key)


def find_damage(store: Store, key: str, required: bool = False) -> DamagedError | None:
    """Read all of an object or document. An unfinished one is damaged only if `required`."""
    try:
        if key.endswith(".json"):
            store.read(key)
        elif required or store.attributes(key) is not None:
            store.check(key)
    except DamagedError as error:
        return error
    return None
