"""A plugin that gives a CPU the rungs of a GPU, and breaks those that $BROKEN names on ranks $BROKEN_RANK.

Only what needs a card is replaced: a capture that succeeds leaves the step as it is, and so does compiling.
"""

import errno
import os
import signal

import torch

from ssl3d import geometry
from ssl3d.grid import doctor
from ssl3d.layers import memory
from ssl3d.training import gradients, ladder
from ssl3d.training.engine import Engine

is_victim = os.environ.get("RANK", os.environ.get("SLURM_PROCID", "0")) in os.environ.get("BROKEN_RANK", "0")
broken = os.environ.get("BROKEN", "").split() if is_victim else []
real_step = Engine.step


def compile(forward, **_):
    if "compile" in broken:
        raise RuntimeError("no compiler")
    if "disk" in broken:
        raise OSError(errno.ESTALE, "Stale file handle")
    if "crash" in broken:
        os.kill(os.getpid(), signal.SIGKILL)

    def reversed_gradient(views):
        loss = forward(views)["loss"]
        return {"loss": 2 * loss.detach() - loss}

    return reversed_gradient if "gradient" in broken else forward


def capture(compute, example):
    if "capture" in broken:
        # As on a GPU, this process cannot train any more.
        Engine.step = None
        raise RuntimeError("operation not permitted when stream is capturing")
    return compute


def step(self, step, batches):
    is_short = ("memory" in broken and not memory._recomputing_everywhere) or (
        "whole-memory" in broken and self.strategy.zero != 3
    )
    if "all-memory" in broken or (is_short and step == 2):
        raise torch.OutOfMemoryError("CUDA out of memory")
    return real_step(self, step, batches)


doctor.visible_gpus = lambda: ["0"]
ladder.has_fast_path = lambda device: True
geometry.triton_fault = lambda device: "This node has no C compiler." if "triton" in broken else None
torch.compile, gradients.capture, Engine.step = compile, capture, step
