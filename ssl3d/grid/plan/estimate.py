"""What jobs will roughly cost in device time, disk and files."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from rich.filesize import decimal

from ssl3d.core.wording import counted
from ssl3d.core.workspace import Workspace
from ssl3d.data import DatasetInfo, NotPacked
from ssl3d.data.shards import SHARD_CLOUDS
from ssl3d.evaluation.fewshot import FewShot
from ssl3d.evaluation.records import task_of
from ssl3d.evaluation.score import Score
from ssl3d.evaluation.training_task import TrainingTask
from ssl3d.grid.jobs.job import Job
from ssl3d.grid.plan.operations import Workload, count_operations
from ssl3d.grid.plan.plan import Plan
from ssl3d.grid.plan.remaining import datasets_to_generate, jobs_left
from ssl3d.grid.plan.speeds import Speeds
from ssl3d.runs import Folder, Record
from ssl3d.runs.lineage import is_pretrained
from ssl3d.runs.outcomes import noting
from ssl3d.runs.rates import site_rates

# Files and folders, which quotas count alike.
_FILES_OF_RUN, _FILES_OF_CONTROL = 13, 7
_FILES_OF_EVALUATION, _FILES_OF_MODEL = 3, 3
_FILES_BESIDE_RUN = 15
"""The number of files that a run has outside its folder: those of its two SLURM jobs, and in MLflow."""

_PUBLISHED = {
    "shapenet55": ("ShapeNet", 41_952, 10_518, 55),
    "modelnet40": ("ModelNet40", 9843, 2468, 40),
    "modelnet10": ("ModelNet10", 3991, 908, 10),
    "scanobjectnn-bg": ("ScanObjectNN", 2309, 581, 15),
    "scanobjectnn-only": ("ScanObjectNN", 2309, 581, 15),
    "scanobjectnn-hardest": ("ScanObjectNN", 11_416, 2882, 15),
    "shapenetpart": ("ShapeNetPart", 14_007, 2874, 16),
    "densepoint": ("DensePoint", 8336, 2084, 16),
}
"""Each dataset's title, and its numbers of training shapes, test shapes and classes."""
_OF_UNKNOWN_SIZE = ("", 10_000, 2000, 40)


class Estimate(NamedTuple):
    gpu_hours: float
    """The hours of training on `hardware`, which is nearly all of the work."""
    disk_bytes: float
    """Datasets still to be generated, models and cached features."""
    files: int
    waiting_gpu_hours: float
    """The part of the hours that waits for a dataset. The disk and the files include that work too."""
    hardware: str
    rates_from: list[str]
    """Which of `bench`, `doctor` and `runs` measured the rates. If none has, they are an H100's targets."""
    measured_share: float
    """The part of the hours in networks that were measured themselves. The rest is scaled from them."""


class _Work(NamedTuple):
    """What a run or evaluation has yet to do, and will leave."""

    network: Workload
    clouds: float
    models: int
    features: int
    files: int


def estimate(plan: Plan, jobs: Sequence[Job], *, on_gpu: bool = True) -> Estimate:
    """Return the cost of the `jobs`, and of the plan's work that waits for datasets."""
    work, waiting = _work_of(plan, jobs), []
    records = [record for job in jobs for record in job.records]
    if plan.waiting:
        packed = PlanOncePacked(plan.workspace, plan.ablation)
        later = jobs_left(packed, plan.records, afresh=())
        waiting = _work_of(packed, later)
        plan, records = packed, records + [record for job in later for record in job.records]
    generated = [plan.dataset(name) for name in datasets_to_generate(plan, records)]
    shards = sum(math.ceil(count / SHARD_CLOUDS) for data in generated for count in data.splits.values())

    whole = work + waiting
    speeds = _speeds(plan, whole, on_gpu)
    hours = _hours(whole, speeds)
    return Estimate(
        gpu_hours=hours,
        disk_bytes=sum(data.size for data in generated) + sum(map(_bytes, whole)),
        files=2 * shards + sum(x.files for x in whole),
        waiting_gpu_hours=_hours(waiting, speeds),
        hardware=speeds.hardware,
        rates_from=sorted(speeds.sources),
        measured_share=_hours([x for x in whole if speeds.is_measured(x.network)], speeds) / (hours or 1),
    )


def estimate_lines(document: Mapping[str, Any]) -> list[str]:
    """Return what a dry run says of the `Estimate` in its `document`."""
    cost = Estimate(*(document[key] for key in Estimate._fields))
    lines = [
        f"Estimate: {_rounded(cost.gpu_hours)} hours on {cost.hardware}, "
        f"{decimal(round(cost.disk_bytes))} of disk and {counted(cost.files, 'file')}."
    ]
    if document["waiting"]:
        lines.append(
            f"That includes what is waiting: {_rounded(cost.waiting_gpu_hours)} hours, "
            "at its datasets' usual sizes."
        )
    if not cost.rates_from:
        return [*lines, "The rates are targets. `ssl3d doctor`, `bench` or any run measures this site's."]
    scaled = f" {1 - cost.measured_share:.0%} of the hours are scaled from other networks."
    measured = f"The rates were measured here, by {' and '.join(cost.rates_from)}."
    return [*lines, measured + scaled * (bool(cost.gpu_hours) and cost.measured_share < 0.995)]


