"""Retrieval: each test shape is a query against all the others, by the cosine of frozen features."""

import numpy as np

from ssl3d.evaluation.features import features_of
from ssl3d.evaluation.metrics import retrieval_scores
from ssl3d.evaluation.task import Evaluation, Result, Task
from ssl3d.features.shapes import Shapes, stratified
from ssl3d.features.similarity import most_similar
from ssl3d.training import NotApplicable

_QUERIES_SHOWN, _NEIGHBOURS_SHOWN = 6, 5


class Retrieval(Task):
    @property
    def splits(self) -> set[str]:
        return {"test" if self.split == "test" else "train"}

    def run(self, evaluation: Evaluation) -> Result:
        test = evaluation.test_shapes()
        if not 1 < len(np.unique(test.labels)) < len(test):
            raise NotApplicable(
                f"Retrieval needs {self.split} shapes of two classes, and two shapes of one of them. "
                f"Raise the limit, or add shapes to '{self.dataset}'."
            )
        features = features_of(evaluation, test)
        scores = retrieval_scores(features, test.labels)
        if not evaluation.is_baseline:
            _draw_neighbours(evaluation, test, features)
        return evaluation.result(test, scores) | {"queries": int(scores["map"].possible.sum())}


def _draw_neighbours(evaluation: Evaluation, test: Shapes, features: np.ndarray) -> None:
    from ssl3d.core.pictures import Panel, draw_clouds

    def panel(index: int, role: str = "") -> Panel:
        (points,) = test.pick(np.array([index])).read({"points"}, evaluation.points)["points"]
        return Panel(role + evaluation.classes[test.labels[index]], points.float())

    queries = stratified(test.labels, _QUERIES_SHOWN, "pictures")
    neighbours, _ = most_similar(features[queries], features, _NEIGHBOURS_SHOWN + 1)
    rows = [
        [panel(query, "query: "), *map(panel, nearest[nearest != query][:_NEIGHBOURS_SHOWN])]
        for query, nearest in zip(queries, neighbours, strict=True)
    ]
    draw_clouds(rows, evaluation.folder.pictures / "neighbours.png")
