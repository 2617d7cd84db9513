"""What gets into the queue of a real SLURM, whatever the site's rules and the user's shell."""

import json
import re
import shutil

import pytest

pytestmark = pytest.mark.cluster


def states(document):
    return sorted(run["state"] for run in document["runs"])


@pytest.fixture
def paused(site):
    """A site that starts no job."""
    site.start()
    site.schedule(False)
    return site


def test_launches_at_once_queue_each_job_once_in_arrays_within_the_limit(site):
    site.start("MaxArraySize=3")
    site.schedule(False)
    launch = site.ablation(seed=[0, 1, 2, 3])
    launchers = [site.spawn("python", "-m", "ssl3d", *launch, "--json") for _ in range(2)]
    assert sorted(json.loads(process.communicate()[0])["jobs"] for process in launchers) == [0, 9]
    assert len(site.queue()) == 9
    assert len({id.partition("_")[0] for id in site.queue()}) == 5  # generate, then 3 + 1 twice
    assert set(site.queue("%u %a")) == {"researcher lab"}

    generating = min(site.queue(), key=lambda id: int(id.partition("_")[0]))
    for run in site.runs():
        assert run["state"] == "queued"
        waits_for = site.user(f"squeue --noheader --array --jobs={run['evaluations'][0]['job']} --format=%E")
        assert sorted(re.findall(r"afterany:([\d_]+)", waits_for)) == sorted([generating, run["job"]])

    assert site.ssl3d("clean", "jobs")["removed"] == []
    assert "queued or running" in site.ssl3d("clean", "--ablation", "trial", status=2)
    assert site.ssl3d("cancel", run["id"])["cancelled"] == 2
    assert site.ssl3d(*launch, "--dry-run")["jobs"] == 2
    assert site.ssl3d("cancel", "--ablation", "trial")["cancelled"] == 7
    assert site.queue() == []
    assert states(site.ssl3d("status")) == ["planned"] * 4
    site.ssl3d("clean", "--ablation", "trial")
    site.ssl3d("clean", "jobs")
    assert [path.name for path in site.workspace.root.glob("[jr]*/*")] == ["code"]


def test_a_launcher_killed_while_submitting_is_completed_by_the_next(paused):
    launch = paused.ablation(seed=[0, 1])
    for command, moment in [("sbatch", "*"), ("scontrol", "update"), ("scontrol", "release")]:
        trap = paused.home / command
        trap.write_text(
            f'#!/bin/sh\n{shutil.which(command)} "$@" || exit\ncase $1 in {moment}) kill -KILL $PPID; esac\n'
        )
        trap.chmod(0o755)
        assert paused.spawn("python", "-m", "ssl3d", *launch).wait() == -9
        trap.unlink()
        assert states(paused.ssl3d(*launch)) == ["queued"] * 2
        assert len(paused.queue()) == 5
        assert "0" not in paused.queue("%Q")  # None is left on hold.
        paused.ssl3d("cancel")


def test_caps_on_the_queue_leave_the_rest_for_a_later_call(site):
    site.start(max_jobs=7)
    site.schedule(False)
    launch = site.ablation(seed=list(range(6)))
    reply = site.ssl3d(*launch, "cluster.max_jobs=3")
    assert (reply["jobs"], reply["left"]) == (3, 10)
    reply = site.ssl3d(*launch)
    assert (reply["jobs"], reply["left"], len(site.queue())) == (4, 6, 7)

    site.admin("sacctmgr --immediate modify qos normal set MaxSubmitJobsPerUser=50")
    assert site.ssl3d(*launch)["left"] == 0
    assert len(site.queue()) == 13
    assert "Invalid feature" in site.ssl3d(*launch, "seed=9", "cluster.constraint=nothing", status=1)


