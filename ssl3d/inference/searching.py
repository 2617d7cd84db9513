"""The shapes most like a query, by the cosine of their features."""

import logging
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np

from ssl3d.core.errors import BadInput
from ssl3d.core.workspace import Workspace
from ssl3d.data import open_dataset, stored_names
from ssl3d.data.readers import sample_cloud
from ssl3d.evaluation.feature_store import FeatureStore
from ssl3d.evaluation.features import most_similar, stored_features
from ssl3d.evaluation.preprocessing import Preprocessing
from ssl3d.evaluation.shapes import Shapes
from ssl3d.inference.embedding import embed_pooled
from ssl3d.inference.inputs import Given, Inputs, best_device
from ssl3d.inference.outputs import check_output
from ssl3d.models import Model, open_model

log = logging.getLogger(__name__)

_MOST_DRAWN = 10
_POINTS_DRAWN = 2048


@dataclass(frozen=True)
class Match:
    name: str
    similarity: float
    """The cosine: 1 for the same features."""
    label: str | None = None
    split: str | None = None


@dataclass(frozen=True)
class Shelf:
    """Shapes to search among: a folder, or one split of a dataset."""

    features: np.ndarray
    match: Callable[[int, float], Match]
    cloud: Callable[[int], np.ndarray]


def search(
    model: str | Path,
    query: Given,
    within: str | Path,
    *,
    top: int = 5,
    up: str = "y",
    picture: str | Path | None = None,
    skip_bad: bool = False,
    workspace: Workspace | str | Path | None = None,
) -> list[Match]:
    """The `top` shapes of a dataset or folder that are most like one `query`, best first.

    `up` is the up axis of the query and of a folder's files. The features of `within` are kept in the
    workspace's cache, so only the first search is slow.
    """
    workspace = workspace if isinstance(workspace, Workspace) else Workspace.at(workspace)
    opened, asked = open_model(model, workspace), Inputs(query, up)
    if len(asked) != 1:
        raise BadInput(f"The query holds {len(asked)} shapes. Give one.")
    if top < 1:
        raise BadInput(f"Cannot show the top {top} shapes. Give 1 or more.")
    if picture:
        check_output(Path(picture), ".png", b"Matplotlib")
    ((query_name, query_cloud),) = asked.clouds(_POINTS_DRAWN)  # a bad query is refused before the long part

    view = Preprocessing.of(opened.card)
    if within not in stored_names(workspace) and (Path(within).exists() or Path(within).name != within):
        shelves = [
            _folder_shelf(
                workspace, opened, Inputs(within, up, skip_bad, [workspace.root]), view, Path(within)
            )
        ]
    else:
        dataset = open_dataset(workspace, str(within))
        view = view.within(dataset.info.points)
        shelves = [
            _split_shelf(workspace, opened, Shapes.of(dataset, [split]), view)
            for split in dataset.info.splits
        ]

    wanted, found = embed_pooled(opened, asked, view).features, []
    for shelf in shelves:
        (rows,), (similarities,) = most_similar(wanted, shelf.features, top)
        found += [
            (similarity, shelf, row)
            for row, similarity in zip(rows.tolist(), similarities.tolist(), strict=True)
        ]
    found = sorted(found, key=lambda candidate: -candidate[0])[:top]
    matches = [shelf.match(row, similarity) for similarity, shelf, row in found]
    if picture:
        clouds = [shelf.cloud(row) for _, shelf, row in found[:_MOST_DRAWN]]
        _draw(query_name, query_cloud["points"], matches, clouds, Path(picture))
    return matches


def _split_shelf(workspace: Workspace, model: Model, shapes: Shapes, view: Preprocessing) -> Shelf:
    dataset, (split,) = shapes.dataset, shapes.splits
    names, classes = dataset.names(split), dataset.info.classes
    return Shelf(
        stored_features(workspace, model, shapes, view, best_device()),
        lambda row, similarity: Match(
            names[row], similarity, classes[shapes.labels[row]] if classes else None, split
        ),
        lambda row: dataset.read(split, ["points"], [row])["points"][0].numpy(),
    )


def _folder_shelf(
    workspace: Workspace, model: Model, inputs: Inputs, view: Preprocessing, folder: Path
) -> Shelf:
    """Only the files that are new or changed since the last search are encoded."""
    store = FeatureStore.of(workspace, model.fingerprint, str(folder.resolve()), inputs.up, asdict(view))
    stamps = {name: _stamp(path, folder) for name, path in inputs.files.items()}
    features, details = store.read() or (np.empty((0, 0), np.float32), {"stamps": []})
    rows = {stamp: row for row, stamp in enumerate(details["stamps"])}
    names = [name for name, stamp in stamps.items() if stamp in rows]
    if len(names) < len(rows):
        features = features[[rows[stamps[name]] for name in names]]
    else:
        names.sort(key=lambda name: rows[stamps[name]])

    if fresh := [inputs.files[name] for name, stamp in stamps.items() if stamp not in rows]:
        log.info("Encoding %s files in %s", f"{len(fresh):,}", folder)
        try:
            added = embed_pooled(model, Inputs(fresh, inputs.up, inputs.skip_bad), view)
        except BadInput as error:  # with `skip_bad`, only when no fresh file is usable
            if not (inputs.skip_bad and names):
                raise
            log.warning("%s", error)
        else:
            names += added.names
            with store.lock():
                features = store.write(
                    [features, added.features], {"stamps": [stamps[name] for name in names]}
                )

    def cloud(row: int) -> np.ndarray:
        return sample_cloud(inputs.shape(names[row]), _POINTS_DRAWN, inputs.up)["points"]

    return Shelf(features, lambda row, similarity: Match(names[row], similarity), cloud)


def _stamp(path: Path, folder: Path) -> str:
    status = path.stat()
    return f"{path.relative_to(folder)} {status.st_size} {status.st_mtime_ns}"


def _draw(
    query: str, query_cloud: np.ndarray, matches: list[Match], clouds: list[np.ndarray], path: Path
) -> None:
    from ssl3d.core.pictures import Panel, draw_clouds

    panels = [Panel(f"query: {Path(query).name[-22:]}", query_cloud)]
    for match, cloud in zip(matches, clouds, strict=False):
        panels.append(Panel(f"{Path(match.name).name[-22:]} ({match.similarity:.3f})", cloud))
    draw_clouds([panels], path)
