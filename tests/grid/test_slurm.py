"""On a real SLURM of two nodes."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import ssl3d

pytestmark = pytest.mark.cluster

TWO_LANES = {"batch_size": 8, "micro_batch_size": 4, "checkpoint_every": 5, "log_every": 1}


def states(document):
    return sorted(run["state"] for run in document["runs"])


def test_launches_at_once_queue_each_job_once_in_arrays_within_the_limit(slurm, ablation, spawn, cli):
    slurm.start("MaxArraySize=3")
    slurm.schedule(False)
    launch = ablation("auto", seed=[0, 1, 2, 3])
    replies = [json.loads(process.communicate()[0]) for process in [spawn(*launch), spawn(*launch)]]
    assert sorted(reply["jobs"] for reply in replies) == [0, 9]
    assert len(slurm.queue()) == 9
    assert len({id.partition("_")[0] for id in slurm.queue()}) == 5  # generate, then 3 + 1 twice
    assert states(cli("status")) == ["queued"] * 4

    generating = min(slurm.queue(), key=lambda id: int(id.partition("_")[0]))
    for run in cli("status")["runs"]:
        waits_for = slurm(f"squeue --noheader --array --jobs={run['evaluations'][0]['job']} --format=%E")
        assert sorted(re.findall(r"afterany:([\d_]+)", waits_for)) == sorted([generating, run["job"]])

    assert cli("cancel", run["id"])["cancelled"] == 2
    assert cli(*launch, "--dry-run")["jobs"] == 2
    assert cli("cancel", "--ablation", "trial")["cancelled"] == 7
    assert slurm.queue() == []
    assert states(cli("status")) == ["planned"] * 4


@pytest.mark.parametrize(
    ("command", "moment"),
    [("sbatch", "true"), ("scontrol", '[ "$1" = update ]'), ("scontrol", '[ "$1" = release ]')],
)
def test_a_launcher_killed_while_submitting_is_completed_by_the_next(
    slurm, ablation, spawn, cli, command, moment
):
    slurm.start()
    slurm.schedule(False)
    launch = ablation("slurm", seed=[0, 1])
    slurm.wrap(command, after=f"if {moment}; then kill -KILL $PPID; fi")
    assert spawn(*launch).wait() == -signal.SIGKILL
    slurm.wrap(command)
    assert states(cli(*launch)) == ["queued"] * 2
    assert len(slurm.queue()) == 5
    assert "0" not in slurm("squeue --noheader --array --format=%Q").split()  # none is left on hold


def test_caps_on_the_queue_leave_the_rest_for_a_later_call(slurm, ablation, cli):
    slurm.start()
    slurm.schedule(False)
    launch = ablation("slurm", seed=list(range(6)))
    reply = cli(*launch, "cluster.max_jobs=3")
    assert (reply["jobs"], reply["left"]) == (3, 10)

    # A site's own cap needs an accounting database, so this sbatch refuses in its place.
    count = """$(($(sed -n 's/^#SBATCH --array=0-\\([0-9]*\\).*/\\1/p' "$1") + 1 + $(squeue -hr | wc -l)))"""
    refusal = "echo 'sbatch: error: QOSMaxSubmitJobPerUserLimit' >&2; exit 1"
    slurm.wrap("sbatch", before=f"if [ {count} -gt 7 ]; then {refusal}; fi")
    reply = cli(*launch)
    assert (reply["jobs"], reply["left"], len(slurm.queue())) == (4, 6, 7)

    slurm.wrap("sbatch")
    assert cli(*launch)["left"] == 0
    assert len(slurm.queue()) == 13
    assert "Invalid feature" in cli(*launch, "seed=9", "cluster.constraint=nothing", status=1)


def test_a_failing_run_holds_up_only_its_own_evaluation(slurm, ablation, cli, tmp_path, workspace):
    slurm.start()
    slurm.schedule(False)
    launch = ablation("slurm", **{"train.lr": ["1e-3", "1e30"], "train": {"steps": 12, "batch_size": 4}})
    # The jobs start from a checkout that is broken while they wait.
    checkout = tmp_path / "checkout"
    shutil.copytree(Path(ssl3d.__file__).parent, checkout / "ssl3d")
    line = [sys.executable, "-m", "ssl3d", *launch, "--workspace", workspace.root]
    subprocess.run(line, cwd=checkout, env=os.environ | {"PYTHONPATH": str(checkout)}, check=True)
    (checkout / "ssl3d" / "__init__.py").write_text("raise ImportError")
    slurm.schedule(True)

    cli(*launch, "--wait", status=1)
    good, bad = cli("status")["runs"]
    assert good["state"] == "done"
    assert 0 <= good["metrics"]["simpleshape-64/probe-limit32/svm_accuracy"] <= 1
    assert (bad["state"], bad["evaluations"][0]["state"]) == ("failed", "planned")
    assert "not finite" in bad["cause"]
    assert "not finite" in cli("logs", bad["id"])["logs"][0]["text"]
    assert cli(*launch, "--dry-run")["jobs"] == 2


def test_a_cancelled_run_saves_stays_cancelled_and_resumes_on_one_rank(slurm, ablation, cli, until):
    slurm.start()
    launch = ablation("slurm", train={"steps": 150, **TWO_LANES}, evaluate=[], dataset="simpleshape-endless")
    (run,) = cli(*launch, "cluster.nodes=2")["runs"]
    folder = Path(run["path"])
    until(lambda: any(folder.glob("checkpoints/*.safetensors")), pause=0.02)
    for rank in slurm.ranks():
        rank.suspend()  # SLURM wakes them to stop them
    (run,) = cli("cancel")["runs"]
    assert run["state"] == "stopped"
    assert (folder / "checkpoints" / f"{run['step']:09}.safetensors").exists()
    assert slurm.queue() == []

    assert states(cli(*launch, "--wait")) == ["done"]
    assert f"Resuming at step {run['step']} " in cli("logs", run["id"])["logs"][-1]["text"]
    assert json.loads((folder / "result.json").read_text())["environment"]["ranks"] == 1
    assert [json.loads(line)["step"] for line in (folder / "metrics.jsonl").open()] == list(range(1, 151))


def test_two_nodes_interrupted_five_times_end_bit_for_bit_alike(slurm, ablation, cli, until):
    slurm.start()
    pretext = {"name": "byol", "preset": "tiny"}
    settings = {
        "pretext": pretext,
        "engine": {"name": "deepspeed", "zero": 2},
        "train": {"steps": 150, **TWO_LANES},
    }
    launch = *ablation("slurm", **settings), "cluster.nodes=2"
    (run,) = cli(*launch)["runs"]
    folder = Path(run["path"])

    def checkpoints():
        return set(folder.glob("checkpoints/*.safetensors"))

    for interruption in ("time-out", "preemption", "kill rank 1", "warning", "kill rank 0"):
        before = checkpoints()
        until(lambda: checkpoints() - before, pause=0.02)  # noqa: B023
        ranks = slurm.ranks()
        assert len(ranks) == 2
        for rank in ranks:
            rank.suspend()  # so that the run does not finish while SLURM gets round to it
        job = ranks[0].environ()["SLURM_JOB_ID"]
        if interruption == "preemption":
            slurm("sbatch --partition=high --nodes=2 --exclusive --output=/dev/null --wrap=true")
        elif interruption.startswith("kill"):
            ranks.pop(int(interruption[-1])).kill()
        elif interruption == "time-out":
            slurm(f"scontrol update JobId={job} TimeLimit=3")  # SLURM wakes the ranks to warn them
        else:
            slurm(f"scancel --signal=USR2 {job}")
            for rank in ranks:
                rank.resume()
        until(lambda: not any(rank.is_running() for rank in ranks))  # noqa: B023
        if interruption == "time-out":
            slurm(f"scontrol update JobId={job} TimeLimit=240")
        elif interruption.startswith("kill"):
            until(lambda: not slurm.queue(), pause=0.5)
            assert cli("status")["runs"][0]["cause"].startswith(f"Killed: task {interruption[-1]}")
            assert cli(*launch)["jobs"] == 2

    reply = cli(*launch, "--wait")
    assert (reply["jobs"], states(reply)) == (0, ["done"])
    log = "".join(log["text"] for log in cli("logs", run["id"], "--lines", 10_000)["logs"])
    assert (log.count("Resuming at step"), log.count("by SIGUSR2")) == (5, 2)
    assert "DUE TO PREEMPTION" in log
    assert log.count("must wait") == 2  # only the kills let the evaluation start early
    interrupted = (folder / "model" / "model.safetensors").read_bytes()

    assert states(cli(*launch, "evaluate=[]", "--rerun", "--wait")) == ["done"]
    assert (folder / "model" / "model.safetensors").read_bytes() == interrupted


def test_a_job_that_times_out_without_progress_is_not_requeued(
    slurm, ablation, cli, until, tmp_path, monkeypatch
):
    slurm.start()
    # A plugin that stalls its job stands for a start-up that outlasts the time limit.
    stalled = tmp_path / "stalled"
    stall = f"if 'SLURM_JOB_ID' in os.environ: open({str(stalled)!r}, 'w'); time.sleep(600)"
    (tmp_path / "stall.py").write_text(f"import os, time\n{stall}\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setenv("SSL3D_PLUGINS", "stall")
    (run,) = cli(*ablation("slurm", evaluate=[], dataset="simpleshape-endless"))["runs"]
    until(stalled.exists)
    slurm(f"scancel --signal=USR2 {run['job']}")
    until(lambda: not slurm.queue(), pause=0.5)
    assert cli("status")["runs"][0]["cause"].startswith("Time-out before any progress")


def test_the_default_asks_for_a_gpu_and_doctor_finds_that_it_does_not_work(slurm, spawn):
    slurm.start(gpus=True)
    doctor = spawn("doctor", "cluster.setup=export CUDA_VISIBLE_DEVICES=")
    assert "This job was given GPUs" in json.loads(doctor.communicate()[0])["cause"]
    assert doctor.returncode == 1


def test_a_broken_set_up_line_is_the_cause(slurm, ablation, cli):
    slurm.start()
    cli(*ablation("slurm"), "cluster.setup=no-such-module || exit", "--wait", status=1)
    (run,) = cli("status")["runs"]
    assert run["state"] == "failed"
    assert "no-such-module: command not found" in run["cause"]


def test_a_request_that_could_never_start_is_refused_or_named(slurm, ablation, cli, workspace, until):
    slurm.start(conf="PartitionName=short Nodes=ALL MaxTime=60")
    for settings, remedy in [
        (["cluster.partition=mian"], "Did you mean 'main'"),
        (["cluster.cpus=64"], "Lower cluster.cpus"),
        (["cluster.gpus=1"], "Lower cluster.gpus"),
        (["cluster.partition=short", "cluster.time=48:00:00"], "offers 60"),
    ]:
        assert remedy in cli(*ablation("slurm"), *settings, status=2)
    assert not workspace.runs.exists()

    cli(*ablation("slurm"), "cluster.partition=short", "cluster.options.time=48:00:00")
    assert "PartitionTimeLimit" in until(lambda: cli("status")["problems"])[0]
