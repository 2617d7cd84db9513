"""Store a small workspace with every format of this release, which later versions must open.

python tools/make_released.py tests/released/VERSION

Run it once for a release. It leaves out caches, logs, pictures and MLflow, which can all be made again.
"""

import getpass
import json
import platform
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import chdir, suppress
from pathlib import Path
from typing import Any
from unittest.mock import patch
from zipfile import ZipFile

import numpy as np
import torch

import ssl3d
from ssl3d.cli.main import main
from ssl3d.core.errors import Stopped
from ssl3d.core.workspace import Workspace
from ssl3d.data.shards import write_sealed
from ssl3d.runs import all_runs
from ssl3d.runs.rates import Rate, keep_rates
from ssl3d.training.engine import Engine

STUDY = """\
encoder: {name: pointnet-plain, preset: tiny}
pretext: {name: byol, preset: tiny}
inputs: xyz+rgb+normals+intensity+size
dataset: packed
train: {steps: 4, batch_size: 4, schedule: hold, warmup_steps: 1, snapshots: 2}
then: {train: {schedule: cosine, warmup_steps: 200}}
evaluate: [{task: probe, dataset: packed, snapshots: true}]
"""
LINEAR = "dataset=packed transfer=linear train.steps=2 train.batch_size=4"
STOPPED_RUN = (
    "encoder=pointnet-plain encoder.preset=tiny pretext=simsiam pretext.preset=tiny dataset=packed "
    "train.steps=4 train.batch_size=4 train.checkpoint_every=2 engine.zero=1"
)
ORIGIN = {"user": "someone", "host": "somewhere"}
LEFT_OUT = shutil.ignore_patterns("cache", "mlflow", "reports", "*.png", "*.log", "*.out", "*.pkl", ".lock")


def command(line: str) -> None:
    try:
        main([*line.split(), "--workspace", "."])
    except SystemExit as ending:
        if ending.code:
            raise


def write_shapes(folder: Path) -> None:
    rng = np.random.default_rng(0)
    for kind, extent in {"rod": [1, 1, 9], "slab": [9, 9, 1]}.items():
        (folder / kind).mkdir(parents=True)
        for number in range(8):
            points, normals = rng.uniform(-1, 1, (32, 3)) * extent, rng.normal(size=(32, 3))
            normals /= np.linalg.norm(normals, axis=1, keepdims=True)
            columns = np.hstack([points, rng.integers(256, size=(32, 3)), normals, rng.random((32, 1))])
            header = "x,y,z,red,green,blue,nx,ny,nz,intensity"
            np.savetxt(folder / kind / f"{number}.csv", columns, "%.5g", ",", header=header, comments="")


def fill(workspace: Workspace) -> None:
    write_shapes(Path("../shapes"))
    command("data pack ../shapes --name packed --up z --test-fraction 0.25")
    command("data generate composite --count 60 --name generated points=16")
    command("pretrain encoder=pointnet-plain encoder.preset=tiny pretext=none points=16")
    (control,) = all_runs(workspace)
    # So low a limit is a revision of the task's code, which `versions/` then notes.
    command(f"evaluate {control.path.name} task=probe dataset=generated limit=19 split=validation")
    Path("trial.yaml").write_text(STUDY)
    command("grid --ablation trial.yaml --launcher local cluster.parallel=1")

    (first,) = (run for run in all_runs(workspace) if run.held.exists())
    run = first.path.name
    command(f"evaluate {run} task=finetune {LINEAR}")
    command(f"evaluate {run} task=fewshot ways=2 shots=2 queries=2 folds=2 {LINEAR}")
    command(f"export {run} --out exported")
    command("evaluate exported task=retrieval dataset=packed")
    keep_rates(workspace, [Rate.of(first.record().settings, "a made-up card", 1000.0, "bench")])

    encoder = ssl3d.load_encoder("exported")
    points = torch.rand(4, 32, 11, generator=torch.Generator().manual_seed(0))
    np.savez("features.npz", points=points, features=encoder(points).pooled.detach())
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2"]
    subprocess.run([*torchrun, __file__, "--rank"], check=True)


def stop_midway() -> None:
    """Be one of two ranks of a run that stops after its checkpoint, of which each writes a shard."""
    step = Engine.step

    def stopping(engine: Engine, at: int, batches: Any) -> Any:
        if at == 2:
            raise Stopped(signal.SIGTERM)
        return step(engine, at, batches)

    with patch.object(Engine, "step", stopping), suppress(SystemExit):
        command(f"pretrain {STOPPED_RUN}")


def make_anonymous(target: Path, scratch: str) -> None:
    """Take this machine's names out of the documents, and refuse any that is left."""
    for path in target.rglob("*.json"):
        document = json.loads(text := path.read_text().replace(scratch, ""))
        if "user" in document.get("environment", {}):
            text = json.dumps(document | {"environment": document["environment"] | ORIGIN}, indent=1)
        path.write_text(text)
        if document.pop("seal", None):
            del document["format"]
            write_sealed(path, document)
    names = scratch, str(Path(ssl3d.__file__).parent), f'"{platform.node()}"', f'"{getpass.getuser()}"'
    for path in filter(Path.is_file, target.rglob("*")):
        content = path.read_bytes()
        if path.suffix == ".zip":
            with ZipFile(path) as archive:
                content = b"".join(map(archive.read, archive.namelist()))
        if found := [name for name in names if name.encode() in content]:
            sys.exit(f"{path} holds {found[0]}.")


def make(target: Path) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        workspace = Workspace.at(Path(scratch, "workspace"))
        workspace.root.mkdir()
        with chdir(workspace.root):
            fill(workspace)
        shutil.copytree(workspace.root, target, ignore=LEFT_OUT)
        make_anonymous(target, str(workspace.root.parent))


if __name__ == "__main__":
    if sys.argv[1] == "--rank":
        stop_midway()
    else:
        make(Path(sys.argv[1]))
