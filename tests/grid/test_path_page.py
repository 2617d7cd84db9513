"""docs/paper.md, as a user would type it on the login host of the test cluster."""

import csv
from pathlib import Path

import pytest
from doc_pages import ROOT, blocks

from ssl3d.runs import all_runs

pytestmark = pytest.mark.cluster


def test_the_page_leads_from_a_login_to_a_table(site):
    site.start()
    (site.home / "page.sh").write_text("".join(blocks(ROOT / "docs" / "paper.md", "bash cluster")))
    shown = site.user("bash -euo pipefail page.sh")

    assert "Next: ssl3d status --ablation study" in shown
    jobs = [run.result()["environment"]["slurm_job"] for run in all_runs(site.workspace)]
    assert len(set(jobs)) == 2 and all(jobs)
    with Path(site.home, "paper", "scores.csv").open(encoding="utf-8-sig") as file:
        rows = [row for row in csv.DictReader(file) if row["metric"] == "svm_accuracy" and row["gain"]]
    assert sorted(row["pretext"] for row in rows) == ["mae", "simclr"]
    table = (site.home / "paper" / "tables.tex").read_text()
    assert all(f"{100 * float(row['mean']):.1f}" in table for row in rows)
