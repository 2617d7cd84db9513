"""Trains a few steps under each engine. Run by torchrun, it saves what each rank reaches."""

import gc
import sys
from contextlib import closing
from itertools import product
from pathlib import Path
from unittest.mock import patch

import torch
from tiny import POINTS, boxes, pretext_over
from torch import nn
from torch.utils._pytree import tree_map

from ssl3d.core.errors import WorkFailed
from ssl3d.core.workspace import Workspace
from ssl3d.encoders import ENCODERS
from ssl3d.evaluation.partseg import Segmentation
from ssl3d.layers.norm import sharing_statistics
from ssl3d.layers.sharing import BatchDivision
from ssl3d.models.networks import PointLabeller
from ssl3d.pretexts import Objective
from ssl3d.training import TrainSettings, join_ranks
from ssl3d.training.checkpoints import Checkpoints
from ssl3d.training.engine import make_engine
from ssl3d.training.strategy import Strategy

ENGINES = {
    "ddp-flat": Strategy("flat"),
    "zero0-flat": Strategy("flat", 0),
    "zero1-flat": Strategy("flat", 1),
    "ddp": Strategy("module"),
    **{f"zero{stage}": Strategy("module", stage) for stage in range(4)},
    **{f"zero{stage}-offload": Strategy("module", stage, offload=True) for stage in (2, 3)},
}
PRETEXTS = ["byol", "colorize", "simclr"]
SEED, STEPS, POISONED_STEP = 3, 3, 1
SHARED = [
    *((encoder, "simsiam") for encoder in ("pointnet", "pointnet2", "dgcnn", "pointmlp")),
    *(("transformer", method) for method in ("swav", "jepa", "regions", "partseg")),
    ("surfelnet", "asymdsd"),
    ("plugin", "plugin"),
]


def settings_for(pretext):
    micro_batch = None if pretext == "simclr" else 5
    # A low rate, since rounding differences grow until a maximum changes its winner.
    return TrainSettings(
        steps=STEPS, batch_size=10, micro_batch_size=micro_batch, clip=0.5, warmup=0.5, lr=1e-4
    )


def without_dropout(objective):
    for layer in objective.modules():
        if isinstance(layer, nn.Dropout):
            layer.p = 0
    return objective


def objective_for(pretext, ranks):
    """Ranks that share a micro-batch draw their dropout apart, which one process cannot imitate."""
    objective = pretext_over("transformer", pretext, **({"momentum": 0.5} if pretext == "byol" else {}))
    return without_dropout(objective) if settings_for(pretext).division(0, ranks).team_size > 1 else objective


def batch_of(pretext, step, place, poisoned=False):
    batch = boxes(settings_for(pretext).micro_batch, seed=10 * step + place)
    if poisoned and (step, place) == (POISONED_STEP, 1):
        batch["points"][-1] = torch.nan
    return batch


def states(pretext, strategy, world, *, poisoned=False, saved=None, first=0, checkpoints=None, compile=False):
    """This rank's part of the state after each step, and then the objective's tensors."""
    objective = objective_for(pretext, world.size)
    engine = make_engine(objective, settings_for(pretext), SEED, world, strategy)
    example = engine.division.own_part(batch_of(pretext, 0, 0))
    speed_up = (lambda gradients: gradients.speed_up(example, compile=True, graph=False)) if compile else None
    history = []
    with engine.started(saved, speed_up):
        for step in range(first, STEPS):
            own = engine.division.own_micro_batches
            engine.step(step, [batch_of(pretext, step, place, poisoned) for place in own])
            state = engine.state() | {"norms": engine.optimiser.norms}
            history.append({name: value.clone() for name, value in state.items()})
            if checkpoints and step == 0:
                checkpoints.save(1, engine.state(), is_sharded=engine.optimiser.layout.is_sharded)
    return [*history, {name: value.clone() for name, value in objective.state_dict().items()}]


class Plugin(Objective):
    """torch's own BatchNorm, on as many rows as the data gives."""

    def __init__(self):
        super().__init__()
        self.dense = nn.Sequential(nn.Conv1d(3, 4, 1), nn.BatchNorm1d(4, momentum=None), nn.Tanh())
        self.sparse = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4, affine=False), nn.Tanh())

    def prepare(self, batch):
        return batch["points"].float()

    def forward(self, points):
        features, chosen = self.dense(points.mT).mT, points[..., 0] > 0.2
        return {"loss": self.sparse(features[chosen]).sum() / len(points)}


