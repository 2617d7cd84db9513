"""ShapeNet55: ShapeNetCore (Chang et al., 2015) as sampled for Point-BERT."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from ssl3d.core.errors import BadInput
from ssl3d.data.packing.layout import Layout, find, read_list, single

_TABLE = """
    02691156 airplane    02747177 trash_bin   02773838 bag         02801938 basket      02808440 bathtub
    02818832 bed         02828884 bench       02843684 birdhouse   02871439 bookshelf   02876657 bottle
    02880940 bowl        02924116 bus         02933112 cabinet     02942699 camera      02946921 can
    02954340 cap         02958343 car         02992529 cellphone   03001627 chair       03046257 clock
    03085013 keyboard    03207941 dishwasher  03211117 display     03261776 earphone    03325088 faucet
    03337140 file        03467517 guitar      03513137 helmet      03593526 jar         03624134 knife
    03636649 lamp        03642806 laptop      03691459 loudspeaker 03710193 mailbox     03759954 microphone
    03761084 microwave   03790512 motorbike   03797390 mug         03928116 piano       03938244 pillow
    03948459 pistol      03991062 flowerpot   04004475 printer     04074963 remote      04090263 rifle
    04099429 rocket      04225987 skateboard  04256520 sofa        04330267 stove       04379243 table
    04401088 telephone   04460130 tower       04468005 train       04530566 watercraft  04554684 washer
"""
SYNSETS = dict(zip(_TABLE.split()[::2], _TABLE.split()[1::2], strict=True))


def shapenet55(files: Sequence[Path]) -> Iterator[Layout]:
    labels = {synset: label for label, synset in enumerate(SYNSETS)}
    for folder, matches in find(files, r"\d{8}-[\w-]*\.npy"):
        if not all(path.name[:8] in labels for path in matches):
            continue
        lists = _find_lists(folder)
        splits: list[tuple[str, str | None]] = [(path.name, None) for path in matches]
        if lists:
            splits = [
                (name, split)
                for split in ("train", "test")
                for name in dict.fromkeys(read_list(lists / f"{split}.txt"))
            ]
        if strange := [name for name, _ in splits if name[:8] not in labels]:
            raise BadInput(
                f"The lists in {lists} name '{strange[0]}', which is no model. Download them again."
            )
        yield Layout(
            "shapenet55",
            "ShapeNet55",
            folder.parent,
            [single(folder / name, Path(name).stem, labels[name[:8]], split) for name, split in splits],
            list(SYNSETS.values()),
            published={"train": 41952, "test": 10518},
            notes=[] if lists else [f"For the official split, put Point-BERT's ShapeNet-55 beside {folder}."],
        )


def _find_lists(folder: Path) -> Path | None:
    places = (folder.parent / "ShapeNet-55", folder.parent, folder)
    return next((place for place in places if (place / "train.txt").exists()), None)
