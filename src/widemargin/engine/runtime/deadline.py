"""An executor that enforces a fit's deadline at every cancellation check."""

import copy
import math

from widemargin.engine.runtime.fit_monitor import FitMonitor
from widemargin.engine.runtime.threads import Executor


class DeadlineExceededError(Exception):
    """The creator of the executor catches this error, and keeps the partial result."""


class _DeadlineExecutor(Executor):
    def __init__(self, executor: Executor, monitor: FitMonitor) -> None:
        super().__init__(executor.size)
        self._parent, self._monitor = executor, monitor

    def split_threads(self, task_count: int) -> Executor:
        child = copy.copy(self)
        child.size = max(1, self.size // task_count)
        return child

    def check_cancelled(self) -> None:
        self._parent.check_cancelled()
        if self._monitor.is_expired():
            raise DeadlineExceededError
        super().check_cancelled()


def bind_deadline(executor: Executor, monitor: FitMonitor) -> Executor:
    """Return an executor of the same size that raises `DeadlineExceededError` once `monitor`
    expires."""
    return (
        executor
        if monitor.get_remaining_seconds() == math.inf
        else _DeadlineExecutor(executor, monitor)
    )
