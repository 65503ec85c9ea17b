import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.lib.stride_tricks import sliding_window_view

from amserve import InvalidArgument, RandomProjection
from amserve.encoders import Patches

IMAGES = np.random.default_rng(0).integers(256, size=(3, 12, 10), dtype=np.uint8)


def build_pooling_weights(pixels, grid):
    """Return the linear interpolation weights of one axis, of shape (cells, pixels)."""
    cells = min(grid, pixels)
    centres = (np.arange(cells) + 0.5) * pixels / cells
    return np.array([np.interp(np.arange(pixels) + 0.5, centres, row) for row in np.eye(cells)])


def compute_squared_key(image, patch, filters, grid, seed):
    """Return the squared key of `image`, in float64, with the filters as an explicit matrix."""
    height, width, _ = image.shape
    image = (image - image.min()) / (np.ptp(image) or 1)
    margins = (patch - 1) // 2, patch // 2
    padded = np.pad(image, (margins, margins, (0, 0)), "edge")
    patches = sliding_window_view(padded, (patch, patch), (0, 1)).reshape(height, width, -1)
    size = patches.shape[-1]
    patches = patches - patches.mean(axis=-1, keepdims=True)
    patches /= np.sqrt(size * (patches.var(axis=-1, keepdims=True) + 0.004))
    matrix = RandomProjection(size, filters, seed=seed)(np.eye(size)) * np.sqrt(filters)
    activations = np.maximum(patches @ matrix - 0.5, 0)
    y_weights, x_weights = build_pooling_weights(height, grid), build_pooling_weights(width, grid)
    sums = np.einsum("ay,bx,yxf->abf", y_weights, x_weights, activations, optimize=True)
    return sums.ravel() * len(y_weights) * len(x_weights) / (height * width)


@given(
    shape=st.tuples(st.integers(1, 21), st.integers(1, 37), st.sampled_from([1, 1, 3, 4])),
    patch=st.integers(2, 9),
    filters=st.sampled_from([16, 48, 64, 528]),
    grid=st.integers(1, 8),
    seed=st.integers(0, 9),
)
def test_keys_match_float64_reference(shape, patch, filters, grid, seed):
    images = np.random.default_rng(seed).random((2, *shape), np.float32)
    images[1, :, : shape[1] // 2] = 0
    keys = Patches(shape, patch, filters, grid, seed)(images)
    for image, key in zip(images.astype(np.float64), keys, strict=True):
        expected = compute_squared_key(image, patch, filters, grid, seed)
        np.testing.assert_allclose(key**2, expected, atol=2e-5)


def test_keys_are_invariant_to_layout_brightness_and_contrast():
    encode = Patches((12, 10))
    keys = encode(IMAGES)
    assert keys.shape == (3, encode.out_dim)
    np.testing.assert_array_equal(encode(IMAGES.reshape(3, -1).tolist()), keys)
    np.testing.assert_array_equal(encode(np.asfortranarray(IMAGES)[1]), keys[1])
    np.testing.assert_array_equal(encode(IMAGES[1].ravel()), keys[1])
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(encode))(IMAGES), keys)
    for rescaled in (IMAGES / 255, IMAGES - 1000.0, IMAGES * 1e12, IMAGES * 2.0**-140):
        np.testing.assert_allclose(encode(rescaled) ** 2, keys**2, atol=1e-5)
    assert encode(IMAGES[:0]).shape == (0, encode.out_dim)
    assert not encode(np.full((12, 10), 7)).any()


def test_shifted_image_is_nearest_by_key_but_not_by_pixels():
    images = np.random.default_rng(1).random((30, 28, 28)) < 0.03
    encode = Patches((28, 28))

    def compute_accuracy(keys, cues):
        distances = np.linalg.norm(cues[:, None] - keys, axis=-1)
        return np.mean(distances.argmin(axis=1) == np.arange(30))

    shifted = np.roll(images, 1, axis=2)
    assert compute_accuracy(encode(images), encode(shifted)) == 1
    assert compute_accuracy(images.reshape(30, -1) * 1.0, shifted.reshape(30, -1) * 1.0) < 0.3


def test_keys_are_robust_to_noise_on_flat_background():
    square = np.pad(np.ones((8, 8)), 10)
    clean, noisy = Patches((28, 28))([square, np.random.default_rng(2).normal(square, 0.01)])
    assert np.linalg.norm(noisy - clean) < 0.1 * np.linalg.norm(clean)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Patches(784), r"must be \(height, width\)"),
        (lambda: Patches((3, 32, 32)), "last axis"),
        (lambda: Patches((0, 5)), "height"),
        (lambda: Patches((5, 5), filters=24), "multiple of 16"),
        (lambda: Patches((5, 5), grid=1000), "grid"),
        (lambda: Patches((5, 5), patch=2.5), "patch"),
        (lambda: Patches((10, 12))(IMAGES), r"got \(3, 12, 10\)"),
        (lambda: Patches((12, 10))(5), r"got \(\)"),
        (lambda: Patches((12, 10))(IMAGES * [[[1]], [[np.nan]], [[1]]]), "row 1 contains NaN"),
    ],
)
def test_invalid_arguments_are_rejected(call, message):
    with pytest.raises(InvalidArgument, match=message):
        call()
