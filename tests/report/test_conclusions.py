"""What the report concludes from made-up scores by shape."""

import csv
import re

import numpy as np
import pytest
from made_up import add_ablation, add_evaluation, add_hits, add_run

from ssl3d.report import write_report
from ssl3d.runs.ablations import read_listing, write_listing
from ssl3d.runs.shape_scores import FILE


def right(count, of=1000):
    """The first `count` shapes are right."""
    return np.arange(of) < count


def read(workspace, file="scores.csv"):
    """The headline's text, the page, and the lines of a CSV file."""
    path = write_report(workspace)
    page = path.read_text()
    headline = " ".join(re.sub("<.*?>", " ", re.search('id="leaders">(.*?)</table>', page, re.S)[1]).split())
    with path.with_name(file).open(encoding="utf-8-sig") as lines:
        return headline, page, list(csv.DictReader(lines))


def column(rows, name, by="pretext"):
    return {row[by]: row[name] for row in rows}


def test_one_seed_ranks_models_against_their_twins_and_the_floor(workspace):
    for pretext, model, twin in (("byol", 900, 700), ("mae", 802, 800), ("simclr", 600, 500)):
        add_hits(add_run(workspace, pretext), right(model), twin=right(twin), surfels=right(800))
    add_hits(add_run(workspace, "none"), right(100), surfels=right(800))
    headline, page, rows = read(workspace)
    pretrained = [row for row in rows if row["pretext"] != "none"]
    gains = {pretext: float(gain) for pretext, gain in column(pretrained, "gain").items()}
    assert gains == pytest.approx({"byol": 0.2, "mae": 0.002, "simclr": 0.1})
    assert column(pretrained, "within_noise") == {"byol": "False", "mae": "True", "simclr": "False"}
    assert column(pretrained, "clears_floor") == {"byol": "True", "mae": "False", "simclr": "False"}
    assert column(rows, "mean", by="encoder")["surfels"] == "0.8"
    assert "1 of 3 clear the floor 80.0, by surfels Yes, over all others One seed ranks models" in headline
    assert page.count("below the floor") == page.count("≈ the floor") == 1


@pytest.mark.parametrize(
    ("control", "floor"), [(100, "86.0, by surfels"), (880, "88.0, by pointnet, untrained")]
)
def test_a_huge_gain_over_a_twin_at_chance_is_not_worth_it(workspace, control, floor):
    add_hits(add_run(workspace), right(800), twin=right(100), surfels=right(860))
    add_hits(add_run(workspace, "none"), right(control), surfels=right(860))
    assert f"None clears the floor {floor}" in read(workspace)[0]


def test_a_study_without_any_effect_rarely_shows_one(workspace, monkeypatch):
    from ssl3d.report.study import read_study
    from ssl3d.report.tables import tables_of
    from ssl3d.runs.shape_scores import ShapeFile, ShapeScores, means

    for seed in range(3):
        for encoder, pretext in np.ndindex(3, 3):
            run = add_run(workspace, f"pretext{pretext}", seed, encoder=f"encoder{encoder}")
            for name in ("a/probe", "b/probe"):
                add_hits(run, right(1), name)
    study, random, files = read_study(workspace, None), np.random.default_rng(0), {}
    monkeypatch.setattr(ShapeFile, "read", lambda path: files[path.parent])

    def shows_anything(advantage):
        difficulty = random.normal(size=300)
        for outcome in study.evaluated:
            is_better = outcome.folder.path.parents[1].name in better
            skills = {"model": 1 + advantage * is_better, "twin": 1}
            hits = {
                who: x + random.normal(0, 0.05) > difficulty + random.normal(0, 0.5, 300)
                for who, x in skills.items()
            }
            scores = {who: {"svm_accuracy": ShapeScores.of(x)} for who, x in hits.items()}
            files[outcome.folder.path] = ShapeFile(scores)
            outcome.scores.update(means(scores["model"]))
            outcome.result["baselines"] = {"twin": means(scores["twin"])}
        tables = [table for section in tables_of(study) for table in section]
        found = [
            x
            for t in tables
            for x in [*(c.gain for c in t.scored), *t.leads.values(), *(e[2] for e in t.effects)]
        ]
        return not all(interval.is_noise for interval in found)

    better = {run.record.id for run in study.runs if "pretext0" in run.record.name}
    assert np.mean([shows_anything(0) for _ in range(100)]) <= 0.07
    assert all(shows_anything(0.4) for _ in range(5))


