"""The built-in ablation and cluster files, and users' own."""

from pathlib import Path
from typing import Literal

import ssl3d
from ssl3d.core.errors import BadInput, unknown


def find_config(kind: Literal["ablation", "cluster"], name_or_file: str) -> Path:
    path = Path(name_or_file).expanduser()
    if path.is_file():
        return path
    if path.suffix or path.name != name_or_file:
        raise BadInput(f"There is no {kind} file {path}.")
    folder = Path(ssl3d.__file__).parent / "configs" / f"{kind}s"
    built_in = {file.stem: file for file in folder.glob("*.yaml")}
    if name_or_file not in built_in:
        raise unknown(kind, name_or_file, built_in)
    return built_in[name_or_file]
