"""Count the GPU memory that each training of an ablation needs, on a pretend GPU.

    python tools/count_memory.py [ABLATION] [--card GIB] [--recompute] [--fp32]

It needs a CUDA build of torch, and no GPU. It exits with status 1 if a training does not fit the card.
"""

import argparse
import sys
from typing import NamedTuple

import pretend_gpu
import torch

from ssl3d.evaluation.finetune import Classification
from ssl3d.evaluation.partseg import Segmentation
from ssl3d.evaluation.records import task_of
from ssl3d.evaluation.training_task import TrainingTask
from ssl3d.grid.plan.ablation import Ablation
from ssl3d.layers import recompute_activations
from ssl3d.models.networks import Classifier, PointLabeller
from ssl3d.pretexts import Objective
from ssl3d.runs import Record
from ssl3d.training import RunSettings

USABLE_SHARE = 0.85
"""The rest of a card is left for the CUDA context, the libraries' workspaces and the allocator's gaps."""
COPIES_OF_THE_WEIGHTS = 8
"""Beside the weights themselves: two moments, the engine's weights and gradient, the flat and the
accumulated gradient, and the start-up check's eager gradient and saved weights."""
_STORED_POINTS, _CLASSES = 8192, 50
_LARGEST_PROTOCOLS = {"finetune": "scanobjectnn", "partseg": "densepoint"}


class Training(NamedTuple):
    encoder: str
    method: str
    """A pretext or a task."""
    clouds: int
    points: int


def trainings(ablation: str) -> dict[Training, RunSettings]:
    """Return each distinct training of an ablation, with the settings of a run that has it."""
    found: dict[Training, RunSettings] = {}
    for combination in Ablation.read(ablation, {}, {}).combinations:
        run = RunSettings.read(combination.values)
        tasks = [task_of(Record("", "", values)) for values in combination.evaluations]
        # Which protocol a dataset has is known only once it is packed, so the largest are counted too.
        tasks += [
            task_of(Record("", "", {**values, "protocol": _LARGEST_PROTOCOLS[values["task"]]}))
            for values in combination.evaluations
            if values["task"] in _LARGEST_PROTOCOLS
        ]
        methods = [
            (task.name, task.train, task.points or task.protocol_points)
            for task in tasks
            if isinstance(task, TrainingTask)
        ]
        if run.pretext.name != "none":
            methods.insert(0, (run.pretext.name, run.train, run.cloud_points))
        for method, train, points in methods:
            found.setdefault(Training(run.encoder.name, method, train.micro_batch, points), run)
    return found


def _objective(run: RunSettings, training: Training) -> Objective:
    with torch.device("meta"):
        encoder = run.encoder.build()
        match training.method:
            case "finetune" | "fewshot":
                return Classification(Classifier(encoder, _CLASSES), training.points)
            case "partseg":
                return Segmentation(PointLabeller(encoder, 128, _CLASSES), None, training.points)
        return run.pretext.over(encoder, training.points)


def peak_gib(training: Training, run: RunSettings, *, bf16: bool = True) -> float:
    """Count the peak of an eager step, which the start-up check runs before any faster one."""
    objective, clouds = _objective(run, training), training.clouds
    with torch.device("meta"):
        batch = {
            "points": torch.empty(clouds, _STORED_POINTS, 3, dtype=torch.float16),
            "colors": torch.empty(clouds, _STORED_POINTS, 3, dtype=torch.uint8),
            "parts": torch.empty(clouds, _STORED_POINTS, dtype=torch.uint8),
            "label": torch.empty(clouds, dtype=torch.int64),
        }
    weights = sum(parameter.nbytes for parameter in objective.parameters() if parameter.requires_grad)
    step = pretend_gpu.step(objective.train(), {name: batch[name] for name in objective.fields}, bf16=bf16)
    return (step.peak_bytes + COPIES_OF_THE_WEIGHTS * weights) / 2**30


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("ablation", nargs="?", default="full")
    parser.add_argument("--card", type=float, default=40, help="its memory in GiB")
    parser.add_argument("--recompute", action="store_true", help="as a run does after running out of memory")
    parser.add_argument("--fp32", action="store_true", help="as on a card without bf16")
    options = parser.parse_args()
    recompute_activations(options.recompute)
    all_fit = True
    for training, run in sorted(trainings(options.ablation).items()):
        gib = peak_gib(training, run, bf16=not options.fp32)
        fits = gib <= USABLE_SHARE * options.card
        all_fit &= fits
        encoder, method, clouds, points = training
        verdict = "" if fits else "  does not fit"
        print(f"{encoder:18}{method:10}{clouds:4} × {points:4}{gib:7.1f} GiB{verdict}", flush=True)
    return int(not all_fit)


if __name__ == "__main__":
    sys.exit(main())
