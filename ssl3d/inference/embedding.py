"""`embed` turns users' shapes into feature vectors."""

import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch

from ssl3d.core.devices import usable_device
from ssl3d.core.files import atomically
from ssl3d.core.workspace import Workspace
from ssl3d.data.readers import into_frame
from ssl3d.encoders.features import finite
from ssl3d.features.extraction import encode
from ssl3d.features.preprocessing import Preprocessing, denormalised
from ssl3d.geometry import xyz
from ssl3d.inference.inputs import Given, Inputs, Place, up_axis
from ssl3d.inference.outputs import check_output
from ssl3d.models import Model, open_model

FORMAT = 1


@dataclass(frozen=True)
class Embedding:
    features: np.ndarray
    """The pooled features (n, D), with one row for each of the `names`."""
    names: list[str]
    points: np.ndarray | None = None
    """The sampled points (n, N, 3), in each shape's own coordinates."""
    point_features: np.ndarray | None = None
    """The features (n, N, C) of the encoder's levels, interpolated at `points` and concatenated."""


def embed(
    model: str | Path,
    shapes: Given,
    *,
    up: str | None = None,
    per_point: bool = False,
    out: str | Path | None = None,
    columns: str | None = None,
    skip_bad: bool = False,
    workspace: Place = None,
) -> Embedding:
    """Return the features of files, folders or arrays (N, C), and write them to the .npz file `out`.

    Their `up` axis is x, y or z: by default the one that the model's training files were packed with.
    """
    opened, path = open_model(model, workspace), Path(out) if out else None
    view = Preprocessing.for_features(opened.card)
    inputs = Inputs(
        shapes, view, up_axis(up, opened.card.up), skip_bad, [Workspace.at(workspace).root, path], columns
    )
    if path:
        check_output(path, ".npz", b"ssl3d_format")
        path.parent.mkdir(parents=True, exist_ok=True)
    if per_point:
        embedding = _embed_points(opened, inputs, path.parent if path else None)
    else:
        embedding = embed_pooled(opened, inputs)
    if path:
        arrays = {name: values for name, values in vars(embedding).items() if values is not None}
        with atomically(path) as scratch, scratch.open("wb") as file:
            np.savez(file, ssl3d_format=FORMAT, **arrays)
    return embedding


def embed_pooled(model: Model, inputs: Inputs) -> Embedding:
    """Return the pooled features (n, D) of the inputs, with their names."""
    names, device = list[str](), usable_device()

    def clouds() -> Iterator[torch.Tensor]:
        for named, batch in inputs.batches():
            names.extend(named)
            yield inputs.view.apply(batch, device)

    features = np.concatenate(list(encode(model.encoder().to(device), clouds(), len(inputs))))
    return Embedding(features, names)


@torch.no_grad()
def _embed_points(model: Model, inputs: Inputs, scratch_folder: Path | None) -> Embedding:
    """Return pooled and per-point features. The latter take megabytes a shape, so they gather on disk."""
    view, device = inputs.view, usable_device()
    encoder = model.encoder().to(device)
    to_y_up = into_frame(np.eye(3), {"centre": np.zeros(3), "scale": np.ones(())}, inputs.up)
    names, pooled, places = [], [], []
    with tempfile.TemporaryFile(dir=scratch_folder) as file:
        for named, batch in inputs.batches():
            names += named
            clouds = view.apply(batch, device)
            for points in clouds.to(device).float().split(8):
                encoding = encoder(points)
                pooled.append(finite(encoding.pooled).cpu().numpy())
                file.write(finite(encoding.at(points)).cpu().numpy().tobytes())
            sampled = xyz(replace(view, aligned_by=None).apply(batch, device) if view.aligned_by else clouds)
            upright = denormalised(sampled, batch) if view.normalised else sampled.double()
            places.append(upright.numpy() @ to_y_up.T)
        file.flush()
        point_features = np.memmap(file, np.float32, "c").reshape(len(names), view.points, -1)
    return Embedding(np.concatenate(pooled), names, np.concatenate(places), point_features)
