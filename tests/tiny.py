"""Networks and batches that take milliseconds."""

import torch

from ssl3d.core.notation import read_assignments
from ssl3d.encoders import ENCODERS
from ssl3d.pretexts import PRETEXTS, resolve_pretext
from ssl3d.runs import Folder
from ssl3d.training import World, plan_run
from ssl3d.training.strategy import Strategy

ALONE = World(0, 1, torch.device("cpu"))
POINTS = 64
TRAINED = [name for name in PRETEXTS if name != "none"]
# Tiny, a network's larger sizes are the same network.
LEARNING = [
    name
    for name in ENCODERS
    if ENCODERS.resolve(name).trainable and not name.endswith(("-base", "-large", "-giant"))
]
PAIRS = [(encoder, pretext) for encoder in LEARNING for pretext in TRAINED]
RUN = [
    "encoder.preset=tiny",
    "pretext.preset=tiny",
    "dataset=simpleshape-100",
    f"points={POINTS}",
    "train.batch_size=8",
]


def folder_of(workspace, words):
    return Folder.of(workspace, plan_run(workspace, read_assignments(words)))


def ending(folder):
    """All that must not depend on interruptions."""
    timed = ("clouds_per_second", "seconds", "memory_gib")
    curves = [(e.step, {k: x for k, x in e.metrics.items() if k not in timed}) for e in folder.log.read()]
    return (folder.model / "model.safetensors").read_bytes(), curves


def pretext_over(encoder, pretext, encoder_values=(), **values):
    torch.manual_seed(0)
    settings = resolve_pretext({"name": pretext, "preset": "tiny", **values})
    network = ENCODERS.resolve({"name": encoder, "preset": "tiny", **dict(encoder_values)})
    return settings.over(network.trained_through(pooled=settings.trains_pooled).build(), POINTS)


def started(objective, settings, world=ALONE, seed=0, **strategy):
    from ssl3d.training.engine import make_engine

    return make_engine(objective, settings, seed, world, Strategy(**strategy)).started()


def boxes(count=8, points=POINTS, seed=0, device="cpu"):
    """A raw batch: surfaces of random boxes, coloured by position."""
    generator = torch.Generator().manual_seed(seed)
    cloud = torch.randn(count, points, 3, generator=generator)
    cloud = (
        cloud
        / cloud.abs().amax(2, keepdim=True)
        * (0.1 + 0.47 * torch.rand(count, 1, 3, generator=generator))
    )
    return {"points": cloud.half().to(device), "colors": ((cloud + 1) * 127).byte().to(device)}
