"""Limits BLAS to one thread while the executor's threads run. Idle BLAS threads spin, and BLAS sums
would depend on the thread count.

In MKL, and in OpenBLAS built on OpenMP, the limit applies to the thread that sets it. In other
builds it applies to the process, so it is restored only when the last context exits.
"""

import contextlib
import functools
import os
import threading
from collections.abc import Iterator

import scipy.linalg  # noqa: F401  (loads SciPy's BLAS before the controller scans for libraries)
from threadpoolctl import LibController, ThreadpoolController


@functools.cache
def _get_controller() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


@functools.cache
def _get_limit_scopes() -> dict[LibController, bool]:
    """Return, for each library, whether its limit is per thread."""
    return {
        library: library.info(debugging_info=True)["thread_limit_scope"] == "current_thread"
        for library in _get_controller().lib_controllers
    }


def _set_limits(limits: dict[LibController, int]) -> None:
    # threadpoolctl ignores every other thread until the one that set a limit has left a `limit`
    # block. This block has no libraries, so leaving it restores nothing.
    with _get_controller().select(user_api=[]).limit():
        for library, count in limits.items():
            library.set_num_threads(count)


class _LimitCounter:
    def __init__(self, is_per_thread: bool) -> None:
        self.is_per_thread, self.count = is_per_thread, 0
        self.original_limits: dict[LibController, int] = {}

    def acquire_limit(self) -> None:
        if not self.count:
            libraries = (
                library
                for library, scope in _get_limit_scopes().items()
                if scope == self.is_per_thread
            )
            self.original_limits = self.original_limits or {
                library: library.num_threads for library in libraries
            }
            if self.original_limits:
                _set_limits(dict.fromkeys(self.original_limits, 1))
        self.count += 1

    def release_limit(self) -> None:
        self.count -= 1
        if not self.count and self.original_limits:
            _set_limits(self.original_limits)
            self.original_limits = {}


class _ThreadLimitCounter(_LimitCounter, threading.local):
    pass


_lock, _process_counter, _thread_counter = (
    threading.Lock(),
    _LimitCounter(False),
    _ThreadLimitCounter(True),
)


def _reset_after_fork() -> None:
    global _lock
    _lock, _process_counter.count = threading.Lock(), _thread_counter.count


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_after_fork)


def is_blas_limited() -> bool:
    """Whether this thread has limited BLAS. Pool threads that work for it must then do so too."""
    return _thread_counter.count > 0


@contextlib.contextmanager
def limit_blas_threads() -> Iterator[None]:
    with _lock:
        _process_counter.acquire_limit()
        _thread_counter.acquire_limit()
    try:
        yield
    finally:
        with _lock:
            _thread_counter.release_limit()
            _process_counter.release_limit()
