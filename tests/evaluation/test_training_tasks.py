import json
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from signalling import signalled
from torch._subclasses import FakeTensorMode

from ssl3d import training
from ssl3d.data import open_dataset
from ssl3d.encoders import ENCODERS
from ssl3d.evaluation import figures
from ssl3d.evaluation.finetune import Classification
from ssl3d.evaluation.partseg import Segmentation
from ssl3d.models import open_model
from ssl3d.models.networks import Classifier, PointLabeller
from ssl3d.runs.archive import unpack
from ssl3d.runs.shape_scores import FILE, ShapeFile
from ssl3d.training import NotApplicable

BRIEF = {"steps": 2, "batch_size": 4}
ENOUGH = {"steps": 80, "batch_size": 12, "lr": 0.01, "log_every": 10}
EPISODES = {"ways": 2, "shots": 3, "queries": 4, "folds": 3}


@pytest.fixture
def trainings(monkeypatch):
    """For each finished training, its shapes and its weights before and after."""
    seen, real = [], training.train

    def train(objective, source, *arguments, **options):
        before = {key: value.clone() for key, value in objective.state_dict().items()}
        real(objective, source, *arguments, **options)
        shapes = source.reader(objective.fields, 1)(list(range(source.size)))
        seen.append({"shapes": shapes, "before": before, "after": objective.state_dict()})

    monkeypatch.setattr(training, "train", train)
    return seen


def same(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[key], second[key]) for key in first)


def test_finetuning_learns(score, make_dataset):
    make_dataset()
    result = score("finetune", train=ENOUGH)
    assert result["metrics"] == {"accuracy": 1, "class_accuracy": 1, "accuracy_voting": 1}
    assert result["confusion"] == (5 * np.eye(3)).tolist()
    assert (result["folder"].pictures / "confusion.png").exists()


def test_fewshot_learns(score, make_dataset):
    make_dataset()
    result = score("fewshot", train=ENOUGH | {"steps": 50}, **EPISODES)
    assert result["metrics"]["accuracy"] == np.mean(result["fold_accuracies"]) > 0.9
    assert (result["train_shapes"], result["test_shapes"], result["published_folds"]) == (6, 8, False)
    by_shape = ShapeFile.read(result["folder"].path / FILE).scores["model"]["accuracy"]
    assert by_shape.mean() == pytest.approx(result["metrics"]["accuracy"]) and len(by_shape.earned) <= 15


def test_segmentation_learns_parts_and_colours(score, make_dataset):
    make_dataset()
    result = score("partseg", multitask=True, train=ENOUGH)
    assert result["metrics"]["instance_miou"] > 0.8 and len(result["categories"]) == 3
    curve = [entry.metrics["color_l1"] for entry in result["folder"].log.read()]
    assert curve[-1] < curve[0] / 2 and (result["folder"].pictures / "parts.png").exists()


def test_own_segmentation_earns_nothing_for_absent_parts(cli, score, make_dataset):
    def rooms(split, cloud):
        return cloud | {
            "parts": np.random.default_rng(list(cloud["name"].encode())).choice(40, 3)[np.arange(96) % 3]
        }

    make_dataset(counts={"train": (12,), "test": (4,)}, without=["label"], alter=rooms)
    scores = score("partseg", train=BRIEF)["metrics"]
    assert scores["point_accuracy"] < 0.2 and scores["miou"] < 0.1 and scores["instance_miou"] < 0.1
    assert scores["miou"] == pytest.approx(
        np.mean([x for name, x in scores.items() if name.startswith("iou_")])
    )
    assert cli("status")["runs"][0]["evaluations"][0]["headline"] == "miou"
    assert 'class="by-class"' in Path(cli("report")["path"]).read_text()

    origin = {"distribution": "ShapeNetPart (HDF5)"}
    make_dataset("published", {"train": (12,), "test": (4,)}, without=["label"], alter=rooms, origin=origin)
    by_convention = score("partseg", "published", train=BRIEF)["metrics"]
    assert "miou" not in by_convention and by_convention["instance_miou"] > 0.5


@pytest.mark.parametrize(("mark", "values"), [(-1, {}), (0, {"unlabelled": 0})])
def test_unlabelled_points_are_neither_learnt_nor_scored(cli, score, tmp_path, mark, values):
    random = np.random.default_rng(0)
    for index in range(12):
        points = random.uniform(-1, 1, (96, 3)) * [1, 0.1, 0.1]
        labels = np.where(random.random(96) < 0.7, mark, 1 + (points[:, 0] > 0))
        (tmp_path / "own").mkdir(exist_ok=True)
        np.savetxt(
            tmp_path / f"own/{index}.csv", np.c_[points, labels], "%g", ",", header="x,y,z,label", comments=""
        )
    cli("data", "pack", tmp_path / "own", "--name", "own")
    scores = score("partseg", "own", train=ENOUGH, **values)["metrics"]
    assert scores["miou"] > 0.8 and [name for name in scores if name.startswith("iou_")] == ["iou_1", "iou_2"]


