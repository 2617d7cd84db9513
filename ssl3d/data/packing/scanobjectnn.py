"""The three usual variants of ScanObjectNN (Uy et al., 2019), in its main split."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

from ssl3d.data.packing.archives import read_hdf5
from ssl3d.data.packing.layout import Layout, SourceFile, find

# In the order of the labels, which is not alphabetical.
CLASSES = "bag bin box cabinet chair desk display door shelf table bed pillow sink sofa toilet".split()  # noqa: SIM905
# Name, title, whether it keeps the background, file suffix and published sizes.
_VARIANTS = (
    ("bg", "OBJ_BG", True, "", {"train": 2309, "test": 581}),
    ("only", "OBJ_ONLY", False, "", {"train": 2309, "test": 581}),
    ("hardest", "PB_T50_RS", True, "_augmentedrot_scale75", {"train": 11416, "test": 2882}),
)


def variants(files: Sequence[Path]) -> Iterator[Layout]:
    for name, title, background, suffix, published in _VARIANTS:
        for root, _ in find(files, rf"(training|test)_objectdataset{suffix}\.h5"):
            # The archive also has split1 to split4, with the same file names. Mirrors have one bare folder.
            if root.name.startswith("split") or root.name.endswith("nobg") == background:
                continue
            entries = [
                SourceFile(root / f"{prefix}_objectdataset{suffix}.h5", partial(read_hdf5, split=split))
                for prefix, split in (("training", "train"), ("test", "test"))
            ]
            yield Layout(
                f"scanobjectnn-{name}",
                f"ScanObjectNN {title}",
                root,
                entries,
                CLASSES,
                archives=True,
                published=published,
            )
