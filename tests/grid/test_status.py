"""`status`, on folders as jobs leave them."""

import subprocess
import sys

import pytest
from made_up import add_evaluation, add_run

from ssl3d.grid.jobs.submissions import ENDS, STARTS, Submission
from ssl3d.grid.watch.status import survey
from ssl3d.grid.watch.table import status_table
from ssl3d.runs import Folder, Record

SLURM_25 = """ImportError: libcudnn.so.9: cannot open shared object file
srun: error: n1: task 1: Exited with exit code 1
srun: Terminating StepId=71.0
[2026-03-01T10:00:02.120] error: *** STEP 71.0 ON n1 CANCELLED AT 2026-03-01T10:00:02 DUE TO TASK FAILURE ***
srun: error: n1: task 0: Terminated"""


@pytest.fixture
def folder(workspace, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))  # as on a laptop to which the workspace was copied
    settings = {"encoder": {"name": "dgcnn"}, "pretext": {"name": "byol"}, "dataset": "d", "seed": 0}
    record = Record("abc", "dgcnn/byol/d/0", settings)
    folder = Folder.of(workspace, record)
    folder.declare(record)
    return folder


def test_a_running_run_shows_its_pace_without_torch(folder, workspace):
    metrics = {"clouds_per_second": 100.0, "probe/linear_accuracy": 0.5}
    folder.write("progress", {"step": 100, "steps": 1000, "batch_size": 10, "metrics": metrics})
    line = [sys.executable, "-X", "importtime", "-m", "ssl3d", "status", "--workspace", workspace.root]
    with folder.locked():
        ended = subprocess.run(line, capture_output=True, text=True, check=True)
    assert ended.stdout.splitlines()[1].split() == [
        *("abc", "dgcnn/byol/d/0", "running", "100/1000", "100", "0:01:30", "(50.0%)")
    ]
    assert "torch" not in ended.stderr


def test_the_probe_column_has_the_test_score(workspace):
    run = add_run(workspace)
    add_evaluation(run, 0.9, "my-validation-set/probe-limit64-validation")
    assert "90.0%" not in status_table(survey(workspace)["runs"])
    add_evaluation(run, 0.7, "my-validation-set/probe-limit64")
    assert "70.0%" in status_table(survey(workspace)["runs"])


@pytest.mark.parametrize(
    ("log", "cause"),
    [
        ("slurmstepd: error: Detected 1 oom-kill event(s) in StepId=7.0.", "Out of memory"),
        ("slurmstepd: error: Detected 1 oom_kill event in StepId=7.0.", "Out of memory"),
        (
            "slurmstepd: error: *** JOB 7 ON n1 CANCELLED AT 2027-01-02T10:00:00 DUE TO TIME LIMIT ***",
            "Time-out",
        ),
        (
            "*** JOB 7 ON n1 CANCELLED AT 2027-01-02T10:00:00 DUE TO NODE FAILURE, SEE SLURMCTLD LOG ***",
            "Its node",
        ),
        ("srun: error: n2: task 3: Segmentation fault", "Segmentation fault: task 3 on n2"),
        (
            "ImportError: no torch\nsrun: error: n1: task 0: Exited with exit code 1",
            "The job died: ImportError",
        ),
        (SLURM_25, "The job died: ImportError: libcudnn.so.9: cannot open shared object file"),
        ("[2027-01-02T10:00:00.120] error: Detected 1 oom_kill event in StepId=7.0.", "Out of memory"),
        (
            "[2027-01-02T10:00:00.120] error: *** JOB 7 ON n1 CANCELLED AT 10:00 DUE to SIGNAL ***",
            None,
        ),
        ("slurmstepd: error: *** JOB 7 ON n1 CANCELLED AT 2027-01-02T10:00:00 ***", None),
        (f"DUE TO TIME LIMIT\n{STARTS}\n{ENDS}", None),
    ],
)
def test_the_cause_of_a_death_is_read_from_the_last_attempt(cli, folder, workspace, log, cause):
    submission = Submission.new(workspace, "pretrain", [["abc"]])
    submission.write()
    submission.log(0).write_text(f"{STARTS}\n{log}\n")
    (run,) = cli("status")["runs"]
    assert run["cause"].startswith(cause) if cause else run["state"] == "planned"


def test_damage_hides_nothing_else(cli, folder, workspace):
    folder.file("result").write_text("{")
    for path in (workspace.runs / "def" / "record.json", workspace.ablations / "a.json"):
        path.parent.mkdir()
        path.write_text("")
    reply = cli("status")
    (run,) = reply["runs"]
    assert run["state"] == "failed"
    assert "result.json is damaged" in run["cause"]
    assert len(reply["problems"]) == 3


def test_unknown_names_are_refused(cli, folder):
    assert "cannot name an ablation" in cli("status", "--ablation", "../x", status=2)
    assert "Unknown run" in cli("logs", "../abc", status=2)
    assert "Unknown run" in cli("cancel", "abd", status=2)
