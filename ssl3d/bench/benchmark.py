"""The parts of the benchmark. All are planned before the first is timed."""

import logging
import shutil
import sys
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
from ssl3d.bench.steps import describe_case, time_step
from ssl3d.bench.throughput import time_generators, time_inference, time_loader
from ssl3d.bench.timing import Row
from ssl3d.core.devices import visible_gpus
from ssl3d.core.errors import BadInput, Restart, WorkFailed, unknown
from ssl3d.core.notation import nest
from ssl3d.core.stalls import own_group
from ssl3d.core.workspace import Workspace
from ssl3d.data import describe, stored_names
from ssl3d.runs.environment import software
from ssl3d.runs.rates import keep_rates
from ssl3d.training import RunSettings, join_ranks
from ssl3d.training.rendezvous import Place
from ssl3d.training.signals import listening

log = logging.getLogger(__name__)

USUAL_PARTS = ("training", "inference", "geometry", "loader", "generators")
PARTS = (*USUAL_PARTS, "views", "methods", "finetune", "partseg", "exchange")


def benchmark(workspace: Workspace, parts: Sequence[str], given: Values) -> dict[str, Any]:
    """Time the `parts`, and return their rows and the environment. The workspace keeps only the rates."""
    if strangers := set(parts) - set(PARTS):
        raise unknown("part", min(strangers), PARTS)
    if Place.from_environment().ranks > 1 and list(parts) != ["exchange"]:
        raise BadInput("Only --part exchange runs on several ranks. Run the other parts once.")
    RunSettings.check_keys(nest(given))
    began = time.monotonic()
    with listening(deferred=False), _scratch_beside(workspace) as scratch:
        planned = {part: _plan(part, scratch, given) for part in parts or USUAL_PARTS}
        tables = {}
        for part, measure in planned.items():
            log.info("Timing: %s", part)
            tables[part] = measure()
            keep_rates(workspace, [row.pop("rate") for row in tables[part] if "rate" in row])
        environment = {"hardware": join_ranks(scratch).hardware(), **software(), "numba": version("numba")}
    if visible_gpus():
        environment |= {"triton": version("triton"), "cuda": str(torch.version.cuda)}
    return {"environment": environment, "parts": tables, "seconds": time.monotonic() - began}


@contextmanager
def _scratch_beside(workspace: Workspace) -> Iterator[Workspace]:
    """Yield a temporary workspace that links to the user's datasets."""
    world = join_ranks(workspace)
    # Ranks on several hosts need a folder that all of them see, and that they find again after a restart.
    group = own_group() if world.size > 1 else None
    folder = (
        group.with_name(f"{group.name}-bench") if group else Path(tempfile.mkdtemp(prefix="ssl3d-bench-"))
    )
    scratch = Workspace.at(folder)

    def link() -> None:
        scratch.datasets.mkdir(parents=True, exist_ok=True)
        for name in set(stored_names(workspace)) - {link.name for link in scratch.datasets.iterdir()}:
            (scratch.datasets / name).symlink_to(workspace.dataset(name))

    try:
        world.on_main(link)
        yield scratch
        world.highest(0)
    finally:
        if world.is_main and not isinstance(sys.exception(), Restart):
            shutil.rmtree(folder, ignore_errors=True)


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
            return _plan_exchange(scratch, given, gpu)
    cases = (task_cases if part in ("finetune", "partseg") else pretraining_cases)(part, given, gpu)
    return _plan_cases(scratch, cases, lambda case: [alone(partial(time_step, scratch, case))])


def _plan_exchange(scratch: Workspace, given: Values, gpu: bool) -> Callable[[], list[Row]]:
    """Return the timing of the exchange, on the ranks of torchrun or srun, or else on two local ones."""
    from ssl3d.bench.exchange import time_exchange

    started = Place.from_environment().ranks
    ranks = max(2, started)
    if started == 1 and len(visible_gpus()) == 1:
        raise BadInput("Two ranks need two GPUs. To time them on the CPU, set CUDA_VISIBLE_DEVICES=''.")
    cases = pretraining_cases("exchange", {"train.batch_size": (128 if gpu else 8) * ranks, **given}, gpu)
    for case in cases:
        case.train(scratch).check_ranks(ranks)
    if started > 1:
        return _plan_cases(scratch, cases, partial(time_exchange, scratch))
    measure = partial(alone, ranks=ranks, threads=max(1, torch.get_num_threads() // ranks))
    return _plan_cases(scratch, cases, lambda case: measure(partial(time_exchange, scratch, case)))


def _plan_cases(
    scratch: Workspace, cases: list[Case], measure: Callable[[Case], list[Row]]
) -> Callable[[], list[Row]]:
    names = [describe_case(scratch, case) for case in cases]

    def run() -> list[Row]:
        rows = []
        # Each network also compiles alone: kernels that are tuned on a busy GPU come out slow.
        for name, case in zip(names, cases, strict=True):
            log.info("  %s", ", ".join(f"{key} {value}" for key, value in name.items() if value))
            try:
                rows += [name | figures for figures in measure(case)]
            except Restart:
                raise
            except WorkFailed as error:
                rows.append(name | {"counts": False, "error": str(error)})
        return rows

    return run
