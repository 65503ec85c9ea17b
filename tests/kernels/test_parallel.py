import multiprocessing
import threading

import numpy as np
import pytest

from amserve.kernels import parallel
from amserve.kernels.parallel import MIN_CHUNK_NANOS, detect_thread_count, run_in_parallel


@pytest.fixture(autouse=True)
def two_threads(monkeypatch):
    monkeypatch.setattr(parallel, "THREAD_COUNT", 2)


def count_visits(visits, start, stop):
    visits[start:stop] += 1


def assert_two_threads_run():
    barrier = threading.Barrier(2, timeout=20)
    run_in_parallel(lambda start, stop: barrier.wait(), 2, MIN_CHUNK_NANOS)


@pytest.mark.parametrize("row_count", [0, 1, 2, 7, 1001])
def test_nested_calls_visit_each_row_once(row_count):
    def run_nested(start, stop):
        for row in range(start, stop):
            run_in_parallel(count_visits, row_count, MIN_CHUNK_NANOS, visits[row])

    visits = np.zeros((5, row_count))
    run_in_parallel(run_nested, 5, MIN_CHUNK_NANOS)
    assert (visits == 1).all()


def test_small_batch_runs_as_one_call_on_calling_thread():
    calls = []
    run_in_parallel(lambda *span: calls.append((threading.current_thread(), span)), 100, 10)
    assert calls == [(threading.current_thread(), (0, 100))]


def test_pool_exception_propagates_to_caller():
    caller, barrier = threading.current_thread(), threading.Barrier(2, timeout=20)

    def raise_in_pool(start, stop):
        barrier.wait()
        if threading.current_thread() is not caller:
            raise MemoryError

    with pytest.raises(MemoryError):
        run_in_parallel(raise_in_pool, 2, MIN_CHUNK_NANOS)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_forked_child_gets_new_pool():
    assert_two_threads_run()
    child = multiprocessing.get_context("fork").Process(target=assert_two_threads_run)
    child.start()
    child.join()
    assert child.exitcode == 0


def test_environment_variable_overrides_cpu_quota(monkeypatch):
    monkeypatch.setattr(parallel, "read_cpu_quota", lambda: 0.5)
    monkeypatch.delenv("AMSERVE_THREADS", raising=False)
    assert detect_thread_count() == 1
    monkeypatch.setenv("AMSERVE_THREADS", "5")
    assert detect_thread_count() == 5
    monkeypatch.setenv("AMSERVE_THREADS", "0")
    with pytest.raises(ImportError, match="positive integer"):
        detect_thread_count()
