"""Made-up studies with a known truth."""

import numpy as np
import pytest
from scipy.stats import norm, ttest_rel

from ssl3d.evaluation.metrics import part_overlaps, retrieval_scores
from ssl3d.report.effects import effects
from ssl3d.report.intervals import Scores, difference, intervals
from ssl3d.runs.shape_scores import ShapeScores

SHAPES = 400


def scores_of(by_seed, network=None):
    by_seed = dict(enumerate(by_seed))
    return Scores(
        {s: x.mean() for s, x in by_seed.items()}, {s: x.influence() for s, x in by_seed.items()}, network
    )


def method(random, difficulty, skill, luck, network=None):
    """One model for each seed's `luck`. A shape can be hard for all, for this method, or for one model."""
    own = difficulty + 0.5 * random.normal(size=SHAPES)
    return scores_of(
        [ShapeScores.of(skill + x > own + 0.5 * random.normal(size=SHAPES)) for x in luck], network
    )


def accuracy(skill, luck=0.0):
    """What `method` scores on endless shapes, over endless seeds whose luck has that deviation."""
    return norm.cdf(skill / np.sqrt(1.5 + luck**2))


def covers(interval, truth):
    return abs(interval.mean - truth) <= interval.margin


def test_without_scores_by_shape_it_is_the_paired_t_test():
    ours, control = {0: 0.8, 1: 0.83, 2: 0.79, 3: 0.9, 7: 0.1}, {3: 0.8, 2: 0.8, 1: 0.7, 0: 0.75, 9: 1.0}
    (gain,) = intervals([difference(Scores(ours, {}), Scores(control, {}))], 0.05)
    expected = ttest_rel([ours[x] for x in range(4)], [control[x] for x in range(4)]).confidence_interval()
    assert (gain.mean - gain.margin, gain.mean + gain.margin) == pytest.approx(tuple(expected))
    assert intervals([difference(Scores({0: 1.0}, {}), Scores({0: 0.0}, {}))], 0.05)[0].is_noise


def test_a_few_unanimous_shapes_prove_nothing_and_many_do():
    def gain(shapes):
        right, wrong = (scores_of([ShapeScores.of(np.full(shapes, x))]) for x in (True, False))
        return intervals([difference(right, wrong)], 0.05)[0]

    assert gain(3).is_noise and gain(30).is_positive


def test_one_seed_covers_the_models_and_not_the_methods():
    random, of_models, of_methods = np.random.default_rng(0), [], []
    for _ in range(1500):
        difficulty, luck = random.normal(size=SHAPES), 0.2 * random.normal(size=2)
        pair = method(random, difficulty, 1.2, luck[:1]), method(random, difficulty, 1.0, luck[1:])
        (gain,) = intervals([difference(*pair)], 0.05)
        of_models.append(covers(gain, accuracy(1.2 + luck[0]) - accuracy(1.0 + luck[1])))
        of_methods.append(covers(gain, accuracy(1.2, 0.2) - accuracy(1.0, 0.2)))
    assert 0.935 < np.mean(of_models) < 0.97 and np.mean(of_methods) < 0.7


@pytest.mark.parametrize("seeds", [2, 3, 5])
@pytest.mark.parametrize(
    "deviations", [[0.2], [0] * 6, [0.15] * 6, [0, 0.02, 0.05, 0.1, 0.2, 0.5], [0.02] * 5 + [0.5]], ids=str
)
def test_several_seeds_cover_the_methods_of_a_table_together(seeds, deviations):
    random, held = np.random.default_rng(0), []
    for _ in range(250):
        difficulty = random.normal(size=SHAPES)
        pairs = [
            difference(
                *(method(random, difficulty, skill, x * random.normal(size=seeds)) for skill in (1.2, 1.0))
            )
            for x in deviations
        ]
        truths = [accuracy(1.2, x) - accuracy(1.0, x) for x in deviations]
        held.append(all(map(covers, intervals(pairs, 0.05 / len(pairs)), truths)))
    assert np.mean(held) > 0.92
    assert all(x.model_margin <= x.margin for x in intervals(pairs, 0.05))


