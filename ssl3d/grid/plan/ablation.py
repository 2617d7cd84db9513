"""An ablation file and the command line, spread out into combinations. Every list is an axis."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import product
from typing import Any

from ssl3d.core.errors import BadInput, unknown
from ssl3d.core.notation import flatten
from ssl3d.core.workspace import checked_name
from ssl3d.evaluation import TASKS, task_settings
from ssl3d.grid.configs import find_config
from ssl3d.models.store import CARD, PRETRAINED
from ssl3d.runs.ablations import read_ablation_file
from ssl3d.runs.lineage import GIVEN
from ssl3d.runs.naming import AXES, Values, varying_keys

MOST_RUNS, MOST_EVALUATIONS = 10_000, 200
_PATHS = "model", "init", "engine.config", "then.engine.config"
_BUDGETS = {"train.steps", "train.epochs", "after.train.steps", "after.train.epochs"}


@dataclass(frozen=True)
class Combination:
    values: Values
    evaluations: list[Values]
    other_axes: Values
    """The settings that tell it from the combinations with the same main axes."""
    swept: tuple[str, ...] = ()
    """The keys that vary for its encoder, pretext and dataset, even if it leaves them at their defaults."""

    @property
    def main_axes(self) -> tuple[str, ...]:
        return tuple(str(self.values.get(key)) for key in AXES)

    @property
    def network(self) -> tuple[str, str]:
        """The encoder and the seed, which a run shares with its control."""
        return self.main_axes[0], self.main_axes[3]

    @property
    def own_values(self) -> Values:
        """The settings of its run, without those of later stages."""
        return {key: value for key, value in self.values.items() if not _is_under(key, "then")}

    def next_stage(self) -> "Combination | None":
        """Return what `then` makes of it: the same settings but for those given there, and its weights."""
        if (stray := self.values.get("then")) is not None:
            raise BadInput(
                f"'then' holds the settings of a next stage, like {{dataset: modelnet40}}, not '{stray}'."
            )
        if "then" in self.values or not (changes := take_group(dict(self.values), "then")):
            return None
        if fixed := changes.keys() & {"seed", "init"}:
            raise BadInput(f"A stage takes its {min(fixed)} from the one before. Remove then.{min(fixed)}.")
        is_new_pretext = changes.get("pretext") not in (None, self.values.get("pretext"))

        def is_kept(key: str) -> bool:
            return not (
                any(_is_under(key, group) for group in ("init", "encoder", "inputs", "then"))
                or (key in _BUDGETS and any(map(changes.get, _BUDGETS)))
                or (is_new_pretext and _is_under(key, "pretext") and not key.endswith(".preset"))
            )

        values = {key: value for key, value in self.values.items() if is_kept(key)} | changes
        later = [key.removeprefix("then.") for key in self.swept]
        return replace(
            self,
            values=values | {"encoder": changes.get("encoder", self.values.get("encoder"))},
            other_axes={key: values[key] for key in later if key in values and key not in AXES},
            swept=tuple(key for key in later if key not in AXES),
        )


@dataclass(frozen=True)
class Ablation:
    name: str
    combinations: list[Combination]
    """The combinations that `--only` selects."""
    controlled: frozenset[str]
    """The encoders for which it lists the pretext `none`."""
    cluster: Values
    """The resources that its runs suit, where the cluster file does not say."""
    selects_tasks: bool
    """Whether `--only` names tasks, and so selects evaluations and not their runs."""
    is_part: bool
    """Whether the command line chose among the runs, or changed them."""

    @classmethod
    def read(cls, name_or_file: str, overrides: Values, only: Values) -> "Ablation":
        file = find_config("ablation", name_or_file)
        ablation = cls.parse(read_ablation_file(file), overrides, only)

        @cache
        def located(path: str) -> str:
            beside = file.parent / path
            is_there = (beside / CARD if path == PRETRAINED.name else beside).exists()
            return str(beside.resolve()) if is_there else path

        def with_paths(values: Values) -> Values:
            """Return the values with their paths resolved, beside the file first."""
            own = (key for key in _PATHS if isinstance(values.get(key), str) and key not in overrides)
            return values | {key: located(values[key]) for key in own}

        return replace(
            ablation, combinations=[replace(x, values=with_paths(x.values)) for x in ablation.combinations]
        )

    @classmethod
    def parse(cls, document: Values, overrides: Values, only: Values) -> "Ablation":
        shared, given = _layer(document), _layer(overrides)
        whole = {key: given.pop(key, shared.pop(key, None)) for key in ("name", "grids", "exclude")}
        cluster = take_group(shared, "cluster")
        grids = [[shared, _layer(grid), given] for grid in _entries("grids", whole["grids"]) or [{}]]
        grids = [part for layers in grids for part in _models_apart(layers)]
        _check_size("runs", sum(_size(layers) for layers in grids), MOST_RUNS)

        combinations = [combination for layers in grids for combination in _combinations(layers)]
        excluded = [flatten(pattern) for pattern in _entries("exclude", whole["exclude"])]
        if not given.keys() & set(AXES):  # else the command line may have removed what they name
            for pattern in excluded:
                _check_values(
                    {k: v for k, v in pattern.items() if k not in given}, (c.values for c in combinations)
                )
        combinations = [
            combination
            for combination in combinations
            if not any(_matches(combination.values, pattern) for pattern in excluded)
        ]
        if not isinstance(whole["name"], str):
            raise BadInput("An ablation's `name` must be one word, like name=trial.")
        return cls(
            name=checked_name("an ablation", whole["name"]),
            combinations=_selected(_told_apart(combinations), only),
            controlled=frozenset(
                combination.main_axes[0] for combination in combinations if combination.main_axes[1] == "none"
            ),
            cluster=cluster,
            selects_tasks="task" in only,
            is_part=bool(only or given),
        )


def _is_under(key: str, group: str) -> bool:
    return key.partition(".")[0] == group


def take_group(values: Values, group: str) -> Values:
    """Remove the keys `group.*` from `values`, and return them without that prefix."""
    keys = [key for key in values if key.startswith(f"{group}.")]
    return {key.removeprefix(f"{group}."): values.pop(key) for key in keys}


def _models_apart(layers: Sequence[Values]) -> Iterator[list[Values]]:
    """Yield a grid's runs and its `model` entries as two grids. They share only seeds and evaluations."""
    models = next((layer["model"] for layer in reversed(layers) if "model" in layer), None)
    names_a_network = any("encoder" in layer or "init" in layer for layer in layers)
    if not models or (names_a_network and "model" not in layers[1]):
        yield [{key: value for key, value in layer.items() if key != "model"} for layer in layers]
    if models:
        shared = [
            {k: x for k, x in layer.items() if k == "seed" or _is_under(k, "evaluate")} for layer in layers
        ]
        yield [*shared, {"model": models, "pretext": GIVEN}]


