"""Time the first sync of a made-up `full`, and one with nothing new: python tools/time_sync.py FOLDER"""

import random
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from made_up import add_evaluation, add_full

from ssl3d.core.workspace import Workspace
from ssl3d.runs import Folder, LoggedStep
from ssl3d.tracking import sync

LINES = 2000
CURVES = ["loss", "grad_norm", "lr", "skipped_steps", "clouds_per_second", "seconds", "memory_gib"]
FROZEN = {
    "probe": ["svm_accuracy", "svm_accuracy_thesis", "knn_accuracy"],
    "retrieval": ["map", "precision_at_1", "precision_at_10"],
    "projection": ["silhouette"],
}
CLASSIFIED = ["modelnet40", "scanobjectnn-bg", "scanobjectnn-only", "scanobjectnn-hardest"]
SEGMENTED = ["shapenetpart/partseg", "densepoint/partseg-labels0.01", "densepoint/partseg-labels0.1"]


def write_log(path: Path, names: list[str], probes: list[str]) -> Path:
    with path.open("w") as file:
        for line in range(1, LINES + 1):
            logged = names + probes if line % 100 == 0 else names
            metrics = {name: random.uniform(1, 1.2) / line**0.3 for name in logged}
            file.write(LoggedStep(50 * line, time.time() + line, metrics).line())
    return path


def make(workspace: Workspace) -> None:
    workspace.root.mkdir(parents=True)
    probes = ["probe/linear_accuracy", "probe/knn_accuracy"]
    pretraining = write_log(workspace.root / "a", [*CURVES, "feature_spread", "projection_spread"], probes)
    training = write_log(workspace.root / "b", CURVES, [])

    def evaluate(run: Folder, quality: float) -> None:
        def scores(names: list[str], level: float = quality) -> dict[str, float]:
            return {name: level + random.uniform(-0.02, 0.02) for name in names}

        if run.log.path.exists():
            run.log.path.unlink()
            run.log.path.hardlink_to(pretraining)
        for task, names in FROZEN.items():
            baselines = {"surfels": dict.fromkeys(names, 0.84)}
            baselines |= {"twin": scores(names, 0.78)} if run.log.path.exists() else {}
            add_evaluation(run, scores(names), f"modelnet40/{task}", picture=True, baselines=baselines)
        for variant in ("5w10s", "5w20s", "10w10s", "10w20s"):
            add_evaluation(run, scores(["accuracy", "accuracy_std"]), f"modelnet40/fewshot-{variant}")
        trained = {f"{x}/finetune": ["accuracy", "class_accuracy", "accuracy_voting"] for x in CLASSIFIED}
        trained |= {x: ["instance_miou", "class_miou", *(f"miou_{n}" for n in range(16))] for x in SEGMENTED}
        for name, names in trained.items():
            add_evaluation(run, scores(names), name, picture=True).log.path.hardlink_to(training)

    add_full(workspace, evaluate)


if __name__ == "__main__":
    workspace = Workspace.at(sys.argv[1])
    if not workspace.root.exists():
        make(workspace)
    for _ in range(2):
        wall, cpu = time.monotonic(), time.process_time()
        updated = sync(workspace).updated
        print(f"{updated} runs: {time.process_time() - cpu:.1f} s of CPU, {time.monotonic() - wall:.1f} s")
