"""What a kill would leave in a folder, at each step of writing it."""

import os
import shutil
import threading
from contextlib import contextmanager

import pytest


@contextmanager
def snapshots(folder, into):
    """Yield a list that gains a copy of a folder after each file in it is renamed or deleted."""
    copies, lock = [], threading.RLock()

    def watched(change):
        def wrapper(path, *arguments, **options):
            with lock:
                change(path, *arguments, **options)
                if str(path).startswith(f"{folder}/"):
                    copies.append(shutil.copytree(folder, into / f"{len(copies)}{folder.suffix}"))

        return wrapper

    with pytest.MonkeyPatch.context() as patch:
        for name in ("replace", "unlink"):
            patch.setattr(os, name, watched(getattr(os, name)))
        yield copies