class Branching(Plugin):
    """Which of its layers a step uses, or in which order, depends on the data, and so on the rank."""

    def __init__(self, swaps):
        super().__init__()
        self.swaps, self.turn = swaps, nn.Parameter(torch.randn(4, 4).T)

    def forward(self, points):
        features, layers = self.dense[0](points.mT).mT, [self.sparse[0], lambda x: x @ self.turn]
        for layer in layers if points.mean() > 0 else layers[::-1] if self.swaps else layers[1:]:
            features = layer(features)
        return {"loss": features.square().mean()}


def branching_moments(world, name="zero0", swaps=False):
    """The optimiser's moments, or why the engine refused."""
    torch.manual_seed(0)
    settings = settings_for("byol").replace(clip=0)
    try:
        with make_engine(Branching(swaps), settings, SEED, world, ENGINES[name]).started() as engine:
            for step, signs in enumerate([(1, -1), (-1, -1), (-1, 1)]):
                points, own = boxes(5)["points"], engine.division.own_micro_batches
                engine.step(step, [{"points": points + signs[place]} for place in own])
            return torch.cat([moments.flatten() for moments in engine.optimiser.moments])
    except WorkFailed as error:
        return str(error)


def shared_gradient(encoder, method, division):
    """One rank's weighted loss and gradient on a micro-batch of 8, and then its running statistics."""
    torch.manual_seed(0)
    batch = boxes(8)
    if method == "plugin":
        objective = Plugin()
    elif method == "partseg":
        network = ENCODERS.resolve({"name": encoder, "preset": "tiny"}).build()
        objective = Segmentation(PointLabeller(network, 16, 3), None, POINTS)
        batch["parts"] = batch["points"].abs().argmax(2).masked_fill(batch["points"][..., 0] > 0.2, -1)
    elif method == "regions":
        objective = pretext_over(encoder, "simsiam", region_weight=1, regions=4)
    else:
        objective = pretext_over(encoder, method, {"checkpointing": encoder == "pointmlp"})
    own = tree_map(lambda x: x if x is None else division.own_part({"x": x})["x"], objective.prepare(batch))
    with sharing_statistics(without_dropout(objective), division):
        loss = division.loss_weight * objective(own)["loss"]
        learning = [parameter for parameter in objective.parameters() if parameter.requires_grad]
        gradients = torch.autograd.grad(loss, learning, materialize_grads=True)
    statistics = [buffer.flatten() for name, buffer in objective.named_buffers() if "running" in name]
    return loss.detach(), torch.cat([x.flatten() for x in gradients]), torch.cat(statistics)


def traced():
    """A compiler that traces as the real one does, and generates no code."""
    compile = torch.compile
    return patch(
        "torch.compile", lambda f=None, options=None, **more: compile(f, **more | {"backend": "aot_eager"})
    )


def reached_by(world, folder):
    reached = {}
    for name, strategy in ENGINES.items():
        for pretext in PRETEXTS:
            with closing(Checkpoints(folder / f"{pretext}-{name}-{world.size}", None, world)) as checkpoints:
                reached[pretext, name] = states(pretext, strategy, world, checkpoints=checkpoints)
        if world.size == 2:
            reached["poisoned", name] = states("byol", strategy, world, poisoned=True)
    if world.size == 2:
        for name in ("ddp", "zero0-flat", "zero0", "zero2", "zero3"):
            reached["bf16", name] = states("byol", ENGINES[name]._replace(exchange="bf16"), world)
        for name, swaps in product(("zero0", "zero2", "zero3"), (False, True)):
            reached["branching", name, swaps] = branching_moments(world, name, swaps)
        with traced():
            reached["compiled"] = states("simclr", ENGINES["zero0-flat"], world, compile=True)
    if world.size == 3:
        for case in SHARED:
            reached[case] = shared_gradient(*case, BatchDivision(8, 1, world.rank, 3))
        for source, name in [("zero3-2", "zero2"), ("zero1-2", "zero3"), ("ddp-2", "zero3-offload")]:
            saved = Checkpoints(folder / f"simclr-{source}", None, world).load(1)
            reached["resumed", source] = states("simclr", ENGINES[name], world, saved=saved, first=1)
    return reached


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    world = join_ranks(Workspace.at(folder))
    states("byol", ENGINES["zero0"], world)
    gc.freeze()  # Every engine collects garbage, which would go through all that was imported.
    torch.save(reached_by(world, folder), folder / f"{world.rank}-of-{world.size}.pt")
    world.leave()
