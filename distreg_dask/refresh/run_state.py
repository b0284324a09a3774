"""What one run tells the next. A note that is lost or damaged only costs work done again."""

from distreg_dask.artifacts.keys import NOTES
from distreg_storage import DamagedError, Document, Store


def recall(store: Store, topic: str) -> Document:
    """The last note on a topic, or an empty one."""
    try:
        return store.read(f"{NOTES}/{topic}.json") or {}
    except DamagedError:
        return {}


def remember(store: Store, topic: str, note: Document) -> None:
    """Replace the note on a topic."""
    store.write(f"{NOTES}/{topic}.json", note)
