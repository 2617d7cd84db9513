"""The local launcher, with real workers."""

import json
import os
import signal
from pathlib import Path

import psutil
import pytest

from ssl3d.grid.jobs.submissions import Submission
from ssl3d.runs import Folder
from ssl3d.runs.rates import site_rates

ONE_WORKER = "cluster.parallel=1"


def test_a_grid_runs_once_and_a_failure_harms_no_other_run(cli, ablation, workspace):
    pretexts = {"name": ["simsiam", "none"], "preset": "tiny"}
    train = {"steps": 12, "batch_size": 4, "lr": ["1e30", "1e-3"]}
    launch = *ablation(pretext=pretexts, train=train), ONE_WORKER
    cli(*launch, status=1)
    control, good, bad = cli("status")["runs"]
    assert [run["state"] for run in (control, good, bad)] == ["done", "done", "failed"]
    assert "not finite" in bad["cause"]
    assert "not finite" in cli("logs", bad["id"][:6])["logs"][0]["text"]
    assert all("simpleshape-64/probe-limit32/svm_accuracy" in run["metrics"] for run in (control, good))

    again = cli(*launch, "--only", "train.lr=1e-3")
    assert again["jobs"] == 0
    assert Path(again["report"]).exists()
    assert len(cli("status", "--ablation", "trial")["runs"]) == 3

    assert cli(*launch, "--rerun", "--dry-run")["jobs"] == 3
    assert "cannot accumulate" in cli(
        *launch, "--rerun", "pretext=simclr", "train.micro_batch_size=2", status=2
    )
    assert not (workspace.root / "replaced").exists()


@pytest.mark.parametrize("ending", ["Ctrl-C", "kill the launcher", "cancel", "kill the worker"])
def test_however_a_launch_ends_no_process_stays_and_no_work_is_lost(
    cli, spawn, ablation, workspace, until, ending
):
    train = {"steps": 100_000, "batch_size": 4, "log_every": 1}
    launch = ablation(seed=[0, 1], train=train, dataset="simpleshape-endless", evaluate=[])
    launcher = spawn(*launch, ONE_WORKER, start_new_session=True)
    until(lambda: any(log.stat().st_size for log in workspace.runs.glob("*/metrics.jsonl")))
    assert [run["state"] for run in cli("status")["runs"]] == ["running", "queued"]
    family = psutil.Process(launcher.pid).children(recursive=True)

    if ending == "Ctrl-C":
        os.killpg(launcher.pid, signal.SIGINT)
    elif ending == "kill the launcher":
        launcher.kill()
    elif ending == "cancel":
        assert cli("cancel")["cancelled"] == 2
    else:
        assert cli("cancel", cli("status")["runs"][1]["id"])["cancelled"] == 1
        family[-1].kill()
    assert "Traceback" not in launcher.communicate()[1]
    assert launcher.returncode != 0
    until(lambda: not any(p.is_running() and p.status() != psutil.STATUS_ZOMBIE for p in family))

    first, second = cli("status")["runs"]
    assert second["state"] == "planned"
    if ending == "kill the worker":
        assert "was killed" in first["cause"]
    else:
        assert first["state"] == "stopped"
        assert Path(first["path"], "checkpoints", f"{first['step']:09}.safetensors").exists()


def test_the_file_names_its_ablation_in_every_command(cli, ablation):
    _, _, file, *_ = launch = ablation()
    cli(*launch, "engine=[ddp,deepspeed]")
    assert len(cli("status", "--ablation", file)["runs"]) == 1
    report = Path(cli("report", "--ablation", file)["path"])
    assert report.parent.name == "trial"
    assert "simpleshape-64/probe" in report.read_text()


def test_two_launches_at_once_do_the_work_once(cli, spawn, ablation):
    launch = ablation(train={"steps": 100, "batch_size": 4}, evaluate=[])
    for launcher in [spawn(*launch), spawn(*launch)]:
        (run,) = json.loads(launcher.communicate()[0])["runs"]
        assert run["state"] == "done"
    assert "".join(log["text"] for log in cli("logs", run["id"])["logs"]).count("Pretraining") == 1


