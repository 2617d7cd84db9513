import shutil

import numpy as np
import pytest
import torch

from ssl3d.core.errors import WorkFailed
from ssl3d.features import extraction
from ssl3d.models import open_model, save_model
from ssl3d.training import NotApplicable


@pytest.fixture
def encoded(monkeypatch):
    """The number of clouds in each call of an encoder other than the floor's."""
    counts, real = [], extraction.pooled_features

    def counting(encoder, points):
        counts.extend([len(points)] * encoder.settings.trainable)
        return real(encoder, points)

    monkeypatch.setattr(extraction, "pooled_features", counting)
    return counts


def test_the_command_probes_once(cli, run, make_dataset, encoded):
    make_dataset()
    answer = cli("evaluate", run.id[:5], "task=probe", "dataset=rods")
    assert answer["metrics"]["svm_accuracy"] == 1
    assert set(answer["metrics"]) == {"svm_accuracy", "svm_accuracy_thesis", "knn_accuracy"}
    assert (answer["test_shapes"], answer["splits"]) == (15, {"train": 36, "test": 15})
    assert answer["path"].endswith(f"{run.id}/evaluations/{answer['id']}")
    assert cli("evaluate", run.id, "task=probe", "dataset=rods") == answer and sum(encoded) == 51


def test_an_exported_model_goes_by_its_fingerprint(cli, workspace, run, make_dataset, tmp_path):
    make_dataset()
    copies = [shutil.copytree(workspace.runs / run.id / "model", tmp_path / name) for name in "ab"]
    first, second, own = (
        cli("evaluate", model, "task=retrieval", "dataset=rods") for model in (*copies, run.id)
    )
    assert first == second and first["id"] != own["id"] and first["metrics"] == own["metrics"]


def test_features_are_extracted_once(score, make_dataset, encoded):
    make_dataset()
    score("probe")
    score("probe", split="validation")
    retrieval, projection = score("retrieval"), score("projection", method="tsne")
    assert sum(encoded) == 51
    assert retrieval["metrics"]["nn"] == 1 and (retrieval["folder"].pictures / "neighbours.png").exists()
    assert projection["metrics"]["silhouette"] > 0.3 and (projection["folder"].pictures / "tsne.png").exists()


def test_umap_separates_the_classes(score, make_dataset):
    make_dataset()
    threads = torch.get_num_threads()
    result = score("projection", method="umap")
    assert torch.get_num_threads() == threads
    assert result["metrics"]["silhouette_umap"] > 0.3 and (result["folder"].pictures / "umap.png").exists()


@pytest.mark.parametrize(
    "damage", [lambda old: old[:-8], lambda old: bytes(40) + old[40:], lambda old: old[:9], lambda old: b""]
)
def test_damaged_features_are_extracted_again(score, workspace, make_dataset, encoded, damage):
    make_dataset()
    before = score("retrieval")["metrics"]
    for path in workspace.cache.rglob("*.f32"):
        path.write_bytes(damage(path.read_bytes()))
    assert score("retrieval", seed=1)["metrics"] == before and encoded == [15, 15]


def test_validation_never_reads_the_test_split(score, workspace, make_dataset):
    make_dataset(counts={"train": (20, 15, 1), "test": (5, 5, 5)})
    for shard in (workspace.datasets / "rods").glob("test*.tar"):
        shard.write_bytes(bytes(shard.stat().st_size))
    result = score("probe", split="validation")
    assert (result["train_shapes"], result["test_shapes"], result["metrics"]["svm_accuracy"]) == (29, 7, 1)
    assert score("retrieval", split="validation")["test_shapes"] == 7
    with pytest.raises(WorkFailed):
        score("probe")


def test_a_val_split_is_trained_on_and_the_limit_holds(score, make_dataset):
    make_dataset(counts={"train": (4, 4, 0), "val": (0, 0, 4), "test": (5, 5, 5)})
    whole, limited = score("probe"), score("probe", limit=6)
    assert (whole["train_shapes"], whole["metrics"]["svm_accuracy"]) == (12, 1)
    assert limited["train_shapes"] == limited["test_shapes"] == 6


