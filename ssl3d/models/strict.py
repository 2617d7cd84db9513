"""Weights load strictly or not at all."""

from collections.abc import Mapping, Sequence

from ssl3d.core.errors import BadInput

Shapes = Mapping[str, Sequence[int]]


def check_shapes(found: Shapes, wanted: Shapes, subject: str, remedy: str) -> None:
    """Raise `BadInput` that names the tensors that are missing, misshapen or left over."""
    missing = [key for key in wanted if key not in found]
    misshapen = [
        f"{key} is {tuple(found[key])}, not {tuple(shape)}"
        for key, shape in wanted.items()
        if key in found and tuple(found[key]) != tuple(shape)
    ]
    surplus = [key for key in found if key not in wanted]
    problems = [
        f"{kind}: {'; '.join(keys[:3])}{f' and {len(keys) - 3} more' if len(keys) > 3 else ''}."
        for kind, keys in (("Missing", missing), ("Misshapen", misshapen), ("Unexpected", surplus))
        if keys
    ]
    if problems:
        raise BadInput(f"{subject}. {' '.join(problems)} {remedy}")
