"""A model with its preprocessing, as one module that can be traced from raw clouds to answers."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ssl3d.data.readers import into_frame
from ssl3d.deployment.eigenvectors import eigenvectors
from ssl3d.features.preprocessing import Preprocessing
from ssl3d.geometry import farthest_points, nearest_neighbours, normalise, principal_axes, take
from ssl3d.layers.forwards import forward_replaced
from ssl3d.models import Model
from ssl3d.models.networks import trained


class Pipeline(nn.Module):
    """A module that maps the per-point `fields` of B clouds, of any size N, to named outputs."""

    to_y_up: Tensor
    jitter: Tensor

    def __init__(self, model: Model, up: str) -> None:
        super().__init__()
        self.head, self.view = model.card.head, Preprocessing.of(model.card)
        self.kind = self.head.get("kind")
        self.aligns = bool(Preprocessing.for_features(model.card).aligned_by)
        self.network = trained(model) if self.kind else None
        self.encoder = self.network.encoder if self.network else model.encoder()
        self.withheld = ("colors",) if self.kind == "colorizer" else ()
        self.fields = [x for x in self.view.channels.per_point.fields if x not in self.withheld]
        turn = into_frame(np.eye(3), {"centre": np.zeros(3), "scale": np.ones(())}, up)
        self.register_buffer("to_y_up", torch.from_numpy(turn))
        random = torch.Generator().manual_seed(0)
        self.register_buffer("jitter", torch.randint(2**30, (self.view.needs,), generator=random))
        self.eval()

    def forward(self, *values: Tensor) -> dict[str, Tensor]:
        given = dict(zip(self.fields, values, strict=True))
        upright = given["points"] @ self.to_y_up
        points, _, scale = normalise(upright)
        rows = self._sample(points)
        sample = {field: take(x, rows) for field, x in (given | {"points": points}).items()}
        batch = sample | {"scale": scale}
        if "normals" in batch:
            batch["normals"] = F.normalize(batch["normals"] @ self.to_y_up, dim=-1)
        if not self.view.normalised:
            batch["points"] = take(upright, rows)
        clouds = self.view.channels.join(batch, self.withheld)

        # `embed` aligns the clouds of a network that knows any orientation, and `predict` does not.
        encoding = self.encoder(self._aligned(clouds, points) if self.aligns else clouds)
        features = encoding.pooled
        if self.network is None:
            return {"features": features}
        if self.aligns:
            encoding = self.encoder(clouds)
        with forward_replaced(self.encoder, lambda _: encoding):  # so that the encoder does not run again
            outputs = self.network(clouds)[0]
        if self.kind == "classifier":
            answers = {"logits": outputs, "probabilities": outputs.softmax(1), "label": outputs.argmax(1)}
        else:
            at_sample = self._segmented(outputs) if self.kind == "segmenter" else _colored(outputs)
            nearest = nearest_neighbours(points, sample["points"], 1).squeeze(2)
            answers = {name: take(x, nearest) if name in _PER_POINT else x for name, x in at_sample.items()}
        return {"features": features, **answers}

    def _aligned(self, clouds: Tensor, points: Tensor) -> Tensor:
        """Return the sampled `clouds` (B, n, C), turned onto the principal axes of all `points` (B, N, 3)."""
        axes = principal_axes(points, eigenvectors)
        return self.view.channels.changed(clouds, position=lambda x: x @ axes, direction=lambda x: x @ axes)

    def _sample(self, points: Tensor) -> Tensor:
        """Return the rows (B, the model's points) to use. A cloud of just that many is used whole."""
        count, places = torch.full((), points.shape[1]), torch.arange(self.view.needs)
        # One point from each of equal stretches is a fair sample, even of a scan in its scanning order.
        starts, ends = ((places + step) * count // self.view.needs for step in (0, 1))
        spread = starts + self.jitter % (ends - starts).clamp_min(1)
        rows = torch.where(count > self.view.needs, spread, places % count).expand(points.shape[0], -1)
        if self.view.farthest_of:
            return rows.gather(1, farthest_points(take(points, rows), self.view.points))
        return rows

    def _segmented(self, logits: Tensor) -> dict[str, Tensor]:
        """Choose the category whose parts the `logits` (B, n, parts) favour, and then among its parts."""
        owns = torch.tensor(
            [[part in own for part in range(logits.shape[2])] for own in self.head["class_parts"]]
        )
        beliefs = logits.softmax(2).mean(1) @ owns.T.float()
        label = beliefs.argmax(1)
        parts = torch.where(owns[label].unsqueeze(1), logits, -torch.inf).argmax(2)
        return {"logits": logits, "parts": parts, "probabilities": beliefs, "label": label}


_PER_POINT = ("logits", "parts", "predicted_colors")


def _colored(outputs: Tensor) -> dict[str, Tensor]:
    return {"predicted_colors": 127.5 * (outputs.tanh() + 1)}
