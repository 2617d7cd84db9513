import pytest

from ssl3d.core.errors import BadInput
from ssl3d.data import NotPacked
from ssl3d.training import NotApplicable, RunSettings, TrainSettings, control_of, plan_run

BASE = {"encoder": "transformer", "pretext": "mae", "dataset": "simpleshape-10k"}


@pytest.fixture
def plan(workspace):
    return lambda values=(): plan_run(workspace, BASE | dict(values))


def test_the_recipes_are_the_theses(plan, workspace):
    mae = plan().settings
    assert (mae["points"], mae["train"]["steps"], mae["train"]["micro_batch_size"]) == (1024, 23_438, 128)
    colorize = plan({"pretext": "colorize", "dataset": "composite-1k"}).settings
    assert (colorize["points"], colorize["train"]["steps"], colorize["train"]["batch_size"]) == (
        2048,
        12_500,
        16,
    )
    assert not workspace.root.exists()


def test_the_schedules():
    cosine = TrainSettings(steps=300)
    assert [cosine.learning_rate(step) for step in (4, 10, 155, 299)] == pytest.approx(
        [5e-4, 1e-3, 5e-4, 1e-6], abs=1e-6
    )
    halving = TrainSettings(steps=200, schedule="step", warmup=0, final_lr=1e-5)
    assert [halving.learning_rate(step) for step in (0, 9, 10, 30, 199)] == [1e-3, 1e-3, 5e-4, 1.25e-4, 1e-5]


@pytest.mark.parametrize(
    "values",
    [
        {"train.lr": "1e-3", "seed": "0", "points": 1024, "encoder.width": "384", "encoder.pooling": "mean"},
        {"train.steps": "2.3438e4", "train.micro_batch_size": 128},
        {"engine": "deepspeed", "engine.zero": 2, "train.graph": False, "train.checkpoint_every": 5},
        {"monitor.every": 0, "encoder.checkpointing": True, "train.log_every": 1},
    ],
)
def test_the_id_ignores_spelling_and_resources(plan, values):
    assert plan(values).id == plan().id


def test_the_id_follows_everything_that_changes_the_result(plan, workspace, monkeypatch):
    changes = [
        {},
        {"seed": 1},
        {"points": 512},
        {"dataset": "simpleshape-20k", "train.steps": 23_438},
        {"encoder.depth": 6},
        {"pretext.mask_ratio": 0.5},
        {"train.micro_batch_size": 64},
        {"train.precision": "fp32"},
        {"pretext": "mae+jepa"},
        {"pretext": "mae+jepa:2"},
        {"pretext": "mae+jepa", "pretext.jepa.depth": 1},
    ]
    records = [plan(values) for values in changes]
    assert len({record.id for record in records}) == len(changes)
    assert all(plan_run(workspace, record.settings) == record for record in records)
    monkeypatch.setattr("ssl3d.pretexts.mae.MaeSettings.revision", 2)
    assert plan().id != records[0].id


def test_the_control_pools_alike_and_is_shared(plan, workspace):
    mae, byol = plan(), plan({"pretext": "byol"})
    controls = [control_of(RunSettings.read(run.settings))[1] for run in (mae, byol)]
    assert [control.settings["encoder"]["pooling"] for control in controls] == ["mean", "class"]
    assert plan({"pretext": "none", "dataset": "composite-1k", "train.steps": 5}).id == controls[0].id


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"encoder": "transfromer"}, "Did you mean 'transformer'"),
        ({"pretext": "boyl"}, "Did you mean 'byol'"),
        ({"pretext": "mae+simclrr"}, "Did you mean 'simclr'"),
        ({"pretext": "mae+none"}, "no loss"),
        ({"pretext": "mae+simclr", "pretext.mask_ratio": 0.5}, "pretext.mae.mask_ratio"),
        ({"dataset": "simpelshape-10k"}, "simpleshape-10k"),
        ({"dataset": "../../etc"}, "../../etc"),
        ({"datset": "x"}, "Did you mean 'dataset'"),
        ({"lr": "1e-3"}, "Did you mean 'train.lr'"),
        ({"steps": 5}, "Did you mean 'train.steps'"),
        ({"train.step": 5}, "Did you mean 'train.steps'"),
        ({"train": 5}, "group of settings"),
        ({"engine.zeor": 1}, "Did you mean 'engine.zero'"),
        ({"encoder.widht": 5}, "Did you mean 'encoder.width'"),
        ({"train.steps": "many"}, "'many' for 'train.steps'"),
        ({"train.lr": "nan"}, "train.lr"),
        ({"train.batch_size": 1}, "train.batch_size"),
        ({"train.steps": 5, "train.epochs": 5}, "one of train.steps and train.epochs"),
        ({"train.micro_batch_size": 48}, "does not divide"),
        ({"engine.zero": 3, "engine.step": "flat"}, "need engine.step=module"),
        ({"engine": "ddp", "engine.zero": 1}, "engine=deepspeed"),
        ({"seed": 2**70}, "seed"),
        ({"points": 4096}, "stores 2048"),
        ({"points": 32}, "at least 64 points"),
        ({"pretext.mask_ratio": 0.001}, "hides none"),
        ({"dataset": "simpleshape-endless"}, "train.steps=N"),
    ],
)
def test_bad_settings_are_refused_with_the_remedy(plan, values, message):
    with pytest.raises(BadInput) as refusal:
        plan(values)
    assert message in str(refusal.value)


def test_colorize_needs_colours_packed_or_not(plan):
    for dataset in ("simpleshape-10k", "shapenet55"):
        with pytest.raises(NotApplicable, match="needs colors"):
            plan({"pretext": "colorize", "dataset": dataset})
    with pytest.raises(NotPacked):
        plan({"pretext": "colorize", "dataset": "densepoint"})


@pytest.mark.parametrize(
    ("values", "revision"),
    [
        ({"encoder": "transformer", "pretext": "byol"}, 2),
        ({"encoder": "transformer", "pretext": "mae+jepa"}, 2),
        ({"encoder": "transformer", "pretext": "byol", "encoder.drop_path": 0}, 1),
        ({"encoder": "transformer", "pretext": "simsiam"}, 1),
        ({"encoder": "dgcnn", "pretext": "jepa"}, 1),
    ],
)
def test_only_runs_whose_teacher_had_stochastic_depth_have_a_new_id(workspace, values, revision):
    assert plan_run(workspace, values | {"dataset": "composite-1k"}).identity["revision"] == revision
