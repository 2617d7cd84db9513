"""Trains a few steps under each engine. Run by torchrun, it saves what two ranks reach."""

import sys
from pathlib import Path
from unittest.mock import patch

import torch
from tiny import boxes, pretext_over

from ssl3d.core.workspace import Workspace
from ssl3d.training import EngineSettings, TrainSettings, join_ranks
from ssl3d.training.engine import Engine

ENGINES = {
    "ddp": EngineSettings(name="ddp"),
    **{f"zero{stage}": EngineSettings(name="deepspeed", zero=stage) for stage in (0, 1, 2)},
}
# A low rate, since rounding differences grow until a maximum changes its winner.
SETTINGS = TrainSettings(steps=4, batch_size=8, micro_batch_size=4, clip=0.5, warmup=0.5, lr=1e-4)
SEED = 3
POISONED_STEP = 2


def objective_for(pretext):
    values = {"momentum": 0.5} if pretext == "byol" else {}
    return pretext_over("transformer", pretext, **values)


def batch_of(step, place, poisoned=False):
    batch = boxes(4, seed=10 * step + place)
    if poisoned and (step, place) == (POISONED_STEP, 1):
        batch["points"][0] = torch.nan
    return batch


def states(pretext, engine, world, poisoned=False):
    """The state after each step."""
    with Engine(objective_for(pretext), SETTINGS, SEED, world).started(ENGINES[engine]) as stepper:
        history = []
        for step in range(SETTINGS.steps):
            stepper.step(step, [batch_of(step, place, poisoned) for place in stepper.own_micro_batches])
            state = stepper.state() | {"norms": stepper.optimiser.norms}
            history.append({name: value.clone() for name, value in state.items()})
    return history


def whole_batch_gradient(pretext, world):
    """The loss and averaged gradient on one global batch, with BatchNorm frozen."""
    objective = pretext_over("pointnet-plain", pretext).eval()
    prepared = objective.prepare(boxes(8))
    own = torch.utils._pytree.tree_map(lambda x: x.chunk(world.size)[world.rank], prepared)
    forward = torch.compile(objective, fullgraph=True, backend="eager") if world.size > 1 else objective
    loss = forward(own)["loss"]
    gradients = torch.autograd.grad(loss, [p for p in objective.parameters() if p.requires_grad])
    outcome = torch.cat([loss.detach()[None], *(gradient.flatten() for gradient in gradients)])
    return world.reduce(outcome) / world.size


def traced_and_eager_gradients(world):
    """Both gradients of a loss over the whole batch, whose check has collectives inside."""
    compile = torch.compile
    with (
        patch("torch.compile", lambda forward, **_: compile(forward, fullgraph=True, backend="aot_eager")),
        Engine(pretext_over("pointnet-plain", "simclr"), SETTINGS, SEED, world).started(
            ENGINES["ddp"]
        ) as engine,
    ):
        batch = batch_of(0, world.rank)
        eager = engine.gradients(batch, 0).gradient
        engine.gradients.speed_up(batch, compile=True, graph=False)
        return engine.gradients(batch, 0).gradient, eager


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    world = join_ranks(Workspace.at(folder))
    reached = {pretext: whole_batch_gradient(pretext, world) for pretext in ("simclr", "swav", "jepa")}
    reached["checked"] = traced_and_eager_gradients(world)
    for engine in ENGINES:
        reached |= {(pretext, engine): states(pretext, engine, world) for pretext in ("byol", "colorize")}
        reached["poisoned", engine] = states("byol", engine, world, poisoned=True)
    torch.save(reached, folder / f"rank{world.rank}.pt")
    world.leave()
