import signal
import threading
import tracemalloc

import numpy as np
import pytest
from sklearn import metrics as oracle
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

from ssl3d.evaluation import metrics, probe, svm
from ssl3d.features import similarity
from ssl3d.features.shapes import stratified
from ssl3d.runs.shape_scores import means


def blobs(count, classes=4, width=12):
    random = np.random.default_rng(0)
    labels = random.integers(classes, size=count)
    values = random.normal(size=(classes, width))[labels] + 1.5 * random.normal(size=(count, width))
    return (values * np.geomspace(0.01, 3, width) + 50).astype(np.float32), labels


@pytest.mark.parametrize("classes", [2, 5])
def test_the_probe_predicts_what_scikit_learn_does(monkeypatch, classes):
    monkeypatch.setattr(svm, "_ROWS_AT_ONCE", 64)
    monkeypatch.setattr(probe, "_ROWS_AT_ONCE", 64)
    values, labels = blobs(300, classes)
    ours, c = probe.classify(values[:200].copy(), labels[:200], values[200:].copy(), seed=0)
    values = values.astype(float)
    for name, classifier in {
        "svm_accuracy": make_pipeline(StandardScaler(), SVC(C=c, kernel="linear")),
        "svm_accuracy_thesis": SVC(C=0.042, kernel="linear"),
        "knn_accuracy": KNeighborsClassifier(20),
    }.items():
        assert (ours[name] == classifier.fit(values[:200], labels[:200]).predict(values[200:])).all()


def test_a_large_probe_works_in_bounded_pieces_and_is_as_good(monkeypatch):
    values, labels = blobs(4000, classes=6)
    values = StandardScaler().fit_transform(values)
    values[:2], labels[:2] = 9, 6  # a class with fewer shapes than there are pieces
    known, queries = values[:3000], np.r_[values[3000:], values[:1]]
    (exact,) = svm.svm_predictions(known, labels[:3000], queries, [0.1])
    sizes, gram = [], svm._gram
    monkeypatch.setattr(svm, "_gram", lambda rows: sizes.append(len(rows)) or gram(rows))
    monkeypatch.setattr(svm, "MOST_EXACT", 1000)
    monkeypatch.setattr(svm, "_PIECE", 500)
    (pieced,) = svm.svm_predictions(known, labels[:3000], queries, [0.1])
    assert len(sizes) == 6 and max(sizes) < 510
    assert (pieced[:-1] == labels[3000:]).mean() > (exact[:-1] == labels[3000:]).mean() - 0.015
    assert pieced[-1] == 6


def test_many_queries_take_little_memory():
    values, labels = blobs(41_000)
    probe.classify(values[:50].copy(), labels[:50], values[:50].copy(), seed=0)  # for its imports
    tracemalloc.start()
    probe.classify(values[:1000], labels[:1000], values[1000:], seed=0)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 40_000 * 1000  # a quarter of the products of queries and training shapes


def test_ctrl_c_does_not_wait_for_libsvm(monkeypatch):
    released, ended = threading.Event(), []

    def fit(*_):
        # Like libsvm, this thread handles no signal.
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        released.wait(20)
        ended.append(signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT]))

    monkeypatch.setattr(SVC, "fit", fit)
    with pytest.raises(KeyboardInterrupt):
        svm.svm_predictions(*blobs(20), blobs(20)[0], [1])
    assert not ended
    released.set()


def test_c_follows_the_data():
    random = np.random.default_rng(0)
    labels = np.arange(300) % 2
    common = random.normal(size=(300, 1))
    faint = np.hstack([common + 0.02 * labels[:, None], common])  # only a large C finds the difference
    assert probe.choose_c(faint, labels, seed=0) == 256 / 2