@pytest.mark.parametrize(
    ("task", "dataset", "values", "message"),
    [
        ("probe", {"without": ["label"]}, {}, "label"),
        ("probe", {"counts": {"train": (5, 5)}}, {}, "split=validation"),
        ("probe", {"counts": {"train": (5,), "test": (2, 2)}}, {}, "two classes"),
        ("finetune", {"counts": {"train": (5,), "test": (2,)}, "classes": ["only"]}, {}, "has one"),
        ("finetune", {"counts": {"train": (5,), "test": (2,)}}, {}, "two classes"),
        ("probe", {"counts": {"train": (5, 5), "test": (0, 0, 2)}}, {}, "has 0"),
        ("finetune", {"counts": {"train": (5, 5), "test": (0, 0, 2)}}, {}, "has 0"),
        ("partseg", {"counts": {"train": (5, 5), "test": (0, 0, 2)}}, {}, "has 0"),
        ("partseg", {"class_parts": [[0], [1], [2]]}, {}, "nothing to segment"),
        ("fewshot", {}, {"ways": 3, "limit": 2}, "no shape"),
        ("probe", {"counts": {"train": (1, 1)}}, {"split": "validation"}, "too few"),
        ("retrieval", {"counts": {"test": (1, 1, 1)}}, {}, "two shapes"),
        ("projection", {"counts": {"train": (9,)}}, {}, "two classes"),
    ],
)
def test_a_dataset_that_gives_no_score_is_refused(score, make_dataset, task, dataset, values, message):
    make_dataset(**dataset)
    with pytest.raises(NotApplicable, match=message):
        score(task, **values)


@pytest.mark.parametrize(("limit", "split"), [(16, "test"), (39, "test"), (40, "validation")])
def test_a_limit_below_the_classes_keeps_the_same_few_in_both_splits(score, make_dataset, limit, split):
    def apart(split, cloud):
        return cloud | {"points": np.random.default_rng(cloud["label"]).uniform(-0.5, 0.5, (96, 3))}

    counts, classes = {"train": (6,) * 40, "test": (5,) * 40}, [f"class {x}" for x in range(40)]
    make_dataset(counts=counts, classes=classes, class_parts=[], without=["parts"], alter=apart, points=96)
    result = score("probe", limit=limit, split=split)
    assert result["metrics"]["svm_accuracy"] == 1 and result["notes"] == []
    assert result["revisions"] == ["few-classes"] and score("probe", limit=40)["revisions"] == []


def test_test_shapes_of_a_class_that_was_never_taught_are_left_out(score, make_dataset):
    make_dataset(counts={"train": (12, 12), "test": (5, 5, 3)})
    result = score("probe")
    assert (result["metrics"]["svm_accuracy"], result["test_shapes"]) == (1, 10)
    assert "3 test shapes" in result["notes"][0] and "$^$" in result["notes"][0]


def test_a_probe_out_of_memory_advises_a_limit(score, make_dataset, monkeypatch):
    make_dataset()
    monkeypatch.setattr("ssl3d.evaluation.probe.classify", lambda *_: np.empty(2**60, bool))
    with pytest.raises(WorkFailed, match="limit"):
        score("probe")


def fill_weights(workspace, run, value):
    model = open_model(run.id, workspace)
    encoder = model.encoder()
    for weights in encoder.parameters():
        torch.nn.init.constant_(weights, value)
    save_model(model.folder, model.card, {"encoder": encoder})


def test_features_that_are_not_finite_fail_the_evaluation(cli, workspace, run, make_dataset):
    make_dataset()
    fill_weights(workspace, run, torch.nan)
    assert "NaN" in cli("evaluate", run.id, "task=probe", "dataset=rods", status=1)
    assert not list(workspace.cache.rglob("*.f32"))


def test_a_collapsed_encoder_scores_chance(score, workspace, run, make_dataset):
    make_dataset()
    fill_weights(workspace, run, 0)
    assert set(score("probe")["metrics"].values()) == {1 / 3}
    assert score("retrieval")["metrics"] == pytest.approx({"nn": 4 / 14, "map": 4 / 14})
    assert set(score("projection")["metrics"].values()) == {0}
