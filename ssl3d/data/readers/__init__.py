"""Users' files: from any supported format to a sampled, Y-up, normalised cloud."""

from ssl3d.data.readers.checks import Unreadable
from ssl3d.data.readers.clouds import load_clouds
from ssl3d.data.readers.folders import find_shapes
from ssl3d.data.readers.formats import read_shape
from ssl3d.data.shapes.sampling import Cloud, into_frame, sample_cloud
from ssl3d.data.shapes.shape import Shape

__all__ = [
    "Cloud",
    "Shape",
    "Unreadable",
    "find_shapes",
    "into_frame",
    "load_clouds",
    "read_shape",
    "sample_cloud",
]
