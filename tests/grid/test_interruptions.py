"""Jobs that are stopped, frozen, cut off or killed on a real SLURM."""

import json
import re
from pathlib import Path

import pytest

from ssl3d.runs import Folder

pytestmark = pytest.mark.cluster

STEPS = 200
LONG = {"steps": STEPS, "batch_size": 8, "micro_batch_size": 4, "checkpoint_every": 5, "log_every": 1}
ENDLESS = {"dataset": "simpleshape-endless", "evaluate": []}


@pytest.fixture
def training(site, until):
    """Wait until a run has saved a new checkpoint, and give its ranks."""

    def wait(run):
        before = set(Path(run["path"]).glob("checkpoints/*.safetensors"))
        until(lambda: set(Path(run["path"]).glob("checkpoints/*.safetensors")) - before)
        return site.ranks()

    return wait


def assert_whole(run):
    folder = Folder(Path(run["path"]))
    assert folder.state() == "done"
    assert [logged.step for logged in folder.log.read()] == list(range(1, STEPS + 1))


def node_of(rank):
    return rank.environ()["SLURMD_NODENAME"]


def test_a_cancelled_run_saves_stays_cancelled_and_resumes_on_one_rank(site, slow, training):
    launch = site.ablation(train=LONG, **ENDLESS)
    (run,) = site.ssl3d(*launch, "cluster.nodes=2")["runs"]
    training(run)
    (run,) = site.ssl3d("cancel")["runs"]
    assert run["state"] == "stopped"
    assert Path(run["path"], "checkpoints", f"{run['step']:09}.safetensors").exists()
    assert site.queue() == []

    slow.unlink()
    site.ssl3d(*launch, "--wait")
    assert f"Resuming at step {run['step']} " in site.log(run)
    assert Folder(Path(run["path"])).result()["environment"]["ranks"] == 1
    assert_whole(run)


def test_two_nodes_interrupted_four_ways_end_bit_for_bit_alike(site, slow, training, until):
    settings = {"pretext": {"name": "byol", "preset": "tiny"}, "engine": {"name": "deepspeed", "zero": 2}}
    launch = *site.ablation(train=LONG, **settings), "cluster.nodes=2"
    (run,) = site.ssl3d(*launch)["runs"]

    for interruption in ("time-out", "preemption", "kill rank 1", "kill rank 0"):
        ranks = training(run)
        job = ranks[0].environ()["SLURM_JOB_ID"]
        if interruption == "preemption":
            site.user("sbatch --partition=high --nodes=3 --exclusive --output=/dev/null --wrap=true")
        elif interruption == "time-out":
            site.admin(f"scontrol update JobId={job} TimeLimit=3")
        else:
            ranks[int(interruption[-1])].kill()
        until(lambda: not any(rank.is_running() for rank in ranks))  # noqa: B023
        if interruption == "time-out":
            site.admin(f"scontrol update JobId={job} TimeLimit=240")
        elif interruption.startswith("kill"):
            until(lambda: not site.queue(), pause=0.5)
            (row,) = site.runs()
            assert row["state"] == "failed"
            assert row["cause"].startswith(f"Killed: task {interruption[-1]}")
            assert site.ssl3d(*launch)["jobs"] == 2

    slow.unlink()
    assert site.ssl3d(*launch, "--wait")["jobs"] == 0
    log = site.log(run)
    assert (log.count("Resuming at step"), log.count("by SIGUSR2")) == (4, 1)
    assert "DUE TO PREEMPTION" in log
    weights = Path(run["path"], "model", "model.safetensors")
    interrupted = weights.read_bytes()
    site.ssl3d(*launch, "evaluate=[]", "--rerun", "--wait")
    assert weights.read_bytes() == interrupted


def test_a_job_that_times_out_without_progress_is_not_requeued(site, until):
    site.start()
    site.plugin("import os, time\nif 'SLURM_JOB_ID' in os.environ: open('asleep', 'w'); time.sleep(600)")
    (run,) = site.ssl3d(*site.ablation(**ENDLESS))["runs"]
    until((site.home / "asleep").exists)
    site.user(f"scancel --signal=USR2 {run['job']}")
    until(lambda: not site.queue(), pause=0.5)
    assert site.runs()[0]["cause"].startswith("Time-out before any progress")


def test_where_requeueing_is_forbidden_the_cause_says_so_and_wait_goes_on(site, slow, training, until):
    launch = site.ablation(train=LONG)
    (run,) = site.ssl3d(*launch)["runs"]

    def reach_the_limit():
        job = training(run)[0].environ()["SLURM_JOB_ID"]
        site.admin(f"scontrol update JobId={job} Requeue=0")
        site.user(f"scancel --signal=USR2 {job}")

    reach_the_limit()
    until(lambda: not site.queue(), pause=0.5)
    assert "was not requeued. Launch again" in site.runs()[0]["cause"]
    waiting = site.spawn("python", "-m", "ssl3d", *launch, "--wait", "--json")
    reach_the_limit()
    slow.unlink()
    (run,) = json.loads(waiting.communicate()[0])["runs"]
    assert run["evaluations"][0]["state"] == "done"
    assert_whole(run)


