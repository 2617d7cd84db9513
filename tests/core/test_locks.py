"""The lock on a folder, between real processes."""

import errno
import fcntl
import json
import signal
import subprocess
import sys
import threading
import time

import pytest

from ssl3d.core import locks
from ssl3d.core.errors import Busy
from ssl3d.core.files import atomically
from ssl3d.core.heartbeat import heartbeat
from ssl3d.core.locks import locked, writer_of

HOLDER = """
import sys
from pathlib import Path
from ssl3d.core.files import atomically
from ssl3d.core.heartbeat import heartbeat
from ssl3d.core.locks import locked
folder = Path(sys.argv[1])
heartbeat.announce(attempt=sys.argv[2] or None)
with locked(folder), atomically(folder / "model") as model:
    print("locked", flush=True)
    input()
    with atomically(model / "weights") as weights:
        weights.write_text("theirs")
"""
COUNTER = """
import sys
from pathlib import Path
from ssl3d.core.locks import locked
file = Path(sys.argv[1], "count")
for _ in range(40):
    with locked(file.parent):
        file.write_text(str(int(file.read_text()) + 1))
"""


@pytest.fixture
def holder(tmp_path):
    """Start a process that takes the lock, and is halfway through a write when it gets a line."""
    started = []

    def start(attempt=""):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        started.append(
            subprocess.Popen([sys.executable, "-c", HOLDER, tmp_path, attempt], text=True, **pipes)
        )
        assert started[-1].stdout.readline() == "locked\n"
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.wait()


def rewrite_beat(folder, **changes):
    (path,) = folder.glob(".writer/*/writer.beat")
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def assert_shut_out(process, folder):
    process.send_signal(signal.SIGCONT)
    assert "Another process has taken over" in process.communicate("\n")[1]
    assert not (folder / "model").exists()


def test_processes_take_turns_and_leave_nothing(tmp_path):
    (tmp_path / "count").write_text("0")
    for process in [subprocess.Popen([sys.executable, "-c", COUNTER, tmp_path]) for _ in range(4)]:
        assert process.wait() == 0
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("count", "160")]


def test_a_living_writer_keeps_its_lock_and_a_killed_one_loses_it(tmp_path, holder):
    process = holder()
    assert writer_of(tmp_path).pid == process.pid
    with pytest.raises(Busy, match=f"process {process.pid}"), locked(tmp_path, wait=False):
        pass
    process.communicate("\n")
    assert (tmp_path / "model" / "weights").read_text() == "theirs"

    process = holder()
    process.kill()
    process.wait()
    assert writer_of(tmp_path) is None
    with locked(tmp_path, wait=False):
        pass
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


def test_a_frozen_writer_on_another_host_is_outlasted_and_can_store_nothing_more(
    tmp_path, holder, monkeypatch
):
    monkeypatch.setattr(locks, "BEAT_SECONDS", 0.1)
    process = holder()
    process.send_signal(signal.SIGSTOP)
    rewrite_beat(tmp_path, pid_space="elsewhere", time=time.time() - 100)
    with locked(tmp_path, wait=False):
        assert_shut_out(process, tmp_path)
        with atomically(tmp_path / "ours") as file:
            file.write_text("")
    assert [path.name for path in tmp_path.iterdir()] == ["ours"]


@pytest.mark.parametrize(("theirs", "takes_over"), [("job/1", True), ("job/3", False), ("", False)])
def test_only_a_later_attempt_of_a_job_takes_over_from_a_living_writer(
    tmp_path, holder, monkeypatch, theirs, takes_over
):
    monkeypatch.setattr(locks, "_COURTESY_SECONDS", 0)
    monkeypatch.setitem(heartbeat.facts, "attempt", "job/2")
    process = holder(theirs)
    if takes_over:
        with locked(tmp_path, wait=False):
            assert_shut_out(process, tmp_path)
    else:
        with pytest.raises(Busy), locked(tmp_path, wait=False):
            pass


def test_a_later_job_waits_its_turn_at_a_cache(tmp_path, holder, monkeypatch):
    monkeypatch.setitem(heartbeat.facts, "attempt", "job/2")
    threading.Timer(0.5, holder("job/1").communicate, ["\n"]).start()
    with locked(tmp_path):
        assert (tmp_path / "model" / "weights").read_text() == "theirs"


def test_a_workspace_needs_no_flock(cli, monkeypatch):
    from tiny import RUN

    def missing(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", missing)
    monkeypatch.setattr(fcntl, "lockf", missing)
    run = cli("pretrain", "encoder=pointnet-plain", "pretext=simsiam", *RUN, "train.steps=2")
    cli("evaluate", run["id"], "task=probe", "dataset=simpleshape-100")
    assert [row["state"] for row in cli("status")["runs"]] == ["done"]
