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
_PANEL_WIDTH, _PANEL_HEIGHT, _RADIUS = 2, 2.1, 0.924


class Panel(NamedTuple):
    """A cloud (N, 3) with Y up, painted with RGB (N, 3) in [0, 1], integer labels (N,), or by depth."""

    title: str
    points: ArrayLike
    paint: ArrayLike | None = None


def draw_clouds(rows: Sequence[Sequence[Panel]], path: Path) -> None:
    """Draw a sheet of clouds. The panels of a row share one scale."""
    width, height = _PANEL_WIDTH * max(map(len, rows)), _PANEL_HEIGHT * len(rows)
    figure = Figure(figsize=(width, height))
    # The panels share one pair of axes, in inches, since making axes takes longer than drawing a cloud.
    axes = figure.add_axes((0, 0, 1, 1), xlim=(0, width), ylim=(0, height))
    axes.set_axis_off()
    for top, row in enumerate(rows):
        reach = max(np.linalg.norm(np.asarray(panel.points, float), axis=1).max() for panel in row) or 1
        for left, panel in enumerate(row):
            centre = _PANEL_WIDTH * (left + 0.5), height - _PANEL_HEIGHT * (top + 1) + _RADIUS
            _draw_cloud(axes, centre, panel, reach)
    save_figure(figure, path)


def _draw_cloud(axes: Axes, centre: tuple[float, float], panel: Panel, reach: float) -> None:
    x, y, depth = _CAMERA.apply(np.asarray(panel.points).astype(float)).T / reach
    if panel.paint is None:
        colours = colormaps["viridis"](0.45 + 0.45 * depth)
    elif (paint := np.asarray(panel.paint)).ndim == 1:
        colours = colormaps["tab10"](paint.astype(int) % 10)
    else:
        colours = paint.clip(0, 1)
    back_to_front = depth.argsort()[:: -(-len(depth) // _MOST_POINTS)]
    x, y = centre[0] + _RADIUS * x, centre[1] + _RADIUS * y
    axes.scatter(x[back_to_front], y[back_to_front], c=colours[back_to_front], s=4, linewidths=0)
    axes.text(centre[0], centre[1] + 1.03 * _RADIUS, panel.title, ha="center", fontsize=8, parse_math=False)


def save_figure(figure: Figure, path: Path) -> None:
    with atomically(path) as scratch:
        figure.savefig(scratch, format="png", dpi=100)
