"""The optimiser step under Accelerate and DeepSpeed. `flat` and `module` are the two ways to take it."""

from ssl3d.pretexts import Objective
from ssl3d.training.engine.base import Engine
from ssl3d.training.engine.flat import FlatEngine
from ssl3d.training.engine.module import ModuleEngine, ShardedEngine
from ssl3d.training.ranks import World
from ssl3d.training.settings import TrainSettings
from ssl3d.training.strategy import Strategy

__all__ = ["Engine", "make_engine"]


def make_engine(
    objective: Objective, settings: TrainSettings, seed: int, world: World, strategy: Strategy
) -> Engine:
    kind = FlatEngine if strategy.step == "flat" else ShardedEngine if strategy.zero == 3 else ModuleEngine
    return kind(objective, settings, seed, world, strategy)
