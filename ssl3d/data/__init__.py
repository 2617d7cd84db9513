"""Datasets: stored as shards, generated, endless or mixed, and the streams that runs train on."""

from ssl3d.data.catalogue import describe, open_dataset, open_source, stored_names
from ssl3d.data.dataset import Dataset
from ssl3d.data.generators import GENERATORS, ShapeGenerator
from ssl3d.data.info import Batch, DatasetInfo, NotPacked
from ssl3d.data.stream import InMemory, RankSlice, Source
from ssl3d.data.writing import write_dataset

__all__ = [
    "GENERATORS",
    "Batch",
    "Dataset",
    "DatasetInfo",
    "InMemory",
    "NotPacked",
    "RankSlice",
    "ShapeGenerator",
    "Source",
    "describe",
    "open_dataset",
    "open_source",
    "stored_names",
    "write_dataset",
]
