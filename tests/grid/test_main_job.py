"""`full`, shrunk by overrides, on real shapes and on a site where everything goes wrong."""

import json
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from mlflow import MlflowClient

from ssl3d.runs import Folder

pytestmark = pytest.mark.cluster

LAUNCHER = Path(__file__).parents[2] / "launchers" / "grid.py"
SHRUNK = [
    *("--ablation", "full", "--only", "encoder=transformer,pointmlp", "--only", "dataset=scannet"),
    *("encoder.preset=tiny", "pretext.preset=tiny", "points=64", "train.steps=5", "train.batch_size=8"),
    *("engine=deepspeed", "train.checkpoint_every=1", "monitor.every=0"),
    *("cluster.nodes=2", "cluster.cpus=2", "cluster.stall=20"),
]
PROBE = "evaluate={task: probe, dataset: modelnet40, limit: 400}"
SCORE = "modelnet40/probe-limit400/svm_accuracy"
COMPILED = "--only", "encoder=transformer", "--only", "pretext=mae", "train.compile=true"
NAME = "{SLURM_JOB_ID}-{SLURM_SRUN_COMM_PORT}.{SLURM_PROCID}"
# While the folder ~/held exists, a rank stays at its third step until its file there is deleted.
HOLDING = f"""
import contextlib, itertools, os, pathlib, time
from ssl3d.core.heartbeat import heartbeat
step, steps = heartbeat.step, itertools.count(1)
def holding_step():
    step()
    if next(steps) == 3:
        name = "{NAME}".format(**os.environ)
        with contextlib.suppress(FileNotFoundError):
            (file := pathlib.Path.home() / "held" / name).touch()
        while file.exists():
            time.sleep(0.2)
            step()
heartbeat.step = holding_step
"""


def test_the_grid_outlives_its_faults_with_the_same_weights_and_reaches_mlflow(site, real_data, until):
    def launch(*words):
        out, err = (process := site.spawn("python", LAUNCHER, *words, "--json")).communicate()
        assert process.returncode == 0, err + "".join(site.log(run) for run in site.runs() if run["cause"])
        return json.loads(out)

    def held_job():
        """Give both ranks of a run that has a checkpoint to resume from, and their files in `held`."""
        attempts = defaultdict(list)
        for rank in site.ranks():
            with suppress(psutil.Error, KeyError):  # It has ended meanwhile.
                if (file := held / NAME.format(**rank.environ())).exists():
                    attempts[file.stem].append((rank, file))
        return next((tuple(zip(*pairs, strict=True)) for pairs in attempts.values() if pairs[1:]), None)

    def let_go(files):
        for file in files:
            file.unlink()

    site.start()
    site.plugin(HOLDING)
    site.ssl3d("data", "pack", real_data / "modelnet40", "--name", "modelnet40", "--up", "z", "--points", 256)
    site.ssl3d("data", "pack", real_data / "scenes", "--name", "scannet")
    launch(*SHRUNK[:2], *SHRUNK[4:], *COMPILED, PROBE)
    until(lambda: not site.queue(), pause=1)
    (held := site.home / "held").mkdir()
    held.chmod(0o777)
    assert launch(*SHRUNK, PROBE)["jobs"] > 25

    (_, frozen), files = until(held_job, pause=0.5)
    frozen.suspend()
    let_go(files)
    until(lambda: not frozen.is_running())
    for fault, remedy in [("cut", "mend"), ("kill", "start")]:
        ranks, files = until(held_job, pause=0.5)
        victim, peer = ranks if fault == "kill" else ranks[::-1]
        node = victim.environ()["SLURMD_NODENAME"]
        site.admin(f"site {fault} {node}")
        let_go(files)
        until(lambda: not peer.is_running())  # noqa: B023
        site.admin(f"site {remedy} {node}")
    until(held_job, pause=0.5)
    site.user(f"scancel {' '.join(site.queue()[::2])}")
    held.rename(site.home / "released")

    runs = launch(*SHRUNK, PROBE, "--wait")["runs"]
    trained = [run for run in runs if run["pretext"] != "none"]
    assert sorted(run["rung"] for run in trained) == ["compiled"] + ["eager"] * 15
    environments = [Folder(Path(run["path"])).result()["environment"] for run in trained]
    assert {(each["ranks"], each["user"]) for each in environments} == {(2, "researcher")}

    client = MlflowClient(site.ssl3d("sync")["tracking_uri"])
    tracked = client.search_runs([client.get_experiment_by_name("full").experiment_id])
    scores = {run.info.run_name: run.data.metrics[SCORE] for run in tracked}
    assert scores == {run["name"]: run["metrics"][SCORE] for run in runs}
    assert all(score > 0.1 for name, score in scores.items() if name.startswith("transformer"))

    resumed = [Path(run["path"]) for run in trained if "Resuming at step" in site.log(run)]
    assert len(resumed) >= 2
    interrupted = [path.rename(site.home / path.name) for path in resumed]
    assert launch(*SHRUNK, "evaluate=[]")["jobs"] == len(resumed)
    until(lambda: not site.queue(), pause=1)
    weights = Path("model", "model.safetensors")
    for again, first in zip(resumed, interrupted, strict=True):
        assert (again / weights).read_bytes() == (first / weights).read_bytes()
