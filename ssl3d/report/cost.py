"""What the work has taken. Hours of different devices are never added up."""

from collections import Counter
from statistics import median
from typing import NamedTuple

from ssl3d.report.arms import Arm
from ssl3d.report.study import Study
from ssl3d.runs.device_time import device_hours
from ssl3d.runs.naming import grouped
from ssl3d.runs.outcomes import Outcome


class Hours(NamedTuple):
    hardware: str
    pretraining: float
    evaluation: float
    unfinished: float
    """Work that is running, stopped or failed."""


class ArmCost(NamedTuple):
    arm: Arm
    hardware: str
    runs: int
    hours: float
    """The mean hours of one run."""
    clouds_per_second: float


def total_hours(study: Study) -> list[Hours]:
    runs, evaluations, unfinished = Counter[str](), Counter[str](), Counter[str]()
    for work in study.work:
        hours = device_hours(work.folder, work.result)
        (unfinished if not work.result else evaluations if work.record.run else runs).update(hours)
    return [Hours(x, runs[x], evaluations[x], unfinished[x]) for x in sorted(runs + evaluations + unfinished)]


def arm_costs(study: Study) -> list[ArmCost]:
    return [
        ArmCost(arm, hardware, len(runs), _hours(runs) / len(runs), median(map(_rate, runs)))
        for arm in study.arms
        if arm.is_pretrained
        for hardware, runs in grouped(_finished(list(arm.runs.values())), _hardware).items()
    ]


def _finished(work: list[Outcome]) -> list[Outcome]:
    return [outcome for outcome in work if outcome.result]


def _hardware(outcome: Outcome) -> str:
    return str(outcome.environment.get("hardware", "unknown"))


def _hours(work: list[Outcome]) -> float:
    return sum(device_hours(outcome.folder, outcome.result).total() for outcome in work)


def _rate(run: Outcome) -> float:
    return run.scores.get("clouds_per_second", 0)
