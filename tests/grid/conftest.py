import json
import os
import shlex
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

import psutil
import pytest

SCRIPT = Path(__file__).parents[2] / "tools" / "cluster.sh"
COMMANDS = ("sbatch", "scancel", "scontrol", "sinfo", "squeue")
TINY = {
    "encoder": {"name": "pointnet-plain", "preset": "tiny"},
    "pretext": {"name": "simsiam", "preset": "tiny"},
    "dataset": "simpleshape-64",
    "points": 64,
    "train": {"steps": 3, "batch_size": 4},
    "monitor": {"every": 0},
    "evaluate": [{"task": "probe", "dataset": "simpleshape-64", "limit": 32}],
}


@pytest.fixture
def ablation(tmp_path):
    """Write a tiny ablation, with `changes`, and give the words that launch it."""

    def write(launcher="local", **changes):
        path = tmp_path / "trial.yaml"
        path.write_text(json.dumps(TINY | changes))
        return "grid", "--ablation", path, "--launcher", launcher

    return write


@pytest.fixture
def until():
    """Wait for a condition, and return its value."""

    def wait(condition, pause=0.1):
        deadline = time.monotonic() + 600
        while not (value := condition()):
            assert time.monotonic() < deadline
            time.sleep(pause)
        return value

    return wait


class Slurm:
    """tools/cluster.sh, with commands on PATH that enter its network."""

    def __init__(self, folder, monkeypatch):
        self.folder, self.monkeypatch, self.process = folder, monkeypatch, None

    def start(self, conf="", gpus=False):
        state = self.folder / "state"
        state.mkdir()
        if gpus:
            conf += "\nGresTypes=gpu\nNodeName=DEFAULT Gres=gpu:1"
            (state / "gres.conf").write_text("Name=gpu File=/dev/null\n")
        environment = os.environ | {"CLUSTER_DIR": str(state), "CLUSTER_CONF": conf}
        # The cluster lasts until its input closes, so it cannot outlive the tests.
        line = [SCRIPT, "sh", "-c", "echo ready; cat"]
        self.process = subprocess.Popen(line, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment)
        assert self.process.stdout.readline() == b"ready\n"
        (inside,) = psutil.Process(self.process.pid).children()
        self.enter = {name: f"nsenter --target {inside.pid} --net {shutil.which(name)}" for name in COMMANDS}
        self.plain = {name: shutil.which(name) for name in COMMANDS}
        for name in COMMANDS:
            self.wrap(name)
        self.monkeypatch.setenv("PATH", f"{self.folder}:{os.environ['PATH']}")
        self.monkeypatch.setenv("SLURM_CONF", str(state / "slurm.conf"))
        self.monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")

    def wrap(self, name, before="", after=""):
        """Let the command run these lines of shell around itself."""
        in_a_job = f'[ -z "$SLURM_JOB_ID" ] || exec {self.plain[name]} "$@"'
        (self.folder / name).write_text(
            f'#!/bin/sh\n{in_a_job}\n{before}\n{self.enter[name]} "$@" || exit\n{after}\n'
        )
        (self.folder / name).chmod(0o755)

    def __call__(self, line):
        return subprocess.run(shlex.split(line), check=True, stdout=subprocess.PIPE, text=True).stdout

    def schedule(self, on):
        for partition in ("main", "high"):
            self(f"scontrol update PartitionName={partition} State={'UP' if on else 'DOWN'}")

    def queue(self):
        return self("squeue --noheader --array --format=%i").split()

    def ranks(self):
        processes = psutil.Process(self.process.pid).children(recursive=True)
        ranks = [p for p in processes if p.name().startswith("python")]
        return sorted(ranks, key=lambda process: process.environ()["SLURM_PROCID"])


@pytest.fixture
def slurm(monkeypatch):
    path = f"{os.environ['PATH']}:/usr/sbin"
    tools = ("slurmctld", "slurmd", "munged", "ip", "unshare", "nsenter")
    usable = all(shutil.which(tool, path=path) for tool in tools) and os.geteuid() == 0
    if (
        not usable
        or subprocess.run(["unshare", "--net", "--pid", "--fork", "--mount-proc", "true"]).returncode
    ):
        reason = "the test cluster needs root, namespaces, and Debian's slurm-wlm, munge and iproute2"
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
    # munge wants a short path that everybody can search, which pytest's folders are not.
    with tempfile.TemporaryDirectory() as folder:
        Path(folder).chmod(0o755)
        cluster = Slurm(Path(folder), monkeypatch)
        yield cluster
        if cluster.process:
            cluster.process.communicate()
