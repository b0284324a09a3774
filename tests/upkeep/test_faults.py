"""Kills, interruptions, a disk that takes no more, and other processes at work on the study."""

import json
import resource
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

from distreg_dask import Study
from distreg_dask.cli import execute
from distreg_dask.runtime.monitor import Monitor
from distreg_storage import lease
from tests.world import World, names

ROOT = Path(__file__).parents[2]
WRITER = """
import sys
from distreg_dask import Study

study, *files = sys.argv[1:]
print("ready", flush=True)
input()
for file in files:
    Study(study).add(file, weight="w", target="y", append=True)
    Study(study).gc()
"""


class Hook(Monitor):
    """Calls a function when a task of the given title has finished."""

    def __init__(self, title, action):
        self.title, self.action = title, action

    @contextmanager
    def progress(self, title, total):
        yield lambda done: self.action() if title == self.title else None


@contextmanager
def hooked(world, title, action):
    plain, world.study = world.study, Study(world.path, 0, progress=Hook(title, action))
    try:
        yield plain
    finally:
        world.study = plain


@contextmanager
def files_limited_to(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_kills_at_random_moments_lose_nothing(tmp_path):
    command = [sys.executable, ROOT / "benchmarks/faults.py", "--trials=10", "--json"]
    outcome = subprocess.run([*command, "--folder", tmp_path], capture_output=True, text=True)
    assert outcome.returncode == 0, outcome.stdout + outcome.stderr
    assert {row["command"]: row["kills"] for row in json.loads(outcome.stdout)} == dict.fromkeys(
        ("add", "fit", "gc", "run", "migration"), 2
    )


def test_three_writers_and_their_collections_lose_no_row(tmp_path):
    world, writers = World(tmp_path), []
    for writer in range(3):
        files = []
        for turn in range(3):
            rows = world.draw([f"own{writer}-{turn}", "shared"])
            labels = dict.fromkeys(rows, 1.0)
            files.append(world.file(f"{writer}-{turn}.parquet", rows, labels))
            world.gain(rows)
            world.labels |= labels
        command = [sys.executable, "-c", WRITER, world.path, *files]
        writers.append(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
    for writer in writers:
        writer.stdout.readline()
    for writer in writers:
        writer.stdin.write(b"\n")
        writer.stdin.flush()
    for writer in writers:
        with writer:
            assert writer.wait() == 0
    world.assert_stored()
    assert world.study.verify().ok


def test_a_writer_that_is_overtaken_keeps_both_changes(fitted):
    pending = [fitted.draw(["b000", "other"])]
    fitted.gain(pending[0])

    def overtake():
        while pending:
            other.add(fitted.frame(pending.pop()), append=True)

    with hooked(fitted, "Writing", overtake) as other:
        assert fitted.append(["b000", "b001"]).version == 4
    fitted.assert_stored()


def test_a_reader_sees_the_old_version_until_a_write_commits(fitted):
    before, seen = fitted.predictions(), []

    def read():
        seen.append(other.predict().set_index("bag")["y"])
        assert other.gc().busy

    with hooked(fitted, "Writing", read) as other:
        fitted.add(["b000", "late"], replace=True)
    assert [before.equals(predictions) for predictions in seen] == [True]
    assert len(fitted.predictions()) == 25


def test_a_fit_keeps_to_its_version_while_another_writes(fitted):
    fitted.add(["late"])
    expected, pending = fitted.solved(), names(0, 16)

    def remove():
        other.remove(pending)
        pending.clear()
        assert other.gc().busy

    with hooked(fitted, "Embedding", remove) as other:
        assert fitted.fit().n_bags == 25
    fitted.rows = {name: fitted.rows[name] for name in [*names(16, 24), "late"]}
    fitted.assert_predicts(expected)


@pytest.mark.parametrize(
    ("title", "embedded", "most_tiles"), [("Embedding", 0, 4), ("Tiling", 0, 3), ("Solving", 0, 0)]
)
def test_an_interrupted_fit_goes_on_from_where_it_was(fitted, title, embedded, most_tiles):
    fitted.add(names(24, 30))
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
    interrupting = hooked(fitted, title, lambda: signal.raise_signal(signal.SIGINT))
    with interrupting, pytest.raises(KeyboardInterrupt):
        fitted.fit()
    assert fitted.store.children("leases") == []
    assert fitted.study.status().in_service == 1
    bags, tiles = fitted.refit()
    assert bags == embedded
    assert tiles <= most_tiles


def test_ctrl_c_ends_a_command_without_a_traceback(fitted):
    command = [sys.executable, "-m", "distreg_dask", "fit", fitted.path]
    with lease.exclusive(fitted.store), subprocess.Popen(command, stderr=subprocess.PIPE) as fit:
        while len(fitted.store.children("leases")) < 2 and fit.poll() is None:
            time.sleep(0.05)
        fit.send_signal(signal.SIGINT)
        message = fit.communicate()[1].decode()
    assert (fit.returncode, message.count("\n")) == (130, 1)
    assert "run the command again" in message


@pytest.mark.parametrize("size", [100, 400, 1400])
def test_writes_that_fail_leave_a_sound_study(fitted, size, capsys):
    rows = fitted.draw(names(24, 30))
    labels = fitted.label(rows)
    add = ["add", str(fitted.path), str(fitted.file("new.parquet", rows, labels))]
    with files_limited_to(size):
        assert execute(add) == 1
    assert "run the command again" in capsys.readouterr().err
    fitted.assert_stored()
    assert execute(add) == 0
    fitted.rows |= rows
    fitted.labels |= labels

    for command in (fitted.fit, fitted.study.gc):
        with files_limited_to(size), pytest.raises(OSError, match="too large"):
            command()
        assert fitted.study.verify().ok
        assert not list(fitted.path.rglob("*.partial"))
    fitted.assert_stored()
    fitted.refit()
