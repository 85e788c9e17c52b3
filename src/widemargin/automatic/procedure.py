"""The fit procedure of the automatic estimators.

Some rows are held out. The others are used for preprocessing, tuning and a first fit. Out-of-fold
decision values from cross-validation then calibrate that model's probabilities, thresholds or
intervals. The result is scored on the held-out rows. Last, if time allows, the preprocessor and the
model are refitted to all rows, and the offsets of repeating identifiers to its residuals.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from widemargin.automatic import approximation
from widemargin.automatic.identifier_fitting import IdentifierFitter
from widemargin.automatic.identifier_offsets import IdentifierOffsets
from widemargin.automatic.remarks import Remark, RemarkKind
from widemargin.automatic.sampling import RowSample
from widemargin.automatic.table_profile import TableProfile
from widemargin.automatic.task import AutoTask, CalibratedModel, PreprocessedRows, SupervisedTask
from widemargin.automatic.time_budget import (
    INITIAL_ROWS,
    TimedFit,
    fit_largest_prefix,
    fit_with_timeout,
)
from widemargin.engine.runtime.arrays import Array
from widemargin.engine.runtime.fit_monitor import FitMonitor, read_clock
from widemargin.engine.training.calibration import N_FOLDS
from widemargin.estimators.base import Estimator
from widemargin.estimators.view import make_view
from widemargin.tables.notes import ColumnNote, ColumnStatus
from widemargin.tables.preprocessor import Preprocessor
from widemargin.tables.table import Table

# This many independent rows are enough to infer a column's kind from the target.
KIND_INFERENCE_ROWS = 5000
# Beyond this many rows, a calibration split replaces cross-validation: it costs little accuracy,
# and folds would cost much time.
MAX_CROSS_VALIDATION_ROWS = 15_000
# Fractions of the remaining time: for the first fit, for its folds, and for a Nyström model.
FIT_TIME_FRACTION, FOLDS_TIME_FRACTION, APPROXIMATION_TIME_FRACTION = 0.4, 0.5, 0.9
# The fraction for the first fit if neither folds nor a Nyström model will follow.
SINGLE_FIT_TIME_FRACTION = 0.85
# With an identifier, the SVM gets this fraction of the time, and the offsets get the rest.
SVM_TIME_FRACTION = 0.7
# Up to this many rows, the intercept varies enough between folds to hide the signal.
MAX_ALIGNED_ROWS = 200


class FittedPipeline(NamedTuple):
    preprocessor: Preprocessor
    model: CalibratedModel
    training_rows: RowSample
    identifier_offsets: Sequence[IdentifierOffsets] = ()


class _OutOfFoldValues(NamedTuple):
    """The decision values of a model on rows that it was not fitted to."""

    row_indices: Array
    values: Array  # (outputs, rows)


class FitProcedure:
    def __init__(
        self, task: AutoTask, table: Table, profile: TableProfile, monitor: FitMonitor
    ) -> None:
        self.task, self.table, self.monitor = task, table, monitor
        self.columns, self.remarks = profile.columns, list(profile.remarks)
        self._all_rows, self._identifiers = profile.rows, profile.identifiers
        self.rows = profile.rows.select_rows(profile.rows.weights.nonzero()[0])
        self.holdout_metrics: dict[str, Any] | None = None
        self.known_identifier_metrics: dict[str, Any] | None = None
        self.holdout_outputs: dict[str, Any] | None = None
        self.possible_leaks: list[str] = []
        self._generator = np.random.default_rng(task.seed)
        self._out_of_fold: list[_OutOfFoldValues] = []
        self._max_fit_rows = min(len(self.rows), task.max_rows or len(self.rows))
        self._preprocessing_seconds = 0.0
        self._reference_rows: RowSample | None = None

    def fit_pipeline(self) -> FittedPipeline:
        if not (self._identifiers and isinstance(self.task, SupervisedTask)):
            return self._fit_svm()[0]
        self.task.prepare_identifier_offsets()
        monitor = self.monitor
        self.monitor = monitor.with_timeout(SVM_TIME_FRACTION * monitor.get_remaining_seconds())
        pipeline, scored_pipeline = self._fit_svm()
        return self._fit_identifier_offsets(self.task, pipeline, scored_pipeline, monitor)

    def _fit_identifier_offsets(
        self,
        task: SupervisedTask,
        pipeline: FittedPipeline,
        scored_pipeline: FittedPipeline,
        monitor: FitMonitor,
    ) -> FittedPipeline:
        preprocessor, fitted_indices = pipeline.preprocessor, pipeline.training_rows.row_indices
        other_indices = np.setdiff1d(self.rows.row_indices, fitted_indices)
        indices = np.r_[fitted_indices, self._generator.permutation(other_indices)]
        fitter = IdentifierFitter(
            task,
            self.table,
            self._identifiers,
            pipeline.model,
            self._transform_rows(preprocessor, indices),
        )
        fitter.compute_scores(len(fitted_indices), monitor)
        records = fitter.fit_offsets()
        if records and self.holdout_outputs:
            test = self._transform_rows(scored_pipeline.preprocessor, self.holdout_outputs["rows"])
            self.known_identifier_metrics = fitter.evaluate_known_rows(scored_pipeline.model, test)
        for record in records:
            description = f"identifier, with an offset for each of {len(record.offsets):,} values"
            name = preprocessor.notes[record.column].name
            preprocessor.notes[record.column] = ColumnNote(name, ColumnStatus.USED, description)
        return pipeline._replace(identifier_offsets=records)

    def _fit_svm(self) -> tuple[FittedPipeline, FittedPipeline]:
        """The final pipeline, and the one that was scored on the held-out rows."""
        self.monitor.add_tasks(3)
        train, test = map(self.rows.select_rows, self.rows.make_holdout_split(self._generator))
        self._refine_column_kinds(train)
        estimator, data = self.task.select_estimator(self._preprocess_rows(train), self.monitor)
        self.remarks += self.task.remarks
        self.monitor.finish_task("chosen")

        pipeline, can_refit = self._fit_training_rows(estimator, data)
        if len(test):
            self._evaluate_pipeline(pipeline, test)
        scored_pipeline = pipeline
        self.monitor.finish_task("scored")

        if can_refit and (len(test) or len(pipeline.training_rows) < self._max_fit_rows):
            pipeline = self._refit_all_rows(estimator) or pipeline
        self.monitor.finish_task("fitted")
        row_count, max_time = (
            len(pipeline.training_rows),
            self.task.auto_estimator.max_time or np.inf,
        )
        kind = RemarkKind.FITTED_ON_SUBSET if row_count < self._max_fit_rows else RemarkKind.FITTED
        self.remarks += pipeline.model.remarks
        self.remarks.append(Remark(kind, row_count=row_count, max_time=max_time))
        return pipeline, scored_pipeline

    def _fit_training_rows(
        self, estimator: Estimator, data: PreprocessedRows
    ) -> tuple[FittedPipeline, bool]:
        """The calibrated pipeline, and whether there is time to refit it to all rows."""
        preprocessor, rows = data
        # A learned kernel is too local for a few landmarks, so the exact fit gets their time.
        has_learned_kernel, is_large = (
            preprocessor.feature_transform is not None,
            len(rows) > MAX_CROSS_VALIDATION_ROWS,
        )
        calibration_rows = None
        if is_large and self._count_missing_calibration_rows():
            rows, calibration_rows = map(rows.select_rows, rows.make_holdout_split(self._generator))
        is_single_fit = has_learned_kernel and is_large
        time_fraction = SINGLE_FIT_TIME_FRACTION if is_single_fit else FIT_TIME_FRACTION
        fit = fit_largest_prefix(
            estimator,
            self._prepare_fit_rows(rows),
            time_fraction * self.monitor.get_remaining_seconds(),
        )
        refit_seconds = self._preprocessing_seconds + self.task.kernel_learning_seconds
        refit_seconds += fit.seconds * (self._max_fit_rows / fit.n_rows) ** 2
        can_refit = (
            fit.n_rows == len(rows) <= INITIAL_ROWS
            or refit_seconds < self.monitor.get_remaining_seconds()
        )
        self._set_reference_rows(preprocessor)
        if not is_large and self._count_missing_calibration_rows():
            self._cross_validate(estimator, rows.select_prefix(fit.n_rows), fit.seconds)
        elif not (can_refit or has_learned_kernel):
            fit = self._try_approximation(fit, rows)
        if calibration_rows is not None:
            self._record_out_of_fold_values(fit.estimator, calibration_rows)
        return self._build_pipeline(preprocessor, fit, rows), can_refit

    def _refine_column_kinds(self, train: RowSample) -> None:
        sample = train.draw_independent_rows(KIND_INFERENCE_ROWS, self._generator)
        self.columns, leak_columns = self.task.refine_column_kinds(self.table, self.columns, sample)
        self.possible_leaks = [self.table.get_column_name(column) for column in leak_columns]

    def _preprocess_rows(self, rows: RowSample) -> PreprocessedRows:
        start_time, rows = read_clock(), rows.shuffle_rows(self._generator)
        preprocessor, X = self.task.fit_preprocessor(
            self.table.take_rows(rows.row_indices), self.columns
        )
        self._preprocessing_seconds = read_clock() - start_time
        return PreprocessedRows(preprocessor, dataclasses.replace(rows, X=X))

    def _cross_validate(
        self, estimator: Estimator, rows: RowSample, seconds_per_fit: float
    ) -> None:
        deadline = read_clock() + FOLDS_TIME_FRACTION * self.monitor.get_remaining_seconds()
        splits = rows.make_folds(self.task.seed + 1, split_test_rows=len(rows) <= INITIAL_ROWS)
        for train, test in map(rows.add_duplicates_to_test, splits):
            would_time_out = len(rows) > INITIAL_ROWS and read_clock() + seconds_per_fit > deadline
            if self._out_of_fold and (would_time_out or not self._count_missing_calibration_rows()):
                break
            fit = fit_with_timeout(
                estimator, self._prepare_fit_rows(rows.select_rows(train)), np.inf
            )
            assert fit is not None
            self._record_out_of_fold_values(fit.estimator, rows.select_rows(test))

    def _count_missing_calibration_rows(self) -> int:
        recorded_count = sum(len(fold.row_indices) for fold in self._out_of_fold)
        return max(0, self.task.get_calibration_row_count() - recorded_count)

    def _record_out_of_fold_values(self, estimator: Any, rows: RowSample) -> None:
        if row_count := min(len(rows), self._count_missing_calibration_rows()):
            rows = rows.select_rows(self._generator.permutation(len(rows))[:row_count])
            values = make_view(estimator).compute_decision_values(
                rows.X
            ) - self._compute_mean_values(estimator)
            self._out_of_fold.append(_OutOfFoldValues(rows.row_indices, values))

    def _set_reference_rows(self, preprocessor: Preprocessor) -> None:
        is_small = len(self.rows) <= MAX_ALIGNED_ROWS
        if is_small and self.task.aligns_fold_values and self.task.get_calibration_row_count():
            self._reference_rows = self._transform_rows(preprocessor, self.rows.row_indices)

    def _compute_mean_values(self, estimator: Any) -> Array | float:
        """The mean decision value over all rows, per output.

        Out-of-fold values are stored minus the mean of their fold's model, and later get the mean
        of the model that they calibrate, as in `align_fold_scores`.
        """
        if (rows := self._reference_rows) is None:
            return 0.0
        return make_view(estimator).compute_decision_values(rows.X).mean(axis=1, keepdims=True)

    def _prepare_fit_rows(self, rows: RowSample) -> RowSample:
        return self.task.transform_targets(rows.select_prefix(self.task.max_rows or len(rows)))

    def _try_approximation(self, fit: TimedFit, rows: RowSample) -> TimedFit:
        if fit.n_rows > 0.9 * len(rows) or not approximation.is_approximable(fit.estimator):
            return fit
        timeout = APPROXIMATION_TIME_FRACTION * self.monitor.get_remaining_seconds()
        selected, remark = approximation.select_exact_or_approximate(
            fit, self._prepare_fit_rows(rows), timeout, self.task.seed
        )
        self.remarks.append(remark)
        return selected

    def _build_pipeline(
        self, preprocessor: Preprocessor, fit: TimedFit, rows: RowSample
    ) -> FittedPipeline:
        training_rows, values = rows.select_rows(slice(fit.n_rows)), None
        if folds := self._out_of_fold:
            rows = self._transform_rows(
                preprocessor, np.hstack([fold.row_indices for fold in folds])
            )
            values = np.hstack([fold.values for fold in folds])
            values = values + self._compute_mean_values(fit.estimator)
        model = self.task.calibrate_model(fit.estimator, rows, values)
        return FittedPipeline(preprocessor, model, training_rows)

    def _transform_rows(self, preprocessor: Preprocessor, row_indices: Array) -> RowSample:
        features = preprocessor.transform(self.table.take_rows(row_indices))
        return dataclasses.replace(self._all_rows.select_rows(row_indices), X=features)

    def _evaluate_pipeline(self, pipeline: FittedPipeline, test: RowSample) -> None:
        test = self._transform_rows(pipeline.preprocessor, test.row_indices)
        self.holdout_metrics, row_outputs = self.task.evaluate_model(pipeline.model, test)
        row_inputs = {"rows": test.row_indices, "truth": test.y, "weights": test.weights}
        self.holdout_outputs = row_inputs | row_outputs
        self._record_out_of_fold_values(pipeline.model.estimator, test)

    def _refit_all_rows(self, estimator: Estimator) -> FittedPipeline | None:
        refit = self.task.prepare_refit(estimator, self._preprocess_rows(self.rows), self.monitor)
        if not refit:
            return None
        estimator, (preprocessor, rows) = refit
        fit = fit_with_timeout(
            estimator, self._prepare_fit_rows(rows), self.monitor.get_remaining_seconds()
        )
        if fit is None:
            return None
        self._set_reference_rows(preprocessor)
        if preprocessor.feature_transform and self.task.repeats_cross_validation:
            self._repeat_cross_validation(estimator, rows, fit.seconds)
        return self._build_pipeline(preprocessor, fit, rows)

    def _repeat_cross_validation(
        self, estimator: Estimator, rows: RowSample, seconds_per_fit: float
    ) -> None:
        has_time = (
            N_FOLDS * seconds_per_fit < FOLDS_TIME_FRACTION * self.monitor.get_remaining_seconds()
        )
        if self._out_of_fold and has_time and len(rows) <= MAX_CROSS_VALIDATION_ROWS:
            earlier_folds, self._out_of_fold = self._out_of_fold, []
            self._cross_validate(estimator, rows, seconds_per_fit)
            self._out_of_fold += earlier_folds
