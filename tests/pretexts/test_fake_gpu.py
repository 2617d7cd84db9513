"""The forward pass on a fake CUDA device, which has a GPU's branches and autocast rules but no values."""

import pytest
import torch
from tiny import TRAINED, boxes, pretext_over
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ssl3d.encoders import ENCODERS

pytestmark = pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="needs a CUDA build of torch")

FAMILIES = [name for name in ENCODERS if not name.startswith("transformer-")]
CASES = [
    *(("transformer", pretext, {}) for pretext in TRAINED),
    *((encoder, "jepa", {"masking": "block"}) for encoder in FAMILIES),
    ("transformer", "byol", {"mask": "token"}),
    ("dgcnn", "simsiam", {"mask": "dropout", "crop": 0.8, "region_weight": 1, "regions": 4}),
    ("pointnet2", "colorize", {}),
]


class Capturable(TorchDispatchMode):
    """Refuses what a CUDA graph cannot record, or a GPU's kernel would reject."""

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        result = operator(*arguments, **(keywords or {}))
        tensors = [x for x in tree_leaves((arguments, keywords, result)) if torch.is_tensor(x)]
        assert not any(x.is_cpu for x in tensors), f"{operator} touches the host"
        if operator.overloadpacket.__name__ in ("mm", "bmm", "addmm", "lerp_"):
            assert len({x.dtype for x in tensors}) == 1, f"{operator} mixes types"
        return result


def on_gpu(tensor):
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="cuda:0", requires_grad=tensor.requires_grad)


@pytest.mark.parametrize(("encoder", "pretext", "values"), CASES)
def test_the_forward_pass_stays_on_the_device(encoder, pretext, values, monkeypatch):
    monkeypatch.setattr(torch.cuda.amp.common, "amp_definitely_not_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda: True)
    objective, batch = pretext_over(encoder, pretext, **values), boxes(4)
    with FakeTensorMode():
        weights = {name: on_gpu(x) for name, x in [*objective.named_parameters(), *objective.named_buffers()]}
        batch = {name: on_gpu(x) for name, x in batch.items()}
        with Capturable():
            views = objective.prepare(batch)
            with torch.autocast("cuda", torch.bfloat16):
                scalars = torch.func.functional_call(objective, weights, (views,))
    assert all(x.dtype == torch.float32 for x in tree_leaves(views))
    assert scalars["loss"].is_cuda and scalars["loss"].dtype == torch.float32
