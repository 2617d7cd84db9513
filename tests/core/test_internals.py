"""Each private name that ssl3d uses still does what it is used for."""

import ast
import inspect
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

import ssl3d
from ssl3d.core import internals

LIBRARIES = {"torch", "deepspeed", "accelerate", "submitit", "mlflow"}


def private_names(source):
    """Return the private names that `source` imports from the libraries, or reaches through an import."""
    nodes = list(ast.walk(ast.parse(source)))
    imported = {}
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            imported |= {alias.asname or alias.name: prefix + alias.name for alias in node.names}
    ours = {name: path for name, path in imported.items() if path.partition(".")[0] in LIBRARIES}
    chains = [ast.unparse(node) for node in nodes if isinstance(node, ast.Attribute)]
    paths = [*ours.values(), *(chain for chain in chains if chain.partition(".")[0] in ours)]
    return {path for path in paths if re.match(r"[\w.]+\._(?!_version__)", path)}


def test_private_names_are_used_in_one_module_alone():
    assert private_names("from torch._functorch import config") == {"torch._functorch.config"}
    files = Path(ssl3d.__file__).parent.rglob("*.py")
    assert [file for file in files if private_names(file.read_text())] == [Path(internals.__file__)]


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")
def test_onednn_maps_as_torch_does():
    x, weight, bias = torch.randn(5, 8), torch.randn(3, 8), torch.randn(3)
    torch.testing.assert_close(internals.onednn_linear(x, weight, None, "none"), F.linear(x, weight))
    expected = F.linear(x, weight, bias).relu()
    torch.testing.assert_close(internals.onednn_linear(x, weight, bias, "relu"), expected)


def test_accelerate_accepts_other_choices_only_after_a_reset(request):
    from accelerate import Accelerator

    request.addfinalizer(internals.reset_accelerate)
    Accelerator(cpu=True, mixed_precision="no")
    with pytest.raises(ValueError, match="already been initialized"):
        Accelerator(cpu=True, mixed_precision="bf16")
    internals.reset_accelerate()
    assert Accelerator(cpu=True, mixed_precision="bf16").mixed_precision == "bf16"


def test_deepspeed_builds_no_operator(monkeypatch):
    internals.skip_deepspeed_operators()
    from deepspeed.comm.torch import build_shm_op
    from deepspeed.ops.op_builder.cpu import ShareMemCommBuilder

    monkeypatch.setattr(ShareMemCommBuilder, "load", lambda *_, **__: "built")
    assert build_shm_op() is None
    monkeypatch.setattr("deepspeed.ops.__compatible_ops__", {"deepspeed_shm_comm": True})
    assert build_shm_op() == "built"


def test_the_plugin_overrides_the_method_that_needs_transformers():
    from accelerate import DeepSpeedPlugin

    assert "transformers" in inspect.getsource(DeepSpeedPlugin.set_deepspeed_weakref)
    assert "set_deepspeed_weakref()" in inspect.getsource(DeepSpeedPlugin.select)
    assert internals.deepspeed_plugin({"zero_optimization": {"stage": 1}}).zero_stage == 1


def test_the_shown_script_has_submitits_own_command(tmp_path):
    from submitit import SlurmExecutor

    executor = SimpleNamespace(python="python", folder=tmp_path)
    script = internals.submitit_script("python", tmp_path, 3, {"use_srun": False, "array_parallelism": 2})
    assert SlurmExecutor._submitit_command_str.fget(executor) in script and "--array=0-2%2" in script
