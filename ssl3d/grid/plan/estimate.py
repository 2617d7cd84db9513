"""What jobs will roughly cost. It assumes the full-size networks, at their target rates on an H100."""

from collections.abc import Sequence
from typing import NamedTuple

from ssl3d.grid.jobs.job import Job
from ssl3d.grid.plan.plan import Plan
from ssl3d.grid.plan.remaining import datasets_to_generate
from ssl3d.runs import Record


class EncoderCost(NamedTuple):
    clouds_per_second: float
    """The rate under `byol`, with 1,024 points."""
    parameters: float


_ENCODER_COSTS = {
    "pointnet": EncoderCost(11_000, 2.8e6),
    "pointnet-plain": EncoderCost(36_000, 0.15e6),
    "pointnet2": EncoderCost(2_700, 0.8e6),
    "dgcnn": EncoderCost(2_000, 0.6e6),
    "transformer": EncoderCost(5_000, 22e6),
    "transformer-base": EncoderCost(1_700, 86e6),
    "transformer-large": EncoderCost(550, 303e6),
    "pointmlp": EncoderCost(800, 12.6e6),
    "pointmlp-elite": EncoderCost(2_700, 0.45e6),
    "surfels": EncoderCost(36_000, 0),
}
# Against `byol`, which makes two passes forward and backward and two more forward.
_RELATIVE_COST = {"simsiam": 0.75, "simclr": 0.75, "mae": 1 / 3, "jepa": 0.4, "colorize": 0.6, "none": 0}
_SUPERVISED_COST = 0.5


class Estimate(NamedTuple):
    gpu_hours: float
    """The hours of training, which is nearly all of the work."""
    disk_bytes: float
    """Datasets still to be generated, and the models that stay."""


def estimate(plan: Plan, jobs: Sequence[Job]) -> Estimate:
    generated = datasets_to_generate(plan, (record for job in jobs for record in job.records))
    seconds, disk = 0.0, float(sum(plan.dataset(name).size for name in generated))
    for job in jobs:
        assert job.run
        network = _ENCODER_COSTS.get(job.run.settings["encoder"]["name"], _ENCODER_COSTS["transformer"])
        for record in job.records:
            if "train" in record.settings:
                seconds += _byol_clouds(plan, record) / network.clouds_per_second
                models = int("folds" not in record.settings) if record.run else 2  # A run has its twin too.
                disk += 4 * network.parameters * models
    return Estimate(seconds / 3600, disk)


def _byol_clouds(plan: Plan, record: Record) -> float:
    """Return the work of training, in clouds under `byol`."""
    settings, train = record.settings, record.settings["train"]
    cost = _SUPERVISED_COST if record.run else _RELATIVE_COST.get(settings["pretext"]["name"], 1)
    if train["steps"]:
        clouds = train["steps"] * train["batch_size"]
    elif "shots" in settings:
        clouds = train["epochs"] * settings["ways"] * settings["shots"]
    else:
        shapes = plan.dataset(settings["dataset"]).splits["train"]
        clouds = train["epochs"] * min(shapes, settings["limit"] or shapes) * settings.get("labels", 1)
    return cost * clouds * settings.get("folds", 1) * settings["points"] / 1024
