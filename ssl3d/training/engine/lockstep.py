"""ZeRO adds up the ranks' gradients in the order in which they arrive, and never looks whose they are.

So a network whose use of its parameters depends on the data would silently learn nonsense. It is refused.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor

from ssl3d.core.errors import WorkFailed
from ssl3d.training.ranks import World


@contextmanager
def in_lockstep(loss: Tensor, parameters: Sequence[Tensor], world: World) -> Iterator[None]:
    """Wrap a backward pass, which must reach the same `parameters` on every rank, and in the same order."""
    numbers = {parameter: number for number, parameter in enumerate(parameters)}
    # Told beforehand, since buckets of unequal sizes would hang or crash.
    _require_equal(sorted(numbers[leaf] for leaf in _leaves_of(loss) if leaf in numbers), world)
    order: list[int] = []
    with ExitStack() as hooks:
        for parameter in parameters:
            hooks.enter_context(
                parameter.register_post_accumulate_grad_hook(lambda x: order.append(numbers[x]))
            )
        yield
    _require_equal(order, world)


def _leaves_of(loss: Tensor) -> Iterator[Tensor]:
    seen: set[Any] = {None, loss.grad_fn}
    waiting: list[Any] = [loss.grad_fn]
    while waiting:
        node = waiting.pop()
        if hasattr(node, "variable"):
            yield node.variable
        new = {earlier for earlier, _ in node.next_functions} - seen
        seen |= new
        waiting += new


def _require_equal(numbers: list[int], world: World) -> None:
    own = hash(tuple(numbers)) // 2
    highest, negated_lowest = world.highest(own, -own)
    if highest != -negated_lowest:
        raise WorkFailed(
            "The ranks have used different parameters, or in another order, which ZeRO 1 to 3 cannot add up. "
            "Set engine.zero=0, or let every cloud pass through the same layers."
        )
