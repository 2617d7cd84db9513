"""The searches on a CPU, as numba kernels."""

from ssl3d.geometry.cpu.neighbours import nearest
from ssl3d.geometry.cpu.sampling import farthest

__all__ = ["farthest", "nearest"]
