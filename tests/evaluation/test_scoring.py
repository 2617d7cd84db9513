from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from ssl3d import evaluation
from ssl3d.core.errors import BadInput
from ssl3d.encoders import XYZ, Channels
from ssl3d.evaluation.corruptions import CORRUPTIONS, STRENGTHS, corrupt
from ssl3d.geometry import take
from ssl3d.grid.jobs.execution import do_job
from ssl3d.grid.plan.ablation import Ablation
from ssl3d.grid.plan.plan import Plan
from ssl3d.grid.plan.remaining import jobs_left
from ssl3d.grid.plan.reruns import select_reruns
from ssl3d.training import NotApplicable

BRIEF = {"steps": 2, "batch_size": 4}
ENOUGH = {"steps": 80, "batch_size": 12, "lr": 0.01}


def test_a_classifier_is_scored_by_the_names_of_its_classes(cli, score, make_dataset):
    def reordered(split, cloud):
        return cloud | {"label": 2 - cloud["label"], "points": -cloud["points"], "scale": 3}

    make_dataset()
    make_dataset("other", {"test": (4, 3, 2)}, alter=reordered, classes=["unknown", "=1+1", "<SCRIPT>"])
    trained = score("finetune", train=ENOUGH, votes=0)
    again = cli("evaluate", trained["folder"].path.name, "task=score", "dataset=rods")
    assert (again["name"], again["metrics"], again["notes"]) == ("rods/score", trained["metrics"], [])
    other = cli("evaluate", trained["folder"].path.name, "task=score", "dataset=other")
    assert other["confusion"] == np.diag([4, 3, 0]).tolist() and "2 test shapes" in other["notes"][0]

    damaged = cli("evaluate", trained["folder"].path.name, "task=robustness", "dataset=rods")
    scores, curves = damaged["metrics"], damaged["by_strength"]
    assert scores["clean_accuracy"] == 1
    assert scores["corrupted_accuracy"] == pytest.approx(np.mean([*curves.values()]))
    assert (
        scores["scale_accuracy"] == pytest.approx(np.mean(curves["scale"])) and len(damaged["pictures"]) == 1
    )


def test_no_network_is_scored_on_shapes_that_it_learnt(cli, score, make_dataset):
    make_dataset()
    make_dataset("copies", alter=lambda split, cloud: cloud | {"name": f"copy-{cloud['name']}"})
    after = {"task": "finetune", "dataset": "rods", "train": BRIEF, "votes": 0}
    for dataset in ("rods", "copies"):
        result = score("score", dataset, split="all", after=after)
        assert (result["test_shapes"], result["notes"]) == (
            15,
            ["Left out 36 shapes that the network was trained on."],
        )
    with pytest.raises(NotApplicable, match="trained on all of these"):
        score("score", "copies", after=after | {"split": "all"})
    validated = score("score", split="validation", after=after)
    assert validated["metrics"] == score("finetune", split="validation", train=BRIEF, votes=0)["metrics"]
    assert not validated["notes"]


@pytest.mark.parametrize("origin", [{}, {"distribution": "ShapeNetPart"}])
def test_a_segmenter_is_scored_as_after_its_training(score, make_dataset, origin):
    make_dataset(counts={"train": (2, 2, 2), "test": (1, 1, 1)}, origin=origin)
    after = {"task": "partseg", "train": BRIEF, "unlabelled": None if origin else 0}
    trained, headline = score(**after)["metrics"], "instance_miou" if origin else "miou"
    assert score("score", after=after)["metrics"] == trained
    damaged = score("robustness", after=after)["metrics"]
    assert (
        next(iter(damaged)) == f"corrupted_{headline}" and damaged[f"clean_{headline}"] == trained[headline]
    )
    assert all(0 < value < 1 for value in damaged.values()) and len(set(damaged.values())) > 5


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({}, "add after=finetune"),
        ({"after": "probe"}, "after=finetune or after=partseg"),
        ({"after": "finetune", "after.vote": 1}, "Did you mean 'votes'"),
        ({"after": "finetune", "after.split": "all"}, "learns all of these shapes"),
        ({"after": "finetune", "after.dataset": "composite-100"}, "none of the classifier's classes"),
        ({"after": "partseg", "after.dataset": "renumbered"}, "Number them alike"),
    ],
)
def test_what_cannot_be_scored_is_refused_when_it_is_planned(workspace, run, make_dataset, values, message):
    make_dataset()
    make_dataset("renumbered", class_parts=[[4, 5], [2, 3], [0, 1]])
    with pytest.raises(BadInput, match=message):
        evaluation.plan_evaluation(workspace, run, {"task": "score", "dataset": "rods"} | values)


