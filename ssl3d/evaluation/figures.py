"""The charts of the tasks. Class names are users' text, so they are never parsed as mathematics."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure
from matplotlib.patheffects import withStroke

from ssl3d.core.pictures import save_figure

_MOST_NAMES = 60
_LONGEST_NAME = 24


def draw_confusion(confusion: np.ndarray, classes: Sequence[str], path: Path) -> None:
    """Draw each row as shares of its true class."""
    side = 4 + 0.12 * min(len(classes), _MOST_NAMES)
    figure = Figure(figsize=(side + 1, side), layout="constrained")
    axes = figure.add_subplot(xlabel="predicted class", ylabel="true class")
    shares = confusion / confusion.sum(1, keepdims=True).clip(1)
    figure.colorbar(axes.imshow(shares, cmap="Blues", vmin=0, vmax=1), shrink=0.6)
    if len(classes) <= _MOST_NAMES:
        names = [name[:_LONGEST_NAME] for name in classes]
        axes.set_xticks(range(len(names)), names, fontsize=8, parse_math=False, rotation=90)
        axes.set_yticks(range(len(names)), names, fontsize=8, parse_math=False)
    save_figure(figure, path)


def draw_robustness(clean: float, curves: Mapping[str, Sequence[float]], metric: str, path: Path) -> None:
    """Draw each corruption's score against its strength, from the `clean` score at 0."""
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.add_subplot(xlabel="strength", ylabel=f"{metric} (%)")
    for kind, scores in curves.items():
        axes.plot(100 * np.array([clean, *scores]), marker="o", label=kind)
    figure.legend(loc="outside right upper", frameon=False)
    save_figure(figure, path)


def draw_projection(
    plane: np.ndarray, labels: np.ndarray, classes: Sequence[str], title: str, path: Path
) -> None:
    """Draw points (n, 2) coloured by class. Each name stands on the shape nearest its class's median."""
    figure = Figure(figsize=(8, 8), layout="constrained")
    axes = figure.add_subplot(title=title, xticks=[], yticks=[])
    palette = np.concatenate([colormaps["tab20"](np.r_[0:20:2, 1:20:2]), colormaps["tab20b"](np.arange(20))])
    size = np.clip(40_000 / len(plane), 4, 30)
    axes.scatter(plane[:, 0], plane[:, 1], c=palette[labels % len(palette)], s=size, linewidths=0)
    halo = [withStroke(linewidth=2, foreground="white")]
    for label in np.unique(labels)[:_MOST_NAMES]:
        own = plane[labels == label]
        x, y = own[np.abs(own - np.median(own, axis=0)).sum(1).argmin()]
        name = classes[label][:_LONGEST_NAME]
        axes.text(x, y, name, fontsize=8, ha="center", path_effects=halo, parse_math=False)
    save_figure(figure, path)
