"""A trained classifier or segmenter, scored on any dataset that has its classes. Nothing is trained."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Annotated, Any, ClassVar

import numpy as np
from pydantic import field_validator

from ssl3d.core.errors import BadInput
from ssl3d.core.settings import Derived, Unhashed
from ssl3d.core.wording import counted
from ssl3d.core.workspace import Workspace
from ssl3d.data import DatasetInfo, describe
from ssl3d.evaluation.leaks import shared_shapes
from ssl3d.evaluation.scorers import ClassifierScorer, Scorer, SegmenterScorer, matched_classes
from ssl3d.evaluation.task import Describe, Evaluation, Result, Task
from ssl3d.features.shapes import Shapes
from ssl3d.models import Model, open_model
from ssl3d.runs import Folder, Record
from ssl3d.runs.lineage import is_given
from ssl3d.training import NotApplicable

_KIND_MADE_BY = {"finetune": "classifier", "partseg": "segmenter"}
_SPLITS_THAT_LEARN = {"test": ["all"], "validation": ["all", "test"], "all": ["all"]}
"""For each `split` that is scored, the values of `split` under which training has seen all its shapes."""
_NEEDS = {"classifier": "label", "segmenter": "parts"}


class Score(Task):
    after: Annotated[dict[str, Any] | None, Unhashed] = None
    """The `finetune` or `partseg` that trains the network, where the model is an encoder alone."""
    network: Annotated[dict[str, Any] | None, Derived] = None
    """Planning sets this to the `name`, `id` and `version` of that evaluation."""

    takes_all_shapes: ClassVar = True

    @field_validator("after", mode="before")
    @classmethod
    def _names_a_task(cls, after: Any) -> Any:
        if after is None:
            return None
        after = dict(after) if isinstance(after, Mapping) else {"name": after}
        task = after.pop("task", None) or after.get("name")
        if task not in _KIND_MADE_BY:
            raise ValueError("Write after=finetune or after=partseg, and its settings like after.labels=0.1")
        return after | {"name": task}

    @property
    def fields(self) -> frozenset[str]:
        return frozenset({"points", _NEEDS[_KIND_MADE_BY[self.after["name"]]]} if self.after else {"points"})

    @property
    def splits(self) -> set[str]:
        return {"test": {"test"}, "validation": {"train"}, "all": set()}[self.split]

    @property
    def training(self) -> dict[str, Any] | None:
        """The values of the evaluation that `after` names. It holds out the shapes that validation needs."""
        if not self.after:
            return None
        values = {"dataset": self.dataset, **self.after}
        values["task"] = values.pop("name")
        if self.split == "validation" and values["dataset"] == self.dataset:
            values = {"split": self.split, "limit": self.limit} | values
        return values

    def check(self, data: DatasetInfo) -> None:
        if not self.splits <= data.splits.keys():
            raise NotApplicable(f"'{data.name}' has no {min(self.splits)} split. Set split=all.")

    def settled(
        self, workspace: Workspace, run: Record, describe: Describe, plan: Callable[[dict[str, Any]], Record]
    ) -> dict[str, Any]:
        """Return the `points` and the `network` for that run, and refuse what cannot work."""
        data = self.source(workspace, describe)
        if self.network:
            raise BadInput("'network' is not for you to set. Name the training with after=finetune.")
        if not (values := self.training):
            self._check_head(_head_of(workspace, run), data)
            return {"points": min(run.settings["points"], data.points)}
        training = plan(values)
        taught = describe(workspace, training.identity["dataset"])
        head = {"kind": _KIND_MADE_BY[values["task"]], "classes": taught.classes or ["shape"], **taught.cut}
        self._check_head(head | {"class_parts": taught.class_parts}, data)
        if taught.fingerprint == data.fingerprint and values.get("split") in _SPLITS_THAT_LEARN[self.split]:
            raise NotApplicable(
                f"That training learns all of these shapes of '{data.name}'. Score on others."
            )
        network = {"name": training.name, "id": training.id, "version": version_of(training)}
        return {"points": min(training.settings["points"], data.points), "network": network}

    def revisions(self, data: DatasetInfo) -> list[str]:
        return super().revisions(data) + (self.network["version"] if self.network else [])

    def variant(self, protocol: Task) -> list[str]:
        words = super().variant(protocol)
        if not self.network:
            return words
        name = self.network["name"].removeprefix(f"{self.dataset}/")
        if self.split == "validation":  # The report pairs this name with the test's by that one word.
            name = name.replace("-validation", "")
        return [*words, "after_" + name.replace("/", "_").replace("-", "_")]

    def run(self, evaluation: Evaluation) -> Result:
        """Score the evaluation's model, which here is the trained network with its head."""
        model = evaluation.model
        head, notes = model.card.head, list[str]()
        asked = evaluation.test_shapes()
        test = asked.pick(
            matched_classes(evaluation.dataset.info.classes, head["classes"])[asked.labels] >= 0
        )
        if not test:
            raise NotApplicable(
                f"No {self.split} shape of '{self.dataset}' is of a class that the model knows."
                + " Raise the limit." * bool(self.limit)
            )
        if (learnt := learnt_shapes(evaluation, model)) is None:
            notes.append("Whether the network was trained on these shapes is not known.")
            seen = test.pick(np.zeros(len(test), bool))
        elif seen := test.pick(shared_shapes(evaluation.workspace, test, learnt)):
            notes.append(f"Left out {counted(len(seen), 'shape')} that the network was trained on.")
        if not (test := test.without(seen)):
            raise NotApplicable(
                f"The network was trained on all of these shapes of '{self.dataset}', so a score would mean "
                "nothing. Choose another dataset or split."
            )
        evaluation = replace(evaluation, excluded=seen)
        result = self.measure(
            ClassifierScorer(evaluation, model, test)
            if head["kind"] == "classifier"
            else SegmenterScorer(evaluation, model, test, head.get("unlabelled"))
        )
        return result | {"notes": result.get("notes", []) + notes}

    def measure(self, scorer: Scorer) -> Result:
        return scorer.result()

    def _check_head(self, head: Mapping[str, Any], data: DatasetInfo) -> None:
        if (kind := head.get("kind")) not in _NEEDS:
            raise NotApplicable(
                f"{self.name} needs a classifier or a segmenter, and this model is neither. Give the id that "
                "task=finetune or task=partseg printed, or add after=finetune to train one first."
            )
        if _NEEDS[kind] not in data.fields:
            raise NotApplicable(
                f"A {kind} needs the {_NEEDS[kind]} of each shape, which '{data.name}' lacks."
            )
        matches = matched_classes(data.classes, head["classes"])
        if matches.max() < 0:
            raise NotApplicable(
                f"'{data.name}' has none of the {kind}'s classes, such as {', '.join(head['classes'][:5])}. "
                "They are matched by name, so name its folders alike."
            )
        if kind == "segmenter" and head.get("cube") not in (None, data.cut.get("cube")):
            raise NotApplicable(
                f"The segmenter sees cubes of scans. Pack '{data.name}' with --cube {head['cube']:g}."
            )
        for name, parts, match in zip(data.classes, data.class_parts, matches, strict=False):
            own = (
                head["class_parts"][match]
                if kind == "segmenter" and head["class_parts"] and match >= 0
                else ()
            )
            if own and parts and set(own).isdisjoint(parts):
                raise NotApplicable(
                    f"'{data.name}' has the parts {parts} for {name}, and the segmenter {own}. "
                    "Number them alike."
                )


def version_of(training: Record) -> list[str]:
    return [training.identity["fingerprint"], *training.identity["revisions"]]


def _head_of(workspace: Workspace, run: Record) -> Mapping[str, Any]:
    """Return what stands on the run's encoder. Only a model from outside can have a task's head."""
    if not is_given(run):
        return {}
    copy = Folder.of(workspace, run).model
    return open_model(copy if copy.exists() else run.settings["init"]["name"], workspace).card.head


def learnt_shapes(evaluation: Evaluation, network: Model) -> Shapes | None:
    """Return the shapes that a classifier or segmenter was trained on, if their dataset is at hand."""
    if not (origin := network.card.head.get("learnt_from")):
        return None
    task = Score.parse({"name": "score"} | {key: origin[key] for key in ("dataset", "split", "limit")})
    for name in (evaluation.dataset_name, origin["dataset"]):
        with suppress(BadInput):
            data = describe(evaluation.workspace, name)
            if data.fingerprint == origin["fingerprint"]:
                return replace(evaluation, task=task, dataset_name=name).training_shapes()
    return None
