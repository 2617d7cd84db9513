"""The real training path, from shards to the optimiser's step, read from the run's own metric log."""

import gc
from collections.abc import Sequence
from statistics import fmean, harmonic_mean

import torch

from ssl3d.bench.cases import Case
from ssl3d.bench.timing import Row
from ssl3d.core.devices import usable_device
from ssl3d.core.errors import BadInput
from ssl3d.core.workspace import Workspace
from ssl3d.evaluation import evaluate
from ssl3d.runs import Folder, LoggedStep
from ssl3d.runs.rates import Rate
from ssl3d.training import join_ranks, pretrain

_EAGER_STEPS = 30
WARMING_SHARE = 5
"""The first fifth of a run is left out of its rate."""


def describe_case(workspace: Workspace, case: Case) -> Row:
    """Return the columns that name a case. Raise `BadInput` if the case cannot be timed."""
    run, timed = case.records(workspace)
    train = case.train(workspace)
    if (train.log_every or 1) >= train.budget:
        raise BadInput("The first logged steps only warm up. Lower train.log_every, or raise train.steps.")
    row = {"encoder": run.settings["encoder"]["name"]}
    if not case.task:
        row |= {"pretext": run.settings["pretext"]["name"], "mask": run.settings["pretext"].get("mask")}
    return row | {"points": timed.settings["points"], "batch": train.batch_size, "steps": train.budget}


def time_step(workspace: Workspace, case: Case) -> Row:
    """Time the case as given, and then on the eager path, unless that is what was given."""
    train, on_gpu = case.train(workspace), usable_device().type == "cuda"
    figures = summarise(train_case(workspace, case))
    rate = eager_rate = figures.pop("clouds_per_second")
    if train.compile or (train.graph is not False and on_gpu):
        gc.collect()
        torch.cuda.empty_cache()
        steps = min(train.budget, _EAGER_STEPS)
        eager = case.with_train(graph=False, compile=False, steps=steps, log_every=max(1, steps // 10))
        eager_rate = summarise(train_case(workspace, eager))["clouds_per_second"]
    if not case.task:  # For the estimates of dry runs.
        run = case.records(workspace)[0]
        figures["rate"] = Rate.of(run.settings, join_ranks(workspace).hardware(), rate, "bench")
    return {"clouds_per_second": rate, "eager": eager_rate, "speed_up": rate / eager_rate, **figures}


def summarise(entries: Sequence[LoggedStep]) -> Row:
    """Return a run's rate without its first fifth. It counts if the loss fell and no step was skipped."""
    metrics = [entry.metrics for entry in entries]
    losses = [logged["loss"] for logged in metrics if "loss" in logged]  # The log leaves out NaN.
    third = max(1, len(losses) // 3)
    first, last = (fmean(part) if part else None for part in (losses[:third], losses[-third:]))
    fell = first is not None and last is not None and last < first
    return {
        "clouds_per_second": harmonic_mean(
            [x["clouds_per_second"] for x in metrics[len(metrics) // WARMING_SHARE or 1 :]]
        ),
        "memory_gib": metrics[-1]["memory_gib"],
        "first_loss": first,
        "last_loss": last,
        "counts": fell and not metrics[-1]["skipped_steps"],
    }


def train_case(workspace: Workspace, case: Case) -> list[LoggedStep]:
    run, timed = case.records(workspace)
    # The fast and the eager path are the same run, which would otherwise be done only once.
    pretrain(workspace, run, rerun=True)
    if case.task:
        evaluate(workspace, timed)
    return Folder.of(workspace, timed).log.read()
