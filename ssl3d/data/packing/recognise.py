"""Telling what a folder holds."""

import shlex
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from ssl3d.core.errors import BadInput, unknown
from ssl3d.data.info import DISTRIBUTIONS
from ssl3d.data.packing import modelnet, scannet, scanobjectnn, shapenet, shapenetpart
from ssl3d.data.packing.layout import OWN_FILES, Layout
from ssl3d.data.packing.own import own_files
from ssl3d.data.packing.settings import PackSettings
from ssl3d.data.readers.folders import is_shape

USUAL_NAMES = {*DISTRIBUTIONS, "modelnet10"}


def recognise(source: Path, files: Sequence[Path], name: str, settings: PackSettings) -> Layout:
    """Return the dataset among `files`. Of several, `settings.layout` or `name` must choose one."""
    if settings.layout not in (None, OWN_FILES, *USUAL_NAMES):
        raise unknown("layout", settings.layout, [OWN_FILES, *USUAL_NAMES])
    found = [] if settings.layout == OWN_FILES else _find_known(files, settings)
    if not found and settings.layout in (None, OWN_FILES):
        return own_files(source, files, settings)
    wanted = settings.layout or (name if name in USUAL_NAMES else None)
    chosen = [layout for layout in found if wanted in (None, layout.name)]
    # ModelNet40's text download also lists the ten classes of ModelNet10, which is taken only on request.
    wholes = {layout.root for layout in chosen if layout.name == "modelnet40"}
    chosen = [layout for layout in chosen if layout.name != "modelnet10" or layout.root not in wholes]
    roots = {layout.root for layout in found}
    beside = [] if wanted else [path for path in files if is_shape(path) and roots.isdisjoint(path.parents)]
    if len(chosen) == 1 and not beside:
        if settings.columns or (settings.cube and not chosen[0].cube):
            option = "--columns" if settings.columns else "--cube"
            raise BadInput(f"{option} does not apply to {chosen[0].title}. Drop it, or add --layout files.")
        return chosen[0]
    problem = "holds several datasets" if chosen else f"does not hold {wanted}"
    choices = [
        f"{shlex.quote(str(max(layout.root, source)))} --name {layout.name}    # {layout.title}"
        for layout in found
    ]
    if beside or not found:
        choices.append(
            f"{shlex.quote(str(source))} --name {name} --layout {OWN_FILES}    # as your own files"
        )
    commands = "".join(f"\n  ssl3d data pack {choice}" for choice in choices)
    raise BadInput(f"{source} {problem}. Choose, with --layout if you want another --name:{commands}")


def _find_known(files: Sequence[Path], settings: PackSettings) -> list[Layout]:
    recognisers = (
        modelnet.hdf5,
        modelnet.cache,  # Point-BERT writes it among the text files. Its points are the published sample.
        modelnet.resampled,
        modelnet.meshes,
        modelnet.fewshot,
        scanobjectnn.variants,
        shapenet.shapenet55,
        shapenetpart.hdf5,
        shapenetpart.text,
        shapenetpart.densepoint,
        partial(scannet.cubes, edge=settings.cube or scannet.EDGE, points=settings.points or scannet.POINTS),
    )
    found: dict[tuple[Path, str], Layout] = {}
    for recogniser in recognisers:
        for layout in recogniser(files):
            found.setdefault((layout.root, layout.name), layout)
    return list(found.values())
