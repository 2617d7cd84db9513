"""Batched geometry. It runs in fp32 under autocast, with no host synchronisation."""

from ssl3d.geometry.backends import KernelFailed, triton_fault, use_triton
from ssl3d.geometry.chamfer import chamfer
from ssl3d.geometry.grouping import Patches, interpolate, make_patches, take, xyz
from ssl3d.geometry.neighbours import ball_neighbours, nearest_neighbours
from ssl3d.geometry.normalise import normalise
from ssl3d.geometry.rotation import ANGLES, Rotation, principal_axes, turned
from ssl3d.geometry.sampling import farthest_points, random_indices
from ssl3d.geometry.visibility import depth_behind_front

__all__ = [
    "ANGLES",
    "KernelFailed",
    "Patches",
    "Rotation",
    "ball_neighbours",
    "chamfer",
    "depth_behind_front",
    "farthest_points",
    "interpolate",
    "make_patches",
    "nearest_neighbours",
    "normalise",
    "principal_axes",
    "random_indices",
    "take",
    "triton_fault",
    "turned",
    "use_triton",
    "xyz",
]
