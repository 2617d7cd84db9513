"""`embed`, `search` and `predict` apply a trained model to users' own shapes."""

from ssl3d.inference.embedding import Embedding, embed
from ssl3d.inference.prediction import Prediction, predict
from ssl3d.inference.search_index import Match
from ssl3d.inference.searching import search

__all__ = ["Embedding", "Match", "Prediction", "embed", "predict", "search"]