def test_segmentation_needs_no_categories(score, make_dataset):
    make_dataset(counts={"train": (4,), "test": (2,)}, without=["label"])
    result = score("partseg", train=BRIEF)
    assert open_model(result["folder"].path).card.head["class_parts"] == [[0, 1]]
    assert result["categories"]["shape"]["shapes"] == 2


@pytest.mark.parametrize(
    ("task", "values"),
    [
        ("probe", {}),
        ("finetune", {"train": BRIEF, "labels": 0.5}),
        ("fewshot", {"train": BRIEF, **EPISODES}),
        ("partseg", {"train": BRIEF}),
    ],
)
def test_test_labels_change_no_weight_and_no_setting(score, make_dataset, trainings, task, values):
    def mislabel(split, cloud):
        wrong = {"label": (cloud["label"] + 1) % 3, "parts": (cloud["parts"] + 3) % 6}
        return cloud | wrong if split == "test" else cloud

    make_dataset()
    make_dataset("mislabelled", alter=mislabel)
    true, false = score(task, **values), score(task, "mislabelled", **values)
    assert true["fingerprint"] != false["fingerprint"] and true.get("svm_c") == false.get("svm_c")
    half = len(trainings) // 2
    assert half or true["metrics"]["svm_accuracy"] - false["metrics"]["svm_accuracy"] == 1
    for first, second in zip(trainings[:half], trainings[half:], strict=True):
        assert same(first["after"], second["after"]) and not same(first["after"], first["before"])


@pytest.mark.parametrize(
    ("task", "values"), [("finetune", {"labels": 0.01}), ("fewshot", EPISODES | {"folds": 1})]
)
def test_all_runs_learn_from_the_same_shapes(score, make_run, make_dataset, trainings, task, values):
    make_dataset()
    for seed in (0, 1):
        score(task, of=make_run({"seed": seed}), train=BRIEF, **values)
    first, second = trainings
    assert same(first["shapes"], second["shapes"]) and not same(first["after"], second["after"])
    assert first["shapes"]["label"].bincount().tolist() == ([1, 1, 1] if task == "finetune" else [3, 3])


def test_the_colorizers_decoder_transfers(score, workspace, make_run, make_dataset, trainings):
    make_dataset()
    run = make_run({"pretext": "colorize", "pretext.preset": "tiny", "dataset": "rods", "train": BRIEF})
    score("partseg", of=run, train=BRIEF)
    weights, start = open_model(run.id, workspace).weights, trainings[0]["before"]
    kept = {key: value for key, value in weights.items() if not key.startswith("head.")}
    assert any(key.startswith("decoder.") for key in kept)
    assert same(kept, {key: start[f"segmenter.{key}"] for key in kept})


def test_scans_keep_their_size_and_place(score, make_dataset, trainings):
    make_dataset("scans", origin={"distribution": "ScanObjectNN OBJ_BG"})
    make_dataset("scanobjectnn-cad")
    for name in ("scans", "scanobjectnn-cad"):
        score("finetune", name, train=BRIEF)
    points, centred = (training["shapes"]["points"].float() for training in trainings)
    assert centred.mean((0, 1)).abs().max() < 0.1
    assert points.mean((0, 1)).tolist() == pytest.approx([1, 2, 3], abs=0.1) and points[..., 0].max() > 2.7


def test_episodes_use_only_classes_with_enough_shapes(score, make_dataset, trainings):
    make_dataset(counts={"train": (5, 2, 5), "test": (4, 4, 4)})
    score("fewshot", train=BRIEF, **EPISODES)
    assert all(fold["shapes"]["points"][..., 1].abs().max() < 0.2 for fold in trainings)
    with pytest.raises(NotApplicable, match="fewer than 3 classes"):
        score("fewshot", train=BRIEF, **EPISODES | {"ways": 3})


def test_published_folds_are_used_where_packed(score, make_dataset):
    make_dataset("modelnet40-fewshot", {"2w3s-0-train": (3, 3), "2w3s-0-test": (20, 20)})
    result = score("fewshot", "modelnet40", ways=2, shots=3, folds=1, train=BRIEF)
    assert result["published_folds"] and result["test_shapes"] == 40
    assert result["folder"].record().name.startswith("modelnet40/fewshot-2w3s")


