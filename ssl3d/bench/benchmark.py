"""The parts of the benchmark. All are planned before the first is timed."""

import logging
import os
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from ssl3d.bench.cases import Case, Values, pretraining_cases, task_cases
from ssl3d.bench.kernels import time_kernels
from ssl3d.bench.processes import alone
from ssl3d.bench.steps import describe_case, time_exchange, time_step
from ssl3d.bench.throughput import time_generators, time_inference, time_loader
from ssl3d.bench.timing import Row
from ssl3d.core.devices import visible_gpus
from ssl3d.core.errors import BadInput, WorkFailed, unknown
from ssl3d.core.notation import nest
from ssl3d.core.workspace import Workspace
from ssl3d.data import describe, stored_names
from ssl3d.runs.environment import software
from ssl3d.training import RunSettings, join_ranks
from ssl3d.training.signals import listening

log = logging.getLogger(__name__)

USUAL_PARTS = ("training", "inference", "geometry", "loader", "generators")
PARTS = (*USUAL_PARTS, "views", "methods", "finetune", "partseg", "exchange")


def benchmark(workspace: Workspace, parts: Sequence[str], given: Values) -> dict[str, Any]:
    """Time the `parts`, and return their rows and the environment. It writes nothing to the workspace."""
    if strangers := set(parts) - set(PARTS):
        raise unknown("part", min(strangers), PARTS)
    if max(int(os.environ.get(key, 1)) for key in ("WORLD_SIZE", "SLURM_STEP_NUM_TASKS")) > 1:
        raise BadInput("The benchmark starts its own processes. Run it once, not on several ranks.")
    RunSettings.check_keys(nest(given))
    began = time.monotonic()
    with listening(deferred=False), _scratch_beside(workspace) as scratch:
        planned = {part: _plan(part, scratch, given) for part in parts or USUAL_PARTS}
        tables = {}
        for part, measure in planned.items():
            log.info("Timing: %s", part)
            tables[part] = measure()
        environment = {"hardware": join_ranks(scratch).hardware(), **software(), "numba": version("numba")}
    if visible_gpus():
        environment |= {"triton": version("triton"), "cuda": str(torch.version.cuda)}
    return {"environment": environment, "parts": tables, "seconds": time.monotonic() - began}


@contextmanager
def _scratch_beside(workspace: Workspace) -> Iterator[Workspace]:
    """Yield a temporary workspace that links to the user's datasets."""
    with tempfile.TemporaryDirectory(prefix="ssl3d-bench-") as folder:
        scratch = Workspace.at(Path(folder))
        scratch.datasets.mkdir()
        for name in stored_names(workspace):
            (scratch.datasets / name).symlink_to(workspace.dataset(name))
        yield scratch


def _plan(part: str, scratch: Workspace, given: Values) -> Callable[[], list[Row]]:
    """Check the settings of a part, and return the function that times it."""
    gpu = bool(visible_gpus())
    match part:
        case "geometry":
            return partial(alone, time_kernels, threads=1)
        case "generators":
            return partial(alone, time_generators, threads=1)
        case "loader":
            dataset = describe(scratch, str(given.get("dataset", "simpleshape-10k"))).name
            return partial(alone, partial(time_loader, scratch, dataset), threads=1)
        case "inference":
            runs = [RunSettings.read(case.run) for case in task_cases("finetune", given, gpu)]
            return partial(alone, partial(time_inference, runs))
        case "exchange":
            cases = [_on_two_ranks(scratch, case) for case in pretraining_cases(part, given, gpu)]
            measure = partial(alone, ranks=2, threads=max(1, torch.get_num_threads() // 2))
            return _plan_cases(scratch, cases, lambda case: measure(partial(time_exchange, scratch, case)))
    cases = (task_cases if part in ("finetune", "partseg") else pretraining_cases)(part, given, gpu)
    return _plan_cases(scratch, cases, lambda case: alone(partial(time_step, scratch, case)))


def _on_two_ranks(scratch: Workspace, case: Case) -> Case:
    if len(visible_gpus()) == 1:
        raise BadInput("Two ranks need two GPUs. To time them on the CPU, set CUDA_VISIBLE_DEVICES=''.")
    train = case.train(scratch)
    if train.micro_batches == 1:
        case = case.with_train(micro_batch_size=train.batch_size // 2)
    case.train(scratch).check_ranks(2)
    return case


def _plan_cases(
    scratch: Workspace, cases: list[Case], measure: Callable[[Case], Row]
) -> Callable[[], list[Row]]:
    rows = [describe_case(scratch, case) for case in cases]

    def run() -> list[Row]:
        # Each network also compiles alone: kernels that are tuned on a busy GPU come out slow.
        for row, case in zip(rows, cases, strict=True):
            log.info("  %s", ", ".join(f"{key} {value}" for key, value in row.items() if value))
            try:
                row |= measure(case)
            except WorkFailed as error:
                row |= {"counts": False, "error": str(error)}
        return rows

    return run
