"""Names that users can choose among: encoders, pretexts, generators, tasks."""

import inspect
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, Generic, TypeVar

from ssl3d.core.errors import BadInput, unknown
from ssl3d.core.notation import merge
from ssl3d.core.plugins import code_hash, import_plugins
from ssl3d.core.settings import Settings


class Component(Settings):
    """Settings that are chosen by name."""

    name: str

    presets: ClassVar[Mapping[str, Mapping[str, Any]]] = {}
    """Values that `preset=tiny` and `preset=small` stand for. A component without them has one size."""

    def code_version(self) -> dict[str, Any]:
        """Return its `revision`, and for a plugin the `code_hash` of its source."""
        hashed = code_hash(type(self))
        return {"revision": self.revision} | ({"code_hash": hashed} if hashed else {})

    def identity(self) -> dict[str, Any]:
        return super().identity() | self.code_version()


C = TypeVar("C", bound=Component)
PRESETS = ("tiny", "small", "full")


class Registry(Generic[C]):
    def __init__(self, kind: str) -> None:
        self.kind = kind
        self._entries: dict[str, tuple[type[C], dict[str, Any]]] = {}
        self.plugins: dict[str, str] = {}
        """For each name that a plugin added, the module that did."""

    def add(self, name: str, settings: type[C], /, **values: Any) -> None:
        """Register `settings` under `name`. A variant is the same class with other `values`."""
        if name in self._entries:
            raise BadInput(f"The {self.kind} '{name}' is registered already. Choose another name.")
        self._entries[name] = settings, values
        code_hash(settings)  # It is taken now, while the files are still those that were imported.
        frame = inspect.currentframe()
        module = frame.f_back.f_globals.get("__name__", "") if frame and frame.f_back else ""
        if module.partition(".")[0] != "ssl3d":
            self.plugins[name] = module

    def __iter__(self) -> Iterator[str]:
        return iter(self.entries())

    def entries(self) -> Mapping[str, tuple[type[C], dict[str, Any]]]:
        """Return each name's settings class and the values of its variant, those of plugins included."""
        import_plugins()
        return self._entries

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
