"""`search` finds the shapes most like a query, by the cosine of their features."""

from pathlib import Path

import numpy as np

from ssl3d.core.errors import BadInput
from ssl3d.core.workspace import Workspace
from ssl3d.data import describe, open_dataset, stored_names
from ssl3d.features.preprocessing import Preprocessing
from ssl3d.features.similarity import most_similar
from ssl3d.inference.embedding import embed_pooled
from ssl3d.inference.inputs import Given, Inputs, Place, up_axis
from ssl3d.inference.outputs import check_output
from ssl3d.inference.search_index import FolderIndex, Match, SplitIndex
from ssl3d.models import open_model

_MOST_DRAWN = 10
_POINTS_DRAWN = 2048


def search(
    model: str | Path,
    query: Given,
    within: str | Path,
    *,
    top: int = 5,
    up: str | None = None,
    picture: str | Path | None = None,
    columns: str | None = None,
    skip_bad: bool = False,
    workspace: Place = None,
) -> list[Match]:
    """Return the `top` shapes of a dataset or folder that are most like one `query`, best first.

    `up` is the up axis of the query and of a folder's files: by default the one that the dataset was packed
    with, else the model's. The features of `within` are cached in the workspace, so later searches are quick.
    """
    workspace = Workspace.at(workspace)
    in_folder = _is_folder(workspace, within)
    data = None if in_folder else describe(workspace, str(within))
    opened = open_model(model, workspace)
    view = Preprocessing.for_features(opened.card)
    if data:
        if absent := view.channels.lacking(data.fields):
            raise BadInput(
                f"'{data.name}' has no {absent}, which a model with inputs={view.inputs} needs. "
                "Search another dataset, or pack it again with that."
            )
        view = view.within(data.points)
    up = up_axis(up, data.up if data and "up" in data.origin else opened.card.up)
    asked = Inputs(query, view, up, columns=columns)
    if len(asked) != 1:
        raise BadInput(f"The query holds {len(asked)} shapes. Give one.")
    if top < 1:
        raise BadInput(f"Cannot show the top {top} shapes. Give 1 or more.")
    if picture:
        check_output(Path(picture), ".png", b"Matplotlib")
    ((query_name, query_cloud),) = asked.clouds(_POINTS_DRAWN)  # a bad query is refused before the long part

    indexes: list[FolderIndex | SplitIndex]
    if in_folder:
        files = Inputs(within, view, up, skip_bad, [workspace.root], columns)
        indexes = [FolderIndex(workspace, opened, Path(within), files)]
    else:
        dataset = open_dataset(workspace, str(within))
        indexes = [SplitIndex(workspace, opened, view, dataset, split) for split in dataset.info.splits]

    wanted, found = embed_pooled(opened, asked).features, []
    for index in indexes:
        (rows,), (cosines,) = most_similar(wanted, index.features, top)
        found += [(float(cosine), index, int(row)) for row, cosine in zip(rows, cosines, strict=True)]
    found = sorted(found, key=lambda candidate: -candidate[0])[:top]
    matches = [index.match(row, cosine) for cosine, index, row in found]
    if picture:
        clouds = [index.cloud(row, _POINTS_DRAWN) for _, index, row in found[:_MOST_DRAWN]]
        _draw(query_name, query_cloud["points"], matches, clouds, Path(picture))
    return matches


def _is_folder(workspace: Workspace, within: str | Path) -> bool:
    """Tell whether `within` is a folder. One that has a dataset's name must be written `./name`."""
    return within not in stored_names(workspace) and (Path(within).exists() or Path(within).name != within)


def _draw(query: str, cloud: np.ndarray, matches: list[Match], clouds: list[np.ndarray], path: Path) -> None:
    from ssl3d.core.pictures import Panel, draw_clouds

    titles = [f"{Path(match.name).name[-22:]} ({match.similarity:.3f})" for match in matches]
    draw_clouds([[Panel(f"query: {Path(query).name[-22:]}", cloud), *map(Panel, titles, clouds)]], path)
