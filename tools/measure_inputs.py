"""The two experiments of docs/results.md on `inputs=` and `rotate=`.

python tools/measure_inputs.py parts SCRATCH
python tools/measure_inputs.py rooms SCRATCH SCANS    # a folder for each ScanNet scan, with its labels
"""

import sys
from pathlib import Path
from typing import Any

import numpy as np
import trimesh
from scipy.spatial import KDTree
from scipy.spatial.transform import Rotation
from trimesh.creation import annulus, box, cylinder

import ssl3d
from ssl3d import evaluation, training
from ssl3d.core.workspace import Workspace
from ssl3d.data.packing import PackSettings, pack
from ssl3d.data.readers import read_shape
from ssl3d.runs import Folder, Record

SIZES = {
    "bolt": (6, 8, 12),
    "nut": (6, 8, 12),
    "washer": (6, 12),
    "bracket": (10, 20),
    "pin": (8,),
    "plate": (10,),
}


def part(kind: str, random: np.random.Generator) -> trimesh.Trimesh:
    """Return a part of nominal size 1, with Z up. Each of its measures varies by 5%."""
    a, b, c = random.uniform(0.95, 1.05, 3)
    pieces = {
        "bolt": lambda: (
            cylinder(0.5, 4 * a) + cylinder(0.9 * b, 0.65 * c, 6).apply_translation([0, 0, 2.3 * a])
        ),
        "nut": lambda: annulus(0.5 * a, 0.9 * b, 0.8 * c, 6),
        "washer": lambda: annulus(0.53 * a, b, 0.2 * c),
        "bracket": lambda: box([2 * a, b, 0.1]) + box([0.1, b, 2 * c]).apply_translation([a, 0, c]),
        "pin": lambda: cylinder(0.5 * a, 4.6 * b),
        "plate": lambda: box([3 * a, 1.5 * b, 0.1 * c]),
    }
    return pieces[kind]()


def write_parts(folder: Path, seed: int) -> None:
    """Write 20 upright training parts of each class, and 25 test parts that are turned and moved."""
    random = np.random.default_rng(seed)
    for split, count in (("train", 20), ("test", 25)):
        for kind, size in ((kind, size) for kind, sizes in SIZES.items() for size in sizes):
            (place := folder / split / f"{kind}-{size}").mkdir(parents=True, exist_ok=True)
            for number in range(count):
                mesh = part(kind, random).apply_scale(size)
                if split == "test":
                    mesh.vertices = Rotation.random(rng=random).apply(mesh.vertices) + random.uniform(
                        -500, 500, 3
                    )
                # In one order, the faces of all parts of a kind would be sampled at the same places.
                mesh.faces = random.permutation(mesh.faces)
                mesh.export(place / f"{number}.stl")


def pretrained(workspace: Workspace, **values: Any) -> Record:
    run = training.plan_run(
        workspace, {"encoder": "pointnet-plain", "encoder.preset": "small", "pretext": "none"} | values
    )
    training.pretrain(workspace, run)
    return run


def search_hits(workspace: Workspace, model: Path, folder: Path) -> str:
    """Search the training files for five test parts of each class, and count the right first matches."""
    queries = sorted(folder.glob("test/*/[0-4].stl"))
    found = [
        ssl3d.search(model, query, folder / "train", top=1, up="z", workspace=workspace)[0]
        for query in queries
    ]
    classes = [Path(match.name).parent.name for match in found]
    return f"{np.mean(np.equal(classes, [query.parent.name for query in queries])):.3f}"


def measure_parts(scratch: Path, seed: int) -> None:
    workspace, folder = Workspace.at(scratch / "workspace"), scratch / f"parts{seed}"
    write_parts(folder, seed)
    pack(workspace, folder, folder.name, PackSettings(up="z", points=512))
    for inputs, rotate in (("xyz", "none"), ("xyz+size", "none"), ("xyz", "any"), ("xyz+size", "any")):
        run = pretrained(workspace, inputs=inputs, points=256)
        values = {
            "task": "finetune",
            "dataset": folder.name,
            "rotate": rotate,
            "train.steps": 600,
            "votes": 0,
        }
        record = evaluation.plan_evaluation(workspace, run, values)
        accuracy = evaluation.evaluate(workspace, record)["metrics"]["accuracy"]
        print(
            inputs,
            rotate,
            f"{accuracy:.3f}",
            search_hits(workspace, Folder.of(workspace, record).path, folder),
        )
    for inputs in ("xyz", "xyz+size"):
        simclr = {"name": "simclr", "preset": "small", "rotate": "any"}
        budget = {"steps": 400, "batch_size": 32}
        run = pretrained(
            workspace, inputs=inputs, points=256, pretext=simclr, dataset=folder.name, train=budget
        )
        print(inputs, "simclr", search_hits(workspace, Folder.of(workspace, run).path, folder))


def room_table(scan: Path) -> np.ndarray:
    """Return x, y, z, r, g, b, the normal and the label of each point, as (N, 10).

    The scans have no normals, so each is fitted to 16 neighbours, and faces the middle of the room.
    """
    room = read_shape(scan / f"{scan.name}_vh_clean_2.ply")
    labels = read_shape(scan / f"{scan.name}_vh_clean_2.labels.ply").parts
    near = room.points[KDTree(room.points).query(room.points, 16)[1]]
    near -= near.mean(1, keepdims=True)
    normals = np.linalg.eigh(near.mT @ near).eigenvectors[..., 0]
    middle = (room.points.min(0) + room.points.max(0)) / 2
    normals *= np.where(np.vecdot(normals, middle - room.points) < 0, -1, 1)[:, None]
    return np.column_stack([room.points, room.colors, normals, labels])


def measure_rooms(scratch: Path, scans: Path) -> None:
    """Train on every second room and test on the others, both ways round."""
    workspace, tables = (
        Workspace.at(scratch / "workspace"),
        [room_table(scan) for scan in sorted(scans.iterdir())],
    )
    for fold in range(2):
        folder = scratch / f"rooms{fold}"
        for number, table in enumerate(tables):
            (place := folder / ("test" if number % 2 == fold else "train")).mkdir(parents=True, exist_ok=True)
            np.savetxt(place / f"{number}.txt", table, "%.5g")
        settings = PackSettings(up="z", cube=2, points=512, columns="x,y,z,r,g,b,nx,ny,nz,label")
        print(pack(workspace, folder, folder.name, settings).info.splits)
        for inputs in ("xyz", "xyz+rgb", "xyz+normals", "xyz+rgb+normals"):
            values = {"task": "partseg", "dataset": folder.name, "rotate": "up", "unlabelled": 0}
            run = pretrained(workspace, inputs=inputs, points=256)
            record = evaluation.plan_evaluation(
                workspace, run, values | {"train": {"steps": 300, "lr": 2e-3}}
            )
            metrics = evaluation.evaluate(workspace, record)["metrics"]
            print(fold, inputs, f"{metrics['point_accuracy']:.3f} {metrics['miou']:.3f}")


if __name__ == "__main__":
    if sys.argv[1] == "parts":
        measure_parts(Path(sys.argv[2]), seed=2)
    else:
        measure_rooms(Path(sys.argv[2]), Path(sys.argv[3]))