def test_effects_average_over_the_other_axes(workspace):
    for encoder, base in (("pointnet", 500), ("dgcnn", 700)):
        for pretext, more in (("mae", 0), ("byol", 2)):
            add_hits(add_run(workspace, pretext, encoder=encoder), right(base + more))
    _, page, rows = read(workspace, "effects.csv")
    found = {level: float(effect) for level, effect in column(rows, "effect", "level").items()}
    assert found == pytest.approx({"pointnet": -0.1, "dgcnn": 0.1, "mae": -0.001, "byol": 0.001})
    assert [row["within_noise"] for row in rows] == ["False", "False", "True", "True"]
    assert 'class="effects"' in page
    assert "interval. One seed ranks models" in write_report(workspace).with_name("tables.tex").read_text()


def test_longer_training_does_not_pass_for_an_effect(workspace):
    add_hits(add_run(workspace, "mae"), right(500))
    add_hits(add_run(workspace, "mae", encoder="dgcnn"), right(600))
    add_hits(add_run(workspace, "byol", hashed={"train.steps": 900}), right(900))
    _, page, rows = read(workspace, "effects.csv")
    found = {level: float(effect) for level, effect in column(rows, "effect", "level").items()}
    assert found == pytest.approx({"pointnet": -0.05, "dgcnn": 0.05})
    assert "only among the cells of 100 × 128" in page


def add_sweep(workspace, validated=True):
    """The rate 0.1 is the best on validation shapes, and 0.3 on test shapes."""
    for rate, validation, test in ((0.1, 0.8, 0.7), (0.2, 0.5, 0.6), (0.3, 0.6, 0.9)):
        run = add_run(workspace, hashed={"train.lr": rate})
        add_evaluation(run, test)
        if validated or rate == 0.1:
            add_evaluation(run, validation, "modelnet40/probe-validation")


def bold(workspace):
    tex = write_report(workspace).with_name("tables.tex").read_text()
    return re.findall(r"\\mathbf{(.*?)}", tex.partition("knn")[0])


@pytest.mark.parametrize(("rival", "leader"), [(0.65, "70.0"), (0.75, "75.0")])
def test_a_sweeps_cell_is_the_one_chosen_on_validation(workspace, rival, leader):
    add_sweep(workspace)
    add_evaluation(add_run(workspace, "byol"), rival)
    headline, page, rows = read(workspace)
    grid = re.search(r'data-metric="svm_accuracy".*?</table>', page, re.S)[0]
    assert ">70.0<" in grid and "chosen: train.lr=0.1" in grid and ">90.0<" not in grid
    assert leader in headline and "90.0" not in headline and bold(workspace) == [leader]
    swept = [
        row for row in rows if (row["evaluation"], row["metric"]) == ("modelnet40/probe", "svm_accuracy")
    ]
    assert {row["mean"]: row["chosen"] for row in swept if row["chosen"]} == {
        "0.7": "True",
        "0.6": "False",
        "0.9": "False",
    }


def test_without_validation_scores_no_setting_leads(workspace):
    add_sweep(workspace, validated=False)
    add_evaluation(add_run(workspace, "none"), 0.1)
    headline, page, _ = read(workspace)
    assert "until validation" in headline and "split=validation" in page and bold(workspace) == []
    assert ">90.0<" in page


