import subprocess
import sys
import threading
import time
from concurrent.futures import CancelledError, ThreadPoolExecutor

import pytest
from threadpoolctl import threadpool_info

from widemargin.engine.runtime import blas
from widemargin.engine.runtime.blas import limit_blas_threads
from widemargin.engine.runtime.threads import Executor, resolve_thread_count


def test_map_preserves_order_and_runs_concurrently():
    barrier = threading.Barrier(2, timeout=30)
    assert Executor(2).map(lambda item: (barrier.wait(), item)[1], range(6)) == list(range(6))


def is_cancelled(executor):
    try:
        return executor.check_cancelled()
    except CancelledError:
        return True


@pytest.mark.parametrize("failing_item", [0, 1])
def test_error_in_any_thread_cancels_others_and_is_raised(failing_item):
    started, executor = [], Executor(2)

    def process_item(item):
        started.append(item)
        if item == failing_item:
            raise KeyError(item)
        while not is_cancelled(executor):
            time.sleep(0.001)

    with pytest.raises(KeyError):
        executor.map(process_item, range(10_000))
    assert len(started) <= 2


def test_nested_executors_do_not_deadlock():
    executor = Executor(8)
    assert (
        executor.map(lambda a: sum(executor.split_threads(2).map(abs, range(a))), range(20))[-1]
        == 171
    )


def test_thread_count_follows_joblib(monkeypatch):
    default_count = resolve_thread_count(None)
    assert resolve_thread_count(3) == 3
    assert resolve_thread_count(-1) >= resolve_thread_count(-2) >= 1
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # as a local Dask cluster does
    assert resolve_thread_count(None) == default_count
    code = (
        "from widemargin.engine.runtime import threads; print(threads.resolve_thread_count(None))"
    )
    assert subprocess.check_output([sys.executable, "-c", code]).strip() == b"1"


class PerThreadLibrary(threading.local):
    """A mock with a per-thread limit, like MKL or OpenBLAS built on OpenMP."""

    num_threads = 8

    def set_num_threads(self, count):
        self.num_threads = count


@pytest.fixture(params=["installed", "per thread"])
def get_blas_limits(request, monkeypatch):
    """A function that returns the BLAS thread limits of the calling thread."""
    if request.param == "installed":
        return lambda: {
            info["num_threads"] for info in threadpool_info() if info["user_api"] == "blas"
        }
    library = PerThreadLibrary()
    monkeypatch.setattr(blas, "_get_limit_scopes", lambda: {library: True})
    return lambda: {library.num_threads}


@pytest.mark.parametrize("first_to_exit", [0, 1])
def test_blas_limit_applies_per_context_and_is_restored_in_any_exit_order(
    first_to_exit, get_blas_limits
):
    with ThreadPoolExecutor(1) as one, ThreadPoolExecutor(1) as other:
        threads, contexts = (one, other), (limit_blas_threads(), limit_blas_threads())
        before = [thread.submit(get_blas_limits).result() for thread in threads]
        for thread, context in zip(threads, contexts, strict=True):
            thread.submit(context.__enter__).result()
        for exiting in first_to_exit, 1 - first_to_exit:
            assert threads[exiting].submit(get_blas_limits).result() == {1}
            threads[exiting].submit(contexts[exiting].__exit__, None, None, None).result()
        assert [thread.submit(get_blas_limits).result() for thread in threads] == before
        with limit_blas_threads():
            assert get_blas_limits() == {1}


def test_pool_threads_limit_blas_only_if_caller_does(get_blas_limits):
    barrier, before = threading.Barrier(2, timeout=30), get_blas_limits()

    def read_limits(_):
        barrier.wait()
        return get_blas_limits()

    with limit_blas_threads():
        assert Executor(2).map(read_limits, range(2)) == [{1}, {1}]
    assert Executor(2).map(read_limits, range(2)) == [before, before]
