"""The rolling error's weights and time budget, under a simulated clock."""

import numpy as np
import pytest

import amserve
from amserve.api.messages import TrainRequest
from amserve.engine import rolling_error
from tests.support.vectors import generate_unit_rows


def test_mean_does_not_depend_on_the_batch_size_and_forgets_old_rows():
    batched, single = rolling_error.RollingError(), rolling_error.RollingError()
    for error, row_count in (1, 5000), (0, 500):
        batched.add_errors(np.full(row_count, error, np.float32))
        for _ in range(row_count):
            single.add_errors(np.float32([error]))
    assert batched.value == pytest.approx(single.value) == pytest.approx(1 / np.e, abs=1e-3)


def test_sampling_takes_a_bounded_share_of_the_time(monkeypatch):
    clock, tracker, sizes = [1000.0], rolling_error.RollingError(), []
    monkeypatch.setattr(rolling_error, "perf_counter", lambda: clock[0])
    request = TrainRequest("c", generate_unit_rows(1000, 4), labels=list(range(1000)))

    def compute_errors(sample):
        np.testing.assert_array_equal(sample.keys, request.keys[sample.labels])
        clock[0] += 0.01  # ten times as long as a train
        sizes.append(sample.row_count)

    for _ in range(20_000):
        clock[0] += 0.001
        if clock[0] >= tracker.next_sample_time:
            tracker.measure_sample(request, compute_errors)
    assert 0.01 < 0.01 * len(sizes) / (clock[0] - 1000) < 0.03
    assert set(sizes) == {125}


@pytest.mark.parametrize("kind", ["elm", "switchnet", "total"])
def test_default_training_measures_rows_before_it_learns_them(kind, monkeypatch):
    monkeypatch.setattr(rolling_error, "perf_counter", lambda: 0.0)  # no time is ever spent
    channel, keys = (
        amserve.open().create("c", kind, key_dim=8, value_dim=1),
        generate_unit_rows(400, 8),
    )
    channel.train(keys[:300], keys[:300, :1])
    assert channel.info()["rolling_error"] is None
    predictions = channel.recall(keys[300:], min_score=-1).values
    channel.train(keys[300:], keys[300:, :1] + 1)
    expected = np.abs(predictions - keys[300:, :1] - 1).mean()
    assert channel.info()["rolling_error"] == pytest.approx(expected, abs=1e-4)
