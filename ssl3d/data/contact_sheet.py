"""A picture of a dataset's first clouds."""

from pathlib import Path

import torch

from ssl3d.core.notation import read_weighted_sum
from ssl3d.core.pictures import Panel, draw_clouds
from ssl3d.core.workspace import Workspace
from ssl3d.data.catalogue import describe, open_dataset
from ssl3d.data.generated import GeneratedSet
from ssl3d.data.info import Batch, DatasetInfo
from ssl3d.data.shards import BLOCK_CLOUDS

_COLUMNS = 8


def draw_contact_sheet(workspace: Workspace, name: str, split: str | None, path: Path) -> None:
    """Draw the first block of `split`, for each member of a mixture. It stores no generated set."""
    members = [describe(workspace, member) for member in read_weighted_sum(name)]
    rows: list[tuple[Panel, ...]] = []
    for info in members:
        panels = _panels(info, _first_block(workspace, info, split))[: BLOCK_CLOUDS // min(len(members), 4)]
        for start in range(0, len(panels), _COLUMNS):
            rows += zip(*panels[start : start + _COLUMNS], strict=True)
    draw_clouds(rows, path)


def _first_block(workspace: Workspace, info: DatasetInfo, split: str | None) -> Batch:
    fields = info.fields & {"points", "label", "colors", "parts"}
    if recipe := GeneratedSet.named(info.name):
        if recipe.count is None:
            return recipe.generator.batch(BLOCK_CLOUDS, torch.Generator().manual_seed(0))
        if not info.stored:
            info.require(split=split)
            block = recipe.block(split or "train", 0)
            return {field: torch.from_numpy(block[field]) for field in fields}
    split = split or ("train" if "train" in info.splits else next(iter(info.splits)))
    return next(open_dataset(workspace, info.name).blocks(split, fields))


def _panels(info: DatasetInfo, block: Batch) -> list[list[Panel]]:
    """Draw each cloud in its colours and by its parts, or by depth if it has neither."""
    panels = []
    for row, points in enumerate(block["points"].numpy()):
        title = info.classes[block["label"][row]] if "label" in block else f"{info.name} {row}"
        views = []
        if "colors" in block:
            views.append(Panel(title, points, block["colors"][row].numpy() / 255))
        if "parts" in block:
            views.append(Panel(f"{title}: parts", points, block["parts"][row].numpy()))
        panels.append(views or [Panel(title, points)])
    return panels
