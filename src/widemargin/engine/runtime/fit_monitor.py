"""The time limit and the progress bar of a fit."""

import copy
import math
import time
from collections.abc import Hashable
from typing import Any, Self

from widemargin.engine.runtime.compiling import get_compile_seconds


def read_clock() -> float:
    """Return seconds on a monotonic clock that excludes compilation, as `max_time` does."""
    return time.monotonic() - get_compile_seconds()


class FitMonitor:
    """Shared by all the problems of one fit. Use it as a context manager."""

    def __init__(self, max_time: float | None = None, title: str | None = None) -> None:
        self._max_time = math.inf if max_time is None else max_time
        self._deadline = math.inf if max_time is None else read_clock() + max_time
        self._title = title
        self._bar: Any = None
        self._initial_gaps: dict[Hashable, float] = {}
        self._completed_fractions: dict[Hashable, float] = {}

    def __enter__(self) -> Self:
        if self._title is not None:
            from rich import progress
            from rich.console import Console

            self._bar = progress.Progress(
                progress.TextColumn("{task.description}"),
                progress.BarColumn(),
                progress.TaskProgressColumn(),
                progress.TextColumn("{task.fields[gap]}"),
                progress.TimeElapsedColumn(),
                console=Console(stderr=True),
                redirect_stdout=False,
                redirect_stderr=False,
            )
            self._task = self._bar.add_task(self._title, total=0, gap="")
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.stop()

    def add_tasks(self, n_problems: int) -> None:
        if self._bar is not None:
            self._bar.update(self._task, total=self._bar.tasks[0].total + n_problems)

    def without_progress(self, time_fraction: float = 1.0) -> "FitMonitor":
        """Return a monitor without a progress bar, which expires after `time_fraction` of
        `max_time`."""
        reserved_seconds = (
            (1 - time_fraction) * self._max_time if self._max_time < math.inf else 0.0
        )
        return FitMonitor(self.get_remaining_seconds() - reserved_seconds)

    def with_timeout(self, seconds: float) -> "FitMonitor":
        """Return a monitor that shares this progress bar, and expires `seconds` from now."""
        monitor = copy.copy(self)
        monitor._deadline = read_clock() + seconds
        return monitor

    def get_remaining_seconds(self) -> float:
        return self._deadline - read_clock()

    def is_expired(self) -> bool:
        return read_clock() >= self._deadline

    def finish_task(self, problem: Hashable) -> None:
        if self._bar is not None:
            self._bar.update(self._task, advance=1 - self._completed_fractions.get(problem, 0.0))
            self._completed_fractions[problem] = 1.0

    def report_progress(self, problem: Hashable, gap: float, tol: float) -> None:
        """Set the progress of `problem` from the logarithmic decrease of `gap` toward `tol`."""
        if self._bar is None:
            return
        initial_gap = self._initial_gaps.setdefault(problem, gap)
        fraction = 1.0
        if gap > tol:
            fraction = (
                math.log(initial_gap / gap) / math.log(initial_gap / tol)
                if gap < initial_gap < math.inf
                else 0.0
            )
        advance = max(0.0, fraction - self._completed_fractions.get(problem, 0.0))
        self._completed_fractions[problem] = self._completed_fractions.get(problem, 0.0) + advance
        self._bar.update(self._task, advance=advance, gap=f"gap {max(gap, 0):.1e}")
