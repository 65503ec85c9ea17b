import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from amserve import InvalidArgument, RandomProjection
from amserve.encoders import Reservoir
from tests.kernels import oracles

SERIES = np.random.default_rng(0).standard_normal((200, 3), np.float32)


@pytest.mark.parametrize(("leak", "input_scale"), [(1, 0.1), (0.3, 1), (1, 30)])
def test_keys_match_float64_reference(leak, input_scale):
    projected_inputs = RandomProjection(3, 64)(SERIES) * input_scale * np.sqrt(64 / 3)
    flips, biases = oracles.generate_signs(3, 64)[2], np.linspace(-1, 1, 64) * 0.4 * np.sqrt(3)
    state = np.zeros(64)
    keys = Reservoir(3, 50, 0.7, leak, input_scale, bias=0.4)(SERIES)
    for projected, key in zip(projected_inputs, keys, strict=True):
        activation = np.tanh(0.7 * oracles.compute_wht(flips * state) + projected + biases)
        state = (1 - leak) * state + leak * activation
        np.testing.assert_allclose(key, state[:50], atol=2e-4)


@given(
    split_points=st.lists(st.integers(0, 200), max_size=5),
    units=st.sampled_from([1, 16, 100, 1024]),
)
def test_chunked_series_matches_single_call_across_state_transfer(split_points, units):
    reservoir, keys = Reservoir(3, units, leak=0.8), []
    for index, chunk in enumerate(np.split(SERIES, sorted(split_points))):
        keys.append(reservoir(chunk))
        if index % 3 == 1:
            reservoir = pickle.loads(pickle.dumps(reservoir))
        elif index % 3 == 2:
            saved, reservoir = reservoir.state.tolist(), Reservoir(3, units, leak=0.8)
            reservoir.state = saved
    reservoir.reset()
    np.testing.assert_array_equal(np.concatenate(keys), reservoir(SERIES))


def test_single_steps_and_flat_series_match_batch():
    stepped = Reservoir(3, 32)
    np.testing.assert_array_equal([stepped(row) for row in SERIES], Reservoir(3, 32)(SERIES))
    assert stepped([]).shape == (0, 32)
    stepped, expected = Reservoir(1, 32), Reservoir(1, 32)(SERIES[:, :1])
    np.testing.assert_array_equal([stepped(scalar) for scalar in SERIES[:, 0].tolist()], expected)
    np.testing.assert_array_equal(Reservoir(1, 32)(SERIES[:, 0]), expected)


def test_recent_inputs_are_decodable_and_initial_state_fades():
    series = np.random.default_rng(1).standard_normal(900)
    keys = Reservoir(1, 128, input_scale=0.02)(series)
    weights, *_ = np.linalg.lstsq(keys[100:700], series[90:690])
    assert np.std(keys[700:] @ weights - series[690:890]) < 0.05
    late_start_keys = Reservoir(1, 128, input_scale=0.02)(series[700:])
    np.testing.assert_allclose(late_start_keys[-1], keys[-1], atol=1e-5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda r: r([[1, 2, 3], [1, np.inf, 3]]), "row 1 contains NaN"),
        (lambda r: r(SERIES[:, :2]), "expected 3, got 2"),
        (lambda r: r(SERIES[None]), "step_count, in_dim"),
        (lambda r: setattr(r, "state", np.ones(5)), "expected 16, got 5"),
        (lambda r: setattr(r, "state", np.full(16, np.nan)), "NaN"),
        (lambda r: Reservoir(3, leak=0), "leak"),
        (lambda r: Reservoir(3, radius=np.nan), "radius"),
    ],
)
def test_invalid_arguments_are_rejected_without_state_change(call, message):
    reservoir = Reservoir(3, 16)
    before = reservoir(SERIES)[-1]
    with pytest.raises(InvalidArgument, match=message):
        call(reservoir)
    np.testing.assert_array_equal(reservoir.state, before)
