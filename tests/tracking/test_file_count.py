"""The files and folders that `full` leaves, from a real tiny run of each of its tasks."""

import pytest

from ssl3d import evaluation, tracking, training
from ssl3d.core.errors import Damaged
from ssl3d.grid.plan.ablation import Ablation
from ssl3d.grid.plan.estimate import PlanOncePacked, estimate
from ssl3d.grid.plan.remaining import jobs_left
from ssl3d.runs import Folder
from ssl3d.runs.archive import ARCHIVE

BRIEF = {"train.steps": 2, "train.batch_size": 4}
TASKS = {
    "probe": {},
    "retrieval": {},
    "projection": {"method": "tsne"},  # UMAP would compile for long, and adds one picture.
    "finetune": BRIEF | {"votes": 0},
    "partseg": BRIEF,
    "fewshot": BRIEF | {"ways": 2, "shots": 1, "queries": 1, "folds": 3},
}
OF_TWO_SLURM_JOBS = 4
"""Each has a log, and submitit's pickle."""


def count(*folders):
    return sum(1 + len(list(folder.rglob("*"))) for folder in folders)


def test_full_leaves_under_40_000_files_for_370_runs(workspace, tracked):
    tiny = {"encoder": "pointnet-plain", "encoder.preset": "tiny", "pretext": "mae", "pretext.preset": "tiny"}
    run = training.plan_run(workspace, tiny | BRIEF | {"dataset": "composite-64", "points": 64})
    training.pretrain(workspace, run)
    of_run, of_task = count(Folder.of(workspace, run).path) + 1, {}
    for task, values in TASKS.items():
        record = evaluation.plan_evaluation(
            workspace, run, {"task": task, "dataset": "composite-64", **values}
        )
        evaluation.evaluate(workspace, record, floor=False)
        of_task[task] = count(Folder.of(workspace, record).path) + (task == "projection")
    tracking.sync(workspace)
    of_run += count(*workspace.root.glob("mlflow/artifacts/*")) + 1
    of_run += len(list(workspace.cache.glob("features/*/*"))) + OF_TWO_SLURM_JOBS

    plan = PlanOncePacked(workspace, Ablation.read("full", {}, {}))
    total = sum(of_task[x.settings["task"]] if x.run else of_run for x in plan.records.values())
    assert len(plan.runs) >= 368 and total / len(plan.runs) * 370 < 40_000, (of_run, of_task, total)
    assert estimate(plan, jobs_left(plan, (), afresh=())).files == pytest.approx(total, rel=0.06)

    # The folds are packed and not lost: the scores can be made again from them.
    folder = Folder.of(workspace, record)
    scores = folder.result()["metrics"]
    rescored = evaluation.rescore(workspace, record)
    assert (rescored["metrics"], rescored["notes"], count(folder.path)) == (scores, [], 3)
    (folder.path / ARCHIVE).write_bytes(b"PK")
    with pytest.raises(Damaged, match=ARCHIVE):
        folder.record()
    assert evaluation.evaluate(workspace, record)["metrics"] == scores and folder.record() == record
