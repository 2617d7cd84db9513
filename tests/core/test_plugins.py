"""What of a plugin's files enters its identity, and what a job gets of them."""

import subprocess
import sys

import pytest
from plugin_files import HELPER, NET, PluginFiles

from ssl3d.core.plugins import freeze_plugins
from ssl3d.encoders import ENCODERS


@pytest.fixture
def files(tmp_path, monkeypatch):
    files = PluginFiles(tmp_path / "site of mine", monkeypatch)
    yield files
    files.unload()


def identity():
    return ENCODERS.resolve("net").identity()


@pytest.mark.parametrize(
    ("edit", "is_noticed"),
    [
        ({"users_net": NET.replace("max_over(features)", "features.mean(1)")}, True),
        ({"users_helper": HELPER.format(1)}, True),
        ({"users_net": NET.replace("A user's encoder.", "Año.") + "# A comment.\n"}, False),
        ({"users_net": NET.replace("(Encoder):\n", '(Encoder):\n    """New."""\n\n')}, False),
        ({"users_net": "\ufeff" + NET.replace('"net"', "'net'").replace("\n", "\r\n")}, False),
        ({"users_helper": HELPER.format("(\n0)") + "# So.\n"}, False),
        ({"users_task": "OTHER = 1"}, False),
    ],
)
def test_only_an_edit_to_its_code_changes_a_plugin(files, edit, is_noticed):
    before = identity()
    files.edit(**edit)
    assert (identity() != before) == is_noticed


@pytest.mark.parametrize(
    "line",
    [
        "from .deep.bending import bend",
        "from .deep import bending",
        "import users_lab.deep.bending",
        "import importlib; importlib.import_module('users_lab.deep.bending')",
    ],
)
def test_a_packages_helpers_count_and_its_other_plugins_do_not(files, monkeypatch, line):
    monkeypatch.setenv("SSL3D_PLUGINS", "users_lab")
    net = NET.replace("from users_helper import bend", line)
    texts = {
        "__init__": "from . import net, other",
        "net": net,
        "other": "",
        "deep/bending": HELPER.format(0),
    }
    files.edit(**{f"users_lab/{name}": text for name, text in texts.items()})
    before = identity()
    files.edit(**{"users_lab/other": "OTHER = 1"})
    assert identity() == before
    files.edit(**{"users_lab/deep/bending": HELPER.format(1)})
    assert identity() != before


def test_a_library_is_no_helper_and_a_built_in_has_no_hash(files, monkeypatch):
    monkeypatch.syspath_prepend(files.folder / "site-packages")
    files.edit(**{"users_net": f"import users_library\n{NET}", "site-packages/users_library": "VERSION = 1"})
    before = identity()
    files.edit(**{"site-packages/users_library": "VERSION = 2"})
    assert identity() == before and "code_hash" not in ENCODERS.resolve("dgcnn").identity()


def test_frozen_plugins_are_the_old_text_at_the_old_place(files, monkeypatch, tmp_path):
    monkeypatch.setenv("SSL3D_PLUGINS", "users_lab.main")
    main = """
import inspect, pathlib
def show():
    from . import helper
    beside = pathlib.Path(__file__).with_suffix(".txt")
    print(helper.WORD, inspect.getsource(helper).strip(), beside.read_text())
"""
    files.edit(**{"users_lab/__init__": "", "users_lab/main": main, "users_lab/helper": "WORD = 'old'"})
    (files.folder / "users_lab/main.txt").write_text("beside")
    freeze_plugins(tmp_path / "frozen.json")
    files.edit(**{"users_lab/main": "broken(", "users_lab/helper": "WORD = 'new'"})
    job = (
        "import pathlib, sys; from ssl3d.core.plugins import *;"
        "use_frozen_plugins(pathlib.Path(sys.argv[1])); import_plugins();"
        "sys.modules['users_lab.main'].show()"
    )
    said = subprocess.check_output([sys.executable, "-c", job, tmp_path / "frozen.json"], text=True)
    assert said == "old WORD = 'old' beside\n"
