"""What every run and evaluation goes through: lock its folder, do the work, and record how it ended."""

import shutil
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from ssl3d.core.allocator import keep_freed_memory
from ssl3d.core.devices import is_out_of_memory, set_up_compile_caches
from ssl3d.core.errors import Damaged, Restart, WorkFailed
from ssl3d.core.files import fenced
from ssl3d.core.heartbeat import heartbeat
from ssl3d.core.stalls import follow_restarts
from ssl3d.core.workspace import Workspace
from ssl3d.runs import Folder, Record
from ssl3d.runs.archive import pack, unpack
from ssl3d.runs.device_time import metered
from ssl3d.runs.environment import origin, software
from ssl3d.runs.lineage import set_aside_with_later_stages
from ssl3d.training.ranks import World, join_ranks
from ssl3d.training.signals import listening

Result = dict[str, Any]


def perform(
    workspace: Workspace, record: Record, work: Callable[[Folder, World], Result], *, rerun: bool = False
) -> Result:
    """Return the result of `record`: the stored one, or else what `work` returns, with its `metrics`.

    Every rank calls this and does `work`. Rank 0 holds the lock, and its result counts.
    `work` may be cut off at any moment, and is then called again.
    """
    world = join_ranks(workspace)
    folder = Folder.of(workspace, record)
    heartbeat.work()
    if world.device.type == "cuda":
        set_up_compile_caches(workspace)
    else:
        keep_freed_memory()

    with listening(deferred=False), ExitStack() as held:

        def claim() -> tuple[Result | None, Path | None]:
            if rerun or folder.scores_other_weights():
                set_aside_with_later_stages(workspace, [folder])
            if folder.result() and _is_declared(folder):
                return folder.result(), None
            fence = held.enter_context(folder.locked())
            unpack(folder.path)
            folder.declare(record)
            folder.forget_failure()
            return folder.result(), fence

        def finish(result: Result) -> Result:
            machine = {"hardware": world.hardware(), "ranks": world.size}
            result = result | {"environment": software() | machine | origin() | _rung_taken(folder, record)}
            result["device_seconds"] = device_seconds()
            folder.write("result", result)
            shutil.rmtree(folder.checkpoints, ignore_errors=True)
            if "task" in record.settings:
                with suppress(OSError):  # The files serve as well where they lie.
                    pack(folder.path)
            return result

        result, fence = world.on_main(claim)
        if result:
            return result
        if world.is_main:
            device_seconds = held.enter_context(metered(folder, world.hardware(), world.size))
        elif fence:  # The other ranks write nothing but a failure.
            held.enter_context(fenced(folder.path, fence))
        try:
            with listening(deferred=False):  # Again, so that an error which a signal caused is no failure.
                result = _within_memory(work, folder, world)
            return world.on_main(lambda: finish(result))
        except Restart:
            raise
        except Exception as error:
            follow_restarts()
            folder.record_failure(error)
            raise


def record_refusal(folder: Folder, error: Exception) -> None:
    """Record an error that came before or after the work, and which `perform` has therefore not recorded.

    Only jobs call this, since nobody reads their errors at a prompt.
    """
    if not folder.file("failure").exists():
        with suppress(WorkFailed, OSError), folder.locked():
            folder.record_failure(error)


def _is_declared(folder: Folder) -> bool:
    with suppress(WorkFailed):
        return bool(folder.record())
    return False


def _within_memory(work: Callable[[Folder, World], Result], folder: Folder, world: World) -> Result:
    try:
        return work(folder, world)
    except Exception as error:
        if is_out_of_memory(error):
            raise WorkFailed(
                "Out of memory outside of training. Lower points or an evaluation's limit."
            ) from error
        raise


def _rung_taken(folder: Folder, record: Record) -> dict[str, Any]:
    """Return what the ladder reported, if the work trained. An evaluation may train in folders below it."""
    below = folder.path.rglob(folder.file("progress").name) if "task" in record.settings else ()
    for trained in [folder, *(Folder(path.parent) for path in below)]:
        with suppress(Damaged):
            if "rung" in (progress := trained.read("progress") or {}):
                return {key: progress[key] for key in ("engine", "rung", "fallbacks") if key in progress}
    return {}
