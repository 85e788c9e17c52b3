"""Hooks around Numba's compiler: a terminal notice, timing, and safety under Ctrl-C and fork."""

import contextlib
import gc
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any

from numba.core import event
from numba.core.compiler_lock import global_compiler_lock

PACKAGE_PREFIX = __name__.partition(".")[0] + "."
COMPILE_NOTICE = "widemargin: compiling for this processor (a few seconds, first use only)"


class _DeferredInterrupt(event.Listener):
    """Defers SIGINT until the next compiler pass starts. Inside an LLVM callback, KeyboardInterrupt
    would be swallowed and leave a partly compiled function."""

    def __init__(self) -> None:
        self.original_handler: Any = None
        self.is_pending = False

    def install_handler(self) -> None:
        if _is_main_thread() and callable(signal.getsignal(signal.SIGINT)):
            self.original_handler = signal.signal(signal.SIGINT, self._record_signal)

    def restore_handler(self) -> None:
        if self.original_handler is not None and _is_main_thread():
            signal.signal(signal.SIGINT, self.original_handler)
            self.original_handler = None
            if self.is_pending:
                self.is_pending = False
                signal.raise_signal(signal.SIGINT)

    def _record_signal(self, *_: Any) -> None:
        self.is_pending = True

    def on_start(self, compiler_pass: Any) -> None:
        if self.is_pending:
            self.restore_handler()

    def on_end(self, compiler_pass: Any) -> None:
        pass


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


class _CompilationTracker(event.Listener):
    def __init__(self) -> None:
        self.has_printed_notice = self.has_disabled_gc = False
        self.depth, self.start_time, self.seconds = 0, 0.0, 0.0

    def on_start(self, compile_event: Any) -> None:
        module_name = str(compile_event.data["dispatcher"].py_func.__module__)
        is_package_code = module_name.startswith(PACKAGE_PREFIX)
        self.enter_compilation(is_package_code)
        if (
            is_package_code
            and not self.has_printed_notice
            and sys.stderr is not None
            and sys.stderr.isatty()
        ):
            self.has_printed_notice = True
            print(COMPILE_NOTICE, file=sys.stderr, flush=True)

    def on_end(self, _: Any) -> None:
        self.exit_compilation()

    def enter_compilation(self, is_package_code: bool) -> None:
        if not self.depth:  # one thread compiles at a time, but callees nest
            self.start_time = time.monotonic()
            if is_package_code:
                _interrupt.install_handler()
                # Garbage collection of the compiler's many objects would take a sixth of the time.
                self.has_disabled_gc = gc.isenabled()
                gc.disable()
        self.depth += 1

    def exit_compilation(self) -> None:
        self.depth -= 1
        if not self.depth:
            self.seconds += time.monotonic() - self.start_time
            if self.has_disabled_gc:
                self.has_disabled_gc = False
                gc.enable()
            _interrupt.restore_handler()


_tracker, _interrupt = _CompilationTracker(), _DeferredInterrupt()
event.register("numba:compile", _tracker)
event.register("numba:run_pass", _interrupt)
if hasattr(os, "register_at_fork"):
    # A fork waits for any compilation on another thread, or the child would inherit a held lock.
    os.register_at_fork(
        before=global_compiler_lock.acquire,
        after_in_parent=global_compiler_lock.release,
        after_in_child=global_compiler_lock.release,
    )


@contextlib.contextmanager
def track_compilation() -> Iterator[None]:
    """Wrap the loading of cached code, which also uses LLVM but triggers no Numba event."""
    _tracker.enter_compilation(is_package_code=True)
    try:
        yield
    finally:
        _tracker.exit_compilation()


def get_compile_seconds() -> float:
    current_seconds = time.monotonic() - _tracker.start_time if _tracker.depth else 0.0
    return _tracker.seconds + current_seconds
