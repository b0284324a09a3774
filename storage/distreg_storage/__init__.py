"""Storage for immutable Zarr objects and numbered JSON documents. It is not tied to regression."""

from distreg_storage.errors import DamagedError, FormatError, StorageError
from distreg_storage.keys import fingerprint
from distreg_storage.ledger import Ledger
from distreg_storage.store import Document, MemoryStore, Store
from distreg_storage.zarr_store import ZarrStore

__all__ = [
    "DamagedError",
    "Document",
    "FormatError",
    "Ledger",
    "MemoryStore",
    "StorageError",
    "Store",
    "ZarrStore",
    "fingerprint",
]
