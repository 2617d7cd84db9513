"""How users write settings: YAML, `key=value` with dotted keys, and weighted sums.

Scalars stay text until the setting that receives them converts them, so `1e-3` is a rate and
`007` is a name.
"""

import math
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.reader import ReaderError

from ssl3d.core.errors import BadInput

_NOTHING = ("", "~", "null")


def read_yaml(path: Path) -> dict[str, Any]:
    """Return the mapping in a YAML file. A repeated key is an error."""
    if not path.is_file():
        raise BadInput(f"There is no file {path}.")
    document = _load_yaml(path.read_bytes(), str(path))
    if not isinstance(document, dict):
        raise BadInput(f"{path} must hold lines of the form 'key: value'.")
    return document


def _load_yaml(text: str | bytes, origin: str) -> Any:
    try:
        documents = [found for found in YAML(typ="base", pure=True).load_all(text) if found != ""]
    except ReaderError:
        raise BadInput(f"{origin} is not plain text in UTF-8. Save it in that encoding.") from None
    except YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        place = f", line {mark.line + 1}" if mark else ""
        reason = " ".join(str(getattr(error, "problem", error)).split())
        raise BadInput(f"{origin}{place} is not valid YAML: {reason}.") from None
    if len(documents) > 1:
        raise BadInput(f"{origin} holds several YAML documents. Remove the '---' between them.")
    return _tidy(documents[0]) if documents else None


def _tidy(value: Any) -> Any:
    if isinstance(value, dict):
        merged = value.get("<<", {})  # YAML's way to reuse an anchored mapping
        entries = {**merged, **value} if isinstance(merged, dict) else value
        return {key: _tidy(item) for key, item in entries.items() if item is not merged}
    if isinstance(value, list):
        return [_tidy(item) for item in value]
    return None if value in _NOTHING else value


def read_assignments(words: Iterable[str]) -> dict[str, Any]:
    """Return `key=value` words as a flat mapping. A value in brackets or braces is YAML."""
    values = {}
    for word in words:
        key, equals, text = word.partition("=")
        if not (key and equals):
            raise BadInput(f"'{word}' is not a setting. Write key=value, like train.steps=1000.")
        if key in values:
            raise BadInput(f"'{key}' is given twice. Keep one.")
        values[key] = _load_yaml(text, f"'{word}'") if text.startswith(("[", "{")) else _tidy(text)
    return values


def flatten(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return nested settings under dotted keys. A group's `name` takes the group's own key."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        dotted = prefix if prefix and key == "name" else f"{prefix}.{key}".removeprefix(".")
        entries = flatten(value, dotted) if isinstance(value, Mapping) else {dotted: value}
        if repeated := entries.keys() & flat.keys():
            raise BadInput(f"'{min(repeated)}' is given twice. Keep one.")
        flat |= entries
    return flat


def nest(values: Mapping[str, Any]) -> dict[str, Any]:
    """Turn dotted keys into nested settings, which undoes `flatten`."""
    nested: dict[str, Any] = {}
    for dotted, value in sorted(flatten(values).items()):
        *parents, key = dotted.split(".")
        group = nested
        for parent in parents:
            if not isinstance(group.setdefault(parent, {}), dict):
                group[parent] = {"name": group[parent]}
            group = group[parent]
        group[key] = value
    return nested


def merge(*layers: Mapping[str, Any]) -> dict[str, Any]:
    """Return nested settings in which later layers override earlier ones, key by key."""
    return nest({key: value for layer in layers for key, value in flatten(layer).items()})


def read_weighted_sum(text: str) -> dict[str, float]:
    """Read `a+b:0.5` as `{"a": 1.0, "b": 0.5}`."""
    weights = {}
    for term in text.split("+"):
        name, colon, number = (part.strip() for part in term.partition(":"))
        try:
            weight = float(number) if colon else 1.0
        except ValueError:
            weight = math.nan
        if not name or name in weights or not 0 < weight < math.inf:
            raise BadInput(f"'{text}' is not a sum of different names with positive weights, like a+b:0.5.")
        weights[name] = weight
    return weights
