"""The one result that every file format gives."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

import numpy as np

from ssl3d.core.fields import PER_POINT


@dataclass(frozen=True)
class Shape:
    """A shape is a point cloud or a mesh in its file's coordinates. `core.fields` describes its arrays."""

    points: np.ndarray
    triangles: np.ndarray | None = None
    """A mesh has these (T, 3) indices into `points`."""
    colors: np.ndarray | None = None
    parts: np.ndarray | None = None
    normals: np.ndarray | None = None
    intensity: np.ndarray | None = None
    texture: Callable[[np.ndarray, np.ndarray], np.ndarray] | None = None
    """This gives the colours inside triangles, from their corners (n, 3) and the corners' weights (n, 3)."""
    dropped: int = 0
    """This many points without a position were taken out."""
    notes: tuple[str, ...] = ()
    """The notes say what was left out or assumed. Each completes the sentence "In 3 files, ..."."""

    def fields(self) -> dict[str, np.ndarray]:
        return {name: values for name in PER_POINT if (values := getattr(self, name)) is not None}

    def select(self, rows: np.ndarray) -> "Shape":
        """Return some of the points, without the triangles."""
        chosen: dict = {name: values[rows] for name, values in self.fields().items()}
        return replace(self, triangles=None, texture=None, **chosen)

    def noting(self, note: str) -> "Shape":
        return replace(self, notes=(*self.notes, note))

    def leaving_out(self, what: str, names: Iterable[str]) -> "Shape":
        """Return the shape with a note that `what` were left out, if there are any `names` of them."""
        listing = ", ".join(names)
        return self.noting(f"{what} were left out: {listing[:120]}") if listing else self
