"""Clouds drawn to PNG files, without a display."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import ArrayLike
from scipy.spatial.transform import Rotation

from ssl3d.core.files import atomically

_CAMERA = Rotation.from_euler("yx", [-35, 22], degrees=True)
_MOST_POINTS = 4096


class Panel(NamedTuple):
    """A cloud (N, 3) with Y up, painted with RGB (N, 3) in [0, 1], integer labels (N,), or by depth."""

    title: str
    points: ArrayLike
    paint: ArrayLike | None = None


def draw_clouds(rows: Sequence[Sequence[Panel]], path: Path) -> None:
    """Draw a sheet of clouds. The panels of a row share one scale."""
    columns = max(map(len, rows))
    figure = Figure(figsize=(2 * columns, 2.1 * len(rows)))
    for top, row in enumerate(rows):
        reach = max(np.linalg.norm(np.asarray(panel.points, float), axis=1).max() for panel in row) or 1
        for left, panel in enumerate(row):
            box = (left / columns, 1 - (top + 1) / len(rows), 1 / columns, 0.88 / len(rows))
            _draw_cloud(figure.add_axes(box), panel, reach)
    save_figure(figure, path)


def _draw_cloud(axes: Axes, panel: Panel, reach: float) -> None:
    x, y, depth = _CAMERA.apply(np.asarray(panel.points).astype(float)).T
    if panel.paint is None:
        colours = colormaps["viridis"](0.45 + 0.45 * depth / reach)
    elif (paint := np.asarray(panel.paint)).ndim == 1:
        colours = colormaps["tab10"](paint.astype(int) % 10)
    else:
        colours = paint.clip(0, 1)
    back_to_front = depth.argsort()[:: -(-len(depth) // _MOST_POINTS)]
    axes.scatter(x[back_to_front], y[back_to_front], c=colours[back_to_front], s=4, linewidths=0)
    axes.set(xlim=(-reach, reach), ylim=(-reach, reach), aspect="equal")
    axes.set_title(panel.title, fontsize=8, pad=2, parse_math=False)
    axes.set_axis_off()


def save_figure(figure: Figure, path: Path) -> None:
    with atomically(path) as scratch:
        figure.savefig(scratch, format="png", dpi=100)
