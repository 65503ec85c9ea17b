import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.linalg import hadamard

from amserve import InvalidArgument, wht
from amserve.kernels.transform import aligned_empty
from tests.support.vectors import generate_normal


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.integers(0, 14), st.lists(st.integers(0, 3), max_size=2), st.integers(0, 15))
def test_wht_is_involution_in_place_at_any_alignment(power, batch, offset):
    x = generate_normal(*batch, 1 << power)
    buffer = aligned_empty(x.size + 48)
    buffer[:] = 7
    region = slice(16 + offset, 16 + offset + x.size)
    view = buffer[region].reshape(x.shape)
    view[...] = x
    assert wht(view, out=view) is view
    np.testing.assert_array_equal(view, wht(x))
    np.testing.assert_allclose(wht(view), x, atol=1e-5)
    assert (np.delete(buffer, region) == 7).all()


@pytest.mark.parametrize(
    "convert",
    [
        np.ndarray.tolist,
        np.asfortranarray,
        lambda x: x.astype(np.float64),
        lambda x: x.astype(np.int16),
        lambda x: x.astype(">f4"),
        lambda x: np.repeat(x, 2, axis=1)[:, ::2],
        lambda x: np.broadcast_to(x, x.shape),
        lambda x: np.frombuffer(b"." + x.tobytes(), np.float32, offset=1).reshape(x.shape),
    ],
)
def test_wht_accepts_array_like_without_mutating_it(convert):
    x = np.round(9 * generate_normal(3, 64))
    converted = convert(x.copy())
    result = wht(converted)
    assert result.dtype == np.float32
    np.testing.assert_allclose(result, x @ hadamard(64) / 8, atol=1e-5)
    np.testing.assert_array_equal(converted, x)


def test_wht_writes_to_strided_out():
    x = generate_normal(32, 32)
    expected = wht(x.T)
    out = np.empty((32, 64), np.float32)[:, ::2]
    np.testing.assert_array_equal(wht(x.T, out=out), expected)
    wht(x.T, out=x.T)
    np.testing.assert_array_equal(x.T, expected)


@pytest.mark.parametrize(
    ("x", "out", "message"),
    [
        (generate_normal(384), None, "power of two, got 384; pad it to 512"),
        (generate_normal(4, 0), None, "power of two, got 0"),
        (3.0, None, "got a scalar"),
        (["a", "b"], None, "real numbers"),
        (np.ones(4, complex), None, "real numbers"),
        (generate_normal(4), [0.0] * 4, "float32, got list"),
        (generate_normal(4), np.zeros(4), "float32, got float64"),
        (generate_normal(4), generate_normal(2, 4), "shape of x"),
        (generate_normal(4), np.broadcast_to(generate_normal(4), 4), "read-only"),
    ],
)
def test_wht_rejects_invalid_arguments(x, out, message):
    with pytest.raises(InvalidArgument, match=message):
        wht(x, out=out)


@pytest.mark.parametrize("width", [8, 1 << 17])
def test_wht_rejects_partly_overlapping_out(width):
    buffer = generate_normal(width + 4)
    with pytest.raises(InvalidArgument, match="partly overlaps"):
        wht(buffer[:width], out=buffer[4:])
    np.testing.assert_array_equal(buffer, generate_normal(width + 4))