def test_the_probe_takes_one_shape_a_class_and_collapsed_features():
    known = np.eye(2, dtype=np.float32)
    assert probe.classify(known, np.array([3, 7]), known.copy(), 0)[0]["knn_accuracy"].tolist() == [3, 7]
    alike = np.ones((9, 4), np.float32)
    predictions, _ = probe.classify(alike, np.arange(9) // 7, alike.copy(), 0)
    assert all(len(set(guesses)) == 1 for guesses in predictions.values())


@pytest.mark.filterwarnings("ignore:y_pred contains classes")
def test_classification_agrees_with_scikit_learn():
    random = np.random.default_rng(0)
    truth, guesses = random.integers(4, size=50), random.integers(5, size=50)
    scores = means(metrics.classification_scores(guesses, truth))
    confusion = metrics.confusion_matrix(guesses, truth, 6)
    assert scores["accuracy"] == oracle.accuracy_score(truth, guesses)
    assert scores["class_accuracy"] == pytest.approx(oracle.balanced_accuracy_score(truth, guesses))
    assert (confusion == oracle.confusion_matrix(truth, guesses, labels=range(6))).all()


def test_segmentation_by_hand():
    truth = np.array([[0, 0, 1, 1], [0, 0, 0, 0], [3, 3, 4, 4]])
    guesses = np.array([[0, 0, 0, 1], [0, 0, 0, 2], [3, 3, 4, 4]])
    overlaps = metrics.part_overlaps(guesses, truth, 6)
    by_convention = metrics.shape_ious(overlaps, [[0, 1, 2], [0, 1, 2], [3, 4]])
    assert by_convention == pytest.approx([(2 / 3 + 1 / 2 + 1) / 3, (3 / 4 + 1 + 0) / 3, 1])
    assert metrics.shape_ious(overlaps) == pytest.approx([(2 / 3 + 1 / 2) / 2, (3 / 4 + 0) / 2, 1])


def test_accumulated_iou_agrees_with_scikit_learn_and_ignores_unlabelled_points():
    random = np.random.default_rng(0)
    truth, guesses = random.integers(-1, 4, (6, 30)), random.integers(5, size=(6, 30))
    expected = oracle.jaccard_score(truth[truth >= 0], guesses[truth >= 0], average="macro")
    assert metrics.part_overlaps(guesses, truth, 9).mean() == pytest.approx(expected)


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
    assert metrics.retrieval_scores(distinct[which], labels)["map"].earned[:59, 0] == pytest.approx(expected)


def test_retrieval_by_hand():
    angles = np.radians([0, 10, 25, 90])
    lengths = np.array([[1], [100], [1], [5]])
    nearest, average = metrics.retrieval_scores(
        np.c_[np.cos(angles), np.sin(angles)] * lengths, np.array([0, 0, 1, 1])
    ).values()
    assert nearest.earned[:, 0].tolist() == [1, 1, 0, 1]
    assert average.earned[:, 0] == pytest.approx([1, 1, 1 / 3, 1])


@pytest.mark.parametrize("value", [0, 0.3])
def test_collapsed_features_retrieve_at_chance(value):
    nearest, average = metrics.retrieval_scores(np.full((12, 5), value), np.arange(12) // 4).values()
    assert nearest.earned == pytest.approx(3 / 11) and average.earned == pytest.approx(3 / 11)


def test_a_shapes_part_in_the_others_precision_is_what_they_lose_without_it():
    values, labels = blobs(40)
    values -= 50
    whole = metrics.retrieval_scores(values, labels)["map"]
    for shape in range(5):
        others = np.arange(40) != shape
        without = metrics.retrieval_scores(values[others], labels[others])["map"]
        assert whole.to_others[shape] == pytest.approx((whole.earned[others] - without.earned).sum())


def test_most_similar_is_brute_force(monkeypatch):
    monkeypatch.setattr(similarity, "_COMPARED_AT_ONCE", 3)
    values = np.random.default_rng(0).normal(size=(40, 6)).astype(np.float32)
    indices, cosines = similarity.most_similar(values[:4], values, 7)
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
