"""`full`, shrunk by overrides, on real shapes and on a site where everything goes wrong."""

import json
from pathlib import Path

import pytest
from mlflow import MlflowClient

from ssl3d.runs import Folder

pytestmark = pytest.mark.cluster

LAUNCHER = Path(__file__).parents[2] / "launchers" / "grid.py"
SHRUNK = [
    *("--ablation", "full", "--only", "encoder=transformer,pointmlp", "--only", "dataset=scannet"),
    *("encoder.preset=tiny", "pretext.preset=tiny", "points=64", "train.steps=60", "train.batch_size=64"),
    *("engine=deepspeed", "train.checkpoint_every=3", "monitor.every=0"),
    *("cluster.nodes=2", "cluster.cpus=2", "cluster.stall=20"),
]
PROBE = "evaluate={task: probe, dataset: modelnet40, limit: 400}"
SCORE = "modelnet40/probe-limit400/svm_accuracy"
COMPILED = "--only", "encoder=transformer", "--only", "pretext=mae", "train.compile=true"


def test_the_grid_outlives_its_faults_with_the_same_weights_and_reaches_mlflow(site, slow, real_data, until):
    def launch(*words):
        out, err = (process := site.spawn("python", LAUNCHER, *words, "--json")).communicate()
        assert process.returncode == 0, err + "".join(site.log(run) for run in site.runs() if run["cause"])
        return json.loads(out)

    def narrowed(*words):
        """The shrunk grid, with these filters in place of its choice of encoders."""
        return *SHRUNK[:2], *SHRUNK[4:], *words

    def ranks_in_training():
        """Wait for a two-host run that has a checkpoint to resume from."""
        for run in site.runs():
            writer = Folder(Path(run["path"])).writer()
            is_midway = run["state"] == "running" and 3 < run.get("step", 0) < 40
            if is_midway and writer and len(ranks := site.ranks(writer.slurm_job)) == 2:
                return ranks
        return None

    slow.unlink()
    site.ssl3d("data", "pack", real_data / "modelnet40", "--name", "modelnet40", "--up", "z")
    site.ssl3d("data", "pack", real_data / "scenes", "--name", "scannet")
    launch(*narrowed(*COMPILED), PROBE, "--wait")
    slow.touch()
    assert launch(*SHRUNK, PROBE)["jobs"] > 25

    frozen = until(ranks_in_training, pause=0.5)[1]
    frozen.suspend()
    until(lambda: not frozen.is_running())
    for fault, remedy in [("cut", "mend"), ("kill", "start")]:
        victim, peer = until(ranks_in_training, pause=0.5)[:: 1 if fault == "kill" else -1]
        node = victim.environ()["SLURMD_NODENAME"]
        site.admin(f"site {fault} {node}")
        until(lambda: not peer.is_running())  # noqa: B023
        site.admin(f"site {remedy} {node}")
    until(ranks_in_training, pause=0.5)
    site.user(f"scancel {' '.join(site.queue()[::2])}")
    slow.unlink()

    runs = launch(*SHRUNK, PROBE, "--wait")["runs"]
    trained = [run for run in runs if run["pretext"] != "none"]
    assert sorted(run["rung"] for run in trained) == ["compiled"] + ["eager"] * 13
    environments = [Folder(Path(run["path"])).result()["environment"] for run in trained]
    assert {(each["ranks"], each["user"]) for each in environments} == {(2, "researcher")}

    client = MlflowClient(site.ssl3d("sync")["tracking_uri"])
    tracked = client.search_runs([client.get_experiment_by_name("full").experiment_id])
    scores = {run.info.run_name: run.data.metrics[SCORE] for run in tracked}
    assert scores == {run["name"]: run["metrics"][SCORE] for run in runs}
    assert all(score > 0.1 for name, score in scores.items() if name.startswith("transformer"))

    resumed = [run for run in trained if "Resuming at step" in site.log(run)]
    assert len(resumed) >= 2
    weights = {run["id"]: Path(run["path"], "model", "model.safetensors").read_bytes() for run in resumed}
    for run in resumed:
        chosen = "--only", f"encoder={run['encoder']}", "--only", f"pretext={run['pretext']}"
        site.workspace.runs.joinpath(run["id"]).rename(site.home / run["id"])
        launch(*narrowed(*chosen), "evaluate=[]")
    until(lambda: not site.queue(), pause=1)
    for run in resumed:
        assert Path(run["path"], "model", "model.safetensors").read_bytes() == weights[run["id"]]
