"""Cluster files, and the job scripts that they give."""

import math
import shlex

import pytest

from ssl3d.core.errors import BadInput
from ssl3d.core.workspace import Workspace
from ssl3d.grid.slurm.cluster import Cluster
from ssl3d.grid.slurm.commands import Partition, minutes_in
from ssl3d.grid.slurm.submit import check_path


@pytest.fixture(autouse=True)
def without_slurm(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))


def options_of(script):
    words = [shlex.split(line)[1:] for line in script.splitlines() if line.startswith("#SBATCH")]
    return {key: value for (word,) in words for key, _, value in [word.removeprefix("--").partition("=")]}


@pytest.mark.parametrize(
    ("text", "minutes"), [("90", 90), ("5:30", 6), ("4:00:00", 240), ("2-0", 2880), ("1-2:03", 1563)]
)
def test_times_are_read_as_slurm_reads_them(text, minutes):
    assert minutes_in(text) == minutes


def test_what_a_file_leaves_open_is_fitted_to_the_cluster():
    cpu = Partition("cpu", True, True, 0, 64, 256, math.inf)
    gpu = Partition("gpu", False, True, 4, 12, 64, 120)
    fitted = Cluster().fitted([cpu, gpu])
    assert (fitted.partition, fitted.gpus, fitted.cpus, fitted.memory, fitted.time) == (
        "gpu",
        1,
        3,
        None,
        120,
    )
    assert Cluster().fitted([cpu]).gpus == 0
    stated = Cluster.parse({"gpus": 0, "time": "1-0"}).fitted([cpu, gpu])
    assert (stated.partition, stated.memory, stated.time) == ("cpu", 24, 1440)
    assert Cluster.parse({"gpus": 1}).fitted([cpu]).gpus == 1


@pytest.mark.parametrize(
    ("rules", "account", "chosen"),
    [
        ({"AllowAccounts": "otherlab"}, "mine", "gpu"),
        ({"AllowAccounts": "otherlab"}, None, "gpu"),
        ({"AllowAccounts": "otherlab,mine"}, "Mine", "longer"),
        ({"DenyAccounts": "mine"}, "mine", "gpu"),
        ({"DenyAccounts": "otherlab"}, "mine", "longer"),
        ({"AllowQos": "special"}, "mine", "gpu"),
        ({"ReqResv": "YES"}, "mine", "gpu"),
    ],
)
def test_a_partition_that_would_refuse_the_account_is_not_picked(rules, account, chosen):
    offers = [
        Partition("gpu", False, True, 4, 32, 256, 60),
        Partition("longer", False, True, 4, 32, 256, 600, True, rules),
    ]
    assert Cluster().fitted(offers, account).partition == chosen
    assert Cluster(account=account).fitted(offers, account and "otherlab").partition == chosen


def test_full_is_grouped_into_arrays_by_resources(cli):
    reply = cli("grid", "--ablation", "full", "--launcher", "slurm", "--cluster", "example", "--scripts")
    asked = {
        (options["job-name"].partition("-")[0], options.get("gres"), options["ntasks-per-node"]): options
        for options in map(options_of, reply["scripts"])
    }
    assert {key: options["array"] for key, options in asked.items()} == {
        ("generate", None, "1"): "0-3%4",
        ("pretrain", "gpu:1", "1"): "0-202%16",
        ("pretrain", "gpu:2", "2"): "0-28%16",
        ("pretrain", "gpu:4", "4"): "0-28%16",
        ("evaluate", "gpu:1", "1"): "0-10%11",
    }
    wanted = {
        "account": "my-project",
        "time": "720",
        "mem": "196608M",
        "signal": "USR2@180",
        "mail-type": "FAIL",
    }
    assert wanted.items() <= asked["pretrain", "gpu:4", "4"].items()


def test_large_takes_several_nodes_unless_told_otherwise(cli):
    def nodes(*words):
        reply = cli("grid", "--ablation", "large", "--launcher", "slurm", "--scripts", *words)
        return [options_of(script)["nodes"] for script in reply["scripts"]]

    assert nodes() == ["1", "2", "1"]
    assert nodes("cluster.nodes=4") == ["1", "4", "1"]


def test_users_text_stays_text(cli, ablation, workspace):
    text = "a b'; $(touch x) #"
    script = cli(*ablation("slurm"), "--scripts", f"cluster.account={text}")["scripts"][0]
    assert options_of(script)["account"] == text
    assert options_of(script)["output"].startswith(str(workspace.root))
    for name in ("100%", "a:b", "a\nb"):
        with pytest.raises(BadInput, match="Rename"):
            check_path(Workspace(workspace.root / name))


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("cluster.account=a\nrm x", "cluster.account"),
        ("cluster.partiton=gpu", "Did you mean 'cluster.partition'"),
        ("cluster.time=4h", "H:MM:SS"),
        ("cluster.time=1", "no time before the warning"),
        ("cluster.encoders.pointmpl.gpus=2", "Did you mean 'pointmlp'"),
        ("cluster.encoders.dgcnn.gpu=2", "cluster.encoders.dgcnn.gpus"),
        ("cluster.gpus=8", "each needs a cloud"),
    ],
)
def test_a_bad_cluster_file_is_refused(cli, ablation, word, message):
    assert message in cli(*ablation("slurm"), "--dry-run", word, status=2)
