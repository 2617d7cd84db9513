"""Grids with several stages, starting weights, snapshots and given models."""

import csv
import re
from pathlib import Path

import pytest
from mlflow import MlflowClient

from ssl3d.core.errors import BadInput
from ssl3d.encoders import ENCODERS
from ssl3d.grid.plan.ablation import Ablation
from ssl3d.grid.plan.plan import Plan
from ssl3d.grid.plan.remaining import jobs_left
from ssl3d.grid.slurm.arrays import Site, arrays_of
from ssl3d.grid.slurm.cluster import Cluster
from ssl3d.grid.slurm.splitting import split_by_resources
from ssl3d.models import ModelCard, export_point_mae, import_checkpoint, open_model, save_model
from ssl3d.report.study import read_study
from ssl3d.runs import Folder
from ssl3d.runs.lineage import ancestry

ROOT = Path(__file__).parents[2]
EXPORTED = str(ROOT / "tests" / "released" / "0.1.0" / "exported")
GRID = {
    "name": "chain",
    "encoder": {"name": "pointnet-plain", "preset": "tiny"},
    "pretext": {"name": "simsiam", "preset": "tiny"},
    "dataset": "simpleshape-64",
    "train": {"steps": "10", "batch_size": "4"},
}
PROBE = {"task": "probe", "dataset": "simpleshape-64"}


def planned(workspace, *without, **changes):
    document = {key: value for key, value in GRID.items() if key not in without}
    return Plan(workspace, Ablation.parse(document | changes, {}, {}))


def test_each_stage_and_each_longer_budget_waits_for_the_run_that_it_continues(workspace):
    train = {"steps": ["40", "10", "20"], "schedule": "hold", "warmup_steps": "2"}
    plan = planned(workspace, train=train, then={"dataset": "composite-64", "train.epochs": "10"})
    jobs = jobs_left(plan, (), afresh=())
    steps = {id: settings.train.steps for id, settings in plan.settings.items()}
    waits = sorted((steps[job.run.id], [steps[id] for id in job.needs]) for job in jobs)
    assert waits == [(5, [10]), (5, [20]), (5, [40]), (10, []), (20, [10]), (40, [20])]
    submitted = set()
    for array in arrays_of(plan, split_by_resources(plan, jobs, ()), Cluster(), Site()):
        assert all(submitted.issuperset(job.needs) for job in array.jobs)
        submitted.update(*(job.keys for job in array.jobs))


def test_init_is_an_axis_and_a_model_needs_no_runs_beside_it(workspace):
    encoder = open_model(EXPORTED).card.encoder.name
    plan = planned(workspace, encoder={"name": encoder, "preset": "tiny"}, init=[None, EXPORTED])
    assert [run.name.partition(" ")[2] for run in plan.runs.values()] == ["", "init=exported"]
    plan = planned(
        workspace, "encoder", model=EXPORTED, seed=["0", "1"], evaluate=[PROBE | {"snapshots": "true"}]
    )
    assert [(run.name, len(run.evaluations)) for run in plan.runs.values()] == [
        (f"{encoder}/given/exported/{seed}", 1) for seed in (0, 1)
    ]


def test_a_model_is_looked_for_beside_the_file(workspace, tmp_path):
    (tmp_path / "published").symlink_to(EXPORTED)
    (file := tmp_path / "table.yaml").write_text("model: published")
    (settings,) = Plan(workspace, Ablation.read(str(file), {}, {})).settings.values()
    assert settings.init.name == str(Path(EXPORTED).resolve())


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"then": {"seed": "1"}}, "Remove then.seed"),
        ({"then": "modelnet40"}, "settings of a next stage"),
        ({"then": {"encoder": "dgcnn"}}, "not a dgcnn"),
        ({"then": {"datset": "x"}}, "datset"),
        ({"model": "nowhere"}, "nowhere"),
        ({"evaluate": [PROBE | {"snapshots": "true"}]}, "Set train.snapshots=N"),
    ],
)
def test_what_cannot_work_is_refused_when_it_is_planned(workspace, changes, cause):
    with pytest.raises(BadInput, match=cause):
        planned(workspace, **changes)


def test_the_seeds_of_a_chain_form_one_arm_and_a_second_launch_finds_it_done(studies, workspace):
    words = "pretext=simsiam", "pretext.preset=tiny", "seed=[0,1]", "then.dataset=target"
    studies.launch(*words)
    arms = {arm.dataset: len(arm.runs) for arm in read_study(workspace, "study").arms}
    assert arms == {"source": 2, "source with simsiam, then target": 2}
    assert studies.launch(*words)["jobs"] == 0


