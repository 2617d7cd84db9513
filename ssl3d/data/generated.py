"""Generated datasets before they are stored: what `simpleshape-10k` stands for."""

import json
import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
import torch

from ssl3d.core.errors import BadInput
from ssl3d.core.fields import FIELDS
from ssl3d.core.settings import derive_seed, digest
from ssl3d.data.generators import GENERATORS, ShapeGenerator
from ssl3d.data.info import DatasetInfo
from ssl3d.data.shards import BLOCK_CLOUDS, Block

_MOST_TEST_SHAPES = 2000
_BYTES_BESIDE_POINTS = 400
"""For each shape: its name, label, centre and scale, and its share of the tar headers."""


def read_count(text: str) -> int | None:
    """Return the positive number that `500`, `10k` or `1m` stands for."""
    match = re.fullmatch(r"([1-9][0-9]{0,14})([km]?)", text.lower())
    return int(match[1]) * {"": 1, "k": 10**3, "m": 10**6}[match[2]] if match else None


@dataclass(frozen=True)
class GeneratedSet:
    generator: ShapeGenerator
    count: int | None
    """The number of training shapes, or None for an endless set."""

    @classmethod
    def named(cls, name: str) -> "GeneratedSet | None":
        """Return the set behind a name like `simpleshape-10k` or `composite-endless`, if it is one."""
        generator, _, amount = name.rpartition("-")
        count = read_count(amount)
        if (count or amount == "endless") and generator in GENERATORS:
            return cls(GENERATORS.resolve(generator), count)
        return None

    @classmethod
    def behind(cls, stored: DatasetInfo) -> "GeneratedSet | None":
        """Return the set that was `stored`, if it was generated and its generator is still the same."""
        with suppress(KeyError, BadInput):
            generated = cls(GENERATORS.resolve(stored.origin["generator"]), stored.splits["train"])
            if generated.fingerprint == stored.fingerprint:
                return generated
        return None

    @property
    def fingerprint(self) -> str:
        return digest(self.generator, self.count)

    def was_edited_since(self, stored: DatasetInfo) -> bool:
        """Tell whether a plugin's code has changed since it made `stored`. 0.1.0 did not hash that code."""
        identity = self.generator.identity()
        is_plugin = bool(identity.pop("code_hash", None))
        return is_plugin and stored.fingerprint not in (self.fingerprint, digest(identity, self.count))

    @property
    def splits(self) -> dict[str, int]:
        if self.count is None:
            return {}
        return {"train": self.count, "test": min(-(-self.count // 5), _MOST_TEST_SHAPES)}

    @property
    def command(self) -> list[str]:
        name = self.generator.name
        defaults = GENERATORS.resolve(name).dump()
        settings = [
            f"{key}={value if isinstance(value, str) else json.dumps(value)}"
            for key, value in self.generator.dump().items()
            if value != defaults[key]
        ]
        return ["data", "generate", name, *settings, "--count", str(self.count)]

    def info(self, name: str) -> DatasetInfo:
        generator = self.generator
        fields = [FIELDS[name] for name in generator.fields]
        point_bytes = sum(field.width * np.dtype(field.dtype).itemsize for field in fields if field.per_point)
        return DatasetInfo(
            name=name,
            fingerprint=self.fingerprint,
            points=generator.points,
            fields=generator.fields | generator.redrawn,
            splits=self.splits,
            classes=generator.classes,
            class_parts=generator.class_parts,
            stored=self.count is None,
            size=sum(self.splits.values()) * (generator.points * point_bytes + _BYTES_BESIDE_POINTS),
            origin={"generator": generator.dump()},
            datasets=[name] if self.count else [],
        )

    def block(self, split: str, first: int, fields: Collection[str] | None = None) -> Block:
        """Return the block that starts at shape `first`.

        It is drawn whole from a seed of its own and then cut, so a small set is the start of a larger one.
        """
        random = torch.Generator().manual_seed(derive_seed(self.generator, split, first))
        shapes = self.generator.batch(BLOCK_CLOUDS, random, fields)
        names = [f"{split}-{index}" for index in range(first, min(first + BLOCK_CLOUDS, self.splits[split]))]
        return {"name": np.array(names)} | {key: shapes[key][: len(names)].numpy() for key in shapes}


def with_redrawn(stored: DatasetInfo) -> DatasetInfo:
    """Add to a stored dataset's fields those that its generator can draw again."""
    generated = GeneratedSet.behind(stored)
    return replace(stored, fields=stored.fields | generated.generator.redrawn) if generated else stored
