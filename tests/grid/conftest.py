import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import torch

from ssl3d.core.workspace import Workspace
from ssl3d.geometry import make_patches

ROOT = Path(__file__).parents[2]
SSL3D = sys.executable, "-m", "ssl3d"
_INHERITED = "PATH", "LANG", "LC_", "LD_", "OMP_", "OPENBLAS_", "TORCHINDUCTOR_VEC_ISA_OK"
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


class Site:
    """tools/cluster.sh, and ways to act on its login host as the administrator or the unprivileged user."""

    def __init__(self, folder):
        self.folder, self.process, self.started = folder, None, []
        self.home = folder / "state" / "home"
        self.workspace = Workspace(self.home / "espacio de trabajo ñ")
        self.environment = {}
        """The user's own variables."""

    def start(self, conf="", gpus=False, max_jobs=50):
        state = self.folder / "state"
        state.mkdir()
        if gpus:
            conf += "\nGresTypes=gpu\nAccountingStorageTRES=gres/gpu\nNodeName=DEFAULT Gres=gpu:1"
            (state / "gres.conf").write_text("Name=gpu File=/dev/null\n")
        paths = [sys.base_prefix, sys.prefix, *filter(None, [os.environ.get("SSL3D_TEST_DATA")])]
        settings = {"DIR": state, "CONF": conf, "MAX_JOBS": max_jobs, "PATHS": ":".join(paths)}
        # Earlier tests leave variables behind, such as the compiler's cache, which is the administrator's.
        inherited = {key: x for key, x in os.environ.items() if key.startswith(_INHERITED)}
        environment = inherited | {f"CLUSTER_{key}": str(value) for key, value in settings.items()}
        # The site lasts until its input closes, so it cannot outlive the tests.
        line = [ROOT / "tools" / "cluster.sh", "--root", "sh", "-c", "echo ready; cat"]
        self.process = subprocess.Popen(line, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment)
        assert self.process.stdout.readline() == b"ready\n"
        (self.login,) = psutil.Process(self.process.pid).children()[0].children()
        path = f"{self.home}:{Path(sys.executable).parent}:{state}/bin:{os.environ['PATH']}:/usr/sbin"
        self.inside = environment | {
            "SLURM_CONF": f"{state}/slurm.conf",
            "PATH": path,
            "PYTHONPATH": str(ROOT),
        }
        self.inside["SSL3D_WORKSPACE"] = str(self.workspace.root)

    def stop(self):
        if self.process:
            self.process.communicate()
        for process in self.started:
            process.communicate()

    def _popen(self, words, environment):
        enter = ["nsenter", f"--target={self.login.pid}", "--net", "--uts", "--mount", "--pid"]
        line = [*enter, "env", f"--chdir={self.home}", *map(str, words)]
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return subprocess.Popen(line, env=self.inside | environment, text=True, **pipes)

    def admin(self, line):
        return output(self._popen(shlex.split(line), {}))

    def spawn(self, *words, **environment):
        self.started.append(self._popen(["site", "user", *words], self.environment | environment))
        return self.started[-1]

    def user(self, line):
        return output(self.spawn(*shlex.split(line)))

    def ssl3d(self, *words, status=0, **environment):
        """Run a command as the user: its document, or its message if it has none."""
        process = self.spawn(*SSL3D, *words, "--json", **environment)
        out, err = finish(process, status)
        return json.loads(out) if out else err

    def ablation(self, **changes):
        """Write a tiny ablation, with `changes`, and give the words that launch it."""
        (self.home / "trial.yaml").write_text(json.dumps(TINY | changes))
        return "grid", "--ablation", self.home / "trial.yaml"

    def plugin(self, source):
        (self.home / "plugin.py").write_text(source)
        self.environment |= {"PYTHONPATH": f"{ROOT}:{self.home}", "SSL3D_PLUGINS": "plugin"}

    def schedule(self, on):
        for partition in ("main", "high", "private", "secret"):
            self.admin(f"scontrol update PartitionName={partition} State={'UP' if on else 'DOWN'}")

    def queue(self, format="%i"):
        return self.admin(f"squeue --noheader --all --array --format='{format}'").splitlines()

    def runs(self):
        return self.ssl3d("status")["runs"]

    def log(self, run):
        return "".join(log["text"] for log in self.ssl3d("logs", run["id"], "--lines", 10_000)["logs"])

    def ranks(self):
        """The living processes of the jobs' ranks, in the order of their ranks."""
        found = []
        for process in self.login.children(recursive=True):
            with suppress(psutil.Error, KeyError):  # A dying process has no variables.
                if process.name().startswith("python") and "submitit.core._submit" in process.cmdline():
                    found.append((process.environ()["SLURM_PROCID"], process))
        return [process for _, process in sorted(found, key=lambda pair: pair[0])]


def finish(process, status=0):
    out, err = process.communicate(timeout=900)
    assert process.returncode == status, out + err
    return out, err


def output(process):
    return finish(process)[0]


@pytest.fixture(scope="session")
def _compiled_kernels():
    """The site's user cannot add to numba's cache in the checkout, so every site would compile anew."""
    make_patches(torch.rand(1, 64, 3), 8, 8)


@pytest.fixture
def site(_compiled_kernels):
    path = f"{os.environ['PATH']}:/usr/sbin"
    tools = ("slurmctld", "slurmd", "slurmdbd", "mariadbd", "munged", "ip", "unshare", "nsenter")
    usable = all(shutil.which(tool, path=path) for tool in tools) and os.geteuid() == 0
    if (
        not usable
        or subprocess.run(["unshare", "--net", "--pid", "--fork", "--mount-proc", "true"]).returncode
    ):
        reason = "the test cluster needs root, namespaces, and the packages that tools/cluster.sh names"
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
    # munge wants a short path that everybody can search, which pytest's folders are not.
    with tempfile.TemporaryDirectory() as folder:
        Path(folder).chmod(0o755)
        site = Site(Path(folder))
        yield site
        site.stop()


# It slows the steps, so that no run ends before SLURM has got round to it.
SLOW_STEPS = """
import os, time
from ssl3d.core.heartbeat import heartbeat
step = heartbeat.step
def slow_step():
    step()
    time.sleep(0.5 * os.path.exists(os.path.expanduser("~/slow")))
heartbeat.step = slow_step
"""


@pytest.fixture
def slow(site):
    """Start the site. Its runs take half a second a step until this file is deleted."""
    site.start()
    site.plugin(SLOW_STEPS)
    (site.home / "slow").touch()
    return site.home / "slow"


@pytest.fixture
def plugins(tmp_path, monkeypatch):
    from plugin_files import PluginFiles

    files = PluginFiles(tmp_path / "plugins", monkeypatch)
    yield files
    files.unload()


@pytest.fixture
def studies(workspace, cli, tmp_path, monkeypatch, plugins):
    from tiny_studies import Studies

    return Studies(workspace, cli, tmp_path, monkeypatch)
