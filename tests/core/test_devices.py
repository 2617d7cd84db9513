"""The choice of a device, on machines that are made up of a script for nvidia-smi and torch's answers."""

import os
import socket
import tempfile
from pathlib import Path

import pytest
import torch

from ssl3d.core.devices import set_up_compile_caches, usable_device, visible_gpus
from ssl3d.core.errors import WorkFailed

CUDA_13 = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120", "compute_120"]
CUDA_12_6 = ["sm_50", "sm_60", "sm_70", "sm_75", "sm_80", "sm_86", "sm_90"]


@pytest.fixture
def machine(monkeypatch, tmp_path):
    for name in ("CUDA_VISIBLE_DEVICES", "SLURM_JOB_ID", "SLURM_GPUS_ON_NODE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))

    def make(card=None, driver=580, capability=9.0, cuda="13.0", opens=0, **environment):
        answers = f'case "$1" in *compute_cap) echo {capability};; *) echo "{card}, {driver}.1.2";; esac'
        script = tmp_path / "nvidia-smi"
        script.write_text("#!/bin/sh\n" + (answers if card else "echo No devices were found; exit 6"))
        script.chmod(0o755)
        monkeypatch.setattr(torch, "__version__", "2.13.0+any")
        monkeypatch.setattr(torch.version, "cuda", cuda)
        for name, answer in {
            "is_available": opens > 0,
            "device_count": opens,
            "get_device_capability": divmod(round(10 * capability), 10),
            "get_device_name": card,
            "get_arch_list": CUDA_13 if cuda == "13.0" else CUDA_12_6,
            "set_device": None,
        }.items():
            monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)
        for name, value in environment.items():
            monkeypatch.setenv(name, value)

    return make


@pytest.mark.parametrize("choose", [usable_device, visible_gpus])
@pytest.mark.parametrize(
    ("facts", "remedy"),
    [
        ({"card": "A100", "driver": 550, "capability": 8.0}, "pip install torch==2.13.0+cu126 --index-url"),
        ({"card": "B200", "driver": 570, "capability": 10.0}, "torch==2.13.0+cu129"),
        ({"card": "H100", "cuda": None}, "torch==2.13.0+cu130"),
        ({"card": "V100", "capability": 7.0, "cuda": None}, "torch==2.13.0+cu126"),
        ({"card": "V100", "capability": 7.0, "opens": 1}, "torch==2.13.0+cu126"),
        ({"card": "B200", "capability": 10.0, "cuda": "12.6", "opens": 1}, "torch==2.13.0+cu130"),
        ({"card": "A100", "driver": 470, "capability": 8.0}, "needs driver 525"),
        ({"card": "H100", "CUDA_VISIBLE_DEVICES": "7"}, "check CUDA_VISIBLE_DEVICES"),
        ({"card": "H100", "driver": 550, "SLURM_JOB_ID": "1", "SLURM_GPUS_ON_NODE": "1"}, "+cu126"),
        ({"SLURM_JOB_ID": "1", "SLURM_GPUS_ON_NODE": "1"}, "was given GPUs"),
    ],
)
def test_a_gpu_that_cannot_be_used_is_refused_with_what_fits(machine, choose, facts, remedy):
    machine(**facts)
    with pytest.raises(WorkFailed) as refusal:
        choose()
    assert remedy in str(refusal.value) and facts.get("card", "") in str(refusal.value)


@pytest.mark.parametrize(
    "facts",
    [
        {},
        {"SLURM_JOB_ID": "1"},
        {"card": "A100", "driver": 550, "SLURM_JOB_ID": "1"},
        {"card": "A100", "driver": 550, "CUDA_VISIBLE_DEVICES": "-1"},
        {"card": "H100", "SLURM_JOB_ID": "1", "SLURM_GPUS_ON_NODE": "4", "CUDA_VISIBLE_DEVICES": ""},
    ],
)
def test_the_cpu_is_used_where_it_is_meant(machine, facts):
    machine(**facts)
    assert (usable_device(), visible_gpus()) == (torch.device("cpu"), [])


@pytest.mark.parametrize(("capability", "cuda"), [(7.0, "12.6"), (8.9, "13.0"), (13.0, "13.0")])
def test_each_rank_and_worker_gets_its_own_gpu(machine, monkeypatch, capability, cuda):
    machine("any", capability=capability, cuda=cuda, opens=2)
    assert [str(usable_device(rank)) for rank in (0, 1)] == ["cuda:0", "cuda:1"]
    assert visible_gpus() == ["0", "1"]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5, GPU-a1,99")
    assert visible_gpus() == ["5", "GPU-a1"]


@pytest.fixture
def caches(monkeypatch, tmp_path, workspace):
    """Inductor's and Triton's folders, for a process that starts with the given variables."""
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))

    def set_up(**environment):
        monkeypatch.setattr(os, "environ", environment)
        set_up_compile_caches(workspace)
        return [Path(environment[f"{name}_CACHE_DIR"]) for name in ("TORCHINDUCTOR", "TRITON")]

    return set_up


def test_nodes_share_inductors_cache_and_not_tritons(caches, workspace, monkeypatch, tmp_path):
    inductor, triton = caches()
    assert inductor.parent == workspace.cache
    assert triton.parent == tmp_path and triton.stat().st_mode & 0o077 == 0
    assert caches(TORCHINDUCTOR_CACHE_DIR="/tmp/torchinductor_me") == [inductor, triton]
    monkeypatch.setattr(socket, "gethostname", lambda: "another-node")
    assert caches()[0] == inductor and caches()[1] != triton
    assert caches(TORCHINDUCTOR_CACHE_DIR="a", TRITON_CACHE_DIR="b") == [Path("a"), Path("b")]


def test_a_triton_cache_that_another_user_owns_is_not_used(caches, monkeypatch, tmp_path):
    monkeypatch.setattr(os, "getuid", lambda: 54321)
    planted = tmp_path / f"ssl3d-triton-54321-{socket.gethostname()}"
    planted.mkdir()
    assert caches()[1] != planted


@pytest.mark.gpu
def test_this_gpu_is_usable():
    assert torch.ones(2, device=usable_device()).sum() == 2
    assert len(visible_gpus()) == torch.cuda.device_count()


def test_a_broken_driver_is_refused_and_a_login_node_without_one_is_not(machine, tmp_path):
    machine()
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho Driver/library version mismatch; exit 18")
    with pytest.raises(WorkFailed, match="nvidia-smi says: Driver/library version mismatch"):
        usable_device()
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho It could not communicate with the driver; exit 9")
    assert Path("/dev/nvidia0").exists() or usable_device().type == "cpu"