def _rounded(hours: float) -> str:
    return f"{hours:,.0f}" if hours >= 10 else f"{hours:.2g}" if hours >= 0.01 else "under 0.01"


def gpu_hours(plan: Plan, jobs: Sequence[Job]) -> float:
    """Return the hours that the `jobs` alone would take on a GPU."""
    work = _work_of(plan, jobs)
    return _hours(work, _speeds(plan, work, on_gpu=True))


def _speeds(plan: Plan, work: list[_Work], on_gpu: bool) -> Speeds:
    rates = (rate for rate in site_rates(plan.workspace) if rate.is_on_gpu == on_gpu)
    return Speeds(rates, {x.network for x in work if x.clouds})


def _hours(work: list[_Work], speeds: Speeds) -> float:
    seconds = {network: speeds.seconds(network) for network in {x.network for x in work if x.clouds}}
    return sum(x.clouds * seconds[x.network] for x in work if x.clouds) / 3600


def _bytes(work: _Work) -> float:
    size = count_operations(work.network)
    return work.models * size.weight_bytes + work.features * size.pooled_width * 4


def _work_of(plan: Plan, jobs: Sequence[Job]) -> list[_Work]:
    work = []
    for job in jobs:
        assert job.run
        network, encoded = Workload.of(job.run.settings), set[str]()
        models = 2 if is_pretrained(job.run) else 1  # A trained one has its twin.
        for record in job.records:
            if record.run:
                work.append(_evaluation(plan, record, network, models, encoded))
            else:
                work.append(_pretraining(plan, record, network, models))
    return work


def _pretraining(plan: Plan, run: Record, network: Workload, models: int) -> _Work:
    train = run.settings["train"]
    if not is_pretrained(run):
        return _Work(network.with_head(network.points), 0, models, 0, _FILES_OF_CONTROL + _FILES_BESIDE_RUN)
    clouds = train["steps"] * train["batch_size"] * _share_left(plan.workspace, run)
    settings = plan.settings[run.id]
    # The checkpoint that the hold schedule keeps has two moments beside the weights.
    kept = len(settings.train.snapshot_steps) + bool(settings.init) + 3 * bool(settings.train.decay_start)
    files = _FILES_OF_RUN + _FILES_BESIDE_RUN + kept * _FILES_OF_MODEL
    return _Work(network, clouds, models + kept, 0, files)


def _evaluation(plan: Plan, record: Record, of: Workload, models: int, encoded: set[str]) -> _Work:
    """Return an evaluation's work. `encoded` holds the datasets whose features are counted already."""
    task: Any = task_of(record)
    data = task.source(plan.workspace, plan.describe)
    sizes = {split: min(count, task.limit or count) for split, count in data.splits.items()}
    network = of.with_head(task.points, per_point="parts" in task.fields)
    if isinstance(task, Score):
        return _Work(network, 0, 0, 0, _FILES_OF_EVALUATION + 1)
    if not isinstance(task, TrainingTask):
        stores = 0 if task.dataset in encoded else models
        encoded.add(task.dataset)
        stores = stores or int("snapshot" in record.settings)
        return _Work(network, 0, 0, stores * sum(sizes.values()), _FILES_OF_EVALUATION + 1 + 2 * stores)

    if isinstance(task, FewShot):
        shapes, trainings, kept = task.ways * task.shots, task.folds, 0
    else:
        shapes = (sizes.get("train", 0) + sizes.get("val", 0)) * getattr(task, "labels", 1)
        trainings, kept = 1, 1
    clouds = task.train.resolved(max(1, round(shapes))).budget * task.train.batch_size * trainings
    files = _FILES_OF_EVALUATION + kept * (_FILES_OF_MODEL + 1)  # with a picture
    return _Work(network, clouds * _share_left(plan.workspace, record), kept, 0, files)


def _share_left(workspace: Workspace, record: Record) -> float:
    """Return how much of the steps is still to be taken. Finished work is due only if it starts afresh."""
    folder = Folder.of(workspace, record)
    with noting([]):
        if folder.path.exists() and not folder.result() and (progress := folder.read("progress")):
            return 1 - progress["step"] / progress["steps"]
    return 1


class PlanOncePacked(Plan):
    """The plan as it will be, if the datasets that it waits for have their published sizes."""

    def describe(self, workspace: Workspace, name: str) -> DatasetInfo:
        try:
            return super().describe(workspace, name)
        except NotPacked as missing:
            title, train, test, classes = _PUBLISHED.get(missing.name, _OF_UNKNOWN_SIZE)
            data = self._datasets[name] = DatasetInfo(
                name=name,
                fingerprint=name,
                points=2**20,  # Whoever packs it can store as many as the plan needs.
                fields=missing.fields,
                splits={"train": train, "test": test},
                classes=list(map(str, range(classes))),
                class_parts=[],
                stored=True,
                size=0,
                origin={"distribution": title},
                datasets=[name],
            )
            return data