def test_a_restart_keeps_the_finished_training(score, make_dataset, trainings, monkeypatch):
    def full_disk(*_):
        raise OSError("No space left on device")

    make_dataset()
    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(figures, "save_figure", full_disk)
        score("finetune", train=BRIEF)
    result = score("finetune", train=BRIEF)
    assert len(trainings) == 1 and result["seconds"] > result["folder"].log.latest()["seconds"]


def test_a_restart_repeats_only_unfinished_folds(score, make_dataset, trainings):
    make_dataset()
    whole = score("fewshot", train=BRIEF, **EPISODES)
    whole["folder"].file("result").unlink()
    unpack(whole["folder"].path)
    (whole["folder"].path / "folds/2/result.json").write_text('{"format": 1, "met')
    assert score("fewshot", train=BRIEF, **EPISODES)["fold_accuracies"] == whole["fold_accuracies"]
    assert len(trainings) == 4 and same(trainings[2]["after"], trainings[3]["after"])


@pytest.mark.parametrize("encoder", list(ENCODERS))
def test_every_encoder_takes_every_head(score, make_run, make_dataset, encoder):
    make_dataset(counts={"train": (2, 2), "test": (1, 1)}, points=128)
    run = make_run({"encoder": encoder, "points": 128})
    for task in ("finetune", "partseg"):
        result = score(task, of=run, train=BRIEF)
        assert result["folder"].log.latest()["skipped_steps"] == 0
        assert all(0 <= value <= 1 for value in result["metrics"].values())


@pytest.mark.parametrize("task", ["finetune", "partseg"])
def test_the_step_is_one_graph_and_never_asks_the_host(workspace, make_dataset, task):
    make_dataset()
    encoder = ENCODERS.resolve({"name": "pointnet", "preset": "tiny"}).build()
    if task == "finetune":
        objective = Classification(Classifier(encoder, 3), 64)
    else:
        objective = Segmentation(PointLabeller(encoder, 8, 6), PointLabeller(encoder, 8, 3), 64)
    batch = open_dataset(workspace, "rods").read("test", objective.fields)
    with FakeTensorMode() as mode:  # its tensors have no values to read back
        objective.prepare({name: mode.from_tensor(values) for name, values in batch.items()})
    views = objective.prepare(batch)
    with torch.autocast("cpu", torch.bfloat16):
        loss = torch.compile(objective.forward, fullgraph=True, dynamic=False, backend="eager")(views)["loss"]
    assert loss.dtype == torch.float32 and loss.isfinite()


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("task", "values", "metric"),
    [
        ("finetune", {}, "accuracy"),
        ("fewshot", EPISODES, "accuracy"),
        ("partseg", {"multitask": True}, "instance_miou"),
    ],
)
def test_the_graphed_step_learns(score, make_dataset, task, values, metric):
    make_dataset()
    assert score(task, train=ENOUGH, **values)["metrics"][metric] > 0.8


def test_a_killed_evaluation_ends_like_an_uninterrupted_one(cli, spawn, workspace, run, make_dataset):
    make_dataset()
    words = ["evaluate", run.id, "task=partseg", "dataset=rods", "train.steps=8", "train.batch_size=4"]
    process = spawn(*words, "train.checkpoint_every=2", env=signalled(signal.SIGKILL, after_steps=5))
    assert process.wait() == -9 and any(workspace.runs.glob("*/evaluations/*/checkpoints/[!.]*"))
    resumed = cli(*words, "train.log_every=50")
    weights = open_model(resumed["path"]).sha256
    whole = cli(*words, "train.log_every=50", "--rerun")
    assert (resumed["metrics"], weights) == (whole["metrics"], open_model(whole["path"]).sha256)


def test_two_ranks_count_each_test_shape_once(cli, workspace, run, make_dataset):
    make_dataset()
    words = ["evaluate", run.id, "task=finetune", "dataset=rods"]
    words += ["train.steps=4", "train.batch_size=8", "train.micro_batch_size=4"]
    alone = cli(*words)
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--nproc-per-node=2",
        "-m",
        "ssl3d",
    ]
    line = [*torchrun, *words, "--rerun", "--json", "--workspace", str(workspace.root)]
    together = json.loads(subprocess.check_output(line, timeout=300))
    assert together["environment"]["ranks"] == 2 and np.sum(together["confusion"]) == 15
    assert (together["id"], together["metrics"]) == (alone["id"], alone["metrics"])
