import pytest
import torch

from ssl3d import evaluation, predict
from ssl3d.core.errors import BadInput
from ssl3d.encoders import ENCODERS, Channels, build_encoder
from ssl3d.evaluation.finetune import Classification, varied
from ssl3d.models import open_model
from ssl3d.models.networks import Classifier
from ssl3d.runs import Folder
from ssl3d.runs.archive import unpack

BRIEF = {"steps": 2, "batch_size": 4}
EPISODES = {"ways": 2, "shots": 3, "queries": 4, "folds": 1}


@pytest.mark.parametrize(
    ("values", "name", "lr"),
    [
        ({"transfer": "linear"}, "finetune-linear", 1e-3),
        ({"transfer": "mlp3", "train.lr": "5e-4"}, "finetune-mlp3-lr0.0005", 5e-4),
        ({"transfer": "mlp3", "protocol": "scanobjectnn"}, "finetune-scanobjectnn-mlp3", 1e-3),
        ({"augment": "rotate", "layer_decay": "0.75"}, "finetune-augment_rotate-layer_decay0.75", 5e-4),
        ({"label_smoothing": "0.2", "split": "all"}, "finetune-all-label_smoothing0.2", 5e-4),
        ({"task": "fewshot", "transfer": "linear"}, "fewshot-5w10s-linear", 1e-3),
        ({"transfer": "full", "layer_decay": "1.0", "label_smoothing": "0"}, "finetune", 5e-4),
    ],
)
def test_each_protocol_is_named(workspace, run, values, name, lr):
    record = evaluation.plan_evaluation(
        workspace, run, {"task": "finetune", "dataset": "composite-1k"} | values
    )
    assert (record.name, record.settings["train"]["lr"]) == (f"composite-1k/{name}", lr)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"task": "finetune", "transfer": "linear", "layer_decay": 0.5}, "Leave out layer_decay"),
        ({"task": "fewshot", "split": "all"}, "needs test shapes"),
        ({"task": "probe", "split": "all"}, "needs test shapes"),
    ],
)
def test_what_means_nothing_is_refused(workspace, run, values, message):
    with pytest.raises(BadInput, match=message):
        evaluation.plan_evaluation(workspace, run, {"dataset": "composite-1k"} | values)


@pytest.mark.parametrize(("transfer", "matrices"), [("linear", 1), ("mlp3", 3)])
def test_only_the_head_learns_on_a_frozen_encoder(score, workspace, run, make_dataset, transfer, matrices):
    make_dataset()
    train = {"steps": 60, "batch_size": 12, "lr": 0.05}
    result = score("finetune", transfer=transfer, train=train, votes=0)
    before, after = open_model(run.id, workspace).weights, open_model(result["folder"].path).weights
    assert (
        all(torch.equal(x, after[name]) for name, x in before.items()) and result["metrics"]["accuracy"] > 0.9
    )
    assert sum(x.dim() == 2 for name, x in after.items() if name.startswith("head.")) == matrices


def test_fewshot_takes_the_protocols(score, make_dataset):
    make_dataset()
    values = {"transfer": "linear", "augment": "rotate", "label_smoothing": 0.9}
    result = score("fewshot", train={"steps": 30, "batch_size": 6, "lr": 0.05}, **values, **EPISODES)
    unpack(result["folder"].path)
    # The targets are 0.55 and 0.45, and no loss is below their entropy.
    assert Folder(result["folder"].path / "folds/0").log.latest()["loss"] > 0.688


def test_rotation_takes_the_place_of_scale_and_shift():
    clouds = torch.randn(8, 1, 6).expand(-1, 4, -1)
    views = varied(clouds, 4, Channels.of("xyz+normals"), "none", only_turned=True)
    assert torch.equal(views[..., 1::3], clouds[..., 1::3]) and not torch.allclose(views, clouds)
    before, after = (x.unflatten(-1, (2, 3)) for x in (clouds, views))
    assert torch.allclose(before @ before.mT, after @ after.mT, atol=1e-5)


def test_layers_learn_more_slowly_the_deeper_they_lie(score, workspace, make_run, make_dataset):
    make_dataset()
    run = make_run({"encoder": "transformer", "encoder.drop_path": 0})
    train = {"steps": 1, "batch_size": 8, "lr": 0.01, "warmup": 0, "weight_decay": 0}
    result = score("finetune", of=run, layer_decay=0.5, train=train, votes=0)
    before, after = open_model(run.id, workspace).weights, open_model(result["folder"].path).weights
    # Adam's first step moves a weight by exactly its rate.
    rates = {
        "embedding.out": 1 / 8,
        "stack.blocks.0.qkv": 1 / 4,
        "stack.blocks.1.qkv": 1 / 2,
        "stack.norm": 1,
    }
    moved = {
        x: float((after[f"encoder.{x}.weight"] - before[f"encoder.{x}.weight"]).abs().max()) for x in rates
    }
    assert moved == pytest.approx({name: 0.01 * rate for name, rate in rates.items()}, rel=0.01)
    assert [name for name in result["folder"].log.latest() if name.endswith("grad_norm")] == ["grad_norm"]


@pytest.mark.parametrize("name", [name for name in ENCODERS if name != "surfels"])
def test_every_encoder_decays_and_freezes(name):
    encoder = build_encoder(ENCODERS.resolve({"name": name, "preset": "tiny", "inputs": "xyz+size"}))
    scales = Classification(Classifier(encoder, 3), 128, layer_decay=0.5).lr_scales()
    left_out = [key for key, parameter in encoder.named_parameters() if parameter not in scales]
    assert max(scales.values()) == 0.5 > min(scales.values()) and all("stack.norm" in x for x in left_out)

    objective = Classification(Classifier(encoder, 3, linear=True), 128, frozen=True).train()
    objective((torch.rand(2, 128, 4), torch.tensor([0, 1])))["loss"].backward()
    assert [x.grad is not None for x in objective.parameters()].count(True) == 2


@pytest.mark.parametrize("task", ["finetune", "partseg"])
@pytest.mark.parametrize(
    "counts", [{"train": (4, 4, 4)}, {"train": (2, 2, 2), "val": (1, 1, 1), "test": (1, 1, 1)}]
)
def test_all_labels_give_a_model_and_no_score(score, make_dataset, task, counts):
    make_dataset(counts=counts)
    result = score(task, split="all", train=BRIEF)
    assert (result["metrics"], result["train_shapes"]) == ({}, 12)
    assert predict(result["folder"].path, [torch.rand(96, 3).numpy()])[0].label
