"""Workspaces of made-up results, written as jobs write them, for the tests of tracking and the report."""

import base64
import random
from itertools import product

import numpy as np

from ssl3d.core.notation import merge
from ssl3d.core.settings import digest
from ssl3d.runs import Folder, LoggedStep, Record
from ssl3d.runs.ablations import ListedEvaluation, ListedRun, Listing, write_listing
from ssl3d.runs.shape_scores import FILE, ShapeFile, ShapeScores, means

PNG = base64.b64decode(
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="
)
ENVIRONMENT = {"code": "0.1.0+aaaa", "hardware": "H100", "ranks": 1}


def add_run(
    workspace, pretext="mae", seed=0, *, encoder="pointnet", dataset="simpleshape-10k", shapes=10_000,
    steps=3, done=True, hashed=None, unhashed=None, **result,
):  # fmt: skip
    budget = 100
    if pretext == "none":
        dataset, shapes, steps, budget = "none", None, 0, 1
    usual = {
        "encoder": {"name": encoder, "width": 64},
        "pretext": {"name": pretext},
        "seed": seed,
        "points": 1024,
    }
    data = {"data": {"fingerprint": digest(dataset), "shapes": shapes}}
    identity = merge(usual, data, {"train": {"steps": budget, "batch_size": 128, "lr": 0.001}}, hashed or {})
    settings = merge(identity, {"dataset": dataset, "train.graph": True}, unhashed or {})
    del settings["data"]
    if isinstance(settings["pretext"], str):  # `merge` shortens a group that has only a name
        settings["pretext"] = {"name": pretext}
    record = Record(digest(identity), f"{encoder}/{pretext}/{dataset}/{seed}", settings, identity=identity)
    folder = Folder.of(workspace, record)
    folder.declare(record)
    log_steps(folder, range(1, steps + 1))
    if done:
        finish(folder, folder.log.latest(), **result)
    return folder


def log_steps(folder, steps):
    began = 1.7e9 + random.randrange(10**6)
    entries = [
        LoggedStep(
            step, began + step, {"loss": 1 / step, "lr": 0.001, "probe/linear_accuracy": step / (step + 1)}
        )
        for step in steps
    ]
    if entries:
        with folder.log.path.open("a") as file:
            file.writelines(entry.line() for entry in entries)


def finish(folder, metrics, **result):
    folder.write("result", {"metrics": metrics, "seconds": 1800, "environment": ENVIRONMENT, **result})


def add_evaluation(run, score, name="modelnet40/probe", *, settings=None, picture=False, twin=None, **result):
    """`score` is the SVM accuracy, or all metrics, or None while it is not done."""
    dataset, task = name.split("/")
    usual = {"task": task.partition("-")[0], "dataset": dataset, "points": 1024}
    usual |= {"split": "validation" if "-validation" in task else "test"}
    usual |= {"train": {}} if task.startswith(("finetune", "fewshot", "partseg")) else {}
    settings = usual | (settings or {})
    record = Record(digest(run.path.name, name, result.get("fingerprint")), name, settings, run.path.name)
    folder = Folder(run.path / "evaluations" / record.id)
    folder.declare(record)
    if picture:
        folder.pictures.mkdir(exist_ok=True)
        (folder.pictures / "tsne.png").write_bytes(PNG)
    if twin is not None:
        result["baselines"] = {"twin": {"svm_accuracy": twin}}
    if score is not None:
        finish(
            folder,
            score if isinstance(score, dict) else {"knn_accuracy": score - 0.1, "svm_accuracy": score},
            **result,
        )
    return folder


def add_hits(run, model, name="modelnet40/probe", *, seen=None, settings=None, **baselines):
    """An evaluation that tells whether the `model`, its `twin` and `surfels` got each shape right."""
    metric = "svm_accuracy" if "/probe" in name else "accuracy"
    scores = {who: {metric: ShapeScores.of(hits)} for who, hits in {"model": model, **baselines}.items()}
    seen = np.zeros(len(model), bool) if seen is None else seen
    folder = add_evaluation(
        run,
        means(scores["model"]),
        name,
        settings=settings,
        test_shapes=len(model),
        seen_shapes=int(seen.sum()),
        baselines={who: means(scores[who]) for who in baselines},
    )
    ShapeFile(scores, seen).write(folder.path / FILE)
    return folder


def add_ablation(workspace, name, runs, **left_out):
    listed = []
    for run in runs:
        evaluations = [ListedEvaluation(id=x.record().id, name=x.record().name) for x in run.evaluations()]
        axes = dict(zip(("encoder", "pretext", "dataset", "seed"), run.record().name.split("/"), strict=True))
        listed.append(
            ListedRun(id=run.record().id, name=run.record().name, axes=axes, evaluations=evaluations)
        )
    write_listing(workspace, Listing(name=name, runs=listed, **left_out))


ENCODERS = [
    "pointnet",
    "pointnet-plain",
    "pointnet2",
    "dgcnn",
    "pointmlp-elite",
    "transformer",
    "transformer-base",
    "pointmlp",
]
PRETEXTS = ["simsiam", "byol", "mae", "colorize", "simclr", "swav", "jepa"]
SHAPES = {"shapenet55": 41_952, "simpleshape-10k": 10**4, "simpleshape-100k": 10**5, "simpleshape-1m": 10**6}
COLOURED = {"composite-1m": 10**6, "densepoint": 8336, "scannet": 9000}


def add_full(workspace, evaluate, seeds=1):
    """The runs of `full`, of which `pointmlp` had half the budget. `evaluate` gets each, with its quality."""
    random, runs = np.random.default_rng(0), []
    pairs = [(x, data) for x in PRETEXTS for data in (COLOURED if x == "colorize" else SHAPES | COLOURED)]
    for encoder, (pretext, dataset), seed in product(ENCODERS, [*pairs, ("none", "none")], range(seeds)):
        hashed = {"train.steps": 50} if encoder == "pointmlp" and pretext != "none" else {}
        shapes = (SHAPES | COLOURED).get(dataset)
        runs.append(
            add_run(workspace, pretext, seed, encoder=encoder, dataset=dataset, shapes=shapes, hashed=hashed)
        )
        evaluate(runs[-1], random.uniform(0.8, 0.93) - 0.1 * (pretext == "none"))
    add_ablation(workspace, "full", runs)
