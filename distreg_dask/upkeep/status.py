"""A summary of a study's data, models and disk use."""

from dataclasses import dataclass
from typing import Any

from distreg_dask.artifacts import catalogs, models, service
from distreg_dask.artifacts.keys import MODELS, VERSIONS
from distreg_storage import DamagedError, Document, Ledger, ZarrStore


@dataclass(frozen=True)
class Status:
    """A summary of a study.

    Attributes
    ----------
    n_bags, n_points, n_labelled : the counts in the newest version of the data
    roles : lines that say what each column is used for
    version : the number of the newest version of the data
    versions, models : a summary of each that is kept, oldest first
    in_service : the model that predicts: the pinned one, or else the last that was served
    pinned : the number of the pinned model, if there is one
    disk : the bytes in each folder that is not empty, and their ``total``
    held : the candidate that a breach keeps out of service, if there is one
    """

    n_bags: int
    n_points: int
    n_labelled: int
    roles: list[str]
    version: int
    versions: list[dict[str, Any]]
    models: list[dict[str, Any]]
    in_service: int | None
    pinned: int | None
    disk: dict[str, int]
    held: int | None = None


def status(store: ZarrStore, folders: tuple[str, ...]) -> Status:
    """Describe a study, and the disk that it uses under `folders`."""
    catalog = catalogs.load(store)
    disk = {folder: store.files.size(folder) for folder in folders if store.children(folder)}
    return Status(
        len(catalog),
        int(catalog.bags["size"].sum()),
        int(catalog.labelled.sum()),
        catalog.schema.describe() if catalog.schema else [],
        catalog.version,
        _summaries(Ledger(store, VERSIONS), "version", ("created", "n_bags", "n_points", "change")),
        _summaries(
            Ledger(store, MODELS),
            "model",
            ("created", "version", "n_bags", "settings", "held_out"),
        ),
        models.in_service(store) or None,
        models.pinned(store),
        {**disk, "total": sum(disk.values())},
        service.read(store).held,
    )


def _summaries(ledger: Ledger, noun: str, keys: tuple[str, ...]) -> list[Document]:
    entries: list[Document] = []
    for number in ledger.numbers():
        try:
            if (entry := ledger.read(number)) is not None:
                entries.append({noun: number, **{key: entry[key] for key in keys}})
        except DamagedError:
            entries.append({noun: number, "damaged": True})
    return entries
