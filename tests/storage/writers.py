"""The work of each process in a race of writers."""

from distreg_dask import Study
from distreg_storage import Ledger, ZarrStore
from distreg_storage.remote import RemoteFiles
from tests.services import long_table

WRITERS, ROUNDS, NUMBERS = 3, 2, range(1, 21)


def race(url, writer, together):
    """Return the numbers of a ledger that it won, its versions of a study, and its lost commits."""
    try:
        return _race_for_numbers(f"{url}-ledger", writer, together), *_add(url, writer, together)
    except BaseException:
        together.abort()  # The others must not wait for this one.
        raise


def _race_for_numbers(url, writer, together):
    ledger, won = Ledger(ZarrStore.at(url), "log"), []
    for number in NUMBERS:
        together.wait()
        if ledger.store.write(ledger.key(number), {"writer": writer}, exclusive=True):
            won.append(number)
    return won


def _add(url, writer, together):
    write, versions, outcomes = RemoteFiles.write, [], []

    def colliding_write(files, path, *arguments, **options):
        """Hold the first commit of each round until all the writers have come that far."""
        is_commit = path.startswith("versions/") and path[-8:-5].isdecimal()
        if is_commit and outcomes[-1:] != [False]:
            together.wait()
        written = write(files, path, *arguments, **options)
        outcomes.extend([written] * is_commit)
        return written

    RemoteFiles.write = colliding_write
    for index in range(ROUNDS):
        together.wait()
        table = long_table(2 * (ROUNDS * writer + index), 2)
        versions.append(Study(url, 0).add(table, target="y").version)
    return versions, outcomes.count(False)
