"""What every reader returns, and what makes a file unfit."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TextIO

import numpy as np

from ssl3d.core.errors import BadInput

MOST_ELEMENTS = 100_000_000
MOST_BYTES = 8 * 2**30
# Within this range, squared areas stay finite and above zero.
_SMALLEST_EXTENT, _LARGEST_COORDINATE = 1e-30, 1e30


@dataclass(frozen=True)
class Shape:
    """A point cloud or a mesh, in its file's own coordinates."""

    points: np.ndarray
    """(N, 3); float64 and finite once `cleaned`."""
    triangles: np.ndarray | None = None
    """(T, 3) indices into `points`."""
    colors: np.ndarray | None = None
    """(N, 3); uint8 once `cleaned`."""
    parts: np.ndarray | None = None
    """(N,); from 0 to 255 once `cleaned`, and -1 for a point without a label."""
    dropped: int = 0
    """How many placeholder points, with a NaN or infinite coordinate, were taken out."""
    doubt: str = ""
    """What the file holds that was left out because its meaning is unclear."""

    def select(self, rows: np.ndarray) -> "Shape":
        """Some of the points, without the triangles."""
        colors, parts = (None if values is None else values[rows] for values in (self.colors, self.parts))
        return replace(self, points=self.points[rows], triangles=None, colors=colors, parts=parts)


class Unreadable(BadInput):
    """One file that gives no cloud. The message names the file and the reason."""


@contextmanager
def reading(path: Path | str) -> Iterator[None]:
    """Turn whatever goes wrong with a file into `Unreadable`. Readers raise `BadInput` with the reason."""
    try:
        yield
    except Unreadable:
        raise
    except BadInput as error:
        raise Unreadable(f"{path}: {error}") from None
    except FileNotFoundError as error:
        raise Unreadable(f"{error.filename or path}: it is missing") from None
    except MemoryError:
        raise Unreadable(f"{path}: it does not fit in memory; thin it out or cut it up") from None
    except Exception as error:  # Parsers raise every kind of error on a damaged file.
        reason = " ".join(str(getattr(error, "strerror", None) or error).split())[:160]
        raise Unreadable(f"{path}: it cannot be read ({reason or type(error).__name__})") from None


def open_text(path: Path) -> TextIO:
    with path.open("rb") as file:
        return path.open(encoding=json.detect_encoding(file.read(4)), errors="replace")


def check_count(count: int, what: str) -> None:
    if count > MOST_ELEMENTS:
        raise BadInput(f"{count:,} {what} are more than the limit of {MOST_ELEMENTS:,}; thin it out")


def check_complete(found: int, announced: int, what: str) -> None:
    if found != announced:
        raise BadInput(f"it announces {announced:,} {what} but holds {found:,}; copy or export it again")


def cleaned(shape: Shape) -> Shape:
    """`shape` in standard types and without placeholder points. A degenerate one is refused."""
    check_count(len(shape.points), "points")
    triangles = shape.triangles if shape.triangles is not None and len(shape.triangles) else None
    if triangles is not None and not 0 <= triangles.min() <= triangles.max() < len(shape.points):
        raise BadInput("a face names a vertex that does not exist")
    shape = replace(shape, points=np.ascontiguousarray(shape.points, np.float64), triangles=triangles)
    if not np.isfinite(shape.points).all():
        shape = _without_placeholders(shape)
    if not len(shape.points):
        raise BadInput("all its points are NaN" if shape.dropped else "it holds no points")
    if max(-shape.points.min(), shape.points.max()) > _LARGEST_COORDINATE:
        raise BadInput(f"it has coordinates beyond {_LARGEST_COORDINATE:g}; remove those points")
    if all(np.ptp(axis) < _SMALLEST_EXTENT for axis in shape.points.T):
        raise BadInput("it is a single point, which has no shape")
    return replace(shape, colors=_color_bytes(shape.colors), parts=_part_bytes(shape.parts))


def _without_placeholders(shape: Shape) -> Shape:
    finite = np.isfinite(shape.points).all(1)
    triangles = shape.triangles
    if triangles is not None:
        triangles = (finite.cumsum() - 1)[triangles[finite[triangles].all(1)]]
    return replace(shape.select(finite), triangles=triangles, dropped=int((~finite).sum()))


def _color_bytes(colors: np.ndarray | None) -> np.ndarray | None:
    """Files hold colours as fractions, as bytes, or in 16 bits."""
    if colors is None or colors.dtype == np.uint8:
        return colors
    colors = np.nan_to_num(colors.astype(np.float32))
    brightest = colors.max()
    full = 1 if brightest <= 1.01 else 255 if brightest <= 256 else 65535
    return (colors * (255 / full)).round().clip(0, 255).astype(np.uint8)


def _part_bytes(parts: np.ndarray | None) -> np.ndarray | None:
    if parts is None or not are_bytes(np.maximum(parts, 0)):
        return None
    return parts.astype(np.uint8) if parts.min() >= 0 else np.where(parts < 0, -1, parts).astype(np.int16)


def are_bytes(values: np.ndarray) -> bool:
    return bool(((values >= 0) & (values <= 255) & (values == values.round())).all())