def test_a_method_with_one_seed_does_not_hide_the_seeds_noise_of_another():
    random, held = np.random.default_rng(0), []
    for _ in range(200):
        difficulty = random.normal(size=SHAPES)
        several = method(random, difficulty, 1.2, 0.4 * random.normal(size=3))
        (lead,) = intervals([[(1, several), (-1, method(random, difficulty, 1.0, [0]))]], 0.05)
        held.append(covers(lead, accuracy(1.2, 0.4) - accuracy(1.0)))
    assert np.mean(held) > 0.92 and lead.seeds == 1


@pytest.mark.parametrize("seeds", [1, 3])
def test_effects_cover_their_truth_in_a_grid_with_holes(seeds):
    random, held, found = np.random.default_rng(0), [], []
    by_encoder, by_pretext = {"a": 0.0, "b": 0.0, "c": 0.09}, {"p": -0.06, "q": 0.0, "r": 0.06}
    grid = [
        (e, p, d)
        for e in by_encoder
        for p in by_pretext
        for d in "xy"
        if (p, d) != ("r", "y") and e + p != "cp"
    ]
    truth = {"a": -0.03, "b": -0.03, "c": 0.06, **by_pretext, "x": 0, "y": 0}
    luck = 0.05 * (seeds > 1)
    for _ in range(200):
        difficulty, starts = (
            random.normal(size=SHAPES),
            {e: luck * random.normal(size=seeds) for e in by_encoder},
        )
        cells = []
        for e, p, d in grid:
            skill = norm.ppf(0.7 + by_encoder[e] + by_pretext[p]) * np.sqrt(1.5 + 2 * luck**2)
            cells.append(
                (
                    (e, p, d),
                    method(random, difficulty, skill, starts[e] + luck * random.normal(size=seeds), e),
                )
            )
        estimated = {x.level: x.interval for x in effects(cells, 0.05)}
        held.append(all(covers(estimated[level], x) for level, x in truth.items()))
        found.append(estimated["p"].mean < 0 and not estimated["p"].is_noise)
    assert np.mean(held) > 0.92 and np.mean(found) > 0.7


def test_levels_that_always_come_together_have_no_effect():
    cells = [
        (levels, Scores({0: x}, {})) for levels, x in [("apx", 0.5), ("bqx", 0.7), ("apy", 0.6), ("bqy", 0.8)]
    ]
    assert {x.level: x.interval.mean for x in effects(cells, 0.05)} == pytest.approx({"x": -0.05, "y": 0.05})


def segmentations(random):
    truth = (random.integers(6, size=(120, 1)) + random.integers(3, size=(120, 20))) % 6
    hard = random.random((120, 1))
    guesses = (
        np.where(random.random(truth.shape) < x * hard, random.integers(6, size=truth.shape), truth)
        for x in (0.5, 0.7)
    )
    return [{"miou": part_overlaps(guess, truth, 6)} for guess in guesses]


def classifications(random):
    labels = random.choice(4, 300, p=[0.1, 0.15, 0.25, 0.5])
    return [
        {"class_accuracy": ShapeScores.of(random.random(300) < x + 0.1 * labels, labels)} for x in (0.6, 0.5)
    ]


def retrievals(random):
    labels = random.integers(4, size=120)
    shapes = np.eye(6)[labels] + 0.35 * random.normal(size=(120, 6))
    return [retrieval_scores(shapes + x * random.normal(size=shapes.shape), labels) for x in (0.2, 0.3)]


@pytest.mark.parametrize("draw", [segmentations, classifications, retrievals])
def test_scores_that_are_no_plain_mean_are_covered_too(draw):
    random = np.random.default_rng(0)
    pairs = [draw(random) for _ in range(600)]
    for metric in pairs[0][0]:
        gains = [intervals([difference(*(scores_of([x[metric]]) for x in pair))], 0.05)[0] for pair in pairs]
        truth = np.mean([gain.mean for gain in gains])
        assert 0.925 < np.mean([covers(gain, truth) for gain in gains]) < 0.985
