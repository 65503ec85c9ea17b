"""`amserve.jit` compared with the batched API, from compiled code and from Python."""

import gc
import os
import pickle
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numba import njit
from numba.core.errors import TypingError

import amserve
from amserve import InvalidArgument, jit
from tests.kernels import oracles
from tests.support.vectors import generate_normal


@njit
def call_compiled_wht(x, out):
    jit.wht(x, out)


@njit
def project_rows(projection, rows):
    out = np.empty((len(rows), projection.out_dim), np.float32)
    for i in range(len(rows)):
        projection.project(rows[i], out[i])
    return out


@njit(nogil=True)
def recall_then_train(memory, keys, values, out):
    for i in range(len(keys)):
        memory.recall(keys[i], out[i])
        memory.train(keys[i], values[i])
    return memory


@pytest.mark.parametrize("call", [call_compiled_wht, jit.wht])
def test_wht_matches_oracle_also_in_place(call):
    for width in (1, 2, 16, 256, 1 << 15):
        x, out = generate_normal(width), np.empty(width, np.float32)
        call(x, out)
        np.testing.assert_allclose(out, oracles.compute_wht(x), atol=1e-5)
        np.testing.assert_array_equal(out, amserve.wht(x))
        call(x, x)
        np.testing.assert_array_equal(x, out)


@pytest.mark.parametrize("arguments", [(3, 5), (100, 3000, 3, 7), (784, 10, 1), (300, 9000)])
def test_projection_matches_batched_projection(arguments):
    projection, rows = jit.Projection(*arguments), generate_normal(4, arguments[0])
    expected = amserve.RandomProjection(*arguments)(rows)
    np.testing.assert_array_equal(project_rows(projection, rows), expected)
    out = np.empty_like(expected[0])
    pickle.loads(pickle.dumps(projection)).project(rows[0], out)
    np.testing.assert_array_equal(out, expected[0])


@pytest.mark.parametrize(
    "options",
    [
        {"key_dim": 100, "value_dim": 7, "seed": 3},
        {"key_dim": 3, "value_dim": 1, "rate": 0.5},
        {"key_dim": 8, "preset": "AMTotal", "density": 4, "rate": 0.3},
    ],
)
def test_memory_is_bit_identical_to_total_channel(options):
    memory = jit.Memory(**options)
    keys = generate_normal(80, memory.key_dim)
    values = generate_normal(80, memory.value_dim, seed=1)
    keys[5] = 0
    expected, out = np.empty_like(values), np.empty_like(values)
    with amserve.open() as db:
        channel = db.create("c", kind="total", linear=False, **options)
        for row in range(80):
            expected[row] = channel.recall(keys[row]).values
            channel.train(keys[row : row + 1], values[row : row + 1])
    assert recall_then_train(memory, keys[:60], values[:60], out[:60]) is memory
    memory = pickle.loads(pickle.dumps(memory))
    for row in range(60, 80):
        memory.recall(keys[row], out[row])
        memory.train(keys[row], values[row])
    assert np.abs(expected).max() > 0.1
    np.testing.assert_array_equal(out, expected)


@pytest.mark.parametrize("call", [call_compiled_wht, jit.wht])
def test_invalid_shapes_are_rejected_without_writing(call):
    buffer = generate_normal(64)
    before = buffer.copy()
    for x, out, message in [
        (buffer[:6], buffer[8:14], "length of x must be a power of two"),
        (buffer[:0], buffer[:0], "length of x must be a power of two"),
        (buffer[:8], buffer[8:12], "length of out"),
        (buffer[:16:2], buffer[16:32:2], "contiguous"),
        (buffer[7::-1], buffer[16:32:2], "contiguous"),
        (buffer[:8], buffer[4:12], "overlaps"),
    ]:
        with pytest.raises(InvalidArgument, match=message):
            call(x, out)
    np.testing.assert_array_equal(buffer, before)


