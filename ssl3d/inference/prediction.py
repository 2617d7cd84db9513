"""`predict` applies a classifier, segmenter or colorizer to users' shapes."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ssl3d.core.devices import usable_device
from ssl3d.core.errors import BadInput, unknown
from ssl3d.core.workspace import Workspace
from ssl3d.data.readers import Shape, into_frame, sample_cloud
from ssl3d.features.preprocessing import Preprocessing
from ssl3d.inference.inputs import Given, Inputs, Place, up_axis
from ssl3d.inference.scans import scan_pieces
from ssl3d.models import Model, open_model
from ssl3d.models.networks import best_part, trained


@dataclass(frozen=True)
class Prediction:
    name: str
    label: str | None = None
    """A classifier's class, or the category whose parts a segmenter chose among."""
    confidence: float | None = None
    """The probability that the network gives to `label`."""
    shape: Shape | None = None
    """All of the input's `points` and `triangles`, with predicted `parts` (N,) or `colors` (N, 3)."""


def predict(
    model: str | Path,
    shapes: Given,
    *,
    up: str | None = None,
    category: str | None = None,
    columns: str | None = None,
    skip_bad: bool = False,
    workspace: Place = None,
) -> list[Prediction]:
    """Return a prediction for each shape. `shapes` are files, folders or arrays (N, C).

    Their `up` axis is x, y or z: by default the one that the model's training files were packed with.
    A segmenter chooses among the parts of `category`, or else of the category that it finds likeliest.
    """
    predictor = Predictor(open_model(model, workspace), category)
    return list(predictor(predictor.inputs(shapes, up, skip_bad, [Workspace.at(workspace).root], columns)))


class Predictor:
    """A model with its head, which yields a `Prediction` for each of the inputs that it is called on."""

    def __init__(self, model: Model, category: str | None = None) -> None:
        self.device = usable_device()
        self.network = trained(model).to(self.device)
        self.head, self.view, self.category = model.card.head, Preprocessing.of(model.card), category
        self.kind: str = self.head["kind"]
        self.up = model.card.up
        if self.kind == "colorizer":
            self.view = replace(self.view, withheld=("colors",))
        if category is not None and self.kind != "segmenter":
            raise BadInput(
                f"This model is a {self.kind}, and only a segmenter takes a category. Leave it out."
            )
        if category is not None and category not in self.head["classes"]:
            raise unknown("category", category, self.head["classes"])

    def inputs(
        self, shapes: Given, up: str | None, skip_bad: bool, ignore: list[Path | None], columns: str | None
    ) -> Inputs:
        """Return the shapes to predict on. As in ONNX, a cloud of the model's size is not sampled again."""
        return Inputs(shapes, self.view, up_axis(up, self.up), skip_bad, ignore, columns, self.view.points)

    def __call__(self, inputs: Inputs) -> Iterator[Prediction]:
        return self._classify(inputs) if self.kind == "classifier" else self._label_points(inputs)

    def _classify(self, inputs: Inputs) -> Iterator[Prediction]:
        for names, batch in inputs.batches():
            confidences, labels = self.network.outputs(self.view.apply(batch, self.device)).softmax(1).max(1)
            for name, label, confidence in zip(names, labels.tolist(), confidences.tolist(), strict=True):
                yield Prediction(name, self.head["classes"][label], confidence)

    def _label_points(self, inputs: Inputs) -> Iterator[Prediction]:
        # Every bad file is found before any answer is given. Strays get their nearest point's answer.
        for name in [name for name, _ in inputs.clouds(1, note_strays=False)]:
            shape = inputs.shape(name)
            outputs, nearest = self._sampled_outputs(shape, inputs)
            if self.kind == "colorizer":
                colors = (127.5 * (outputs.tanh() + 1)).round().byte().numpy()
                yield Prediction(name, shape=Shape(shape.points, shape.triangles, colors=colors[nearest]))
            else:
                label, confidence = self._category_of(outputs)
                parts = best_part(outputs, self.head["class_parts"][label]).numpy()
                parts = parts.astype(np.min_scalar_type(parts.max()))
                segmented = Shape(shape.points, shape.triangles, parts=parts[nearest])
                yield Prediction(name, self.head["classes"][label], confidence, segmented)

    def _sampled_outputs(self, shape: Shape, inputs: Inputs) -> tuple[Tensor, np.ndarray]:
        """Return the outputs (S, K) at a sample, and the nearest sampled point (N,) to each of the shape's.

        A model that was trained on cubes of scans sees one such cube at a time.
        """
        from scipy.spatial import KDTree

        outputs, nearest = list[Tensor](), np.empty(len(shape.points), np.int64)
        for piece, rows in scan_pieces(shape, self.head.get("cube")):
            cloud = sample_cloud(piece, self.view.needs, inputs.up, as_is=inputs.as_is)
            _, within = KDTree(cloud["points"]).query(
                into_frame(shape.points[rows], cloud, inputs.up), workers=torch.get_num_threads()
            )
            nearest[rows] = within + len(outputs) * self.view.needs
            outputs.append(self.network.outputs(self.view.apply(inputs.as_batch([cloud]), self.device))[0])
        return torch.cat(outputs), nearest

    def _category_of(self, logits: Tensor) -> tuple[int, float]:
        """Return the user's category, or the one that `logits` (N, parts) favour, and its probability."""
        if len(self.head["classes"]) == 1:
            return 0, 1.0
        shares = logits.softmax(1).mean(0)
        beliefs = [float(shares[parts].sum()) for parts in self.head["class_parts"]]
        label = (
            int(np.argmax(beliefs)) if self.category is None else self.head["classes"].index(self.category)
        )
        return label, min(1.0, beliefs[label])
