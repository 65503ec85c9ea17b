"""The guarantee of `calibrate`, on scores whose true error rate is known."""

import numpy as np
import pytest

import amserve
from amserve.engine.calibration import select_min_score

# For uniform scores: the chance that a hit is wrong, and its mean above a threshold.
ERROR_MODELS = {
    "falling": (lambda scores: 0.4 * (1 - scores), lambda threshold: 0.2 * (1 - threshold)),
    "flat": (lambda scores: 0.0501, lambda threshold: 0.0501),
}


@pytest.mark.parametrize("cue_count", [400, 4000])
@pytest.mark.parametrize("model", ERROR_MODELS)
def test_true_error_exceeds_the_bound_in_at_most_five_percent_of_samples(model, cue_count):
    (get_chance, get_true_error), rng = ERROR_MODELS[model], np.random.default_rng(0)
    true_errors = []
    for _ in range(200):
        scores = rng.random(cue_count, np.float32)
        try:
            threshold = select_min_score(scores, rng.random(cue_count) < get_chance(scores), 0.05)
        except amserve.InvalidArgument:
            continue
        true_errors.append(get_true_error(threshold))
    assert np.count_nonzero(np.array(true_errors) > 0.05) <= 10
    if (model, cue_count) == ("falling", 4000):  # and the threshold is not needlessly high
        assert len(true_errors) > 170
        assert np.median(true_errors) > 0.025


def test_error_gives_the_number_of_examples_that_suffices():
    def select(cue_count):
        scores = np.linspace(0.5, 1, cue_count, dtype=np.float32)
        return select_min_score(scores, np.zeros(cue_count, bool), 0.01)

    with pytest.raises(amserve.InvalidArgument, match="268 more examples") as raised:
        select(100)
    assert select(raised.value.limit) == 0.5
    with pytest.raises(amserve.InvalidArgument, match="about 1 more"):
        select(raised.value.limit - 1)


def test_threshold_does_not_split_equal_scores():
    scores = np.float32([1] * 200 + [0.5] * 100)
    threshold = select_min_score(scores, np.arange(300) >= 250, 0.05)
    assert threshold == np.nextafter(np.float32(0.5), np.float32(1))


def test_a_wrong_hit_with_the_highest_score_does_not_end_the_search():
    scores = np.linspace(1, 0, 2000, dtype=np.float32)
    assert select_min_score(scores, np.arange(2000) < 2, 0.01) == 0


@pytest.mark.parametrize("max_error", [1e-300, 0.05, 1 - 1e-12])
def test_no_threshold_exists_if_every_hit_is_wrong(max_error):
    with pytest.raises(amserve.InvalidArgument, match="would not help"):
        select_min_score(np.linspace(0, 1, 500, dtype=np.float32), np.ones(500, bool), max_error)
