"""Trains the small class pairs that the solver can process in batches.

A pair whose solution cannot be certified here is omitted, and is then solved separately.
"""

import itertools

import numpy as np

from widemargin.engine.runtime.arrays import Array
from widemargin.engine.runtime.solver_status import SolverStatus
from widemargin.engine.solvers.certification import is_certified
from widemargin.engine.solvers.interface import ClassPair, PairBatch, Settings
from widemargin.engine.training.calibration import Calibration, calibrate_pair_batch
from widemargin.engine.training.context import BinaryModel, FitContext
from widemargin.engine.training.formulations import Examples, Formulation

BinaryModels = dict[ClassPair, BinaryModel]


def solve_pair_batches(
    context: FitContext,
    formulation: Formulation,
    class_rows: list[Array],
    weights: Array,
    calibration: Calibration | None,
) -> BinaryModels:
    builders, thread_count = context.create_solver().plan_pair_batches(class_rows, weights)
    settings, monitor = context.settings, context.settings.monitor
    monitor.add_tasks(len(builders))

    def train_batch(index: int) -> BinaryModels:
        models = {}
        if not monitor.is_expired() and (batch := builders[index]()) is not None:
            progress = (index + 1) / len(builders)
            models = _train_batch(batch, settings, formulation, calibration, progress)
        gap = max((model.gap for model in models.values()), default=0.0)
        monitor.report_progress(object(), gap, max(gap, settings.tol))
        return models

    results = context.resources.executor.map(train_batch, range(len(builders)), thread_count)
    return dict(itertools.chain(*map(dict.items, results)))


def _train_batch(
    batch: PairBatch,
    settings: Settings,
    formulation: Formulation,
    calibration: Calibration | None,
    progress: float,
) -> BinaryModels:
    examples, pair_count = Examples(batch.rows, batch.signs, batch.weights), len(batch.rows)
    solution = batch.solve_pairs(formulation.build_dual(examples), settings)
    tol = formulation.compute_tolerance(settings.tol, examples, solution.rho)
    is_solved = is_certified(solution.gaps, solution.gradient_errors, tol)
    parameters = formulation.extract_parameters(examples, solution.rho)
    Cs, scales = np.full(pair_count, parameters.C), np.reshape(parameters.scale, (-1, 1))
    multipliers = scales * solution.multipliers

    sigmoids, status = [(0.0, 0.0)] * pair_count, SolverStatus.CONVERGED
    if calibration is not None:
        scores = scales * solution.sums + parameters.intercept[:, None]
        sigmoids, status, is_calibrated = calibrate_pair_batch(
            batch, settings, Cs, multipliers, scores, calibration, progress
        )
        is_solved &= is_calibrated

    is_support = multipliers != 0
    ends = is_support.sum(axis=1).cumsum().tolist()
    rows, multipliers = batch.rows[is_support], multipliers[is_support]
    columns = batch.classes, parameters.intercept, solution.gaps, solution.steps, Cs
    spans = map(slice, [0, *ends], ends)
    records = zip(spans, sigmoids, *(column.tolist() for column in columns), strict=True)
    return {
        (first, second): BinaryModel(
            rows[span], multipliers[span], intercept, gap, steps, status, C, sigmoid=sigmoid
        )
        for span, sigmoid, (first, second), intercept, gap, steps, C in itertools.compress(
            records, is_solved
        )
    }
