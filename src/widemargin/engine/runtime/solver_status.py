"""Why a solver stopped."""

import enum


class SolverStatus(enum.IntEnum):
    """Ordered from best to worst, so that the status of several problems is their maximum."""

    CONVERGED = enum.auto()
    PRECISION = enum.auto()
    MAX_ITER = enum.auto()
    MAX_TIME = enum.auto()
    UNBOUNDED = enum.auto()