def test_a_tasks_own_settings_are_chosen_on_validation_too(workspace):
    for pretext, scores in (("mae", [(0.8, 0.7), (0.6, 0.9)]), ("none", [(0.1, 0.6), (0.2, 0.5)])):
        run = add_run(workspace, pretext)
        for rate, (validation, test) in zip(("1e-05", "1e-06"), scores, strict=True):
            for split, score in (("-validation", validation), ("", test)):
                name = f"my-parts/finetune{split}-lr{rate}"
                add_evaluation(run, {"accuracy": score}, name, settings={"train": {"lr": rate}})
    tuned = [
        row for row in read(workspace)[2] if row["evaluation"] == "my-parts/finetune, tuned on validation"
    ]
    assert {row["mean"]: row["variant"] for row in tuned} == {"0.7": "lr1e-05", "0.5": "lr1e-06"}
    assert float(column(tuned, "gain")["mae"]) == pytest.approx(0.2)


@pytest.mark.parametrize(("unseen", "leader"), [(100, "simpleshape-10k"), (99, "shapenet55")])
def test_runs_are_ranked_on_the_shapes_that_none_has_seen(workspace, unseen, leader):
    seen = ~right(unseen)
    add_hits(add_run(workspace, dataset="shapenet55"), seen | right(50), "parts/finetune", seen=seen)
    add_hits(add_run(workspace), right(80), "parts/finetune")
    headline, page, rows = read(workspace)
    assert column(rows, "dataset", by="leader")["True"] == leader
    assert column(rows, "whole_split_mean", "dataset")["simpleshape-10k"] == "0.08"
    if unseen == 100:
        assert column(rows, "mean", "dataset") == {"shapenet55": "0.5", "simpleshape-10k": "0.8"}
        assert "100 unseen shapes" in headline and "whole split 95.0" in page and "saw 900" not in page
    else:
        assert "saw 901 of these shapes" in headline and "99 of the 1,000" in page


def test_no_file_passes_over_what_is_not_known(workspace):
    add_hits(add_run(workspace, "byol"), right(800), twin=right(100))
    unchecked = add_hits(add_run(workspace, dataset="shapenet55"), right(900), twin=right(100))
    unchecked.write("result", {key: x for key, x in unchecked.result().items() if key != "seen_shapes"})
    headline, _, rows = read(workspace)
    assert "not checked for leaks" in headline and column(rows, "seen_shapes") == {"byol": "0", "mae": ""}
    assert "Not known without surfels" in headline and column(rows, "clears_floor") == {"byol": "", "mae": ""}
    tex = write_report(workspace).with_name("tables.tex").read_text()
    assert r"\mathbf{90.0}^{?}" in tex and "surfels has not been scored" in tex and r"{+70.0} \pm 3." in tex


def test_a_damaged_file_of_shapes_hides_no_score(workspace):
    (add_hits(add_run(workspace), right(800), twin=right(700)).path / FILE).write_text("{")
    _, page, (row,) = read(workspace)
    assert (row["mean"], row["gain_margin"]) == ("0.8", "") and "is damaged" in page


def test_a_run_of_earlier_code_is_shown_and_never_ranked(workspace):
    earlier, present = (add_run(workspace, hashed={"encoder.code_hash": code}) for code in "ab")
    for run, test, validation in ((earlier, 0.9, 0.9), (present, 0.6, 0.5)):
        add_evaluation(run, test, twin=test - 0.1)
        add_evaluation(run, validation, "modelnet40/probe-validation")
    add_ablation(workspace, "study", [earlier, present])
    listing = read_listing(workspace, "study")
    listing.runs[0].outdated = True
    write_listing(workspace, listing)
    with write_report(workspace, "study").with_name("scores.csv").open(encoding="utf-8-sig") as lines:
        rows = [row for row in csv.DictReader(lines) if row["metric"] == "svm_accuracy"][:2]
    shown = {(row["mean"], row["leader"], row["floor"], "outdated" in row["variant"]) for row in rows}
    assert shown == {("0.9", "False", "0.5", True), ("0.6", "True", "0.5", False)}