def test_the_shells_defaults_hide_no_job_and_beat_no_cluster_file(paused):
    paused.environment = {
        **{
            "SQUEUE_PARTITION": "high",
            "SQUEUE_ACCOUNT": "mine",
            "SQUEUE_STATES": "RUNNING",
            "SQUEUE_USERS": "root",
        },
        **{"SCANCEL_PARTITION": "high", "SCANCEL_STATE": "RUNNING", "SINFO_PARTITION": "private"},
        **{
            "SBATCH_JOB_NAME": "mine",
            "SBATCH_PARTITION": "high",
            "SBATCH_TIMELIMIT": "2",
            "SBATCH_WAIT": "1",
        },
        **{"SBATCH_ACCOUNT": "mine", "SBATCH_ARRAY_INX": "0-7", "SBATCH_NO_REQUEUE": "1"},
    }
    launch = *paused.ablation(evaluate=[]), "cluster.partition=main", "cluster.time=60", "cluster.account=lab"
    assert [paused.ssl3d(*launch)["jobs"] for _ in range(2)] == [2, 0]
    assert paused.queue("%P %l %a") == ["main 1:00:00 lab"] * 2
    assert paused.ssl3d("cancel")["cancelled"] == 2
    assert paused.queue() == []

    paused.ssl3d(*paused.ablation(evaluate=[]))  # Where the file is silent, they say whose job it is.
    assert paused.queue("%P %l %a") == ["high 4:00:00 mine"] * 2


def test_a_launch_from_an_allocation_keeps_the_account_and_not_the_shape(site):
    site.start()
    site.admin("scontrol update PartitionName=high State=DOWN")
    site.environment = {"SBATCH_ACCOUNT": "mine"}
    launch = " ".join(map(str, site.ablation(evaluate=[])))
    allocation = "salloc --nodes=2 --mem=100 srun --nodes=1 --ntasks=1"
    site.user(f"{allocation} python -m ssl3d {launch} cluster.partition=high")
    assert site.queue("%a %D %P")[-2:] == ["mine 1 high"] * 2


def test_the_partition_is_one_that_admits_the_account(site):
    site.start(gpus=True)
    site.admin("scontrol update PartitionName=main Default=NO")

    def chosen(*words):
        script = site.ssl3d(*site.ablation(), "--scripts", *words)["scripts"][-1]
        return re.search("--partition=(.*)", script)[1]

    # `private` and `secret` allow longer jobs than the others.
    assert chosen() in ("main", "high")
    assert chosen("cluster.account=otherlab") == "private"
    site.admin("scontrol update PartitionName=main DenyAccounts=lab")
    site.admin("scontrol update PartitionName=high DenyAccounts=mine")
    assert (chosen(), chosen("cluster.account=mine")) == ("high", "main")

    site.schedule(False)
    assert [site.ssl3d(*site.ablation(), "cluster.partition=secret")["jobs"] for _ in range(2)] == [3, 0]


def test_generating_takes_a_gpu_only_where_the_site_insists(site):
    site.start(gpus=True)

    def asks_for_a_gpu():
        return ["--gres=gpu:1" in script for script in site.ssl3d(*site.ablation(), "--scripts")["scripts"]]

    assert asks_for_a_gpu() == [False, True, True]
    site.admin("sacctmgr --immediate modify qos normal set MinTRESPerJob=gres/gpu=1")
    assert asks_for_a_gpu() == [True, True, True]


def test_the_script_that_is_shown_is_the_one_that_is_submitted(paused):
    launch = *paused.ablation(seed=[0, 1], dataset="simpleshape-endless", evaluate=[]), "cluster.wrapper=nice"
    (shown,) = paused.ssl3d(*launch, "--scripts")["scripts"]
    paused.ssl3d(*launch)
    submitted = paused.admin(f"scontrol write batch_script {paused.queue('%F')[0]} -")
    names = r"\d{8}-\d{6}-\d{6}-\w{8}|ssl3d-\w{8}"
    assert re.sub(names, "", shown).strip() == re.sub(names, "", submitted).strip()


def test_a_request_that_could_never_start_is_refused_or_named_and_then_replaced(site):
    site.start(conf="PartitionName=short Nodes=ALL MaxTime=60")
    launch = site.ablation(dataset="simpleshape-endless", evaluate=[])
    for settings, remedy in [
        (["cluster.partition=mian"], "Did you mean 'main'"),
        (["cluster.cpus=64"], "Lower cluster.cpus"),
        (["cluster.gpus=1"], "Lower cluster.gpus"),
        (["cluster.partition=short", "cluster.time=48:00:00"], "offers 60"),
    ]:
        assert remedy in site.ssl3d(*launch, *settings, status=2)
    assert not site.workspace.runs.exists()

    assert "not permitted" in site.ssl3d(*launch, "cluster.partition=private", "--wait", status=1)
    assert "not permitted" in site.ssl3d("status")["problems"][0]
    assert states(site.ssl3d(*launch, "--wait")) == ["done"]
    assert site.queue() == []
