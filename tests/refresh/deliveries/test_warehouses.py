"""A scheduled run follows what lakes and warehouses write."""

import deltalake
import pytest

from distreg_dask import DistregWarning
from tests.refresh.deliveries.inbox import ids


def test_a_mirror_follows_the_versions_of_a_delta_table(mirror):
    first, second, table = mirror.draw(ids(0, 10)), mirror.draw(ids(10, 12)), mirror.path("t")
    mirror.set("data", files=["inbox"])
    deltalake.write_deltalake(table, first)
    mirror.run()
    deltalake.write_deltalake(table, second, mode="append")
    deltalake.DeltaTable(table).delete("bag = 'b3'")
    result = mirror.run()
    assert (result.added, result.removed) == (2, 1)
    mirror.assert_holds(first[first["bag"] != "b3"], second)


def test_a_run_names_a_file_that_it_passes_over_or_that_lost_its_rows(inbox):
    inbox.set("data", files=["inbox"])
    inbox.put("a.csv", first := inbox.draw(ids(0, 3)))
    inbox.put("000001_0", inbox.draw(ids(3, 5)))
    with pytest.warns(DistregWarning, match="Passed over 1 file.*000001_0"):
        inbox.run()
    inbox.put("a.csv", first[:0])
    inbox.run()
    assert inbox.skipped == ["a.csv"]
    inbox.assert_holds(first)
