import csv
import re
from pathlib import Path

import pytest
from made_up import ENVIRONMENT, add_ablation, add_evaluation, add_run

from ssl3d.report import write_report
from ssl3d.runs.ablations import LeftOut


def add_arm(workspace, pretext, scores, twins=(None,) * 3, name="modelnet40/probe", **options):
    runs = [add_run(workspace, pretext, seed, **options) for seed in range(len(scores))]
    for run, score, twin in zip(runs, scores, twins, strict=False):
        add_evaluation(run, score, name, picture=True, twin=twin)
    return runs


def read(workspace, ablation=None, metric="svm_accuracy"):
    """The page, and the CSV lines of one metric."""
    path = write_report(workspace, ablation)
    with path.with_name("scores.csv").open(encoding="utf-8-sig") as file:
        return path.read_text(), [row for row in csv.DictReader(file) if metric in (None, row["metric"])]


def test_mean_deviation_and_paired_gain(workspace, cli):
    runs = [
        *add_arm(workspace, "none", [0.8, 0.9, 0.7]),
        *add_arm(workspace, "mae", [0.552, 0.65, 0.748], twins=[0.5, 0.6, 0.7]),
        *add_arm(workspace, "byol", [0.75, 0.6, 0.75], twins=[0.5, 0.6, 0.7]),
        *add_arm(workspace, "simsiam", [0.99], twins=[0.5]),
    ]
    add_ablation(workspace, "study", runs)
    path = Path(cli("report", "--ablation", "study")["path"])
    page, rows = read(workspace, "study")
    none, mae, byol, simsiam = rows
    assert [float(none[key]) for key in ("mean", "deviation", "seeds")] == pytest.approx([0.8, 0.1, 3])
    assert [float(row["gain"]) for row in (mae, byol, simsiam)] == pytest.approx([0.05, 0.1, 0.49])
    assert [row["within_noise"] for row in rows] == ["", "False", "True", "True"]
    assert simsiam["deviation"] == ""
    assert ">+5.0<" in page and ">≈ +10.0<" in page and "One seed cannot tell" in page
    assert r"$65.0^{?\downarrow} \pm 9.8$" in path.with_name("tables.tex").read_text()
    assert "not complete" not in page and "mixes code" not in page


@pytest.mark.parametrize(
    "key",
    ["train.lr", "encoder.width", "encoder.pooling", "pretext.mask", "pretext.revision", "data.fingerprint"],
)
def test_runs_that_differ_in_anything_hashed_share_no_cell(workspace, key):
    add_evaluation(add_run(workspace, seed=0, hashed={key: 1}), 0.25)
    add_evaluation(add_run(workspace, seed=1, hashed={key: 2}), 0.75)
    page, rows = read(workspace)
    assert sorted((row["mean"], row["seeds"]) for row in rows) == [("0.25", "1"), ("0.75", "1")]
    table = re.search(r'data-metric="svm_accuracy".*?</table>', page, re.DOTALL)[0]
    setting = key.partition(".")[2]
    assert all(text in table for text in (">25.0<", ">75.0<", f"{setting}=1", f"{setting}=2"))


def test_seeds_share_a_cell_whatever_is_not_hashed(workspace):
    add_evaluation(add_run(workspace, seed=0), 0.25)
    add_evaluation(add_run(workspace, seed=1, unhashed={"train.graph": False}), 0.75)
    assert [(row["mean"], row["seeds"]) for row in read(workspace)[1]] == [("0.5", "2")]


def test_scores_on_two_packings_of_a_dataset_stay_apart(workspace):
    for seed, fingerprint in enumerate(["old", "new"]):
        add_evaluation(add_run(workspace, seed=seed), 0.5, fingerprint=fingerprint)
    titles = {row["evaluation"] for row in read(workspace)[1]}
    assert titles == {"modelnet40/probe (data old)", "modelnet40/probe (data new)"}


def test_each_run_is_paired_with_the_control_that_pools_alike(workspace):
    for pretext, pooling, control in (("mae", "mean", 0.5), ("byol", "class", 0.25)):
        options = {"encoder": "transformer", "hashed": {"encoder.pooling": pooling}, "name": "x/finetune"}
        add_arm(workspace, "none", [control], **options)
        add_arm(workspace, pretext, [0.75], **options)
    gains = {row["pretext"]: row["gain"] for row in read(workspace)[1]}
    assert gains == {"mae": "0.25", "byol": "0.5", "none": ""}


