import numpy as np
import pytest

from ssl3d import evaluation, training
from ssl3d.data import write_dataset

CLASSES = ["<script>", "=1+1", "$^$"]


@pytest.fixture
def make_run(workspace):
    def make(values=()):
        tiny = {"encoder": "pointnet-plain", "encoder.preset": "tiny", "pretext": "none", "points": 64}
        record = training.plan_run(workspace, tiny | dict(values))
        training.pretrain(workspace, record)
        return record

    return make


@pytest.fixture
def run(make_run):
    return make_run()


@pytest.fixture
def make_dataset(workspace):
    """Rods, each class along its own axis, whose two halves are its parts."""

    def make(name="rods", counts=None, *, points=96, without=(), alter=lambda split, cloud: cloud, **details):
        def clouds(split, per_class):
            random = np.random.default_rng(list(split.encode()))
            for index, label in enumerate(random.permutation(np.repeat(range(len(per_class)), per_class))):
                xyz = random.uniform(-1, 1, (points, 3)) * np.roll([0.9, 0.1, 0.1], label)
                cloud = {"name": f"{split}{index}", "points": xyz, "centre": [1, 2, 3], "scale": 2}
                cloud |= {
                    "label": label,
                    "parts": 2 * label + (xyz[:, label % 3] > 0),
                    "colors": 127 * (xyz + 1),
                }
                yield alter(split, {field: cloud[field] for field in cloud if field not in without})

        counts = counts or {"train": (12, 12, 12), "test": (5, 5, 5)}
        known = {} if "label" in without else {"classes": CLASSES, "class_parts": [[0, 1], [2, 3], [4, 5]]}
        splits = {split: clouds(split, per_class) for split, per_class in counts.items()}
        return write_dataset(workspace, name, splits, **known | details)

    return make


@pytest.fixture
def score(workspace, run):
    """Plan and do an evaluation: its result, with its `folder`."""
    from ssl3d.runs import Folder

    def score(task, dataset="rods", of=run, floor=True, **values):
        record = evaluation.plan_evaluation(workspace, of, {"task": task, "dataset": dataset, **values})
        return evaluation.evaluate(workspace, record, floor=floor) | {"folder": Folder.of(workspace, record)}

    return score
