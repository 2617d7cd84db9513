"""The settings reference, made of the settings classes and their fields' docstrings.

`--help` shows a command's sections, plugins included, and `tools/write_reference.py` writes all to the docs.
"""

import ast
import inspect
import json
import textwrap
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache
from itertools import pairwise
from typing import Any, Literal, NamedTuple, get_args, get_origin

from ssl3d.core.registry import Registry
from ssl3d.core.settings import Derived, Settings
from ssl3d.data import GENERATORS
from ssl3d.encoders import ENCODERS
from ssl3d.evaluation import TASKS
from ssl3d.grid.slurm.cluster import Cluster
from ssl3d.models.exchange import ImportSettings
from ssl3d.pretexts import PRETEXTS
from ssl3d.training.monitor import MonitorSettings
from ssl3d.training.run_settings import RunSettings
from ssl3d.training.settings import TrainSettings
from ssl3d.training.strategy import EngineSettings


class Setting(NamedTuple):
    key: str
    default: str
    meaning: str


class Section(NamedTuple):
    title: str
    settings: list[Setting]


def sections_of(command: str, *, plugins: bool = True) -> list[Section]:
    """Return the settings that a command takes as `key=value`."""

    return {
        "pretrain": [
            _section("The run", RunSettings),
            _section("Training", TrainSettings, "train."),
            _section("The engine", EngineSettings, "engine."),
            _section("The periodic probe", MonitorSettings, "monitor."),
            *_components(ENCODERS, "encoder.", plugins),
            *_components(PRETEXTS, "pretext.", plugins),
        ],
        "evaluate": list(_components(TASKS, "", plugins)),
        "grid": [_section("The cluster file", Cluster, "cluster.")],
        "generate": list(_components(GENERATORS, "", plugins)),
        "import": [_section("The checkpoint", ImportSettings)],
    }[command]


def _section(title: str, settings: type[Settings], prefix: str = "") -> Section:
    return Section(title, [_setting(settings, key, prefix, {}) for key in settings.model_fields])


def _components(registry: Registry, prefix: str, plugins: bool) -> Iterator[Section]:
    """Yield a section for each set of components that inherit the same fields, so that each stands once."""
    entries = {name: x for name, x in registry.entries().items() if plugins or name not in registry.plugins}
    heirs: dict[tuple[type[Settings], str], list[str]] = defaultdict(list)
    for name, (settings, _) in entries.items():
        for key, field in settings.model_fields.items():
            if key != "name" and Derived not in field.metadata:
                heirs[_owner(settings, key), key].append(name)
    sections = defaultdict(list)
    for (owner, key), names in heirs.items():
        variants = {name: entries[name][1][key] for name in names if key in entries[name][1]}
        listed = f"{registry.kind.title()} {', '.join(f'`{name}`' for name in names)}"
        title = f"Every {registry.kind}" if len(names) == len(entries) else listed
        sections[title].append(_setting(owner, key, prefix, variants))
    yield from (Section(*each) for each in sections.items())


def _setting(settings: type[Settings], key: str, prefix: str, variants: Mapping[str, Any]) -> Setting:
    field = settings.model_fields[key]
    meaning = field.description or _docstrings(_owner(settings, key)).get(key, "")
    if choices := _choices(field.annotation):
        meaning = f"One of {', '.join(f'`{choice}`' for choice in choices)}. {meaning}"
    default = "" if field.is_required() or isinstance(field.default, Settings) else _spelt(field.default)
    defaults = [default, *(f"{_spelt(value)} for `{name}`" for name, value in variants.items())]
    dotted = prefix.removesuffix(".") if key == "name" else prefix + key
    return Setting(dotted, "; ".join(filter(None, defaults)), " ".join(meaning.split()))


def _owner(settings: type[Settings], key: str) -> type[Settings]:
    """Return the class that declares a field."""
    return next(each for each in settings.__mro__ if key in inspect.get_annotations(each))


@cache
def _docstrings(settings: type[Settings]) -> dict[str, str]:
    """Return the fields' docstrings. pydantic can read them too, but would do so at every start."""
    found = {}
    with suppress(OSError):  # A class that was typed at a prompt has no source.
        (definition,) = ast.parse(textwrap.dedent(inspect.getsource(settings))).body
        for statements in pairwise(ast.iter_child_nodes(definition)):
            match statements:
                case ast.AnnAssign(ast.Name(key)), ast.Expr(ast.Constant(str(text))):
                    found[key] = text
    return found


def _choices(annotation: Any) -> list[Any]:
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    return [choice for part in get_args(annotation) for choice in _choices(part)]


def _spelt(value: Any) -> str:
    """Return a value as users write it, or nothing for one that is left open."""
    if isinstance(value, bool | tuple | list):
        return json.dumps(value)
    if isinstance(value, int | float):
        return f"{value:g}"
    return f"`{value}`" if value and isinstance(value, str) else ""
