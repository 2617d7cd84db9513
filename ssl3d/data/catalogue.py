"""From a name to a dataset: packed, generated, endless or mixed."""

from ssl3d.core.errors import BadInput, unknown
from ssl3d.core.notation import read_weighted_sum
from ssl3d.core.workspace import Workspace, checked_name
from ssl3d.data.dataset import Dataset
from ssl3d.data.endless import Endless
from ssl3d.data.generated import GeneratedSet, with_redrawn
from ssl3d.data.generation import generate_dataset
from ssl3d.data.generators import GENERATORS
from ssl3d.data.info import DISTRIBUTIONS, DatasetInfo, NotPacked, command_line
from ssl3d.data.manifest import MANIFEST, Manifest
from ssl3d.data.mixture import Mixture, describe_mixture
from ssl3d.data.stream import Source


def stored_names(workspace: Workspace) -> list[str]:
    """Return the names of the workspace's own datasets and of the shared ones."""
    own = {path.name for path in workspace.datasets.glob("[!.]*/")}
    shared = (path for folder in workspace.dataset_path[1:] for path in folder.glob(f"[!.]*/{MANIFEST}"))
    return sorted(own | {path.parent.name for path in shared})


def describe(workspace: Workspace, name: str) -> DatasetInfo:
    """Return what `name` stands for. It is quick, and generates nothing."""
    weights = read_weighted_sum(name)
    members = [_describe_single(workspace, member) for member in weights]
    return members[0] if len(members) == 1 else describe_mixture(name, members, list(weights.values()))


def _describe_single(workspace: Workspace, name: str) -> DatasetInfo:
    generated = GeneratedSet.named(checked_name("a dataset", name))
    if workspace.dataset(name).is_dir():
        info = Manifest.load(workspace, name).info(name)
        if generated and generated.was_edited_since(info):
            raise BadInput(
                f"The code of the generator behind '{name}' has changed. Generate it again with: "
                + command_line([*generated.command, "--replace"], workspace, name)
            )
        return with_redrawn(info)
    if generated:
        return generated.info(name)
    if name in DISTRIBUTIONS:
        raise NotPacked(workspace, name)
    examples = [f"{generator}-{count}" for generator in GENERATORS for count in ("10k", "1m", "endless")]
    refusal = unknown("dataset", name, {*stored_names(workspace), *examples, *DISTRIBUTIONS})
    raise BadInput(f"{refusal} `ssl3d data pack` adds others.")


def open_dataset(workspace: Workspace, name: str) -> Dataset:
    """Open a stored dataset, which is generated on first use."""
    info = describe(workspace, name)
    if not info.is_single:
        raise BadInput(
            f"'{name}' is endless or mixed, so it serves only for pretraining. "
            "Choose one stored dataset, such as composite-10k."
        )
    if not info.stored and (generated := GeneratedSet.named(info.name)):
        generate_dataset(workspace, info.name, generated, repair=False)
    return Dataset(workspace, info.name)


def open_source(workspace: Workspace, name: str) -> Source:
    """Open anything that `describe` knows, to train on."""
    info, weights = describe(workspace, name), read_weighted_sum(name)
    if len(weights) > 1:
        return Mixture(info, [open_source(workspace, member) for member in weights], list(weights.values()))
    if not info.datasets and (generated := GeneratedSet.named(info.name)):
        return Endless(info.name, generated)
    return open_dataset(workspace, name)
