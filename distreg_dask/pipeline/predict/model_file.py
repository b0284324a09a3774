"""A model as one file: a small study in a zip archive, with the model and its bags' embeddings."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache, partial
from typing import IO, Any

from distreg_dask.artifacts import embeddings, models
from distreg_dask.artifacts.catalogs import Catalog
from distreg_dask.artifacts.embeddings import EmbeddingIndex
from distreg_dask.artifacts.keys import MODELS
from distreg_dask.artifacts.models import Model
from distreg_dask.errors import DistregError, InputError
from distreg_dask.output import PathOrUrl
from distreg_dask.pipeline.predict.predictor import support
from distreg_dask.pipeline.predict.validation import validate_model
from distreg_dask.pipeline.run import Run
from distreg_dask.readers.filesystems import filesystem_of
from distreg_storage import Document, FormatError, Ledger, MemoryStore, StorageError, Store
from distreg_storage.root import new_archive, open_archive


def write(run: Run, model: Model, catalog: Catalog, file: IO[bytes]) -> None:
    """Write a model, a block of its bags at a time."""
    index = support(run, model, catalog)
    with new_archive(file, "model") as archive:
        _copy(run.store, index, model, models.summary(run.store, model.number), archive)


def read(file: IO[bytes], name: PathOrUrl, into: Store | None = None) -> tuple[Store, Model]:
    """Read a model file into memory, checking all of it. It is data: nothing in it is run."""
    try:
        with open_archive(file, name, "model") as archive:
            model = models.load(archive)
            validate_model(archive, model)
            model.space.encoder.require_same_code()
            return detached(archive, model, into), model
    except FormatError as error:
        raise InputError(str(error)) from None
    except DistregError as error:
        raise InputError(f"{name}: {error}") from None
    except (
        StorageError,
        ValueError,
        TypeError,
        LookupError,
        AttributeError,
        ArithmeticError,
        MemoryError,
    ) as error:
        raise InputError(f"{name} is not a sound model file ({error}). Export it again.") from None


def is_model_file(location: PathOrUrl) -> bool:
    """Return whether a path or URL is a file, and so not a study."""
    filesystem, path = filesystem_of(os.fspath(location))
    return bool(filesystem.isfile(path))


@contextmanager
def open_model_file(path: PathOrUrl) -> Iterator[IO[bytes]]:
    """Open a model file at a path or URL."""
    if not is_model_file(path):
        raise InputError(
            f"There is no model file at {path}. Check the path, or write one with `distreg export`."
        )
    filesystem, inside = filesystem_of(os.fspath(path))
    with filesystem.open(inside, "rb") as file:
        yield file


class SharedModelStore(MemoryStore):
    """A model file's content in memory. It is pickled as its path, and a worker reads that once."""

    path: str
    fit: str

    def __reduce__(self) -> tuple[Any, ...]:
        return _load_once, (self.path, self.fit)

    def probe(self) -> Callable[[], bool]:
        """Return a function that says whether the process that calls it finds the same model."""
        return partial(_can_load, self.path, self.fit)


def load_shared(path: PathOrUrl) -> tuple[SharedModelStore, Model]:
    """Do as `read` does with the file at a path or URL, into a store that tasks can carry."""
    store, name = SharedModelStore(), os.fspath(path)
    with open_model_file(path) as file:
        _, model = read(file, path, store)
    store.path = name if "://" in name else os.path.abspath(os.path.expanduser(name))
    store.fit = models.summary(store, model.number)["fit"]
    return store, model


def release_shared() -> None:
    """Free the model file that this worker has read."""
    _load_once.cache_clear()


@lru_cache(maxsize=2)
def _load_once(path: str, fit: str) -> SharedModelStore:
    store, _ = load_shared(path)
    if store.fit != fit:
        raise InputError(f"A worker finds another model at {path}. Run the command again.")
    return store


def _can_load(path: str, fit: str) -> bool:
    try:
        _load_once(path, fit)
    except (InputError, OSError):
        return False
    return True


def detached(source: Store, model: Model, into: Store | None = None) -> Store:
    """Return a store in memory with all that a model needs, and nothing else."""
    index, store = EmbeddingIndex.of(source, model.space.folders), into or MemoryStore()
    if not index.holds(model.bag_keys).all():
        raise ValueError("it lacks the embeddings of some training bags")
    _copy(source, index, model, models.summary(source, model.number), store)
    return store


def _copy(
    source: Store, index: EmbeddingIndex, model: Model, summary: Document, target: Store
) -> None:
    for block in index.blocks(model.bag_keys):
        for view_name, embedded in block.read(source).items():
            embeddings.write_piece(target, model.space.folders[view_name], block.bag_keys, embedded)
    Ledger(target, MODELS).commit(model.number, {**summary, "fit": models.put(target, model)})
