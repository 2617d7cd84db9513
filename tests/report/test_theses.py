from dataclasses import replace

import pytest
from made_up import add_evaluation, add_run

from ssl3d.core.notation import flatten
from ssl3d.data import describe
from ssl3d.data.info import DISTRIBUTIONS, GEOMETRY
from ssl3d.grid.plan import plan as planning
from ssl3d.grid.plan.ablation import Ablation
from ssl3d.report import theses, write_report
from ssl3d.report.arms import form_arms
from ssl3d.runs.outcomes import Outcome

METRICS = {
    "probe": ("svm_accuracy_thesis", "knn_accuracy"),
    "finetune": ("accuracy", "accuracy_voting"),
    "fewshot": ("accuracy",),
    "partseg": ("instance_miou", "point_accuracy"),
}
WHOLE = {"train": 9840, "test": 2468}


def page_of(
    workspace, *, name="modelnet40/probe", splits=WHOLE, shapes=41_952, points=1024, changes=(), **result
):
    hashed = flatten({"encoder": theses.ENCODERS["transformer"], "pretext": theses.PRETEXTS["mae"]}) | dict(
        changes
    )
    run = add_run(workspace, encoder="transformer", dataset="shapenet55", shapes=shapes, hashed=hashed)
    scores = {"svm_accuracy_thesis": 0.5} if "probe" in name else {"accuracy": 0.5}
    add_evaluation(run, scores, name, settings={"points": points}, splits=splits, **result)
    return write_report(workspace).read_text()


def test_the_thesis_stands_beside_the_same_experiment(workspace):
    assert "Oyarzun 8.11: 90.0" in page_of(workspace)
    assert "Oyarzun 8.13: 97.1" in page_of(workspace, name="modelnet40/fewshot-5w10s", published_folds=True)


@pytest.mark.parametrize(
    "departure",
    [
        {"splits": {"train": 5935, "test": 2468}},
        {"shapes": 2000},
        {"points": 256},
        {"name": "modelnet40/probe-limit64"},
        {"name": "modelnet40/fewshot-5w10s", "published_folds": False},
        {"changes": {"encoder.depth": 2}},
        {"changes": {"pretext.mask_ratio": 0.8}},
    ],
)
def test_and_beside_no_other(workspace, departure):
    assert "Oyarzun" not in page_of(workspace, **departure)


def test_every_published_score_can_be_reached_from_the_shipped_ablations(workspace, monkeypatch):
    """The whole downloads are imagined, and what is planned on them gets a result."""
    sizes = {
        "shapenet55": {"train": 41_952, "test": 10_518},
        "modelnet40": {"train": 9843, "test": 2468},
        "scanobjectnn-bg": {"train": 2309, "test": 581},
        "scanobjectnn-only": {"train": 2309, "test": 581},
        "scanobjectnn-hardest": {"train": 11_416, "test": 2882},
        "shapenetpart": {"train": 12_137, "val": 1870, "test": 2874},
        "densepoint": {"train": 8336, "test": 2084},
        "scannet": {"train": 9000},
    }

    def whole(workspace, name):
        if name not in DISTRIBUTIONS:
            return describe(workspace, name)
        known = {"name": name, "fingerprint": name, "datasets": [name], "splits": sizes[name], "points": 8192}
        known |= {"fields": GEOMETRY | DISTRIBUTIONS[name], "classes": list("abcdefghij")}
        title = {"scanobjectnn": "ScanObjectNN", "densepoint": "DensePoint"}.get(name.split("-")[0])
        return replace(describe(workspace, "composite-10k"), origin={"distribution": title}, **known)

    monkeypatch.setattr(planning, "describe", whole)
    reached = set()
    for name in ("oyarzun", "ilas"):
        plan = planning.Plan(workspace, Ablation.read(name, {"seed": 0}, {}))
        for arm in form_arms([Outcome(None, plan.records[run], "done", {}) for run in plan.runs]):
            for record in plan.records_of(plan.runs[arm.runs[0].record.id])[1:]:
                dataset = record.settings["dataset"]
                result = {"splits": sizes[dataset], "fingerprint": dataset, "published_folds": True}
                for metric in METRICS.get(record.settings["task"], ()):
                    reached.add(id(theses.published(arm, Outcome(None, record, "done", result), metric)))
    scores = theses._published()
    assert scores and [key for key, score in scores.items() if id(score) not in reached] == []


def test_the_theses_networks_and_methods_are_our_defaults():
    from ssl3d.encoders import ENCODERS
    from ssl3d.pretexts import resolve_pretext

    for name, facts in theses.ENCODERS.items():
        asked = {"name": name, "neighbours": 40} if name == "dgcnn" else name
        assert facts.items() <= ENCODERS.resolve(asked).identity().items(), name
    for name, facts in theses.PRETEXTS.items():
        assert facts.items() <= resolve_pretext({"name": name}).identity().items(), name
