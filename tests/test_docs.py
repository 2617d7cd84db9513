"""The docs' `bash` blocks run as they stand, page by page, in an empty folder. `sh` blocks need more.

tests/grid/test_path_page.py runs the blocks that are marked `bash cluster`.
"""

import csv
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
from doc_pages import PAGES, ROOT, blocks
from pydantic import Field

from ssl3d.cli.main import main
from ssl3d.evaluation import TASKS, Task


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "bash")], ids=lambda page: page.stem)
def test_the_commands_run(page, tmp_path):
    for source in blocks(page, "python"):
        if named := re.match(r"# (\w+\.py)\n", source):
            (tmp_path / named[1]).write_text(source)
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    script = ["bash", "-euo", "pipefail", "-c", "".join(blocks(page, "bash"))]
    ended = subprocess.run(script, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=900)
    assert ended.returncode == 0, ended.stderr
    assert "Traceback" not in ended.stderr
    if page.stem == "classifier":
        with (tmp_path / "labels.csv").open(encoding="utf-8-sig") as file:
            hits = [Path(row["name"]).parent.name == row["label"] for row in csv.DictReader(file)]
        assert len(hits) == 45 and sum(hits) >= 36


def links(page):
    """The file and the heading of each link within the docs."""
    found = re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text())
    return [((page.parent / file).resolve() if file else page, anchor) for file, anchor in found]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_the_links_lead_somewhere(page):
    assert [
        (file, at) for file, at in links(page) if not file.exists() or (at and at not in anchors(file))
    ] == []


def test_the_readme_lists_every_page():
    assert set(PAGES[1:]) <= {file for file, _ in links(PAGES[0])}


def test_the_reference_is_up_to_date_and_explains_every_setting():
    tool = runpy.run_path(ROOT / "tools" / "write_reference.py")
    page = tool["page"]()
    assert re.findall(r"^\| `(\S+)` \|[^|]*\| (?:One of [^.]*\.)? ?\|$", page, re.M) == [], (
        "Give these a docstring."
    )
    assert page == tool["PAGE"].read_text(), "Run: python tools/write_reference.py"


class Counting(Task):
    bins: int = 7
    """The number of
    bins."""
    smooth: bool = Field(False, description="Blur them.")


def test_help_shows_a_commands_own_settings_and_those_of_plugins(capsys, monkeypatch):
    monkeypatch.setitem(TASKS.entries(), "counting", (Counting, {"bins": 9}))
    with pytest.raises(SystemExit):
        main(["evaluate", "--help"])
    shown = " ".join(capsys.readouterr().out.split())
    assert "Task counting: bins The number of bins. [default: 7; 9 for counting] smooth Blur them." in shown
    assert "votes" in shown and "pretext.mask" not in shown and "Planning sets" not in shown
