"""Any ranks work together. Those that cannot say why, and do not wait for long."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from tiny import RUN

from ssl3d.core.errors import BadInput, WorkFailed
from ssl3d.runs import Folder
from ssl3d.training import World, ranks


def test_three_ranks_train_a_plugin_with_changing_shapes_by_default(workspace):
    paths = os.pathsep.join(map(str, (Path(__file__).parent, Path(__file__).parents[2])))
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=3"]
    run = (
        "encoder=voxelnet",
        "pretext=simclr",
        *RUN[1:],
        "train.steps=60",
        "train.lr=0.01",
        "train.log_every=1",
    )
    line = [*torchrun, "-m", "ssl3d", "pretrain", *run, "--json", "--workspace", workspace.root]
    environment = os.environ | {"PYTHONPATH": paths, "SSL3D_PLUGINS": "sparse_net"}
    answer = json.loads(subprocess.check_output(line, env=environment, timeout=600))
    assert (answer["environment"]["ranks"], answer["environment"]["engine"]["step"]) == (3, "module")
    folder = Folder(Path(answer["path"]))
    assert folder.record().settings["train"]["micro_batch_size"] == 8
    losses = [entry.metrics["loss"] for entry in folder.log.read()]
    assert sum(losses[-20:]) < 0.9 * sum(losses[:20])


def test_a_rank_whose_peer_never_comes_says_for_whom_it_waited(spawn):
    task = {"JOB_ID": "1", "STEP_NUM_TASKS": "2", "PROCID": "0", "LOCALID": "0"}
    environment = os.environ | {f"SLURM_{key}": value for key, value in task.items()}
    words = "pretrain", "encoder=pointnet-plain", "pretext=byol", *RUN, "train.micro_batch_size=4"
    process = spawn(*words, env=environment | {"SSL3D_STALL_SECONDS": "2"}, start_new_session=True)
    assert "Rank 0 gives up. No sign of life for 2 s from rank 1." in process.communicate(timeout=300)[1]
    assert process.returncode == 1


@pytest.mark.parametrize(
    ("others_gpu", "visible", "error", "message"),
    [
        (f"{socket.gethostname()} A", 1, BadInput, "2 ranks share one GPU"),
        (f"{socket.gethostname()} B", 1, WorkFailed, "Use --gpus-per-node instead"),
        (f"{socket.gethostname()} B", 2, WorkFailed, "NCCL_DEBUG"),
        ("elsewhere A", 1, WorkFailed, "NCCL_DEBUG"),
    ],
)
def test_an_error_of_nccl_gets_its_likely_cause(monkeypatch, others_gpu, visible, error, message):
    def connect(*_):
        raise dist.DistBackendError("NCCL error: unhandled cuda error")

    monkeypatch.setattr(ranks, "connect", connect)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(uuid="A"))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: visible)
    store = dist.HashStore()
    store.set("gpu/1", others_gpu)
    with pytest.raises(error, match=message):
        ranks._connect_gpus(World(0, 2, torch.device("cuda", 0)), store)
