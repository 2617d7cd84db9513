"""Names for runs that show what sets each apart from the others."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

from ssl3d.core.notation import flatten
from ssl3d.core.settings import digest
from ssl3d.runs.folder import Record
from ssl3d.runs.lineage import is_pretrained

T = TypeVar("T")
K = TypeVar("K", bound=Hashable)
Values = dict[str, Any]
"""Settings under dotted keys."""

AXES = ("encoder", "pretext", "dataset", "seed")
_CODE = ("revision", "code_hash")
_SHORTHANDS = re.compile(r".*\.preset|train\.epochs")
_MICRO_BATCH = "train.micro_batch_size"


def name_runs(records: Iterable[Record]) -> dict[str, str]:
    """Return a unique name for each run's id."""
    records = list(records)
    axes = other_axes(records, {})
    return unique({record.id: name_of(record.name, axes[record.id]) for record in records})


def name_of(main: str, axes: Values) -> str:
    return " ".join([main, *(f"{key}={value}".replace(" ", "") for key, value in axes.items())])


def unique(names: Mapping[str, str]) -> dict[str, str]:
    """Return the names by id, with the id added to those that are shared."""
    counts = Counter(names.values())
    return {id: name if counts[name] == 1 else f"{name} id={id}" for id, name in names.items()}


def other_axes(records: Sequence[Record], written: Mapping[str, Values]) -> dict[str, Values]:
    """Return, for each run's id, its values of all that varies within its encoder, pretext and dataset.

    `written` has the axes of some runs as their ablation spelt them. A preset there stands for what it sets.
    """
    hashed = {record.id: _hashed(record) for record in records}
    axes: dict[str, Values] = {}
    for group in grouped(records, lambda record: record.name.rpartition("/")[0]).values():
        spelt, values = [written.get(x.id, {}) for x in group], [hashed[x.id] for x in group]
        shorthands = [key for key in varying_keys(spelt) if _SHORTHANDS.fullmatch(key)]
        shorthands = [key for key in shorthands if all(key in own for own in spelt)]
        keys = varying_keys(values)
        if all(own.get(_MICRO_BATCH) == own.get("train.batch_size") for own in values):
            keys = [key for key in keys if key != _MICRO_BATCH]
        for shorthand in shorthands:
            left = _varying_besides([str(own[shorthand]) for own in spelt], values)
            keys = [key for key in keys if key in left or not _may_stand_for(shorthand, key)]
        for record, own in zip(group, spelt, strict=True):
            # A setting that was added later is not hashed while it is as before.
            known = (flatten(record.settings) if keys else {}) | hashed[record.id]
            axes[record.id] = {key: own[key] for key in shorthands} | {
                k: known[k] for k in keys if k in known
            }

    for record in records:  # People know starting weights by their name, and not by their hash.
        axes[record.id].pop("init", None)
        if (init := record.settings.get("init")) and is_pretrained(record):
            axes[record.id]["init"] = init["name"].rpartition("/")[2]

    for part in ("encoder", "pretext"):  # Two versions of their code are told apart wherever they stand.
        codes = {id: _code_of(values, part) for id, values in hashed.items()}
        names = {id: values[part] for id, values in hashed.items()}
        for ids in grouped(names, names.__getitem__).values():
            varying = varying_keys([codes[id] for id in ids])
            for id in ids:
                axes[id] |= {key: codes[id][key] for key in varying if key in codes[id]}
    return axes


def versions_of(record: Record) -> dict[str, str]:
    """Return the version that a run has of its encoder's code, its pretext's, its data, and all else."""
    values = _hashed(record)
    asked = {key: value for key, value in values.items() if not _is_version(key)}
    return {
        **{f"{part} {values[part]}": digest(_code_of(values, part)) for part in ("encoder", "pretext")},
        f"dataset {record.settings['dataset']}": str(values.get("data.fingerprint")),
        f"run {digest(asked)}": digest(values.get("revision"), _code_of(values, "train")),
    }


def _hashed(record: Record) -> Values:
    values = flatten(record.identity or record.settings)
    return {key: value for key, value in values.items() if key not in ("seed", "data.shapes")}


def _is_version(key: str) -> bool:
    return key.rpartition(".")[2] in _CODE or key == "data.fingerprint"


def _code_of(values: Values, part: str) -> Values:
    return {key: x for key, x in values.items() if key.startswith(f"{part}.") and _is_version(key)}


def _varying_besides(labels: list[str], group: list[Values]) -> set[str]:
    """Return the keys that vary even among the members that have one label."""
    alike = grouped(range(len(group)), labels.__getitem__).values()
    return {key for places in alike for key in varying_keys([group[place] for place in places])}


def _may_stand_for(shorthand: str, key: str) -> bool:
    if shorthand == "train.epochs":
        return key == "train.steps"
    return key.startswith(shorthand.removesuffix("preset")) and not _is_version(key)


def varying_keys(group: Sequence[Values]) -> list[str]:
    keys = sorted({key for values in group for key in values})
    return [key for key in keys if any(values.get(key) != group[0].get(key) for values in group)]


def grouped(items: Iterable[T], key: Callable[[T], K]) -> dict[K, list[T]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return dict(groups)
