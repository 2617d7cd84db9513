"""Files that hold many clouds: HDF5, and other people's pickles."""

import json
import pickle
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from ssl3d.core.errors import BadInput
from ssl3d.data.packing.layout import Item, SourceFile, find, read_list
from ssl3d.data.readers.checks import cleaned, reading
from ssl3d.data.shapes.shape import Shape

_ROWS_AT_ONCE = 512
_NUMPY_NAMES = {
    ("numpy", "dtype"),
    ("numpy", "ndarray"),
    ("numpy._core.multiarray", "_reconstruct"),
    ("numpy._core.multiarray", "scalar"),
    ("numpy._core.numeric", "_frombuffer"),
    ("_codecs", "encode"),
}


class _NumpyUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        module = module.replace("numpy.core.", "numpy._core.")
        if (module, name) not in _NUMPY_NAMES:
            raise BadInput(f"it asks for {module}.{name}, and only NumPy arrays are unpickled")
        return super().find_class(module, name)


def read_pickle(path: Path) -> Any:
    with path.open("rb") as file:
        return _NumpyUnpickler(file, encoding="latin1").load()


def read_hdf5(path: Path, split: str) -> Iterator[Item]:
    """Yield the rows of `data`, `label` and, if there, `pid`."""
    import h5py

    with h5py.File(path, "r", locking=False) as file:
        labels = file["label"][:].reshape(len(file["data"])).tolist()
        names = _read_names(path, len(labels))
        for first in range(0, len(labels), _ROWS_AT_ONCE):
            rows = slice(first, first + _ROWS_AT_ONCE)
            clouds = file["data"][rows, :, :3]
            parts = file["pid"][rows] if "pid" in file else [None] * len(clouds)
            for row, (points, part) in enumerate(zip(clouds, parts, strict=True), first):
                with reading(f"{path}, row {row}"):
                    shape = cleaned(Shape(points, parts=part), published=True)
                yield Item(names[row], shape, int(labels[row]), split)


def _read_names(path: Path, count: int) -> list[str]:
    """Return the rows' names. Those of ply_data_train0.h5 may be in ply_data_train_0_id2file.json."""
    stem = path.stem.rstrip("0123456789")
    listing = path.with_name(f"{stem}_{path.stem.removeprefix(stem)}_id2file.json")
    names = json.loads(listing.read_bytes()) if listing.exists() else []
    if len(names) != count:
        return [f"{path.stem}/{row}" for row in range(count)]
    return [Path(name).stem for name in names]


def find_ply_data(files: Sequence[Path], with_parts: bool) -> Iterator[tuple[Path, list[SourceFile]]]:
    """Yield the folders of ply_data_<split><i>.h5. ModelNet40's and ShapeNetPart's differ by their parts."""
    lists = dict(find(files, r"(train|val|test)_(?:files|hdf5_file_list)\.txt"))
    for root, matches in find(files, r"ply_data_(train|val|test)\d+\.h5"):
        import h5py

        with reading(first := min(matches)), h5py.File(first, "r", locking=False) as file:
            if ("pid" in file) != with_parts:
                continue
        splits = {path: match[1] for path, match in matches.items()}
        # The lists tell which files an interrupted download lacks. Their folders are someone else's.
        for listing, match in lists.get(root, {}).items():
            splits |= {root / Path(line).name: match[1] for line in read_list(listing)}
        yield root, [SourceFile(path, partial(read_hdf5, split=splits[path])) for path in sorted(splits)]
