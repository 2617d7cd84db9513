import numpy as np
import pytest
from sklearn import metrics as oracle
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

from ssl3d.evaluation import features, metrics, probe
from ssl3d.evaluation.shapes import stratified


def blobs(count, classes=4, width=12):
    random = np.random.default_rng(0)
    labels = random.integers(classes, size=count)
    values = random.normal(size=(classes, width))[labels] + 1.5 * random.normal(size=(count, width))
    return (values * np.geomspace(0.01, 3, width) + 50).astype(np.float32), labels


@pytest.mark.parametrize("largest_gram", [0, 1000])
def test_the_probe_predicts_what_scikit_learn_does(monkeypatch, largest_gram):
    monkeypatch.setattr(probe, "_LARGEST_GRAM", largest_gram)
    values, labels = blobs(300)
    ours, c = probe.classify(values[:200], labels[:200], values[200:], seed=0)
    values = values.astype(float)
    for name, classifier in {
        "svm_accuracy": make_pipeline(StandardScaler(), SVC(C=c, kernel="linear")),
        "svm_accuracy_thesis": SVC(C=0.042, kernel="linear"),
        "knn_accuracy": KNeighborsClassifier(20),
    }.items():
        assert (ours[name] == classifier.fit(values[:200], labels[:200]).predict(values[200:])).all()


def test_c_follows_the_data():
    random = np.random.default_rng(0)
    labels = np.arange(300) % 2
    common = random.normal(size=(300, 1))
    faint = np.hstack([common + 0.02 * labels[:, None], common])  # only a large C finds the difference
    assert probe.choose_c(faint, labels, seed=0) == 256 / 2


def test_the_probe_takes_one_shape_a_class_and_collapsed_features():
    known = np.eye(2, dtype=np.float32)
    assert probe.classify(known, np.array([3, 7]), known, 0)[0]["svm_accuracy"].tolist() == [3, 7]
    alike = np.ones((9, 4), np.float32)
    predictions, _ = probe.classify(alike, np.arange(9) // 7, alike, 0)
    assert all(len(set(guesses)) == 1 for guesses in predictions.values())


@pytest.mark.filterwarnings("ignore:y_pred contains classes")
def test_classification_agrees_with_scikit_learn():
    random = np.random.default_rng(0)
    truth, guesses = random.integers(4, size=50), random.integers(5, size=50)
    scores, confusion = metrics.classification_scores(guesses, truth, 6)
    assert scores["accuracy"] == oracle.accuracy_score(truth, guesses)
    assert scores["class_accuracy"] == pytest.approx(oracle.balanced_accuracy_score(truth, guesses))
    assert (confusion == oracle.confusion_matrix(truth, guesses, labels=range(6))).all()


def test_segmentation_by_hand():
    truth = np.array([[0, 0, 1, 1], [0, 0, 0, 0], [3, 3, 4, 4]])
    guesses = np.array([[0, 0, 0, 1], [0, 0, 0, 2], [3, 3, 4, 4]])
    first = (2 / 3 + 1 / 2 + 1) / 3  # part 2 is absent from both
    second = (3 / 4 + 1 + 0) / 3  # part 2 is guessed but absent
    parts = [[0, 1, 2], [3, 4], [5]]
    scores = metrics.segmentation_scores(
        guesses, truth, np.array([0, 0, 1]), ["car", "=1+1", "absent"], parts
    )
    assert scores["metrics"] == pytest.approx(
        {
            "point_accuracy": 10 / 12,
            "instance_miou": (first + second + 1) / 3,
            "class_miou": ((first + second) / 2 + 1) / 2,
            "miou_car": (first + second) / 2,
            "miou.1": 1,
        }
    )
    assert scores["categories"]["=1+1"] == {"miou": 1, "shapes": 1}


def test_average_precision_agrees_with_scikit_learn_under_ties(monkeypatch):
    monkeypatch.setattr(metrics, "_SIMILARITIES_AT_ONCE", 500)
    random = np.random.default_rng(0)
    distinct, which = random.normal(size=(15, 7)), random.integers(15, size=60)
    labels = np.r_[random.integers(4, size=59), 9]  # the last shape has nothing to retrieve
    cosines = oracle.pairwise.cosine_similarity(distinct)[np.ix_(which, which)]
    others = ~np.eye(60, dtype=bool)
    expected = [
        oracle.average_precision_score(labels[others[i]] == labels[i], cosines[i, others[i]])
        for i in range(59)
    ]
    assert metrics.retrieval_scores(distinct[which], labels)[1] == pytest.approx(expected)


def test_retrieval_by_hand():
    angles = np.radians([0, 10, 25, 90])
    lengths = np.array([[1], [100], [1], [5]])
    nearest, average = metrics.retrieval_scores(
        np.c_[np.cos(angles), np.sin(angles)] * lengths, np.array([0, 0, 1, 1])
    )
    assert nearest.tolist() == [1, 1, 0, 1]
    assert average == pytest.approx([1, 1, 1 / 3, 1])


@pytest.mark.parametrize("value", [0, 0.3])
def test_collapsed_features_retrieve_at_chance(value):
    nearest, average = metrics.retrieval_scores(np.full((12, 5), value), np.arange(12) // 4)
    assert nearest == pytest.approx(3 / 11) and average == pytest.approx(3 / 11)


def test_most_similar_is_brute_force(monkeypatch):
    monkeypatch.setattr(features, "_COMPARED_AT_ONCE", 3)
    values = np.random.default_rng(0).normal(size=(40, 6)).astype(np.float32)
    indices, cosines = features.most_similar(values[:4], values, 7)
    expected = oracle.pairwise.cosine_similarity(values[:4], values)
    assert (indices == (-expected).argsort()[:, :7]).all()
    assert cosines == pytest.approx(np.take_along_axis(expected, indices, 1), abs=1e-6)


def test_subsets_are_stratified_and_nested():
    sizes = np.array([1, 30, 200, 769])
    labels, smaller = np.random.default_rng(0).permutation(np.arange(4).repeat(sizes)), set()
    for count in (10, 20, 100, 200, 300, 500, 1000):
        chosen = stratified(labels, count, "labels")
        taken = np.bincount(labels[chosen])
        assert len(set(chosen)) == count and smaller <= set(chosen)
        assert taken.min() >= 1 and abs(taken - sizes * count / 1000).max() < 2
        smaller = set(chosen)
