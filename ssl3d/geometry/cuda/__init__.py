"""The searches on a GPU, as Triton kernels.

Launches depend on shapes alone and nothing is autotuned, so a CUDA graph can record them. Loops are
`while` loops, since Triton 3.6's interpreter takes only constants in `range`.
"""

from ssl3d.geometry.cuda.neighbours import nearest
from ssl3d.geometry.cuda.sampling import farthest

__all__ = ["farthest", "nearest"]
