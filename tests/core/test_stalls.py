"""What counts as progress, and whom a stall is blamed on."""

import os
import subprocess
import sys
from dataclasses import replace

import pytest

from ssl3d.core.heartbeat import Beat
from ssl3d.core.stalls import StallWatch, find_stall
from ssl3d.grid.jobs.submissions import Submission

BEAT = Beat(time=0, host="a", pid=1, pid_space="", limit=180, ranks=2)
# The work lasts for a number of beats, not of seconds, so a busy machine changes nothing.
PROGRAM = """
import hashlib, subprocess, sys, time
from pathlib import Path
from ssl3d.core.heartbeat import heartbeat
idles = []
heartbeat.on_beat = lambda: idles.append(heartbeat.beat().idle)
def repeat(work):
    heartbeat.publish(Path(sys.argv[1]))
    while len(idles) < 5:
        work()
def spin():
    hashlib.sha256(bytes(10**6))
def sleep():
    time.sleep(0.2)
{}
print(min(idles[2:]))
"""
CHILD = "child = subprocess.Popen([sys.executable, '-c', 'while True: pass']); repeat(sleep); child.kill()"


@pytest.mark.parametrize(
    ("work", "is_progress"),
    [
        ("repeat(spin)", True),
        (CHILD, True),
        ("repeat(lambda: (time.sleep(0.05), heartbeat.step()))", True),
        ("repeat(sleep)", False),
        ("heartbeat.has_gpu = True; repeat(spin)", True),
        ("heartbeat.has_gpu = True; heartbeat._computing = 30; repeat(spin)", False),
        ("heartbeat.step(); repeat(spin)", False),
        ("with heartbeat.waiting(): repeat(spin)", False),
    ],
)
def test_progress_is_a_step_or_else_any_computing(tmp_path, work, is_progress):
    line = [sys.executable, "-c", PROGRAM.format(work), tmp_path / "beat"]
    least_idle = float(subprocess.check_output(line, env=os.environ | {"SSL3D_STALL_SECONDS": "3"}))
    assert (least_idle == 0) == is_progress


@pytest.mark.parametrize(
    ("first", "second", "silence", "cause", "is_hopeless"),
    [
        ({"idle": 500, "waiting": True}, {}, 0, None, None),  # Rank 1 is compiling.
        ({"idle": 500, "limit": 6000}, {"idle": 500}, 0, None, None),  # Their steps take ten minutes.
        ({}, {}, 70, "No sign of life for 70 s from rank 1 on b.", False),
        ({"idle": 200, "waiting": True}, {"idle": 190}, 0, "No progress for 190 s by rank 1 on b.", True),
        (
            {"idle": 90, "waiting": True},
            {"idle": 90, "waiting": True},
            0,
            "rank 1 on b wait for each other",
            False,
        ),
    ],
)
def test_a_stall_names_who_holds_the_others_up(first, second, silence, cause, is_hopeless):
    stall = find_stall(
        {0: replace(BEAT, **first), 1: replace(BEAT, rank=1, host="b", **second)}, {0: 0, 1: silence}
    )
    assert (cause in stall.cause and stall.is_hopeless == is_hopeless) if cause else stall is None


def test_ranks_that_never_start_are_a_stall(tmp_path):
    watch = StallWatch(tmp_path / "absent", ranks=6)
    assert watch.look(5) is None
    assert watch.look(175) == (
        "No sign of life for 180 s from rank 0, rank 1, rank 2, rank 3 and 2 more.",
        True,
    )


def test_a_lone_rank_waits_for_nobody():
    assert find_stall({0: replace(BEAT, ranks=1, idle=90, waiting=True)}, {0: 0}).cause.endswith(
        "by rank 0 on a."
    )


def test_stalls_that_are_hours_apart_never_add_up(tmp_path):
    submission = Submission(tmp_path)
    assert all(submission.note_stall(0, "Hiccup.", watched=3 * 3600) for _ in range(5))
    assert [submission.note_stall(0, "Stuck.", watched=600) for _ in range(2)] == [True, False]