def test_one_launch_after_a_cancelled_pretraining_gets_it_evaluated(site):
    site.start()
    site.schedule(False)
    launch = site.ablation()
    (run,) = site.ssl3d(*launch)["runs"]
    site.user(f"scancel {run['job']}")
    assert site.ssl3d(*launch)["jobs"] == 2
    assert len(site.queue()) == 3
    site.schedule(True)
    reply = site.ssl3d(*launch, "--wait")
    assert (reply["jobs"], reply["runs"][0]["evaluations"][0]["state"]) == (0, "done")


def test_frozen_ranks_and_a_cut_link_are_stalls_and_the_third_fails_the_job(site, slow, training, until):
    launch = *site.ablation(train=LONG, **ENDLESS), "cluster.nodes=2", "cluster.stall=9"
    (run,) = site.ssl3d(*launch)["runs"]

    def stall(ranks):
        row = until(lambda: (row := site.runs()[0])["state"] == "stalled" and row)
        assert "seconds_left" not in row
        until(lambda: not any(rank.is_running() for rank in ranks))
        return row["cause"]

    ranks = training(run)
    host = node_of(ranks[1]).replace("n", "host")
    ranks[1].suspend()
    assert f"from rank 1 on {host}." in stall(ranks)
    assert re.search(f"Rank 0 is held up. .* from rank 1 on {host}", site.log(run))

    ranks = training(run)
    assert len(site.runs()[0]["stalls"]) == 1
    site.admin(f"site cut {(node := node_of(ranks[1]))}")
    stall(ranks)
    assert "wait for each other" in site.log(run)
    site.admin(f"site mend {node}")

    ranks = training(run)
    for rank in ranks:
        rank.suspend()
    assert stall(ranks).startswith("No sign of life")
    until(lambda: not site.queue(), pause=0.5)
    assert site.runs()[0]["cause"].startswith("It stalled 3 times. No sign of life")

    slow.unlink()
    site.ssl3d(*launch, "--wait")
    assert_whole(run)


@pytest.mark.parametrize("survivor", ["trains on", "is frozen"])
def test_a_requeued_job_takes_over_from_a_rank_on_a_lost_node(site, slow, training, until, survivor):
    launch = site.ablation(train=LONG, **ENDLESS)
    (run,) = site.ssl3d(*launch)["runs"]
    (rank,) = training(run)
    site.admin("scontrol update PartitionName=main State=DOWN")
    host = next(parent for parent in rank.parents() if parent.name() == "site")
    (slurmd,) = (process for process in host.children() if process.name() == "slurmd")
    slurmd.kill()
    if survivor == "is frozen":
        rank.suspend()
    until(lambda: site.queue("%T") == ["PENDING"], pause=0.5)
    assert rank.is_running()
    assert site.runs()[0]["state"] == "queued"
    if survivor == "trains on":
        site.ssl3d("cancel")
        assert site.queue() == [] and site.runs()[0]["state"] != "running"
        site.ssl3d(*launch)

    site.admin("scontrol update PartitionName=main State=UP")
    folder = Folder(Path(run["path"]))
    until(lambda: (writer := folder.writer()) and writer.host != node_of(rank).replace("n", "host"))
    rank.resume()
    until(lambda: not rank.is_running())
    assert folder.state() == "running"
    slow.unlink()
    assert site.ssl3d(*launch, "--wait")["jobs"] == 0
    assert_whole(run)


def test_a_rung_that_kills_one_rank_is_left_without_another_launch(site):
    site.start()
    site.plugin((Path(__file__).parents[1] / "training" / "faulty_gpu.py").read_text())
    site.environment |= {"BROKEN": "crash", "BROKEN_RANK": "1"}
    launch = site.ablation(train=LONG | {"steps": 3, "compile_from": 1}, **ENDLESS)
    (run,) = site.ssl3d(*launch, "cluster.nodes=2", "--wait")["runs"]
    assert run["fallbacks"] == {"compiled+graphed": "Its process died while trying it."}


def test_a_full_disk_ends_the_job(site, slow, until):
    site.admin(f"mount --mkdir -t tmpfs -o size=40m,uid=4321 tmpfs {site.home}/disk")
    for node in ("n1", "n2", "n3"):  # A node sees the mounts that were there when it booted.
        site.admin(f"site kill {node}")
        site.admin(f"site start {node}")
    site.environment["SSL3D_WORKSPACE"] = f"{site.home}/disk"
    site.ssl3d(*site.ablation(train=LONG, **ENDLESS))
    until(lambda: site.runs()[0].get("step"), pause=0.5)
    site.admin("sh -c 'cat /dev/zero > disk/filler || true'")
    until(lambda: not site.queue(), pause=0.5)
    assert site.runs()[0]["state"] in ("failed", "stopped")
