"""The check of `--out`: a file is replaced only if it is an earlier answer of the same kind."""

from pathlib import Path

from ssl3d.core.errors import BadInput


def check_output(path: Path, suffix: str, signature: bytes) -> None:
    """Refuse a path of another kind, or an existing file whose first bytes lack the `signature`."""
    if path.suffix.lower() != suffix or path.is_dir():
        raise BadInput(f"The answer is a {suffix} file, which {path} is not. Give --out like answer{suffix}.")
    if blocking := next((parent for parent in path.parents if parent.is_file()), None):
        raise BadInput(f"{blocking} is a file, not a folder. Give another --out.")
    if path.exists() and path.stat().st_size:
        with path.open("rb") as file:
            if signature not in file.read(200):
                raise BadInput(f"{path} exists, and this command did not write it. Give another --out.")
