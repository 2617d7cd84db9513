"""The start-up check: a compiled or graphed step must give the eager step's loss and gradient.

The check runs the very code that then trains. It changes only that code's inputs: dropout is switched off
through a tensor, and the weights are moved to where rounding does little harm.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ssl3d.layers import LinearNormAct
from ssl3d.pretexts import Scalars
from ssl3d.training.parameters import Learners

_DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout, nn.FeatureAlphaDropout)
_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)

_WIDEST_ANGLE = math.radians(75)
_LARGEST_FACTOR = 1.4
"""However much rounding explains, the whole gradient must stay within this angle and factor."""
_ONLY_ROUNDING = math.radians(45)
"""A part whose gradient rounding turns further than this tells nothing, as a bias before BatchNorm does."""


class StepOutput(NamedTuple):
    scalars: Scalars
    gradient: Tensor
    """The gradient as one vector, laid out by `Learners.concatenate`."""


class DropoutSwitch:
    """A switch for the dropout layers of a network, stochastic depth included, with no new compile."""

    def __init__(self, network: nn.Module, device: torch.device) -> None:
        self.is_on = torch.ones((), dtype=torch.bool, device=device)

        def choose(_: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
            return torch.where(self.is_on, output, inputs[0])

        layers = [layer for layer in network.modules() if isinstance(layer, _DROPOUTS)]
        for layer in layers:
            layer.inplace = False
        self._hooks = [layer.register_forward_hook(choose) for layer in layers]

    @contextmanager
    def off(self) -> Iterator[None]:
        self.is_on.fill_(False)
        yield
        self.is_on.fill_(True)

    def remove(self) -> None:
        for hook in self._hooks:
            hook.remove()


@contextmanager
def well_conditioned(network: nn.Module) -> Iterator[None]:
    """Give the usual layers fresh weights, and raise each BatchNorm's output by three standard deviations.

    A deep stack of BatchNorm and ReLU magnifies rounding, and training can make that worse. At its own
    weights, two right bf16 gradients of BYOL over Point-MLP are 80° apart, and no tolerance could tell them
    from a wrong one. Raised, few ReLUs are near their bend. The running statistics are reset too, and are
    the caller's to restore.
    """
    before = {parameter: parameter.detach().to("cpu", copy=True) for parameter in network.parameters()}
    for layer in network.modules():
        if isinstance(layer, (nn.Linear, nn.Conv1d, nn.Conv2d, nn.LayerNorm, *_BATCH_NORMS)):
            layer.reset_parameters()
        if isinstance(layer, _BATCH_NORMS) and layer.training and layer.bias is not None:
            nn.init.constant_(layer.bias, 3)
    for layer in network.modules():
        if isinstance(layer, LinearNormAct) and layer.slope == 1:
            # It may end a residual branch, whose offsets would add up and leave bf16 too few digits.
            nn.init.zeros_(layer.norm.bias)
            nn.init.constant_(layer.norm.weight, 0.2)
    yield
    for parameter, values in before.items():
        parameter.data.copy_(values)


@contextmanager
def rounded_otherwise(weights: Iterable[Tensor], *, bf16: bool) -> Iterator[None]:
    """Move the `weights` by a rounding error. A step then shows how far off a right answer can be."""
    exact = [(x.data, x.data.clone()) for x in weights]
    for values, _ in exact:
        values.mul_(torch.empty_like(values).normal_(1, 2**-9 if bf16 else 2**-20))
    yield
    for values, before in exact:
        values.copy_(before)


class Difference(NamedTuple):
    """How a gradient differs from the eager one."""

    factor: float
    """The ratio of its norm to the eager one's."""
    angle: float
    """The angle between the two, in radians."""


class Reference:
    """The eager step, and the tolerances that follow from a second one that was `rounded_otherwise`."""

    def __init__(self, learners: Learners, eager: StepOutput, rounded: StepOutput) -> None:
        self.learners, self.eager = learners, eager
        self.noise = {part: difference.angle for part, difference in self._differences(rounded).items()}

    def disagreement(self, output: StepOutput) -> str | None:
        """Say how `output` differs from the eager step by more than rounding explains, or return None."""
        if not self.eager.gradient.isfinite().all():  # The data is at fault, and the loop will count that.
            return None
        if not output.gradient.isfinite().all():
            return "loss or gradient is not finite"
        for part, (factor, angle) in self._differences(output).items():
            noise, is_whole = self.noise[part], not part
            if noise > _ONLY_ROUNDING and not is_whole:
                continue
            # One pass can underrate the noise, so there are floors.
            largest_factor, widest_angle = 1.15 + 2 * noise, math.radians(15) + 3 * noise
            if is_whole:
                largest_factor = min(largest_factor, _LARGEST_FACTOR)
                widest_angle = min(widest_angle, _WIDEST_ANGLE)
            gradient = "gradient" if is_whole else f"gradient for '{part}'"
            if not 1 / largest_factor <= factor <= largest_factor:
                return f"{gradient} has {factor:.2f} times the norm of the eager step's"
            if angle > widest_angle:
                return f"{gradient} points {math.degrees(angle):.0f}° away from the eager step's"
        loss, expected = (float(step.scalars["loss"]) for step in (output, self.eager))
        if abs(loss - expected) > max(1, abs(expected)) * min(0.01 + self.noise[""] / 2, 0.2):
            return f"loss is {loss:.4g}, and the eager step's {expected:.4g}"
        return None

    def _differences(self, output: StepOutput) -> dict[str, Difference]:
        """Compare the whole gradient, under the name "", and each top-level part, such as the encoder.

        A fault in a part with a small gradient would hardly show in the whole.
        """
        found, expected = self.learners.split(output.gradient), self.learners.split(self.eager.gradient)
        # A task holds its whole network under one name.
        depth = 2 if len({name.partition(".")[0] for name in found}) == 1 else 1
        sums: dict[str, Tensor] = defaultdict(lambda: output.gradient.new_zeros(3, dtype=torch.float64))
        for name in found:
            ours, theirs = found[name].flatten().double(), expected[name].flatten().double()
            products = torch.stack([ours @ ours, theirs @ theirs, ours @ theirs])
            for part in ("", ".".join(name.split(".")[:depth])):
                sums[part] += products
        return {part: _difference(*products.tolist()) for part, products in sums.items()}


def _difference(square: float, eager_square: float, product: float) -> Difference:
    tiny = 1e-30  # It makes two gradients of zero agree.
    norm, eager_norm = math.sqrt(square + tiny), math.sqrt(eager_square + tiny)
    cosine = (product + tiny) / (norm * eager_norm)
    return Difference(norm / eager_norm, math.acos(max(-1, min(1, cosine))))
