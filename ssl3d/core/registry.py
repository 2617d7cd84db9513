"""Names that users can choose among: encoders, pretexts, generators, tasks."""

import os
from collections.abc import Iterator, Mapping
from importlib import import_module
from typing import Any, ClassVar, Generic, TypeVar

from ssl3d.core.errors import BadInput, unknown
from ssl3d.core.notation import merge
from ssl3d.core.settings import Settings


class Component(Settings):
    """Settings that are chosen by name."""

    name: str

    presets: ClassVar[Mapping[str, Mapping[str, Any]]] = {}
    """Values that `preset=tiny` and `preset=small` stand for. A component without them has one size."""


C = TypeVar("C", bound=Component)
PRESETS = ("tiny", "small", "full")


class Registry(Generic[C]):
    def __init__(self, kind: str) -> None:
        self.kind = kind
        self._entries: dict[str, tuple[type[C], dict[str, Any]]] = {}

    def add(self, name: str, settings: type[C], /, **values: Any) -> None:
        """Register `settings` under `name`. A variant is the same class with other `values`."""
        if name in self._entries:
            raise BadInput(f"The {self.kind} '{name}' is registered already. Choose another name.")
        self._entries[name] = settings, values

    def __iter__(self) -> Iterator[str]:
        _import_plugins()
        return iter(self._entries)

    def resolve(self, choice: str | Mapping[str, Any], prefix: str | None = None) -> C:
        """Return settings from a name, or from a mapping of `name`, `preset` and single values.

        Single values override the preset, which overrides the variant.
        """
        prefix = self.kind if prefix is None else prefix
        values = dict(choice) if isinstance(choice, Mapping) else {"name": choice}
        name, preset = values.pop("name", None), values.pop("preset", "full")
        if not isinstance(name, str):
            raise BadInput(f"Choose one {self.kind}, as {self.kind}=NAME, from: {', '.join(self)}.")
        if name not in self:
            raise BadInput(f"{unknown(self.kind, name, self)} One of your own needs SSL3D_PLUGINS.")
        if preset not in PRESETS:
            raise unknown(f"{self.kind} preset", preset, PRESETS)
        settings, variant = self._entries[name]
        return settings.parse(
            {**merge(variant, settings.presets.get(preset, {}), values), "name": name}, prefix
        )


def _import_plugins() -> None:
    """Import the modules that `SSL3D_PLUGINS` names, which register components of their own."""
    for module in os.environ.get("SSL3D_PLUGINS", "").replace(",", " ").split():
        try:
            import_module(module)
        except ModuleNotFoundError as error:
            raise BadInput(
                f"SSL3D_PLUGINS names '{module}', which cannot be imported: {error}. "
                "Install it, or add its folder to PYTHONPATH."
            ) from None
