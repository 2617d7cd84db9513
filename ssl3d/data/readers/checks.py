"""What makes a file unfit, and the cleaning that every format's shape goes through."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np

from ssl3d.core.errors import BadInput
from ssl3d.data.shapes.shape import Shape

MOST_ELEMENTS, MOST_BYTES = 100_000_000, 8 * 2**30
# Within this range, squared areas stay finite and above zero.
_SMALLEST_EXTENT, _LARGEST_COORDINATE = 1e-30, 1e30


class Unreadable(BadInput):
    """One file gives no cloud. The message names the file and the reason."""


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
        reason = " ".join(str(getattr(error, "strerror", None) or error).split())[:160] or repr(error)
        raise Unreadable(f"{path}: it cannot be read ({reason}); is it damaged?") from None


def check_count(count: int, what: str) -> None:
    if count > MOST_ELEMENTS:
        raise BadInput(f"{count:,} {what} are more than the limit of {MOST_ELEMENTS:,}; thin it out")


def check_complete(found: int, announced: int, what: str) -> None:
    if found != announced:
        raise BadInput(f"it announces {announced:,} {what} but holds {found:,}; copy or export it again")


def cleaned(shape: Shape, published: bool = False) -> Shape:
    """Return `shape` with float64 points that all have a position, and byte colours. Refuse a degenerate one.

    Scanners mark a beam without a return by NaN, a huge number or (0, 0, 0). A `published` cloud keeps those
    at (0, 0, 0), and so does every mesh.
    """
    check_count(len(shape.points), "points")
    points = np.ascontiguousarray(shape.points, np.float64)
    triangles = shape.triangles if shape.triangles is not None and len(shape.triangles) else None
    shape = replace(shape, points=points, triangles=triangles, colors=color_bytes(shape.colors))
    placed = _in_all_three((points < _LARGEST_COORDINATE) & (points > -_LARGEST_COORDINATE))
    if triangles is None and not published and (at_origin := _in_all_three(points == 0)).sum() > 1:
        placed &= ~at_origin
    if not placed.all():
        if triangles is not None:
            triangles = (placed.cumsum() - 1)[triangles[placed[triangles].all(1)]]
        shape = replace(
            shape.select(placed), triangles=triangles, dropped=shape.dropped + int((~placed).sum())
        )
    if not len(shape.points):
        raise BadInput("all its points are NaN, 0 or beyond 1e30" if shape.dropped else "it holds no points")
    if all(np.ptp(axis) < _SMALLEST_EXTENT for axis in shape.points.T):
        raise BadInput("it is a single point, which has no shape")
    if shape.parts is None:
        return shape
    labels = np.unique(shape.parts)
    if ((labels > 255) | (labels % 1 > 0)).any():
        note = "the part labels were left out, since they are not whole numbers up to 255"
        return replace(shape, parts=None).noting(note)
    if (labels >= 0).all():
        return replace(shape, parts=shape.parts.astype(np.uint8))
    return replace(shape, parts=np.where(shape.parts >= 0, shape.parts, -1).astype(np.int16))


def _in_all_three(mask: np.ndarray) -> np.ndarray:
    return mask[:, 0] & mask[:, 1] & mask[:, 2]  # This is ten times quicker than all(1).


def color_bytes(colors: np.ndarray | None) -> np.ndarray | None:
    """Return colours as bytes. Files hold them as fractions, as bytes, or in 16 bits."""
    if colors is None or colors.dtype == np.uint8:
        return colors
    colors = np.nan_to_num(colors.astype(np.float32), copy=False)
    brightest = colors.max(initial=0)
    colors *= 255 / (1 if brightest <= 1.01 else 255 if brightest <= 256 else 65535)
    return colors.round(out=colors).clip(0, 255, out=colors).astype(np.uint8)
