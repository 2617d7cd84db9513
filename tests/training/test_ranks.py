"""Ranks that cannot work together say why, and do not wait for long."""

import os
import socket
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from tiny import RUN

from ssl3d.core.errors import BadInput, WorkFailed
from ssl3d.training import World, ranks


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
