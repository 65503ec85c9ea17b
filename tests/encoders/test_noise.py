import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from amserve import InvalidArgument
from amserve.encoders import GaussianNoise


def test_samples_are_normal_and_uncorrelated():
    samples = GaussianNoise()(1000, 4096).astype(np.float64)
    flat = samples.ravel()
    assert stats.kstest(flat[:200_000], "norm").pvalue > 0.01
    assert flat.std() == pytest.approx(1, abs=1e-3)
    assert np.mean(np.abs(flat) > 3.5) == pytest.approx(2 * stats.norm.sf(3.5), rel=0.1)
    assert np.abs(samples.mean(axis=0)).max() < 5 / np.sqrt(1000)
    for lag in (1, 2, 2048, 4096):
        assert abs(np.mean(flat[lag:] * flat[:-lag])) < 2e-3
    # The documented limitation: independent samples would give 1.
    assert (samples**2).sum(axis=1).var() / (2 * 4096) == pytest.approx(0.4, abs=0.06)


@given(counts=st.lists(st.sampled_from([0, 1, 5, 4095, 4096, 70_000]), min_size=1, max_size=6))
def test_chunked_calls_match_single_call_across_pickling(counts):
    noise, chunks = GaussianNoise(3), []
    for count in counts:
        chunks.append(noise(count))
        noise = pickle.loads(pickle.dumps(noise))
    np.testing.assert_array_equal(np.concatenate(chunks), GaussianNoise(3)(sum(counts)))
    assert (GaussianNoise(3)(9) != GaussianNoise(4)(9)).all()


@pytest.mark.parametrize("length", [-1, 2.0, (2, 3), None])
def test_invalid_axis_length_is_rejected(length):
    with pytest.raises(InvalidArgument, match="shape must be an integer"):
        GaussianNoise()(length)
