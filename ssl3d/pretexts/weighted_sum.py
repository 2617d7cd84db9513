"""Several pretexts over one encoder: `pretext=mae+simclr:0.5 pretext.mae.mask_ratio=0.7`."""

from collections.abc import Mapping
from typing import Any, Self

from torch import nn

from ssl3d.core.errors import BadInput, unknown
from ssl3d.core.notation import read_weighted_sum
from ssl3d.core.registry import Registry
from ssl3d.data import Batch
from ssl3d.encoders import Encoder, EncoderSettings
from ssl3d.pretexts.base import Illustration, Pretext, PretextSettings
from ssl3d.pretexts.objective import Group, Scalars


class SumSettings(PretextSettings):
    """The recipe and the number of points are those of the first term."""

    terms: dict[str, PretextSettings]

    @classmethod
    def resolve(cls, values: Mapping[str, Any], registry: Registry[PretextSettings]) -> Self:
        weights = read_weighted_sum(values["name"])
        if "none" in weights:
            raise BadInput("The control 'none' has no loss to add. Leave it out of the sum.")
        own = values.get("terms") or {key: x for key, x in values.items() if key not in ("name", "preset")}
        for key, settings in own.items():
            if key not in weights or not isinstance(settings, Mapping):
                raise unknown("setting", f"pretext.{key}", (f"pretext.{name}.{key}" for name in weights))
        shared = {"preset": values.get("preset", "full")}
        terms = {
            name: registry.resolve({**shared, **own.get(name, {}), "name": name}, f"pretext.{name}")
            for name in weights
        }
        spelt = "+".join(name if weight == 1 else f"{name}:{weight}" for name, weight in weights.items())
        return cls(name=spelt, terms=terms)

    @property
    def recipe(self) -> Mapping[str, Any]:
        return next(iter(self.terms.values())).recipe

    @property
    def default_points(self) -> int:
        return next(iter(self.terms.values())).default_points

    @property
    def fields(self) -> frozenset[str]:
        return frozenset().union(*(term.fields for term in self.terms.values()))

    @property
    def trains_pooled(self) -> bool:
        return any(term.trains_pooled for term in self.terms.values())

    @property
    def whole_batch(self) -> bool:
        return any(term.whole_batch for term in self.terms.values())

    @property
    def has_teacher(self) -> bool:
        return any(term.has_teacher for term in self.terms.values())

    @property
    def keeps_head(self) -> bool:
        return any(term.keeps_head for term in self.terms.values())

    def check(self, encoder: EncoderSettings, points: int) -> None:
        for term in self.terms.values():
            term.check(encoder, points)

    def build(self, encoder: Encoder, points: int) -> "WeightedSum":
        return WeightedSum(self, encoder, points)


class WeightedSum(Pretext):
    def __init__(self, settings: SumSettings, encoder: Encoder, points: int) -> None:
        super().__init__(settings, encoder, points)
        self.weights = read_weighted_sum(settings.name)
        self.terms = {name: term.build(encoder, points) for name, term in settings.terms.items()}
        self.registered = nn.ModuleDict(self.terms)

    def prepare(self, batch: Batch) -> dict[str, Any]:
        return {name: term.prepare(batch) for name, term in self.terms.items()}

    def forward(self, views: dict[str, Any]) -> Scalars:
        scalars = {
            f"{name}/{key}": x for name, term in self.terms.items() for key, x in term(views[name]).items()
        }
        first, *rest = (weight * scalars[f"{name}/loss"] for name, weight in self.weights.items())
        return {"loss": sum(rest, first), **scalars}

    def groups(self) -> list[Group]:
        return [group for term in self.terms.values() for group in term.groups()]

    def after_step(self, progress: float) -> None:
        for term in self.terms.values():
            term.after_step(progress)

    def illustrate(self, batch: Batch) -> Illustration:
        pictures = {name: term.illustrate(batch) for name, term in self.terms.items()}
        return {f"{name}: {title}": x for name, columns in pictures.items() for title, x in columns.items()}

    def kept_modules(self) -> dict[str, nn.Module]:
        return {name: module for term in self.terms.values() for name, module in term.kept_modules().items()}

    def head_card(self) -> dict[str, Any]:
        return {key: value for term in self.terms.values() for key, value in term.head_card().items()}
