"""Counting the operations of a real network's training step, on tensors that have shapes and no values."""

import json
import logging
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ssl3d.core.fields import FIELDS
from ssl3d.encoders import ENCODERS, EncoderSettings, build_encoder
from ssl3d.models.networks import Classifier, PointLabeller
from ssl3d.pretexts import PretextSettings, resolve_pretext

log = logging.getLogger(__name__)

_CLOUDS = {"meta": 32, "cpu": 2}
_WITH_BACKWARD = 3
"""A backward pass costs twice the forward pass."""
_OUTPUTS, _DECODER_WIDTH = 50, 128
# These two are fitted to the target rates in docs/performance.md.
_H100_FLOPS, _H100_VALUES = 3.7e14, 6e11


class Workload(NamedTuple):
    """What is trained, with its settings as JSON. Without a pretext, the encoder has a task's head."""

    encoder: str
    pretext: str
    points: int
    per_point: bool = False
    """Whether the task's head answers for each point."""

    @classmethod
    def of(cls, run: Mapping[str, Any]) -> "Workload":
        """Return the network of a run with these settings."""
        encoder, pretext = (json.dumps(run[key], sort_keys=True) for key in ("encoder", "pretext"))
        return cls(encoder, pretext, run["points"])

    def with_head(self, points: int, *, per_point: bool = False) -> "Workload":
        return Workload(self.encoder, "", points, per_point)


class Operations(NamedTuple):
    """The work of training on one cloud, and the size of the encoder."""

    flops: float = 0
    values: float = 0
    """The numbers that are written to memory, which take most of a point network's time."""
    weight_bytes: int = 0
    pooled_width: int = 0

    @property
    def h100_seconds(self) -> float:
        return self.flops / _H100_FLOPS + self.values / _H100_VALUES


def count_operations(network: Workload) -> Operations:
    """Count the work of training on one cloud. For a network that fails, warn and return zeros."""
    encoder = ENCODERS.resolve(json.loads(network.encoder))
    pretext = resolve_pretext(json.loads(network.pretext)) if network.pretext else None
    # A plugin that is loaded anew has the same settings and another class.
    key = network, type(encoder), type(pretext)
    if key not in _counted:
        _counted[key] = _on_any_device(encoder, pretext, network)
    return _counted[key]


_counted: dict[tuple[Workload, type, type], Operations] = {}


def _on_any_device(
    encoder: EncoderSettings, pretext: PretextSettings | None, network: Workload
) -> Operations:
    with suppress(Exception):  # A plugin may need the values of its tensors.
        return _count(encoder, pretext, network, "meta")
    try:
        return _count(encoder, pretext, network, "cpu")
    except Exception as error:
        under = pretext.name if pretext else "a task"
        log.warning("The estimate leaves out %s under %s, which fails: %r", encoder.name, under, error)
        return Operations()


def _count(
    settings: EncoderSettings, method: PretextSettings | None, network: Workload, device: str
) -> Operations:
    clouds, points = _CLOUDS[device], network.points
    counter = _Counter(_calls if device == "meta" else None)
    with torch.random.fork_rng(devices=[]), torch.device(device):
        encoder = build_encoder(settings)
        weight_bytes = sum(tensor.nbytes for tensor in encoder.state_dict().values())
        module: nn.Module
        if method:
            module = pretext = method.over(encoder, points)
            batch = {name: _example(name, clouds, points) for name in pretext.fields}
            with torch.no_grad(), counter:
                inputs = pretext.prepare(batch)
        else:
            inputs, head = torch.rand(clouds, points, encoder.channels.width), (_DECODER_WIDTH, _OUTPUTS)
            module = PointLabeller(encoder, *head) if network.per_point else Classifier(encoder, _OUTPUTS)
        # Autograd records nothing, but its mode still tells a student's pass from a teacher's.
        module.requires_grad_(False)
        with torch.enable_grad(), counter:
            module(inputs)
    return Operations(counter.flops / clouds, counter.values / clouds, weight_bytes, encoder.pooled_width)


def _example(field: str, clouds: int, points: int) -> Tensor:
    return torch.rand(clouds, *FIELDS[field].shape(points)).to(getattr(torch, FIELDS[field].dtype))


class _Call(NamedTuple):
    output: Any
    flops: int
    values: int


_calls: dict[Hashable, _Call] = {}
"""Torch works out shapes slowly, and layers, views and pretexts repeat the same calls."""


_QUESTIONS = {"__get__", "__len__", "dim", "numel", "size"}
_RESHAPING_IN_PLACE = {"requires_grad_", "resize_", "squeeze_", "t_", "transpose_", "unsqueeze_"}


class _Counter(TorchFunctionMode):
    def __init__(self, calls: dict[Hashable, _Call] | None) -> None:
        """Start at zero. `calls` is a cache of the results of calls on tensors without values."""
        self.calls, self.flops, self.values = calls, 0, 0

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if (name := getattr(func, "__name__", "")) in _QUESTIONS:
            return func(*args, **kwargs or {})
        if name in _RESHAPING_IN_PLACE and self.calls is not None:
            raise NotImplementedError(f"{name} would alter an output that other calls share.")
        key = func, _signature(args), _signature(tuple((kwargs or {}).items()))
        if not (call := self.calls and self.calls.get(key)):
            from torch.utils.flop_counter import FlopCounterMode  # It is slow to import.

            with FlopCounterMode(display=False) as products:
                output = func(*args, **kwargs or {})
            # A view moves nothing, and a compiler fuses what is done in place.
            read = [tensor.untyped_storage() for tensor in _tensors(args)]
            made = [x for x in _tensors(output) if not any(x.untyped_storage() is old for old in read)]
            call = _Call(output, products.get_total_flops(), sum(tensor.numel() for tensor in made))
            if self.calls is not None and {x.is_meta for x in _tensors([args, output])} == {True}:
                self.calls[key] = call
        times = _WITH_BACKWARD if torch.is_grad_enabled() else 1
        self.flops += times * call.flops
        self.values += times * call.values
        return call.output


def _signature(value: Any) -> Hashable:
    if isinstance(value, Tensor):
        if "_signature" not in vars(value):  # Each of these questions passes through the device's mode.
            vars(value)["_signature"] = value.shape, value.stride(), value.dtype, value.is_meta
        return vars(value)["_signature"]
    if isinstance(value, list | tuple):
        return type(value), *map(_signature, value)
    return repr(value)


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for part in value:
            yield from _tensors(part)
