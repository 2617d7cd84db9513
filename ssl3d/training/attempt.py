"""The life of a run or evaluation: claim its folder, do the work once, and record how it ended."""

import shutil
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

import torch

from ssl3d.core.allocator import keep_freed_memory
from ssl3d.core.devices import set_up_compile_caches
from ssl3d.core.errors import BadInput, WorkFailed
from ssl3d.core.files import remove_partials
from ssl3d.core.workspace import Workspace
from ssl3d.runs import Folder, Record
from ssl3d.runs.environment import software
from ssl3d.training.ranks import World, join_ranks
from ssl3d.training.signals import listening

Result = dict[str, Any]


def perform(
    workspace: Workspace, record: Record, work: Callable[[Folder, World], Result], *, rerun: bool = False
) -> Result:
    """The result of `record`: the stored one, or else what `work` returns, with its `metrics`.

    Every rank calls this and does `work`. Rank 0 holds the lock, and its result counts.
    `work` may be cut off at any moment, and is then called again.
    """
    world = join_ranks(workspace)
    folder = Folder.of(workspace, record)
    if world.device.type == "cuda":
        set_up_compile_caches(workspace)
    else:
        keep_freed_memory()

    with listening(deferred=False), ExitStack() as held:

        def claim() -> Result | None:
            if rerun:
                folder.set_aside(workspace)
            if folder.result() and _is_declared(folder):
                return folder.result()
            held.enter_context(folder.locked())
            folder.declare(record)
            folder.file("failure").unlink(missing_ok=True)
            remove_partials(folder.path)
            return folder.result()

        def finish(result: Result) -> Result:
            environment = software() | {"hardware": world.hardware(), "ranks": world.size}
            folder.write("result", {**result, "environment": environment})
            shutil.rmtree(folder.checkpoints, ignore_errors=True)
            return {**result, "environment": environment}

        if result := world.on_main(claim):
            return result
        try:
            with listening(deferred=False):  # again, so that an error which a signal caused is no failure
                result = _within_memory(work, folder, world)
            return world.on_main(lambda: finish(result))
        except Exception as error:
            _record_failure(folder, error)
            raise


def _is_declared(folder: Folder) -> bool:
    with suppress(WorkFailed):
        return bool(folder.record())
    return False


def _within_memory(work: Callable[[Folder, World], Result], folder: Folder, world: World) -> Result:
    try:
        return work(folder, world)
    except (MemoryError, RuntimeError) as error:
        # On a CPU, torch tells it by the text alone.
        if isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in str(error):
            raise WorkFailed(
                "Out of memory. Lower train.micro_batch_size or points, or set encoder.checkpointing=true."
            ) from error
        raise


def _record_failure(folder: Folder, error: Exception) -> None:
    kind = "" if isinstance(error, BadInput | WorkFailed) else f"{type(error).__name__}: "
    with suppress(OSError):  # a full disk must not hide the error itself
        if not folder.file("failure").exists():  # the first rank to fail knows the cause
            folder.write("failure", {"cause": kind + str(error).strip().partition("\n")[0]})
