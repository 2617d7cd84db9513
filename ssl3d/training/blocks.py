"""A network's repeated blocks. ZeRO-3 gathers their weights one block at a time, and each compiles alone."""

from collections.abc import Iterator

from torch import nn


def repeated_blocks(network: nn.Module) -> list[nn.Module]:
    """Return the members of each outermost `nn.ModuleList` whose members are all of one class."""
    if _repeats(network):
        return list(network.children())
    return list(dict.fromkeys(block for child in network.children() for block in repeated_blocks(child)))


def _repeats(module: nn.Module) -> bool:
    kinds = {type(child) for child in module.children()}
    is_called = not any(issubclass(kind, nn.ModuleList | nn.ModuleDict) for kind in kinds)
    return isinstance(module, nn.ModuleList) and len(kinds) == 1 and is_called


def parameters_outside_blocks(network: nn.Module) -> list[nn.Parameter]:
    if _repeats(network):
        return []
    below = (x for child in network.children() for x in parameters_outside_blocks(child))
    return list(dict.fromkeys([*network.parameters(recurse=False), *below]))


def regions(network: nn.Module) -> Iterator[nn.Module]:
    """Yield the blocks, and the largest parts without any. A single layer has nothing to fuse."""
    for child in network.children():
        is_container = (
            isinstance(child, nn.ModuleList | nn.ModuleDict) or type(child).forward is nn.Module.forward
        )
        if not _repeats(network) and (is_container or repeated_blocks(child)):
            yield from regions(child)
        elif any(True for _ in child.children()):
            yield child
