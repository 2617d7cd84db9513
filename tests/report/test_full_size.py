"""The report of a made-up `full`, on a laptop's screen and in TeX."""

import os
import re
import shutil
import subprocess

import pytest
from made_up import add_evaluation, add_full, add_run

from ssl3d.core.workspace import Workspace
from ssl3d.report import write_report
from ssl3d.report.charts import BOTTOM, TOP, Line, Sheet
from ssl3d.report.intervals import Sample

WIDTH, HEIGHT = 1366, 768
_PAPER = r"\documentclass{article}\usepackage{booktabs,graphicx}\begin{document}\input{tables}\end{document}"


@pytest.fixture(scope="module")
def full(tmp_path_factory):
    def evaluate(run, score):
        metrics = dict.fromkeys(["svm_accuracy", "knn_accuracy"], score)
        add_evaluation(run, metrics, baselines={"twin": metrics, "surfels": {"svm_accuracy": 0.85}})

    workspace = Workspace.at(tmp_path_factory.mktemp("full"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", lambda _: None)
        add_full(workspace, evaluate)
    return write_report(workspace, "full")


@pytest.fixture(scope="module")
def odd(tmp_path_factory):
    """Twenty columns, names that are long or not English, and more tables than LaTeX can hold back."""
    workspace = Workspace.at(tmp_path_factory.mktemp("odd"))
    for number in range(20):
        hashed = {"pretext.mask_ratio": number / 20, "pretext.a_rather_long_setting": f"[{number}]"}
        run = add_run(workspace, dataset="piezas_pequeñas_模型_þ_#1%&" + "x" * 50, hashed=hashed)
        add_evaluation(run, {f"accuracy_{x}": 0.5 for x in range(20)})
    return write_report(workspace)


@pytest.mark.browser
def test_on_a_laptop_every_column_shows_under_its_heading(full, odd):
    from browsing import open_page

    too_wide = """() => {
        document.querySelectorAll("details").forEach(x => x.open = true);
        return [...document.querySelectorAll("html, .card, .grid td, .grid th")]
            .filter(x => x.scrollWidth > x.clientWidth + 1).map(x => x.innerText.slice(0, 80)).slice(0, 3);
    }"""
    heading_over = """cell => {
        cell.scrollIntoView({block: "center"});
        scrollBy(0, cell.getBoundingClientRect().top - 120);
        const at = x => document.elementFromPoint(x.getBoundingClientRect().left + 20, 50).innerText;
        return [at(cell.parentElement.firstElementChild).split("\\n")[0], at(cell)];
    }"""
    with open_page(full.as_uri(), WIDTH, HEIGHT) as page:
        cells = page.locator('.grid[data-metric="svm_accuracy"] tbody:nth-child(4) td:last-child')
        assert cells.last.evaluate(heading_over) == ["on shapenet55", "swav"]
        assert cells.last.bounding_box()["y"] < HEIGHT
        assert (
            page.locator('.grid[data-metric="svm_accuracy"] .budget').all_inner_texts() == ["50 × 128"] * 45
        )
        page.get_by_role("link", name="What leads").click()
        assert 0 < page.locator("#leaders").bounding_box()["y"] < HEIGHT / 2
        assert page.evaluate(too_wide) == []
        page.goto(odd.as_uri())
        assert page.evaluate(too_wide) == []
        assert page.locator('.grid[data-metric="accuracy_0"] .mean').count() == 20


@pytest.mark.parametrize("report", ["full", "odd"])
def test_the_tables_compile_and_fit_their_pages(request, report):
    if not shutil.which("pdflatex"):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs Debian's texlive-latex-recommended")
    folder = request.getfixturevalue(report).parent
    (folder / "paper.tex").write_text(_PAPER)
    line = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "-no-shell-escape", "paper"]
    ended = subprocess.run(line, cwd=folder, capture_output=True, text=True, errors="replace")
    assert ended.returncode == 0, ended.stdout[-2000:]
    assert not re.findall("Overfull.*|Float too large.*", ended.stdout)


def test_the_tables_for_a_paper_show_unequal_budgets(full, odd):
    tex = full.with_name("tables.tex").read_text().partition("knn")[0]
    assert r"Budgets differ: 100 $\times$ 128" in tex and tex.count(r"50 $\times$ 128") == 45
    assert "Budgets" not in odd.with_name("tables.tex").read_text()


@pytest.mark.parametrize(
    ("means", "ends"), [((0, 0.5), ("0", "100")), ((0.9, 1), ("50", "100")), ((-0.1, 0.5), ("-50", "100"))]
)
def test_an_axis_goes_only_where_a_score_can(means, ends):
    lines = [Line("mae", {x: Sample(mean, 0.35, 3) for x, mean in enumerate(means)})]
    sheet = Sheet("", "", {"": lines})
    low, *_, high = (float(text) for _, text in sheet.y_ticks())
    assert float(ends[0]) - 10 <= low and high == float(ends[1]) and (low >= 0) == (means[0] >= 0)
    assert all(TOP <= mark.high <= mark.low <= BOTTOM for mark in sheet.marks(lines)[0][1])
