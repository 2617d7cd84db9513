"""The parts of a workspace that can be removed, each with the reason why it must stay, if there is one."""

import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from ssl3d.core.errors import BadInput, unknown
from ssl3d.core.files import PARTIAL
from ssl3d.core.heartbeat import Beat
from ssl3d.core.locks import LOCK, writer_of
from ssl3d.core.workspace import Workspace, checked_name
from ssl3d.grid.clean.activity import Activity
from ssl3d.grid.jobs.job import dataset_key
from ssl3d.grid.jobs.submissions import jobs_folder
from ssl3d.runs import find_folder
from ssl3d.runs.ablations import Listing, studies_of

REMOVED = ".removed"
"""A part is renamed to end so before it is deleted, so that no half of it keeps its name."""
_AT_WORK = "Work is queued or running."
_DATASET_FILE = re.compile(r"manifest\.json|\..*|.+-\d{6,}\.(tar|json)")


class Part(NamedTuple):
    path: Path
    stays: str = ""
    """Why it is not removed."""
    lock: Path | None = None
    """The folder whose lock keeps others from starting to use it meanwhile."""


def _caches(now: Activity) -> Iterator[Part]:
    for path in now.workspace.cache.glob("[!.]*"):
        # A search holds a lock here, and is no run.
        is_used = now.busy or any(writer_of(lock.parent) for lock in path.glob(f"*/{LOCK}"))
        yield Part(path, _AT_WORK if is_used else "")


def _drafts(now: Activity) -> Iterator[Part]:
    """Yield what killed processes have left. A checkpoint is work, and no draft."""
    workspace = now.workspace
    for path in workspace.datasets.glob(".drafts/*/"):
        is_used = writer_of(path) or dataset_key(path.name) in now.busy
        for draft in path.glob("[!.]*"):
            yield Part(draft, "It is being written." if is_used else "", path)
    for path in workspace.root.glob(f"doctor/{'[0-9a-f]' * 8}/"):
        yield Part(path, _AT_WORK if writer_of(path) or Activity(Workspace(path)).busy else "")
    for id, folder in now.folders.items():
        for pattern in ("", "checkpoints/", f"{LOCK}/*/") if id not in now.busy else ():
            yield from map(Part, folder.path.glob(f"{pattern}.*{PARTIAL}"))
    for pattern in ("*/", "datasets/.drafts/*/", "runs/*/evaluations/"):
        yield from map(Part, workspace.root.glob(f"{pattern}.*{REMOVED}"))


def _replaced(now: Activity) -> Iterator[Part]:
    return map(Part, now.workspace.root.glob("replaced/[!.]*-[0-9]*"))


def _jobs(now: Activity) -> Iterator[Part]:
    last = {job.submission.path for key, job in now.queue.by_key.items() if key in now.unfinished}
    live = {job.submission.path for job in now.live}
    for path, submission in {job.submission.path: job.submission for job in now.queue.jobs}.items():
        launcher = Beat.read(submission.launcher_beat)
        if path in live or (launcher and launcher.is_alive):
            yield Part(path, _AT_WORK)
        else:
            yield Part(path, "Its logs tell why some work is unfinished." if path in last else "")
    for path in jobs_folder(now.workspace).glob("code/*"):
        yield Part(path, _AT_WORK if live else "")


KINDS: dict[str, Callable[[Activity], Iterator[Part]]] = {
    "caches": _caches,
    "drafts": _drafts,
    "replaced": _replaced,
    "jobs": _jobs,
}


def own_datasets(workspace: Workspace) -> list[str]:
    return sorted(
        path.name for path in workspace.datasets.glob("[!.]*") if path.is_dir() or path.is_symlink()
    )


def dataset_part(now: Activity, name: str) -> Part:
    """Return a dataset of the workspace. Of one that is a link, that is the link alone."""
    workspace = now.workspace
    path, drafts = workspace.datasets / checked_name("a dataset", name), workspace.datasets / ".drafts" / name
    if name not in own_datasets(workspace):
        if (shared := workspace.dataset(name)) != path:
            return Part(shared, "It is shared through SSL3D_DATASETS.")
        raise unknown("stored dataset", name, own_datasets(workspace))
    if workspace.datasets in workspace.dataset_path[1:]:
        return Part(path, "It is shared through SSL3D_DATASETS.")
    if key := now.reader_of(path) or (writer_of(drafts) and "a process that writes it"):
        return Part(path, f"It is in use by {key}.")
    if not path.is_symlink():
        for other in own_datasets(workspace):
            if other != name and (workspace.datasets / other).resolve() == path:
                return Part(path, f"The dataset '{other}' is a link to it.")
        if strangers := [file.name for file in path.iterdir() if not _DATASET_FILE.fullmatch(file.name)]:
            return Part(path, f"It holds {min(strangers)}, which is no part of a dataset.")
    return Part(path, lock=drafts)


def study_parts(now: Activity, listing: Listing, studies: dict[str, list[str]]) -> Iterator[Part]:
    """Yield a study's runs, the evaluations of those that stay, and its report."""

    def others(id: str) -> list[str]:
        return [name for name in studies.get(id, []) if name != listing.name]

    def is_shared(id: str) -> str:
        return f"It is in {others(id)[0]} too." if others(id) else ""

    for run in listing.runs:
        if folder := now.folders.get(run.id):
            evaluations = {x.path.name: x for x in folder.evaluations()}
            stays = next(filter(None, map(is_shared, [run.id, *evaluations])), "")
            if not stays and evaluations.keys() - studies.keys() - now.unfinished:
                stays = "It has evaluations that the study did not ask for. Name it with --run."
            yield Part(folder.path, stays, folder.path)
            for id in run.ids[1:] if stays else ():
                if id in evaluations and not (
                    others(id) or any(id in now.shown_in(x) for x in others(run.id))
                ):
                    yield Part(evaluations[id].path, lock=evaluations[id].path)
    if (report := now.workspace.root / "reports" / listing.name).exists():
        yield Part(report)


def check_idle(now: Activity, listing: Listing, studies: dict[str, list[str]]) -> None:
    """Refuse to remove a study while anything that would go with it is in use."""
    own = {id for run in listing.runs for id in run.ids if set(studies.get(id, [])) <= {listing.name}}
    if own & now.busy:
        raise BadInput(
            f"{listing.name} has work that is queued or running, so nothing was removed. "
            f"Stop it with: ssl3d cancel --ablation {listing.name}"
        )


def run_part(now: Activity, text: str) -> Part:
    """Return a run or evaluation, which may go if no study has it."""
    folder = find_folder(now.workspace, text)
    if folder.path.name in now.busy:
        return Part(folder.path, _AT_WORK)
    if studies := studies_of(now.workspace).get(folder.path.name):
        return Part(folder.path, f"It is in {studies[0]}. Take it out with `ssl3d forget` first.")
    return Part(folder.path, lock=folder.path)


def guarded(part: Part) -> Part:
    """Return the part, marked to stay if it lies behind a link, which may lead to somebody else's files."""
    if not part.stays and part.path.parent.resolve() != part.path.parent:
        return part._replace(stays="It lies behind a symbolic link.")
    return part
