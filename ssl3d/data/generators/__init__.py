"""Procedural shapes, as batched tensor code for any device."""

from ssl3d.core.registry import Registry
from ssl3d.data.generators.base import RandomTensors, ShapeGenerator
from ssl3d.data.generators.composite import Composite
from ssl3d.data.generators.simpleshape import SimpleShape

GENERATORS: Registry[ShapeGenerator] = Registry("generator")
GENERATORS.add("simpleshape", SimpleShape)
GENERATORS.add("composite", Composite)

__all__ = ["GENERATORS", "RandomTensors", "ShapeGenerator"]