def _layer(values: Mapping[str, Any]) -> Values:
    entries = {"evaluate": _entries("evaluate", values["evaluate"])} if "evaluate" in values else {}
    return flatten({**values, **entries})


def _entries(key: str, value: Any) -> list[Values]:
    entries = [] if value is None else value if isinstance(value, list) else [value]
    if not all(isinstance(entry, dict) for entry in entries):
        example = "task: probe, dataset: modelnet40" if key == "evaluate" else "encoder: dgcnn, pretext: mae"
        raise BadInput(f"'{key}' must be a list of entries like {{{example}}}.")
    return entries


def _axes(layers: Sequence[Values]) -> dict[str, list[Any]]:
    """Return each key's options, from the last layer that has the key."""
    latest = {key: value for layer in layers for key, value in layer.items()}
    for key, value in latest.items():
        if key != "evaluate" and (value == [] or (value is None and key in AXES)):
            raise BadInput(f"The axis '{key}' is empty. Give it a value, or remove it.")
    return {key: _options(key, value) for key, value in latest.items()}


def _options(key: str, value: Any) -> list[Any]:
    """Return the values of an axis. An option with lists among its settings stands for several."""
    options: list[Any] = []
    for option in value if isinstance(value, list) else [value]:
        if isinstance(option, dict) and key != "evaluate":
            inner = _axes([flatten(option)])
            _check_size("runs", len(options) + math.prod(map(len, inner.values())), MOST_RUNS)
            options += [_joined(inner, choice) for choice in product(*inner.values())]
        else:
            options.append(option)
    return options


def _joined(keys: Iterable[str], choice: Sequence[Any]) -> Values:
    return flatten(dict(zip(keys, choice, strict=True)))


def _size(layers: Sequence[Values]) -> int:
    return math.prod(len(options) for key, options in _axes(layers).items() if not key.startswith("evaluate"))


def _check_size(things: str, count: int, most: int) -> None:
    if count > most:
        raise BadInput(
            f"The ablation spans {count:,} {things}, and the limit is {most:,}. Shorten its lists."
        )


