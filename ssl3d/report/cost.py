"""What the finished work took. Hours of different devices are never added up."""

from statistics import median
from typing import NamedTuple

from ssl3d.report.arms import Arm, grouped
from ssl3d.report.study import Study
from ssl3d.runs.outcomes import Outcome


class Hours(NamedTuple):
    hardware: str
    pretraining: float
    evaluation: float


class ArmCost(NamedTuple):
    arm: Arm
    hardware: str
    runs: int
    hours: float
    """The mean hours of one run."""
    clouds_per_second: float


def total_hours(study: Study) -> list[Hours]:
    runs, evaluations = (grouped(_finished(work), _hardware) for work in (study.runs, study.evaluated))
    return [
        Hours(x, _hours(runs.get(x, [])), _hours(evaluations.get(x, []))) for x in sorted(runs | evaluations)
    ]


def arm_costs(study: Study) -> list[ArmCost]:
    return [
        ArmCost(arm, hardware, len(runs), _hours(runs) / len(runs), median(map(_rate, runs)))
        for arm in study.arms
        if not arm.is_control
        for hardware, runs in grouped(_finished(list(arm.runs.values())), _hardware).items()
    ]


def _finished(work: list[Outcome]) -> list[Outcome]:
    return [outcome for outcome in work if outcome.result]


def _hardware(outcome: Outcome) -> str:
    return str(outcome.environment.get("hardware", "unknown"))


def _hours(work: list[Outcome]) -> float:
    return sum(outcome.result.get("seconds", 0) for outcome in work) / 3600


def _rate(run: Outcome) -> float:
    return run.scores.get("clouds_per_second", 0)
