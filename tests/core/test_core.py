from typing import Annotated, ClassVar

import pytest

from ssl3d.core.errors import BadInput, Damaged
from ssl3d.core.files import atomically, read_document, write_document
from ssl3d.core.notation import flatten, nest, read_assignments, read_weighted_sum, read_yaml
from ssl3d.core.settings import Settings, Unhashed, digest
from ssl3d.core.workspace import Workspace, checked_name

CLEAN = "encoder: [a, b]\ntrain:\n  lr: 1e-3\ndataset: 007\n"


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.encode(),
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.replace("\n", "\r\n").encode("utf-16"),
        f"---\n# año\n{CLEAN}\n---\n".encode(),
        CLEAN.replace("\n", "  \n").strip().encode(),
        b'{"encoder": ["a", "b"], "train": {"lr": 1e-3}, "dataset": "007"}',
        b"encoder:\n- a\n- b\ntrain: {<<: {lr: 1e-3}}\ndataset: '007'",
    ],
)
def test_yaml_reads_alike_however_it_was_saved(tmp_path, saved):
    (tmp_path / "a.yaml").write_bytes(saved)
    assert read_yaml(tmp_path / "a.yaml") == {
        "encoder": ["a", "b"],
        "train": {"lr": "1e-3"},
        "dataset": "007",
    }


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        (b"a: 1\na: 2", "line 2.*duplicate key"),
        (b"a:\n\tb: 1", "line 2"),
        (b"a: [1", "not valid YAML"),
        (b"a: \xe9\n", "UTF-8"),
        (b"", "key: value"),
        (b"- a", "key: value"),
        (b"a: 1\n---\nb: 2", "several YAML documents"),
    ],
)
def test_bad_yaml_names_its_fault(tmp_path, saved, message):
    (tmp_path / "a.yaml").write_bytes(saved)
    with pytest.raises(BadInput, match=message):
        read_yaml(tmp_path / "a.yaml")


def test_dotted_keys_nest_and_flatten():
    flat = read_assignments(["encoder.width=8", "encoder=a", "seed=[0, 1]", "train.epochs=null"])
    nested = {"encoder": {"name": "a", "width": "8"}, "seed": ["0", "1"], "train": {"epochs": None}}
    assert (nest(flat), flatten(nested)) == (nested, flat)
    with pytest.raises(BadInput, match="twice"):
        flatten({"train": {"lr": 1}, "train.lr": 2})
    with pytest.raises(BadInput, match="key=value"):
        read_assignments(["steps"])


def test_weighted_sums():
    assert read_weighted_sum("a + b:0.5") == {"a": 1, "b": 0.5}
    for text in ("a+", "a+a", "a:0", "a:x", "a:inf"):
        with pytest.raises(BadInput, match="not a sum"):
            read_weighted_sum(text)


def test_a_setting_added_later_keeps_old_identities():
    class Before(Settings):
        width: int = 1

    class After(Before):
        depth: int = 2
        verbose: Annotated[bool, Unhashed] = False
        as_before: ClassVar = {"depth": 1}

    assert digest(After(depth=1, verbose=True)) == digest(Before()) != digest(After())


def test_a_failed_write_leaves_the_old_file_and_no_scratch(tmp_path):
    path = tmp_path / "a.json"
    write_document(path, {"a": 1}, version=2)
    with pytest.raises(OSError, match="full"), atomically(path) as scratch:
        scratch.write_text("{")
        raise OSError("full")
    assert list(tmp_path.iterdir()) == [path]
    assert read_document(path, version=2, remedy="") == {"a": 1}
    with pytest.raises(BadInput, match="Upgrade"):
        read_document(path, version=1, remedy="")
    path.write_text("[]")
    with pytest.raises(Damaged, match="Mend it"):
        read_document(path, version=2, remedy="Mend it.")


@pytest.mark.parametrize("name", ["", "..", "../a", "/a", "a/b", ".a", "-a", "a b", "a\n", "a" * 81])
def test_names_stay_inside_the_workspace(name):
    with pytest.raises(BadInput, match="cannot name"):
        checked_name("a dataset", name)


def test_the_workspace_is_the_option_else_the_variable_else_the_default(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert Workspace.at().root == tmp_path / "workspace"
    monkeypatch.setenv("SSL3D_WORKSPACE", "b")
    assert (Workspace.at().root, Workspace.at("a").root) == (tmp_path / "b", tmp_path / "a")
