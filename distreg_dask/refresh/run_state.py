"""What one run tells the next. A note that is lost or damaged only costs work done again."""

from distreg_dask.artifacts.keys import note_key
from distreg_storage import DamagedError, Document, Store


def read_note(store: Store, topic: str) -> Document:
    """Return the last note on a topic, or an empty one."""
    try:
        return store.read(note_key(topic)) or {}
    except DamagedError:
        return {}


def write_note(store: Store, topic: str, note: Document) -> None:
    """Replace the note on a topic."""
    store.write(note_key(topic), note)