@pytest.mark.parametrize(
    ("call", "error"), [(call_compiled_wht, TypingError), (jit.wht, InvalidArgument)]
)
def test_invalid_types_are_rejected(call, error):
    read_only = generate_normal(8)
    read_only.flags.writeable = False
    for x, out, message in [
        (np.zeros(8), generate_normal(8), "x must be .* float32"),
        (generate_normal(8), generate_normal(1, 8), "out must be a one-dimensional"),
        (generate_normal(8), read_only, "out is read-only"),
    ]:
        with pytest.raises(error, match=message):
            call(x, out)


def test_rejected_call_leaves_memory_unchanged():
    memory, key, value = jit.Memory(4, value_dim=2), generate_normal(4), generate_normal(2)
    wide_memory, wide_key = jit.Memory(64, value_dim=2), generate_normal(64)
    memory.train(key, value)
    before = pickle.dumps((memory, wide_memory))
    for call, message in [
        (
            lambda: memory.train(generate_normal(5), value),
            "length of key must be the memory's key_dim",
        ),
        (lambda: memory.train(key, key), "length of value"),
        (lambda: memory.train(key * np.nan, value), "NaN"),
        (lambda: memory.train(key, value * 1e20), "magnitude above 1e"),
        (lambda: wide_memory.train(wide_key * 1e-12, value * 1e12), "times that of key"),
        (lambda: memory.recall(key, generate_normal(1)), "length of out"),
        (lambda: jit.Projection(4, 8).project(key, generate_normal(7)), "length of out"),
        (lambda: jit.Memory(4, width=9), "no option 'width'"),
    ]:
        with pytest.raises(InvalidArgument, match=message):
            call()
    assert pickle.dumps((memory, wide_memory)) == before
    with pytest.raises(InvalidArgument, match="diverges"):
        jit.Memory(8, preset="AMTotal").train(100 * generate_normal(8), generate_normal(8))


def test_concurrent_training_steps_are_serialised():
    # All rows are equal, so any order of atomic steps gives the same weights.
    keys, values = (np.repeat(generate_normal(1, 64, seed=seed), 500, 0) for seed in (0, 1))
    shared, sequential = jit.Memory(64, rate=0.001), jit.Memory(64, rate=0.001)

    def train_memory(memory):
        recall_then_train(memory, keys, values, np.empty_like(values))

    for _ in range(4):
        train_memory(sequential)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(train_memory, [shared] * 4))
    assert pickle.dumps(shared) == pickle.dumps(sequential)


def test_compiled_code_releases_memory_and_rejects_global():
    memory, rows = jit.Memory(8), generate_normal(2, 8)
    recall_then_train(memory, rows, rows, rows.copy())
    reference = weakref.ref(memory)
    del memory
    gc.collect()
    assert reference() is None
    projection = jit.Projection(8, 8)
    with pytest.raises(InvalidArgument, match="as an argument"):
        njit(lambda x: projection.project(x, x))(rows[0])


SCRIPT = """
import numba, numpy as np, amserve

@numba.njit(cache=True, parallel=True)
def transform_rows(rows):
    for i in numba.prange(len(rows)):
        amserve.jit.wht(rows[i], rows[i])

@numba.njit(cache=True, parallel=True)
def recall_rows(memory, rows):
    memory.train(rows[0], rows[1])
    for i in numba.prange(len(rows)):
        memory.recall(rows[i], rows[i])

rows = np.random.default_rng(0).random((99, 64), np.float32)
expected = amserve.wht(rows)
transform_rows(rows)  # on a cache hit, this runs before amserve.jit is imported
assert (rows == expected).all()
channel = amserve.open().create("c", kind="total", key_dim=64, linear=False)
channel.train(rows[0], rows[1])
recall_rows(amserve.jit.Memory(64), rows)
assert (rows == channel.recall(expected).values).all()
print([len(function.stats.cache_hits) for function in (transform_rows, recall_rows)])
"""


def test_cached_parallel_functions_load_in_new_process(tmp_path):
    (script := tmp_path / "user.py").write_text(SCRIPT)
    environment = os.environ | {"NUMBA_NUM_THREADS": "2", "NUMBA_CACHE_DIR": str(tmp_path)}
    for expected_hits in ("[0, 0]", "[1, 1]"):
        result = subprocess.run(
            [sys.executable, "-W", "error", script], env=environment, capture_output=True, text=True
        )
        assert result.stdout.strip() == expected_hits, result.stderr
