"""A process-wide pool of threads for compiled functions, which release the GIL."""

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError
from queue import SimpleQueue
from typing import TypeVar

import joblib

from widemargin.engine.runtime.blas import is_blas_limited, limit_blas_threads

Item = TypeVar("Item")
Result = TypeVar("Result")

# Less work than this stays on one thread. Waking a thread and joining it takes about a tenth of it.
MIN_PARALLEL_SECONDS = 3e-4
# Compiled code ignores Ctrl-C, so no call is given more work than this.
MAX_CALL_SECONDS = 0.05
# Read once, as OpenMP does, because a local Dask cluster later sets the variable for its workers.
_OMP_NUM_THREADS = os.environ.get("OMP_NUM_THREADS", "")


class _PoolTask:
    """Work for a pool thread. It is skipped if `cancel_or_wait` takes the lock first."""

    def __init__(self, work: Callable[[], None]) -> None:
        self._work: Callable[[], None] | None = work
        self._lock = threading.Lock()

    def execute(self) -> None:
        with self._lock:
            if self._work is not None:
                self._work()

    def cancel_or_wait(self) -> None:
        """Wait for the task if it has started. Otherwise cancel it, since no work remains."""
        with self._lock:
            self._work = None


class _ThreadPool:
    """The futures of a `ThreadPoolExecutor` would cost as much as a short job saves."""

    def __init__(self) -> None:
        self._tasks: SimpleQueue[_PoolTask] = SimpleQueue()
        self._idle_tokens: list[None] = []
        self._start_tokens = [None] * max(4, os.cpu_count() or 1)

    def submit(self, task: _PoolTask) -> None:
        try:
            self._idle_tokens.pop()
        except IndexError:
            # No thread can start during interpreter shutdown; the caller then does all the work.
            with contextlib.suppress(IndexError, RuntimeError):
                self._start_tokens.pop()
                threading.Thread(target=self._run_worker, name="widemargin", daemon=True).start()
        self._tasks.put(task)

    def _run_worker(self) -> None:
        while True:
            self._tasks.get().execute()
            if self._tasks.empty():
                self._idle_tokens.append(None)


_get_pool = functools.cache(_ThreadPool)

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_get_pool.cache_clear)  # threads do not survive a fork


@functools.cache
def _count_usable_cores() -> int:
    return joblib.cpu_count()  # honours affinity and container quotas


def resolve_thread_count(n_jobs: int | None) -> int:
    """None means all usable cores, up to the OMP_NUM_THREADS that joblib sets in a worker."""
    if n_jobs is None:
        core_count = _count_usable_cores()
        is_limited = _OMP_NUM_THREADS.isdecimal()
        return min(core_count, int(_OMP_NUM_THREADS) or 1) if is_limited else core_count
    return n_jobs if n_jobs > 0 else max(1, _count_usable_cores() + 1 + n_jobs)


class Executor:
    """The thread budget of one fit or prediction. An error or Ctrl-C cancels all its threads."""

    def __init__(self, size: int = 1, cancelled: list[bool] | None = None) -> None:
        self.size = size
        self._cancelled = cancelled or [False]  # shared with the executors split from this one

    def split_threads(self, task_count: int) -> "Executor":
        """Return the executor for each of `task_count` concurrent tasks."""
        return Executor(max(1, self.size // task_count), self._cancelled)

    def check_cancelled(self) -> None:
        if self._cancelled[0]:
            raise CancelledError

    def run_parallel(self, work: Callable[[], None], max_threads: int) -> None:
        """Call `work` on up to `max_threads` threads, including this one. The calls must divide one
        job among themselves."""
        self.check_cancelled()
        if min(max_threads, self.size) <= 1:
            return work()
        errors: list[BaseException] = []
        pool_work = functools.partial(self._run_on_pool_thread, work, is_blas_limited(), errors)
        tasks = [_PoolTask(pool_work) for _ in range(min(max_threads, self.size) - 1)]
        try:
            for task in tasks:
                _get_pool().submit(task)
            with contextlib.suppress(CancelledError):  # a pool thread's error is raised below
                work()
            for task in tasks:
                task.cancel_or_wait()
            if errors:
                raise errors[0]
            self.check_cancelled()
        except BaseException:
            self._cancelled[0] = True
            for task in tasks:
                task.cancel_or_wait()
            raise

    def _run_on_pool_thread(
        self, work: Callable[[], None], limits_blas: bool, errors: list[BaseException]
    ) -> None:
        try:
            with limit_blas_threads() if limits_blas else contextlib.nullcontext():
                work()
        except CancelledError:
            pass
        except BaseException as error:
            errors.append(error)
            self._cancelled[0] = True

    def map(
        self,
        function: Callable[[Item], Result],
        items: Sequence[Item],
        max_threads: int | None = None,
    ) -> list[Result]:
        """Return `function` of each item, in order. Items are assigned to threads dynamically."""
        if len(items) == 1:
            self.check_cancelled()
            return [function(items[0])]
        results: dict[int, Result] = {}
        pending, lock = enumerate(items), threading.Lock()

        def process_items() -> None:
            while True:
                self.check_cancelled()
                with lock:
                    entry = next(pending, None)
                if entry is None:
                    return
                results[entry[0]] = function(entry[1])

        self.run_parallel(process_items, min(len(items), max_threads or self.size))
        return [results[index] for index in range(len(items))]