def _span(layers: Sequence[Values]) -> Iterator[Values]:
    """Yield every choice of one option a key. Later layers win, and in a layer an option's own settings."""
    axes = _axes(layers)
    depth = {key: index for index, layer in enumerate(layers) for key in layer}
    for choice in product(*axes.values()):
        ranked: dict[tuple[int, bool], Values] = defaultdict(dict)
        for key, option in zip(axes, choice, strict=True):
            ranked[depth[key], isinstance(option, dict)] |= flatten({key: option})
        values: Values = {}
        for _, part in sorted(ranked.items()):
            if any(part.get(key) for key in _BUDGETS):
                values = {key: value for key, value in values.items() if key not in _BUDGETS}
            values |= part
        yield values


def _combinations(layers: Sequence[Values]) -> list[Combination]:
    layers = [dict(layer) for layer in layers]
    entries = [layer.pop("evaluate") for layer in layers if "evaluate" in layer]
    for_all = [take_group(layer, "evaluate") for layer in layers]
    evaluations = _evaluations(entries[-1] if entries else [], for_all)
    return [Combination({"seed": "0"} | values, evaluations, {}) for values in _span(layers)]


def _evaluations(entries: list[Values], for_all: list[Values]) -> list[Values]:
    """Spread out the entries. Each setting under `evaluate.*` goes to the tasks that have it."""
    known = {task: task_settings(task) | {"snapshots"} for task in TASKS}
    every_key = {"task"}.union(*known.values())
    if strangers := {key for layer in for_all for key in layer} - every_key:
        raise unknown("setting", f"evaluate.{min(strangers)}", (f"evaluate.{key}" for key in every_key))
    grids = []
    for entry in map(flatten, entries):
        for task in _axes([{"task": None}, entry, *for_all])["task"]:
            keys = known.get(str(task), set())
            fitting = [{key: value for key, value in layer.items() if key in keys} for layer in for_all]
            if after := known.get(str(entry.get("after.task", entry.get("after")))):
                inner = after - keys | {"limit"}  # So it is the evaluation that an entry of its own would be.
                fitting += [
                    {f"after.{key}": x for key, x in layer.items() if key in inner} for layer in for_all
                ]
            grids.append([entry, *fitting, {"task": task}])
    _check_size("evaluations of a run", sum(map(_size, grids)), MOST_EVALUATIONS)
    return [values for layers in grids for values in _span(layers)]


def _told_apart(combinations: list[Combination]) -> list[Combination]:
    def varying_within(axes: int) -> dict[tuple[str, ...], list[str]]:
        alike = defaultdict(list)
        for combination in combinations:
            alike[combination.main_axes[:axes]].append(combination.values | {"seed": None, "model": None})
        return {main_axes: varying_keys(group) for main_axes, group in alike.items()}

    varying, swept = varying_within(4), varying_within(3)
    return [
        replace(
            combination,
            other_axes={
                key: combination.values[key]
                for key in varying[combination.main_axes]
                if key in combination.values
            },
            swept=tuple(swept[combination.main_axes[:3]]),
        )
        for combination in combinations
    ]


def _selected(combinations: list[Combination], only: Values) -> list[Combination]:
    only = {key: value.split(",") if isinstance(value, str) else value for key, value in only.items()}
    if "task" in only:
        tasks = {"task": only.pop("task")}
        _check_values(tasks, [values for combination in combinations for values in combination.evaluations])
        combinations = [
            replace(combination, evaluations=[e for e in combination.evaluations if _matches(e, tasks)])
            for combination in combinations
        ]
    _check_values(only, [combination.values for combination in combinations])
    if not (selected := [combination for combination in combinations if _matches(combination.values, only)]):
        raise BadInput("No run is left after `exclude` and --only. Loosen them.")
    return selected


def _matches(values: Values, pattern: Values) -> bool:
    return all(values.get(key) in options for key, options in _axes([pattern]).items())


def _check_values(pattern: Values, among: Iterable[Values]) -> None:
    """Refuse a misspelt pattern, which would silently match nothing."""
    seen = defaultdict(set)
    for values in among:
        for key, value in values.items():
            seen[key].add(str(value))
    for key, options in _axes([pattern]).items():
        if key not in seen:
            raise unknown("axis", key, seen)
        if strangers := set(map(str, options)) - seen[key]:
            raise unknown(f"value of the axis {key},", min(strangers), seen[key])
