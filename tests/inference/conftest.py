from types import SimpleNamespace

import numpy as np
import pytest
import trimesh

from ssl3d import evaluation, training
from ssl3d.core.workspace import Workspace
from ssl3d.data import write_dataset
from ssl3d.data.readers import Shape, sample_cloud
from ssl3d.runs import Folder

CLASSES = ["=1+1", "<script>"]


def rod(axis, seed=0, count=300):
    return np.random.default_rng(seed).uniform(-1, 1, (count, 3)) * np.roll([1, 0.1, 0.1], axis)


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """Model folders that know rods along X and Y. Each half of a rod is a part, and has its own colour."""
    workspace = Workspace.at(tmp_path_factory.mktemp("models"))

    def clouds(seeds):
        for seed in seeds:
            label = seed % 2
            points = rod(label, seed)
            upper = points[:, label] > 0
            shape = Shape(
                points, colors=np.where(upper[:, None], [230, 20, 20], [20, 20, 230]), parts=2 * label + upper
            )
            yield {"name": str(seed), "label": label, **sample_cloud(shape, 96)}

    splits = {"train": clouds(range(24)), "test": clouds(range(24, 28))}
    write_dataset(workspace, "rods", splits, classes=CLASSES, class_parts=[[0, 1], [2, 3]])
    common = {"dataset": "rods", "train": {"steps": 80, "batch_size": 12, "lr": 0.01}}
    pretext = {"name": "colorize", "preset": "tiny", "adversarial": False}
    encoder = {"name": "pointnet-plain", "preset": "tiny"}
    values = {"encoder": encoder, "pretext": pretext, "points": 64, "train.schedule": "cosine", **common}
    records = {"colorizer": training.plan_run(workspace, values)}
    training.pretrain(workspace, records["colorizer"])
    for kind, task in (("classifier", "finetune"), ("segmenter", "partseg")):
        records[kind] = evaluation.plan_evaluation(workspace, records["colorizer"], {"task": task, **common})
        evaluation.evaluate(workspace, records[kind])
    records["encoder"] = training.plan_run(workspace, {"encoder": encoder, "pretext": "none", "points": 64})
    training.pretrain(workspace, records["encoder"])
    return SimpleNamespace(**{kind: Folder.of(workspace, record).path for kind, record in records.items()})


@pytest.fixture
def folder(tmp_path):
    """Two clouds and a mesh, in other units and far from the origin. Only `b.xyz` lies along Y."""
    folder = tmp_path / "mis piezas ñ"
    (folder / "sub").mkdir(parents=True)
    np.save(folder / "a.npy", 1000 * rod(0, 100) + 4e6)
    np.savetxt(folder / "b.xyz", rod(1, 101))
    trimesh.creation.box([2, 0.2, 0.2]).export(folder / "sub" / "c.ply")
    return folder