def test_a_half_finished_grid_names_what_is_missing_or_doubtful(workspace):
    runs = [add_run(workspace, seed=seed, done=seed != 1) for seed in range(5)]
    add_evaluation(runs[0], 0.5)
    runs[1].write("failure", {"cause": "Out of memory."})
    add_evaluation(runs[2], None).write("failure", {"cause": "No labels."})
    damaged = [add_evaluation(runs[3], 0.5).file("result"), runs[4].file("record")]
    newer = ENVIRONMENT | {"code": "0.2.0+bbbb"}
    runs += add_arm(workspace, "byol", [0.125], collapsed=True, environment=newer)
    add_ablation(workspace, "study", runs, waiting=[LeftOut(name="on shapenet55", reason="Pack it first.")])
    for path in damaged:
        path.write_text("{")

    page, rows = read(workspace, "study")
    assert [(row["seeds"], row["collapsed"]) for row in rows] == [("1", "0"), ("1", "1")]
    expected = ["Out of memory.", "No labels.", "Pack it first.", "n=1 of 3", "1 collapsed", "0.2.0+bbbb"]
    assert [text for text in [*expected, "mixes code", *map(str, damaged)] if text not in page] == []


def test_an_ablation_shows_only_its_own_runs_and_evaluations(workspace):
    control, mae = add_arm(workspace, "none", [0.5]), add_arm(workspace, "mae", [0.75])
    add_ablation(workspace, "study", [*control, *mae])
    add_arm(workspace, "byol", [0.9])
    add_evaluation(control[0], 0.5, "elsewhere/probe")
    page, rows = read(workspace, "study")
    assert len(rows) == 2 and "byol" not in page and "elsewhere" not in page


def test_a_grid_that_has_not_begun_has_a_report(workspace):
    add_ablation(workspace, "study", [add_run(workspace, steps=0, done=False)])
    page, rows = read(workspace, "study")
    assert rows == [] and "1 planned" in page


def test_nothing_to_report_is_bad_input(workspace, cli):
    assert "no runs" in cli("report", status=2)
    add_ablation(workspace, "study", [add_run(workspace)])
    assert "Did you mean 'study'" in cli("report", "--ablation", "stduy", status=2)
    assert "Unknown" in cli("report", "--ablation", "other", status=2)
    assert not (workspace.root / "reports").exists()


def test_figures_and_hours(workspace, tmp_path, cli):
    for size, score in ((1, 0.5), (10, 0.75)):
        for run in add_arm(workspace, "mae", [score], dataset=f"simpleshape-{size}k", shapes=1000 * size):
            add_evaluation(run, {"accuracy": 0.125}, "modelnet40/finetune-10pct", settings={"labels": 0.1})
            add_evaluation(run, {"accuracy": 0.625}, "modelnet40/finetune", settings={"labels": 1.0})
    assert cli("report", "--out", tmp_path / "out")["path"] == str(tmp_path / "out" / "report.html")
    page = (tmp_path / "out" / "report.html").read_text()
    points = [
        "mae: 50 at 1,000,",
        "mae: 75 at 10,000,",
        "mae: 12.5 at 10,",
        "mae: 62.5 at 100,",
        "mae: 75 at 3,",
    ]
    assert [text for text in [*points, ">1.0 h<", ">3.0 h<"] if text not in page] == []


@pytest.fixture
def hostile(workspace):
    """A report in which users' text tries to be markup, a formula and a command."""
    scores = {"instance_miou": 0.875, "miou_<script>": 0.5, "miou_=1+1": 0.25, "=1+1": 0.125}
    run = add_run(workspace, dataset=r"@a_b&c%\input{x}<script>")
    add_evaluation(run, scores, "parts/partseg", picture=True)
    add_run(workspace, seed=1, done=False).write("failure", {"cause": "<img src=x onerror=alert(1)>"})
    return write_report(workspace)


def test_users_text_stays_text(workspace, hostile):
    page, rows = read(workspace, metric=None)
    assert "<script" not in page and "<img src=x" not in page
    assert "'=1+1" in [row["metric"] for row in rows]
    assert not any(value.startswith(("=", "@")) for row in rows for value in row.values())
    assert (
        r"@a\_b\&c\%\textbackslash{}input\{x\}\textless{}script"
        in hostile.with_name("tables.tex").read_text()
    )


@pytest.mark.browser
def test_the_page_stands_alone_in_a_browser(hostile, tmp_path):
    from browsing import open_page

    with open_page(hostile.rename(tmp_path / "alone.html").as_uri()) as page:
        assert page.locator('[data-metric="instance_miou"] .best .mean').inner_text() == "87.5"
        page.get_by_text("Details of").click()
        text = page.inner_text("body")
        assert all(name in text for name in ("miou_<script>", "miou_=1+1", "<img src=x"))
        assert page.evaluate("[document.scripts.length, [...document.images].map(x => x.naturalWidth)]") == [
            0,
            [1],
        ]


def test_a_control_that_was_not_asked_for_is_no_unfinished_work(workspace):
    add_ablation(workspace, "study", add_arm(workspace, "mae", [0.9], name="modelnet40/finetune"))
    page, _ = read(workspace, "study")
    assert "not asked for" in page and "not complete" not in page
