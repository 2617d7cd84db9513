"""Giving one module another `forward` for a while, which leaves its name, class and weights as they are."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from torch import nn


@contextmanager
def forward_replaced(module: nn.Module, forward: Callable) -> Iterator[None]:
    own = vars(module)  # Plain assignment would adopt a `forward` that is itself a module.
    before, own["forward"] = own.get("forward"), forward
    try:
        yield
    finally:
        del own["forward"]
        if before is not None:
            own["forward"] = before
