"""Choosing among the settings of a method on validation shapes, and never on test shapes."""

import re
from collections.abc import Collection
from typing import NamedTuple

from ssl3d.core.settings import digest
from ssl3d.report.arms import Arm
from ssl3d.report.intervals import Sample
from ssl3d.report.study import Protocol
from ssl3d.runs.naming import grouped


class Sweep(NamedTuple):
    """The arms that share their encoder, pretext and dataset."""

    validation: dict[Arm, Sample | None]
    chosen: Arm | None
    """The arm that is best on validation shapes, or None while one with a test score lacks that score."""


def sweeps_among(arms: Collection[Arm], protocol: Protocol, metric: str) -> list[Sweep]:
    sweeps = []
    for rivals in grouped((arm for arm in arms if not arm.is_outdated), lambda arm: arm.names).values():
        if len(rivals) > 1:
            scores = {arm: _validated(protocol, arm, metric) for arm in sorted(rivals, key=str)}
            means = {arm: sample.mean for arm, sample in scores.items() if sample}
            is_ready = means and all(arm in means for arm in rivals if protocol.scores(arm, metric))
            sweeps.append(Sweep(scores, max(means, key=means.__getitem__) if is_ready else None))
    return sweeps


def tuned_protocols(protocols: list[Protocol]) -> list[Protocol]:
    """Return a protocol for each task whose `train` settings were swept, with each arm's validated best."""

    def task(protocol: Protocol) -> str:
        settings = protocol.example.record.settings
        kept = {key: x for key, x in settings.items() if key not in ("train", "engine", "seed", "points")}
        return digest(kept, protocol.example.result.get("fingerprint"))

    trained = (x for x in protocols if x.validation and not (x.example.is_frozen or x.is_outdated))
    swept = grouped(trained, task).values()
    return [tuned for rivals in swept if len(rivals) > 1 and (tuned := _tuned(rivals)).done]


def _tuned(rivals: list[Protocol]) -> Protocol:
    first, *others = (_words(rival) for rival in rivals)
    shared = [word for word in first if all(word in words for words in others)]
    name = "-".join(shared)
    validation = Protocol(name)
    tuned = Protocol(f"{name}, tuned on validation", validation=validation, packing=rivals[0].packing)
    metric = next(iter(rivals[0].example.scores))
    for arm in {arm: None for rival in rivals for arm in rival.done}:
        scores = [(_validated(rival, arm, metric), rival) for rival in rivals if arm in rival.done]
        means = {rival: sample.mean for sample, rival in scores if sample}
        if len(means) == len(scores):
            best = max(means, key=means.__getitem__)
            assert best.validation
            tuned.done[arm], validation.done[arm] = best.done[arm], best.validation.done[arm]
            tuned.choices[arm] = "-".join(x for x in _words(best) if x not in shared) or "the usual recipe"
    return tuned


def _words(protocol: Protocol) -> list[str]:
    """Split a name at its dashes, but not within a number such as 1e-05."""
    return re.split(r"(?<!\de)-", protocol.name)


def _validated(protocol: Protocol, arm: Arm, metric: str) -> Sample | None:
    scores = protocol.validation.scores(arm, metric) if protocol.validation else {}
    return Sample.of(scores.values()) if scores else None