def test_a_stage_that_starts_afresh_takes_the_later_ones_with_it(studies, workspace, cli):
    words = "pretext=simsiam", "pretext.preset=tiny", "then.dataset=target", "then.then.dataset=source"
    runs = {run["id"]: Folder(Path(run["path"])) for run in studies.launch(*words)["runs"]}
    (third,) = (x for x in runs.values() if len(ancestry(workspace, x.record())) == 3)
    chain = [runs[run.id] for run in ancestry(workspace, third.record())]
    first = "encoder=net pretext=simsiam pretext.preset=tiny dataset=source points=16 monitor.every=0"
    rerun = "pretrain", *first.split(), "train.steps=2", "train.batch_size=4", "--rerun"
    before = studies.results()
    with third.locked():
        assert "later stage" in cli(*rerun, status=1)
    assert studies.results() == before

    cli(*rerun)
    assert [x.state() for x in chain] == ["planned", "planned", "done"]
    studies.launch(*words)
    assert studies.results().keys() == before.keys()
    studies.launch(*words[:3], "--rerun")
    assert [x.state() for x in chain] == ["planned", "done", "done"]


@pytest.mark.cluster
def test_the_example_of_the_docs_gives_one_table_and_curves(site, real_data, tmp_path):
    example = ROOT / "ssl3d" / "configs" / "ablations" / "stages.yaml"
    assert example.read_text() in (ROOT / "docs" / "stages.md").read_text()
    site.start()
    sizes = {"name": "transformer", "preset": "tiny", "embedding_width": 128, "pooling": "mean"}
    encoder = ENCODERS.resolve(sizes)
    save_model(tmp_path / "model", ModelCard(encoder, 64), {"encoder": encoder.build()})
    checkpoint = export_point_mae(open_model(tmp_path / "model"), tmp_path)
    import_checkpoint(checkpoint, {"encoder": sizes, "points": 64}, site.home / "point-mae")
    site.ssl3d("data", "pack", real_data / "modelnet40", "--name", "modelnet40", "--up", "z", "--points", 256)

    shrunk = "encoder.preset=tiny pretext.preset=tiny points=64 dataset=simpleshape-64 evaluate.limit=200 "
    shrunk += "train.steps=8 then.train.steps=4 train.batch_size=4 train.warmup_steps=1 train.snapshots=2"
    runs = site.ssl3d("grid", "--ablation", "stages", *shrunk.split(), "monitor.every=0", "--wait")["runs"]
    first, second, given = sorted(
        runs, key=lambda run: ["simpleshape-64", "modelnet40", "none"].index(run["dataset"])
    )
    assert open_model(Path(second["path"], "init")).sha256 == open_model(first["path"]).sha256

    score, report = "modelnet40/probe-limit200/svm_accuracy", site.workspace.root / "reports" / "stages"
    with (report / "scores.csv").open(encoding="utf-8-sig") as file:
        table = {
            x["dataset"]: float(x["mean"]) for x in csv.DictReader(file) if x["metric"] == "svm_accuracy"
        }
    rows = {"simpleshape-64": first, "simpleshape-64 with mae, then modelnet40": second, "point-mae": given}
    assert {name: table[name] for name in rows} == pytest.approx(
        {name: run["metrics"][score] for name, run in rows.items()}, abs=1e-4
    )
    page = (report / "report.html").read_text()
    assert "the model point-mae" in page
    assert sorted(map(int, re.findall(r" at (\d+), n=1", page))) == [8, 16, 16, 32]

    client = MlflowClient(f"sqlite:///{site.workspace.root}/mlflow/mlflow.db")
    found = client.search_runs([client.get_experiment_by_name("stages").experiment_id])
    shown = {run.data.tags["ssl3d.id"]: run for run in found}
    assert {id: run.data.metrics[score] for id, run in shown.items()} == {
        x["id"]: x["metrics"][score] for x in runs
    }
    curve = client.get_metric_history(shown[first["id"]].info.run_id, f"{score}_by_samples")
    halfway = first["metrics"][score.replace("/svm", "@4/svm")]
    assert sorted((point.step, point.value) for point in curve) == [
        (16, halfway),
        (32, first["metrics"][score]),
    ]
