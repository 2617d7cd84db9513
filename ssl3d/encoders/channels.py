"""What `inputs=` chooses, and how those fields lie in the one tensor (B, N, C) that an encoder takes."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Annotated

import torch
from pydantic import AfterValidator
from torch import Tensor

from ssl3d.core.errors import unknown
from ssl3d.core.fields import FIELDS

_FIELD_OF = {field.input: name for name, field in FIELDS.items() if field.input}


def signed_colors(colors: Tensor) -> Tensor:
    """Return stored bytes as values in [-1, 1], the range of tanh."""
    return colors / 127.5 - 1


# Sensors give intensities up to 1, 255 or 65,535. This curve keeps all of them near the coordinates' range.
_AS_CHANNELS: dict[str, Callable[[Tensor], Tensor]] = {
    "colors": signed_colors,
    "intensity": lambda intensity: (4 * intensity).asinh() / 4,
    "scale": torch.log,
}


@dataclass(frozen=True)
class Channels:
    """The fields of `inputs=`, in the order of their channels: xyz, rgb, normals, intensity, size."""

    fields: tuple[str, ...] = ("points",)

    @classmethod
    def of(cls, inputs: str) -> "Channels":
        chosen = [word.strip() for word in inputs.split("+")]
        for word in chosen:
            if word not in _FIELD_OF:
                raise unknown("input", word, _FIELD_OF)
        if "xyz" not in chosen:
            raise ValueError(f"Every network needs the coordinates. Write inputs=xyz+{inputs}")
        return cls(tuple(field for word, field in _FIELD_OF.items() if word in chosen))

    def __str__(self) -> str:
        return "+".join(str(FIELDS[field].input) for field in self.fields)

    @property
    def width(self) -> int:
        return sum(FIELDS[field].width for field in self.fields)

    @property
    def per_point(self) -> "Channels":
        """The leading channels, which differ from point to point. Only the size follows them."""
        return Channels(tuple(field for field in self.fields if FIELDS[field].per_point))

    def lacking(self, fields: Collection[str]) -> str:
        """Name the inputs that `fields` cannot supply, as `rgb or normals`. It is empty if there are none."""
        return " or ".join(str(FIELDS[field].input) for field in self.fields if field not in fields)

    def join(self, batch: Mapping[str, Tensor], withheld: Collection[str] = ()) -> Tensor:
        """Return the clouds (B, N, width) of a batch of stored fields. Those `withheld` become zeros."""
        points = batch["points"]
        if len(self.fields) == 1:
            return points

        def channels(field: str) -> Tensor:
            shape = (*points.shape[:2], FIELDS[field].width)
            if field in withheld:
                return points.new_zeros(shape, dtype=torch.float32)
            values = _AS_CHANNELS.get(field, Tensor.float)(batch[field]).float()
            return values.reshape(shape[0], -1, shape[2]).expand(shape)

        return torch.cat([channels(field) for field in self.fields], -1)

    def changed(self, clouds: Tensor, **changes: Callable[[Tensor], Tensor]) -> Tensor:
        """Return `clouds` (B, N, width) after each change, which is named by a field or a kind of field."""
        parts = []
        for field, part in zip(
            self.fields, clouds.split([FIELDS[x].width for x in self.fields], -1), strict=True
        ):
            change = changes.get(field) or changes.get(FIELDS[field].kind)
            parts.append(change(part) if change else part)
        return parts[0] if len(parts) == 1 else torch.cat(parts, -1)


XYZ = Channels()
InputNames = Annotated[str, AfterValidator(lambda inputs: str(Channels.of(inputs)))]
"""A value of `inputs=`, spelt in one order so that equal choices get one id."""
