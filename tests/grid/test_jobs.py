"""What jobs do on the hosts of a real SLURM, as an unprivileged user."""

import json
import shutil
from pathlib import Path

import pytest

import ssl3d
from ssl3d.runs import Folder

pytestmark = pytest.mark.cluster

ENDLESS = {"dataset": "simpleshape-endless", "evaluate": []}
TWO_RANKS = {"steps": 3, "batch_size": 8, "micro_batch_size": 4}
PRETRAIN = (
    "python -m ssl3d pretrain encoder=pointnet-plain encoder.preset=tiny pretext=simsiam pretext.preset=tiny "
    "dataset=simpleshape-endless points=64 train.steps=3 train.batch_size=8 train.micro_batch_size=4"
)


def environment_of(run):
    return Folder(Path(run["path"])).result()["environment"]


def test_two_hosts_meet_on_a_slow_link_although_the_shell_exports_nothing(site):
    site.start()
    for node in ("n1", "n2", "n3"):
        site.admin(f"site slow {node} 10mbit")
    assert site.admin("tc qdisc show").count("rate 10Mbit") == 3
    site.environment = {"SBATCH_EXPORT": "NONE", "SLURM_EXPORT_ENV": "NONE", "SRUN_EXPORT_ENV": "NONE"}
    launch = *site.ablation(train=TWO_RANKS, **ENDLESS), "cluster.nodes=2"
    (run,) = site.ssl3d(*launch, "cluster.setup=export SLURM_EXPORT_ENV=NONE", "--wait")["runs"]
    job = site.user("squeue --noheader --states=all --format=%i --sort=-i").split()[0]
    assert {"ranks": 2, "user": "researcher", "slurm_job": job}.items() <= environment_of(run).items()
    assert environment_of(run)["host"].startswith("host")


def test_pretrain_runs_under_srun_and_alone_in_an_interactive_shell(site):
    site.start()
    assert json.loads(site.user(f"srun --nodes=2 {PRETRAIN} --json"))["environment"]["ranks"] == 2
    assert not any(site.workspace.cache.glob("ranks/*"))
    (site.home / "typed").write_text(f"{PRETRAIN} seed=1; exit\n")
    site.user("""sh -c "script -qec 'srun --ntasks=2 --pty bash --norc' /dev/null < typed" """)
    assert [environment_of(run)["ranks"] for run in site.runs()] == [2, 1]


def test_a_failing_run_holds_up_only_its_own_evaluation(site):
    site.start()
    site.schedule(False)
    launch = site.ablation(**{"train.lr": ["1e-3", "1e30"], "train": {"steps": 12, "batch_size": 4}})
    # The jobs start from a checkout that is broken while they wait.
    checkout = site.home / "checkout"
    shutil.copytree(Path(ssl3d.__file__).parent, checkout / "ssl3d")
    site.plugin("import sys; print('the plugin as submitted', file=sys.stderr)")
    site.ssl3d(*launch, PYTHONPATH=f"{checkout}:{site.home}")
    site.plugin("")
    (checkout / "ssl3d" / "__init__.py").write_text("raise ImportError")
    site.schedule(True)

    good, bad = sorted(site.ssl3d(*launch, "--wait", status=1)["runs"], key=lambda run: run["state"])
    assert good["state"] == good["evaluations"][0]["state"] == "done"
    assert site.log(good).count("the plugin as submitted") == 2
    assert (bad["state"], bad["evaluations"][0]["state"]) == ("failed", "planned")
    assert "not finite" in bad["cause"]
    assert "not finite" in site.log(bad)
    assert site.ssl3d(*launch, "--dry-run")["jobs"] == 2


def test_a_failing_set_up_line_fails_the_job(site):
    site.start()
    (site.home / "lenient.sh").write_text("false\nset -eu\n")
    launch = site.ablation(**ENDLESS)
    for line in ("no-such-module; true", "cd /nowhere && true", "if"):
        (run,) = site.ssl3d(*launch, f"cluster.setup={line}", "--wait", status=1)["runs"]
        assert run["state"] == "failed"
        assert run["cause"].startswith("A setup line failed") and line.split()[0].strip(";") in run["cause"]
    (run,) = site.ssl3d(*launch, "cluster.setup=sleep 600", "cluster.stall=1", "--wait", status=1)["runs"]
    assert run["cause"].startswith("The setup lines took over 10 s")
    detached = """cluster.wrapper=sh -c '"$@" < /dev/null; exit' -"""
    site.ssl3d(*launch, "cluster.setup=[. ./lenient.sh, false || true]", detached, "--wait")


def test_a_job_in_a_container_reads_shared_data_from_scratch_and_is_requeued(site, until):
    site.start()
    shared = site.home / "shared"
    site.user(f"python -m ssl3d data generate simpleshape --count 64 --name theirs --workspace {shared}")
    site.admin(f"chown -R root: {shared}")
    site.environment = {"SSL3D_DATASETS": f"/nowhere:{shared}/datasets"}
    # The container has its own processes, and no scontrol.
    wrapper = "bwrap --dev-bind / / --unshare-pid --proc /proc --bind /dev/null /usr/bin/scontrol"
    wrapper += " --setenv BOXED $USER"
    (site.home / "site.yaml").write_text(
        json.dumps({"wrapper": wrapper, "scratch": "$LOCAL", "setup": "export LOCAL=/mnt"})
    )
    train = TWO_RANKS | {"steps": 300, "checkpoint_every": 5}
    launch = (
        *site.ablation(dataset="theirs", train=train, evaluate=[]),
        "--cluster",
        "site.yaml",
        "cluster.nodes=2",
    )
    (run,) = site.ssl3d(*launch)["runs"]

    until(lambda: any(Path(run["path"]).glob("checkpoints/*.safetensors")), pause=0.02)
    ranks = site.ranks()
    for rank in ranks:
        rank.suspend()
    assert [rank.environ()["BOXED"] for rank in ranks] == ["researcher"] * 2
    scratches = [Path(f"/proc/{rank.pid}/root/mnt") for rank in ranks]
    assert all(any(scratch.glob("*/*/train-000000.tar")) for scratch in scratches)
    site.user(f"scancel --signal=USR2 {run['job']}")
    for rank in ranks:
        rank.resume()

    assert site.ssl3d(*launch, "--wait")["jobs"] == 0
    assert "Resuming at step" in site.log(run)
    assert not site.workspace.datasets.exists()
    assert site.user("srun --nodes=3 find /mnt -name *.tar") == ""


def test_the_default_asks_for_a_gpu_and_doctor_finds_that_it_does_not_work(site):
    site.start(gpus=True)
    findings = site.ssl3d("doctor", "--ablation", "scaling", status=1)
    assert "This job was given GPUs" in findings["cause"]
    assert "This job was given GPUs" in Path(findings["report"]).read_text()
    findings = site.ssl3d("doctor", "--ablation", "scaling", "cluster.account=otherlab", status=1)
    assert "Invalid account" in Path(findings["report"]).read_text()


def test_doctor_uses_the_ranks_that_the_cluster_file_gives_each_encoder(site):
    site.start()
    findings = site.ssl3d("doctor", "--ablation", "quick", "cluster.encoders.transformer.nodes=3")
    assert [(run["encoder"], run["ranks"]) for run in findings["runs"]] == [
        ("pointnet-plain", 1),
        ("transformer", 3),
        ("transformer", 3),  # Its loss over the whole batch adds collectives, so that is tried too.
    ]
