"""Removing parts of a workspace."""

import errno
import shutil
import uuid
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from ssl3d.core.errors import BadInput, Busy, unknown
from ssl3d.core.locks import locked
from ssl3d.core.workspace import Workspace
from ssl3d.grid.clean.activity import Activity
from ssl3d.grid.clean.parts import (
    KINDS,
    REMOVED,
    Part,
    check_idle,
    dataset_part,
    guarded,
    run_part,
    study_parts,
)
from ssl3d.grid.clean.usage import Size, Sizes
from ssl3d.grid.jobs.submissions import jobs_folder
from ssl3d.runs.ablations import read_listing, remove_study, studies_of


def remove(
    workspace: Workspace,
    kinds: Sequence[str] = (),
    *,
    datasets: Sequence[str] = (),
    runs: Sequence[str] = (),
    ablation: str | None = None,
    dry_run: bool = False,
) -> dict[str, Any]:
    """Return what was `removed`, its size, and what was `kept`. If anything named must stay, all does."""
    if strangers := set(kinds) - KINDS.keys():
        raise unknown("kind", min(strangers), KINDS)
    with ExitStack() as held:
        if not dry_run:  # No launch starts meanwhile.
            _lock(held, jobs_folder(workspace), wait=True)
        now = Activity(workspace)
        named = [*(dataset_part(now, name) for name in datasets), *(run_part(now, text) for text in runs)]
        if refused := next((part for part in map(guarded, named) if part.stays), None):
            raise BadInput(f"{refused.path} stays, and nothing was removed. {refused.stays}")
        parts = [part for kind in kinds for part in KINDS[kind](now)]
        if listing := read_listing(workspace, ablation) if ablation else None:
            studies = studies_of(workspace)
            check_idle(now, listing, studies)
            parts += study_parts(now, listing, studies)

        removed, kept, sizes = list[Path](), [], Sizes()
        unique = {part.path: guarded(part) for part in [*parts, *named]}
        going = {path for path, part in unique.items() if not part.stays}
        chosen = [part for path, part in unique.items() if going.isdisjoint(path.parents)]
        freed = []
        for part in chosen:
            size = sizes.of([part.path])
            if reason := part.stays or (not dry_run and _delete(part)):
                kept.append({"path": part.path, "reason": reason})
            else:
                removed.append(part.path)
                freed.append(size)
        if listing and not dry_run:  # It goes last, so that the same command finishes an interrupted one.
            remove_study(workspace, listing.name)
    return {"removed": removed, **Size.sum(freed)._asdict(), "kept": kept}


def _delete(part: Part) -> str:
    """Delete a part, or return why it stays after all."""
    gone = part.path.with_name(f".{uuid.uuid4().hex[:12]}{REMOVED}")
    try:
        with ExitStack() as held:
            if part.lock and not part.lock.is_symlink():
                _lock(held, part.lock, wait=False)
            with suppress(FileNotFoundError):
                part.path.rename(gone)
    except Busy:
        return "Another process has begun to use it."
    if gone.is_dir() and not gone.is_symlink():
        shutil.rmtree(gone)
    else:
        gone.unlink(missing_ok=True)
    return ""


def _lock(held: ExitStack, folder: Path, *, wait: bool) -> None:
    """Lock a folder, unless the disk is too full for that. Then no other process can begin work either."""
    try:
        held.enter_context(locked(folder, wait=wait))
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
