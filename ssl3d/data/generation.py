"""Storing a generated dataset: in parallel, and from where a killed process left off."""

import logging
import shutil
import threading
from collections.abc import Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import torch
from rich.console import Console
from rich.filesize import decimal
from rich.progress import track

from ssl3d.core.errors import Damaged, WorkFailed
from ssl3d.core.files import remove_partials
from ssl3d.core.heartbeat import heartbeat
from ssl3d.core.workspace import Workspace
from ssl3d.data.generated import GeneratedSet, with_redrawn
from ssl3d.data.info import DatasetInfo
from ssl3d.data.manifest import Manifest
from ssl3d.data.shards import BLOCK_CLOUDS, SHARD_CLOUDS, Block, Shard, shard_file, write_shard
from ssl3d.data.workers import most_workers
from ssl3d.data.writing import check_name, claimed, existing_manifest, name_taken, publish

log = logging.getLogger(__name__)


def generate_dataset(
    workspace: Workspace,
    name: str,
    generated: GeneratedSet,
    *,
    replace: bool = False,
    repair: bool = True,
    workers: int | None = None,
) -> DatasetInfo:
    """Store `generated` under `name`. If it is there already, `repair` makes its damaged shards again."""
    check_name(name, generated)
    info, folder = generated.info(name), workspace.datasets / name
    with claimed(workspace, name, generated.fingerprint) as draft:
        existing = existing_manifest(workspace, name, replace)
        if existing and existing.fingerprint != generated.fingerprint:
            if not replace:
                raise name_taken(name)
            existing = None
        if existing and not repair:
            return with_redrawn(existing.info(name))
        target = folder if existing else draft
        remove_partials(target)
        if not existing:
            _check_room(draft, info)
        log.info("%s '%s': %s.", "Checking" if existing else "Generating", name, decimal(info.size))
        manifest = Manifest(
            fingerprint=info.fingerprint,
            points=info.points,
            fields=sorted(generated.generator.fields),
            classes=info.classes,
            class_parts=info.class_parts,
            origin=dict(info.origin),
            command=generated.command,
            shards=_complete_shards(target, generated, existing, workers),
        )
        if manifest != existing:
            manifest.save(target)
        if not existing:
            publish(draft, folder)
        return with_redrawn(manifest.info(name))


def _check_room(folder: Path, info: DatasetInfo) -> None:
    needed = info.size - sum(path.stat().st_size for path in folder.iterdir())
    if needed > (free := shutil.disk_usage(folder).free):
        raise WorkFailed(
            f"'{info.name}' needs {decimal(needed)}, but the workspace's disk has {decimal(free)} free. "
            "Make room, generate fewer shapes, or train on an endless set such as simpleshape-endless."
        )


def _complete_shards(
    folder: Path, generated: GeneratedSet, manifest: Manifest | None, workers: int | None
) -> dict[str, list[Shard]]:
    """Keep the sound shards in `folder`, and make the others."""
    listed = {shard.file: shard for shard in manifest.all_shards} if manifest else {}

    def blocks(split: str, start: int) -> Iterator[Block]:
        for first in range(start, min(start + SHARD_CLOUDS, generated.splits[split]), BLOCK_CLOUDS):
            if stopping.is_set():
                raise CancelledError
            yield generated.block(split, first)

    def complete(split: str, start: int) -> Shard:
        path = folder / shard_file(split, start // SHARD_CLOUDS)
        try:
            shard = listed.get(path.name) or Shard.recorded_at(path)
            shard.verify(folder, remedy="")
        except Damaged:
            return write_shard(path, blocks(split, start))
        return shard

    shards: dict[str, list[Shard]] = {split: [] for split in generated.splits}
    with _thread_pool(workers) as (pool, stopping):
        jobs = [
            (split, pool.submit(complete, split, start))
            for split, count in generated.splits.items()
            for start in range(0, count, SHARD_CLOUDS)
        ]
        console = Console(stderr=True)
        for split, job in track(jobs, "Shards", console=console, disable=not console.is_terminal):
            shards[split].append(job.result())
            heartbeat.progress()
    return shards


@contextmanager
def _thread_pool(workers: int | None) -> Iterator[tuple[ThreadPoolExecutor, threading.Event]]:
    """Yield the workers, and the event that tells them to give up.

    Threads suffice, since tensor code releases the interpreter lock, and no kill can orphan them. Each
    computes on one core, because torch rounds differently when it splits an operation.
    """
    pool, stopping = ThreadPoolExecutor(workers or most_workers()), threading.Event()
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield pool, stopping
    finally:
        stopping.set()
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(threads)
