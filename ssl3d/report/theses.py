"""The scores that Ilas (2021) and Oyarzun (2024) published in their theses, and when ours are comparable.

`theses.csv` gives each with its table, under our names. Ilas's pretraining on ScanNet is not among them,
because the thesis does not tell how many cubes it cut from the scenes.
"""

import csv
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from ssl3d.report.arms import Arm
from ssl3d.runs.outcomes import Outcome

_PATCHES = {"patches": 64, "patch_size": 32}
_POINTMLP = {"anchors": 512, "neighbours": 24}
_VIEWS = {"mask_ratio": 0.6, "crop": 1.0, "rotate": True, "region_weight": 0.0}
ENCODERS: Mapping[str, Mapping[str, Any]] = {
    "pointnet": {"width": 64, "input_transform": True, "feature_transform": True},
    "pointnet-plain": {"width": 64, "input_transform": False, "feature_transform": False},
    "pointnet2": {"width": 64, "centres": 512, "neighbours": 32, "radius": 0.2},
    "dgcnn": {"width": 64, "neighbours": 40},
    "transformer": {"width": 384, "depth": 12, "heads": 6, "embedding_width": 128, **_PATCHES},
    "pointmlp": {"width": 64, "elite": False, **_POINTMLP},
    "pointmlp-elite": {"width": 32, "elite": True, **_POINTMLP},
}
PRETEXTS: Mapping[str, Mapping[str, Any]] = {
    "simsiam": {"width": 2048, "predictor_width": 512, **_VIEWS},
    "byol": {"width": 256, "hidden_width": 4096, "momentum": 0.996, **_VIEWS},
    "mae": {"masking": "random", "mask_ratio": 0.6, "width": 384, "depth": 4},
    "colorize": {"adversarial": True},
    "none": {},
}
_SHAPENET55 = 41_952


class _Dataset(NamedTuple):
    points: int
    shapes: tuple[int, ...]
    """The number of shapes over all splits, in each distribution."""
    test_shapes: int | None


_DATASETS = {
    "modelnet40": _Dataset(1024, (12_308, 12_311), 2468),
    "scanobjectnn-only": _Dataset(2048, (2890,), 581),
    "scanobjectnn-bg": _Dataset(2048, (2890,), 581),
    "scanobjectnn-hardest": _Dataset(2048, (14_298,), 2882),
    "shapenetpart": _Dataset(2048, (16_881, 16_846), 2874),  # 0.1.0 packed each model once.
    "densepoint": _Dataset(4096, (10_420,), None),
}


class Published(NamedTuple):
    table: str
    score: float


@cache
def _published() -> dict[tuple[str, ...], Published]:
    with Path(__file__).with_suffix(".csv").open(newline="") as file:
        _, *rows = csv.reader(file)
    return {tuple(key): Published(table, float(percent) / 100) for table, *key, percent in rows}


def published(arm: Arm, evaluation: Outcome, metric: str) -> Published | None:
    """Return a thesis's score for the same network, method and protocol, on the same whole datasets."""
    # The thesis describes the mask `patch`, and its code applies `dropout`.
    mask = arm.settings.get("pretext.mask", "patch")
    masking = "" if mask in ("patch", "dropout") else mask
    # An evaluation's name tells each departure from the protocol.
    key = arm.encoder.name, arm.pretext.name, masking, arm.dataset, evaluation.record.name, metric
    found = _published().get(key)
    return found if found and _is_same_run(arm, evaluation) and _is_whole(evaluation) else None


def _is_same_run(arm: Arm, evaluation: Outcome) -> bool:
    facts = {f"encoder.{key}": value for key, value in ENCODERS[arm.encoder.name].items()}
    facts |= {f"pretext.{key}": value for key, value in PRETEXTS[arm.pretext.name].items()}
    facts = {"encoder.inputs": None, "pretext.rotate": None} | facts  # Their defaults are in no identity.
    if not arm.is_control:
        facts["points"] = 4096 if arm.pretext.name == "colorize" else 1024
    if arm.dataset == "shapenet55":
        facts["data.shapes"] = _SHAPENET55
    if arm.dataset == "densepoint":
        facts["data.fingerprint"] = evaluation.result.get("fingerprint")
    return all(arm.settings.get(key) == value for key, value in facts.items())


def _is_whole(evaluation: Outcome) -> bool:
    settings, result = evaluation.record.settings, evaluation.result
    dataset, splits = _DATASETS[settings["dataset"]], result.get("splits", {})
    if settings.get("points") != dataset.points:
        return False
    if settings["task"] == "fewshot":
        return bool(result.get("published_folds"))
    return sum(splits.values()) in dataset.shapes and dataset.test_shapes in (None, splits.get("test"))
