from concurrent.futures import ThreadPoolExecutor

import pytest

from distreg_storage import DamagedError, Ledger, ZarrStore


@pytest.fixture
def ledger(tmp_path):
    return Ledger(ZarrStore.at(tmp_path), "log")


def test_one_writer_wins_each_number(ledger):
    with ThreadPoolExecutor(8) as pool:
        won = list(pool.map(lambda writer: ledger.commit(1, {"by": writer}), range(8)))
        numbers = list(pool.map(lambda writer: ledger.append({"by": writer}), range(16)))
    assert (won.count(True), ledger.read(1)) == (1, {"by": won.index(True)})
    assert sorted(numbers) == list(range(2, 18))
    assert [ledger.read(number)["by"] for number in numbers] == list(range(16))


def test_no_number_is_used_twice(ledger):
    for _ in range(3):
        ledger.append({})
    ledger.retire(2)
    ledger.retire(3)
    assert (ledger.numbers(), ledger.head(), ledger.read(3)) == ([1], 1, None)
    assert not ledger.commit(2, {})
    assert not ledger.commit(3, {})
    assert ledger.append({}) == 4


def test_either_file_of_an_entry_restores_the_other(ledger, tmp_path):
    ledger.append({"n": 1})
    files = sorted(tmp_path.glob("log/*"))
    for file in files:
        file.write_text("{}")
        assert (ledger.read(1), len(ledger.find_damage(1))) == ({"n": 1}, 1)
        assert ledger.repair(1)
        file.unlink()
        assert (ledger.head(), ledger.read(1), ledger.commit(1, {})) == (1, {"n": 1}, False)
        assert ledger.repair(1)
        assert not ledger.repair(1)
    for file in files:
        file.write_text("{}")
    with pytest.raises(DamagedError):
        ledger.read(1)
