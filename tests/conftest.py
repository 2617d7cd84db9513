import gc
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

# Tests run side by side, and bit-for-bit comparisons need one thread count.
os.environ["OMP_NUM_THREADS"] = "1"
# Inductor's scalar code for a CPU needs no trial builds, and compiles several times faster.
os.environ["TORCHINDUCTOR_VEC_ISA_OK"] = "0"
# Outside the test cluster, which sets its own, SLURM's commands must not look for a real one.
os.environ["SLURM_CONF"] = os.devnull
for inherited in (
    "SSL3D_WORKSPACE",
    "SSL3D_PLUGINS",
    "SSL3D_DATASETS",
    "SSL3D_SCRATCH",
    "MLFLOW_TRACKING_URI",
):
    os.environ.pop(inherited, None)

# A worker takes a whole file. These go first, so that no worker is left alone with one at the end.
LONGEST = [
    *("grid/test_interruptions", "grid/test_main_job", "test_docs", "training/test_engines"),
    *("grid/test_jobs", "training/test_ladder", "grid/test_local", "grid/test_submitting"),
    *("training/test_check", "pretexts/test_all_pairs", "tracking/test_ui", "training/test_runs"),
]


def pytest_collection_modifyitems(items):
    places = {Path(__file__).parent / f"{name}.py": place for place, name in enumerate(LONGEST)}
    items.sort(key=lambda item: places.get(item.path, len(places)))


def pytest_configure(config):
    # Started in the background, pytest and its children would ignore the Ctrl-C that tests send.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # DeepSpeed and the commands take any GPU that they see, and all but the `gpu` tests expect a CPU.
    if not config.option.markexpr.startswith("gpu"):
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


def pytest_unconfigure():
    gc.unfreeze()  # Otherwise Triton reports its objects as leaked.


@pytest.fixture(scope="module", autouse=True)
def _small_heap():
    """Every training ends with a collection, which would go through all that has been imported."""
    gc.collect()
    gc.freeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device, and `pytest -m gpu`")
    if item.get_closest_marker("browser") and not shutil.which("chromium"):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs chromium on PATH")


@pytest.fixture(scope="session")
def real_data():
    """The folder of real shapes, which may not be redistributed."""
    if not os.environ.get("SSL3D_TEST_DATA"):
        pytest.skip("SSL3D_TEST_DATA is not set")
    return Path(os.environ["SSL3D_TEST_DATA"])


@pytest.fixture
def workspace(tmp_path):
    from ssl3d.core.workspace import Workspace

    return Workspace.at(tmp_path / "espacio de trabajo ñ")


@pytest.fixture
def cli(workspace, capfd):
    """Run a command in this process with --json: its document, or its message if it should fail."""
    from ssl3d.cli.main import main

    def run(*words, status=0):
        capfd.readouterr()
        with pytest.raises(SystemExit) as ending:
            main([*map(str, words), "--workspace", str(workspace.root), "--json"])
        out, err = capfd.readouterr()
        assert ending.value.code == status, err
        return json.loads(out) if status == 0 else err

    return run


@pytest.fixture
def spawn(workspace):
    """Start a command as a process of its own, for tests that signal or kill it."""
    started = []

    def start(*words, **options):
        line = [sys.executable, "-m", "ssl3d", *map(str, words), "--workspace", str(workspace.root), "--json"]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        started.append(subprocess.Popen(line, **pipes | options))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.communicate()