def test_a_score_follows_its_network(workspace, run, score, make_dataset, monkeypatch):
    make_dataset()
    after = {"task": "finetune", "train": BRIEF, "votes": 0}
    first = score("score", after=after)
    monkeypatch.setattr(
        "ssl3d.evaluation.finetune.varied", lambda clouds, points, *_: clouds[:, :points].float()
    )
    evaluation.evaluate(
        workspace, evaluation.plan_evaluation(workspace, run, after | {"dataset": "rods"}), rerun=True
    )
    assert first["folder"].result() is None and score("score", after=after)["networks"] != first["networks"]


def test_an_ablation_trains_once_and_reports_each_headline(cli, workspace, make_dataset, tmp_path):
    make_dataset()
    (file := tmp_path / "robust.yaml").write_text("""
        {encoder: pointnet-plain, encoder.preset: tiny, pretext: none, points: 64,
         evaluate.dataset: rods, evaluate.train: {steps: 2, batch_size: 4},
         evaluate: [{task: [robustness, score], after: finetune}, {task: finetune, split: [test, all]}]}""")
    plan = Plan(workspace, Ablation.read(str(file), {}, {}))
    [job] = jobs_left(plan, (), afresh=())
    assert do_job(workspace, job)
    [row] = cli("status")["runs"]
    assert {part["name"]: part["headline"] for part in row["evaluations"]} == {
        "rods/finetune-steps2-batch_size4": "accuracy",
        "rods/robustness-after_finetune_steps2_batch_size4": "corrupted_accuracy",
        "rods/score-after_finetune_steps2_batch_size4": "accuracy",
        "rods/finetune-all-steps2-batch_size4": None,
    }
    selected = Plan(workspace, Ablation.read(str(file), {}, {"task": "score"}))
    assert [selected.records[id].settings["task"] for id in select_reruns(selected).ids] == ["score"]
    page = Path(cli("report")["path"])
    assert "corrupted_accuracy" in page.read_text() and "ssl3d rescore" not in page.read_text()


@pytest.fixture
def spheres():
    """Spheres off the origin, with colours, normals and a size. A point's colour is its normal."""
    normals = F.normalize(torch.randn(3, 512, 3, generator=torch.Generator().manual_seed(0)), dim=-1)
    normals = torch.cat([normals, -normals], 1)
    return torch.cat([2 * normals + 5, normals, normals, torch.ones(3, 1024, 1)], -1)


@pytest.mark.parametrize("kind", CORRUPTIONS)
def test_every_field_stays_with_its_point(spheres, kind):
    channels = Channels.of("xyz+rgb+normals+size")
    clouds, origins = corrupt(spheres, channels, kind, 5)
    assert torch.equal(clouds[..., :3], corrupt(spheres, channels, kind, 5).clouds[..., :3])
    points, colors, normals, size = clouds.split(3, -1)
    kept = origins >= 0
    assert torch.equal(colors[kept], take(spheres, origins.clamp(min=0))[kept][:, 3:6]) and (size == 1).all()
    assert torch.allclose(normals.norm(dim=-1), torch.ones(()), atol=1e-5)
    if kind != "noise":  # The normal of an ellipsoid is its point over the squares of its axes.
        own = points[kept].view(3, -1, 3) - 5
        axes = (own / colors[kept].view(3, -1, 3)).median(1, keepdim=True).values if kind == "scale" else 1
        assert torch.allclose(F.normalize(own / axes**2, dim=-1).flatten(0, 1), normals[kept], atol=1e-3)
        assert (points - 5).norm(dim=-1).max() < 2.001


def test_the_amounts_are_those_of_modelnet_c(spheres):
    def damaged(kind, strength=5):
        return corrupt(spheres[..., :3], XYZ, kind, strength).clouds

    sizes = {kind: [damaged(kind, x).shape[1] for x in STRENGTHS[::4]] for kind in CORRUPTIONS}
    assert sizes == {
        **{kind: [1024, 1024] for kind in ("noise", "scale", "rotation")},
        "dropped_points": [768, 256],
        "dropped_regions": [924, 524],
        "added_points": [1034, 1074],
        "added_clusters": [1124, 1524],
        "one_side": [820, 410],
    }
    assert float((damaged("noise") - spheres[..., :3]).std()) == pytest.approx(2 * 0.05, rel=0.05)
    # The middle of a half sphere lies half a radius from the centre.
    assert ((damaged("one_side") - 5).mean(1).norm(dim=-1) > 0.8).all()
    holes = {x: torch.cdist(spheres[..., :3], damaged(x)).amin(2).amax(1) for x in sizes if "dropped" in x}
    assert (holes["dropped_regions"] > holes["dropped_points"]).all()