def test_a_workspace_from_a_cluster_goes_on_without_slurm(cli, ablation, workspace, monkeypatch, tmp_path):
    (tmp_path / "squeue").write_text(f"#!/bin/sh\necho asked >> '{tmp_path}/calls'\nexit 1\n")
    (tmp_path / "squeue").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    Submission.new(workspace, "pretrain", [["abc"]]).write()
    assert cli(*ablation(pretext="none", evaluate=[]))["runs"][0]["state"] == "done"
    assert not (tmp_path / "calls").exists()
    cli("status")
    assert (tmp_path / "calls").exists()


def test_a_frozen_worker_is_shown_as_stalled_and_replaced_until_it_keeps_stalling(
    cli, spawn, ablation, until
):
    train = {"steps": 100_000, "batch_size": 4, "log_every": 1, "checkpoint_every": 5}
    launcher = spawn(*ablation(train=train, dataset="simpleshape-endless", evaluate=[]), "cluster.stall=6")

    def run():
        return next(iter(cli("status")["runs"]), {})

    reached = 0
    for _ in range(3):
        until(lambda: run().get("state") == "running" and run().get("step", 0) > reached + 5)  # noqa: B023
        (worker,) = psutil.Process(launcher.pid).children()
        worker.suspend()
        stalled = until(lambda: (row := run())["state"] == "stalled" and row)
        assert "No sign of life" in stalled["cause"]
        assert "seconds_left" not in stalled and "clouds_per_second" not in stalled["metrics"]
        until(lambda: not worker.is_running())  # noqa: B023
        reached = run()["step"]
    assert launcher.wait() == 1
    assert run()["cause"].startswith("It stalled 3 times. No sign of life")
    assert cli("logs", run()["id"], "--lines", 1000)["logs"][0]["text"].count("Resuming at step") == 2


def test_a_launch_inside_a_step_of_several_tasks_has_one_rank(cli, ablation, monkeypatch):
    for key, value in {"STEP_NUM_TASKS": "2", "PROCID": "0", "LOCALID": "0", "JOB_ID": "7"}.items():
        monkeypatch.setenv(f"SLURM_{key}", value)
    (run,) = cli(*ablation(evaluate=[]))["runs"]
    environment = json.loads(Path(run["path"], "result.json").read_text())["environment"]
    assert (environment["ranks"], environment["slurm_job"]) == (1, "7")


def test_doctor_tries_each_encoder_and_leaves_only_its_report(cli, workspace, monkeypatch):
    monkeypatch.setenv("SOME_TOKEN", "a secret")
    findings = cli(
        "doctor", "--launcher", "local", "--ablation", "quick", "cluster.setup=export KEY='a secret'"
    )
    assert findings["healthy"]
    assert [(run["encoder"], run["rung"], run["ranks"]) for run in findings["runs"]] == [
        ("pointnet-plain", "eager", 1),
        ("transformer", "eager", 1),
    ]
    assert all(run["clouds_per_second"] > 0 and run["memory_gib"] > 0 for run in findings["runs"])
    assert [x.source for x in site_rates(workspace)] == ["doctor"] * 2
    (report,) = (path for path in workspace.root.rglob("*") if path.is_file() and path.name != "rates.json")
    assert str(report) == findings["report"]
    assert "Pretraining transformer/mae" in report.read_text()
    assert "a secret" not in report.read_text()


def test_a_run_takes_several_ranks_and_its_evaluations_one(cli, ablation, workspace, monkeypatch):
    monkeypatch.setattr("ssl3d.grid.local.pool._room_for_cpu_workers", lambda: 2)
    train = {"steps": 12, "batch_size": 5, "lr": ["1e30", "1e-3"]}
    cli(*ablation(pretext={"name": "simclr", "preset": "tiny"}, train=train), "cluster.gpus=4", status=1)
    runs = {run["state"]: run for run in cli("status")["runs"]}
    assert "not finite" in runs["failed"]["cause"]
    folder = Folder(Path(runs["done"]["path"]))
    ranks = [each.result()["environment"]["ranks"] for each in (folder, *folder.evaluations())]
    assert ranks == [2, 1, 1]
