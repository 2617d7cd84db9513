import pytest
from made_up import add_evaluation, add_run

from ssl3d.core.notation import flatten
from ssl3d.report import theses, write_report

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


def test_the_theses_networks_and_methods_are_our_defaults():
    from ssl3d.encoders import ENCODERS
    from ssl3d.pretexts import resolve_pretext

    for name, facts in theses.ENCODERS.items():
        asked = {"name": name, "neighbours": 40} if name == "dgcnn" else name
        assert facts.items() <= ENCODERS.resolve(asked).identity().items(), name
    for name, facts in theses.PRETEXTS.items():
        assert facts.items() <= resolve_pretext({"name": name}).identity().items(), name
