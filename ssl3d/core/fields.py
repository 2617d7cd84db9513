"""The one table of what a cloud can hold. Readers, shards, views and networks all go by it."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Field:
    dtype: str
    """The type in which the field is stored."""
    width: int
    """The number of values for each point, or for each cloud. A width of 1 has no axis."""
    per_point: bool
    kind: Literal["position", "direction", "length", "appearance", "label"]
    """The field's kind, which decides how it changes when its cloud is moved or turned.

    A position turns, scales and moves. A direction turns, tilts where the cloud is stretched, and keeps
    its length of 1. A length follows the user's units alone. Appearance and labels ignore all of these.
    """
    input: str | None = None
    """Its name in `inputs=`, if a network can be given it."""

    def shape(self, points: int) -> tuple[int, ...]:
        """Return its shape in one cloud of that many points."""
        return (points,) * self.per_point + (self.width,) * (self.width > 1)


FIELDS = {
    # In the unit sphere with Y up. Any prefix of them is a fair sample.
    "points": Field("float16", 3, per_point=True, kind="position", input="xyz"),
    "colors": Field("uint8", 3, per_point=True, kind="appearance", input="rgb"),
    # Of length 1, or 0 where a point has none.
    "normals": Field("float16", 3, per_point=True, kind="direction", input="normals"),
    # In the file's own range.
    "intensity": Field("float32", 1, per_point=True, kind="appearance", input="intensity"),
    # The original is `points * scale + centre`, so `scale` is the radius in the user's units.
    "scale": Field("float64", 1, per_point=False, kind="length", input="size"),
    "centre": Field("float64", 3, per_point=False, kind="position"),
    # Global part ids, and -1 for a point without one.
    "parts": Field("int16", 1, per_point=True, kind="label"),
    "label": Field("int64", 1, per_point=False, kind="label"),
}

GEOMETRY = frozenset({"points", "centre", "scale"})
"""The fields that every cloud has."""
PER_POINT = tuple(name for name, field in FIELDS.items() if field.per_point)
OPTIONAL_PER_POINT = tuple(name for name in PER_POINT if name not in GEOMETRY)
