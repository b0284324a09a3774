"""A model as one file: a small study in a zip archive, with the model and its bags' embeddings."""

import os
from typing import IO

from distreg_dask.artifacts import embeddings, models
from distreg_dask.artifacts.catalogs import Catalog
from distreg_dask.artifacts.embeddings import EmbeddingIndex
from distreg_dask.artifacts.keys import MODELS
from distreg_dask.artifacts.models import Model
from distreg_dask.errors import DistregError, InputError
from distreg_dask.pipeline.predict.predictor import support
from distreg_dask.pipeline.predict.validation import validate_model
from distreg_dask.pipeline.run import Run
from distreg_storage import Document, FormatError, Ledger, MemoryStore, StorageError, Store
from distreg_storage.root import new_archive, open_archive


def write(run: Run, model: Model, catalog: Catalog, file: IO[bytes]) -> None:
    """Write a model, a block of its bags at a time."""
    index = support(run, model, catalog)
    with new_archive(file, "model") as archive:
        _copy(run.store, index, model, models.summary(run.store, model.number), archive)


def read(file: IO[bytes], name: str | os.PathLike[str]) -> tuple[Store, Model]:
    """Read a model file into memory, checking all of it. It is data: nothing in it is run."""
    try:
        with open_archive(file, name, "model") as archive:
            model = models.load(archive)
            validate_model(archive, model)
            model.space.encoder.require_same_code()
            return detached(archive, model), model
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


def detached(source: Store, model: Model) -> Store:
    """Return a store in memory with all that a model needs, and nothing else."""
    index, store = EmbeddingIndex.of(source, model.space.folders), MemoryStore()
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
