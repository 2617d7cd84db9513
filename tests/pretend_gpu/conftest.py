import pytest
import torch

from ssl3d.layers import recompute_activations


@pytest.fixture(autouse=True)
def cuda_build():
    if not torch.backends.cuda.is_built():
        pytest.skip("needs a CUDA build of torch: `make test-cuda`")
    yield
    recompute_activations(False)
