"""The steps of an automatic fit that differ between classification, regression and outliers."""

import abc
import dataclasses
from typing import Any, ClassVar, NamedTuple

import numpy as np
from sklearn.base import clone

from widemargin.automatic.kernel_learning import learn_kernel
from widemargin.automatic.kernel_selection import TunedKernel, select_learned_kernel
from widemargin.automatic.remarks import Remark, RemarkKind
from widemargin.automatic.sampling import RowSample
from widemargin.automatic.tuner import FixedParams, ProblemConfig, Tuner
from widemargin.engine.runtime.arrays import Array, Matrix
from widemargin.engine.runtime.fit_monitor import FitMonitor
from widemargin.engine.runtime.threads import Executor, resolve_thread_count
from widemargin.estimators.base import Estimator
from widemargin.tables import supervised_checks
from widemargin.tables.column_types import ColumnType
from widemargin.tables.preprocessor import Preprocessor
from widemargin.tables.preprocessor_fitting import fit_preprocessor
from widemargin.tables.table import Table


class PreprocessedRows(NamedTuple):
    preprocessor: Preprocessor
    rows: RowSample  # `rows.X` is the preprocessor's output


class CalibratedModel(NamedTuple):
    """A fitted SVM, with the records that turn its decision values into predictions."""

    estimator: Any
    attributes: dict[str, Any]  # fitted attributes for the automatic estimator
    remarks: list[Remark]


class HoldoutEvaluation(NamedTuple):
    metrics: dict[str, Any]  # plain data
    row_outputs: dict[str, Any]  # the predictions and scores of each row


class AutoTask(abc.ABC):
    """An instance serves one fit, and holds what that fit has selected."""

    name: ClassVar[str]
    tuning_metric: ClassVar[str | None] = None
    max_rows: int | None = None  # for the fit of the estimator
    kernel_learning_seconds = 0.0
    # Whether the folds of the final learned kernel add out-of-fold values. These have that kernel's
    # scale, which improves probabilities. Intervals must not use them, as the kernel has seen their
    # targets.
    repeats_cross_validation: ClassVar[bool] = False
    aligns_fold_values: ClassVar[bool] = False  # whether to cancel the bias of a fold's intercept

    rows: RowSample  # all rows of the table

    def __init__(self, auto_estimator: Any, y: Any, weights: Array) -> None:
        self.auto_estimator, self.seed = auto_estimator, auto_estimator.random_state or 0
        self.common_params = {
            name: getattr(auto_estimator, name) for name in ("degree", "coef0", "device", "n_jobs")
        }
        self.cv_results: dict[str, Any] | None = None
        self.remarks: list[Remark] = []
        all_indices, zeros = np.arange(len(weights)), np.zeros(len(weights), np.intp)
        self.rows = RowSample(all_indices, zeros, weights, zeros, all_indices, None)

    @abc.abstractmethod
    def refine_column_kinds(
        self, table: Table, columns: list[ColumnType], sample: RowSample
    ) -> tuple[list[ColumnType], list[int]]:
        """The kinds as corrected by a `sample` of independent rows, and the columns that may leak
        the target."""

    def fit_preprocessor(
        self, table: Table, columns: list[ColumnType]
    ) -> tuple[Preprocessor, Matrix]:
        return fit_preprocessor(table, columns, scale=self.auto_estimator.scale)

    @abc.abstractmethod
    def select_estimator(
        self, data: PreprocessedRows, monitor: FitMonitor
    ) -> tuple[Estimator, PreprocessedRows]:
        """The unfitted estimator, and the data in the form that it takes."""

    def prepare_refit(
        self, estimator: Estimator, data: PreprocessedRows, monitor: FitMonitor
    ) -> tuple[Estimator, PreprocessedRows] | None:
        """Adapt the result of `select_estimator` to other rows. Returns None on a timeout."""
        return estimator, data

    def transform_targets(self, rows: RowSample) -> RowSample:
        """The rows with the targets that the selected estimator is fitted to."""
        return rows

    def get_calibration_row_count(self) -> int:
        """How many rows with out-of-fold decision values `calibrate_model` should get."""
        return 0

    @abc.abstractmethod
    def calibrate_model(
        self, estimator: Any, rows: RowSample, out_of_fold_values: Array | None
    ) -> CalibratedModel:
        """`out_of_fold_values` belong to `rows`. If they are None, `rows` are the training rows."""

    @abc.abstractmethod
    def evaluate_model(self, model: CalibratedModel, rows: RowSample) -> HoldoutEvaluation: ...


class SupervisedTask(AutoTask):
    config: Any

    def __init__(self, auto_estimator: Any, y: Any, weights: Array) -> None:
        super().__init__(auto_estimator, y, weights)
        C, nu = auto_estimator.C, auto_estimator.nu
        self.fixed_params = FixedParams(auto_estimator.kernel, C, auto_estimator.gamma, nu)
        # With C or nu given, the model is the standard SVM that the user specified.
        self.has_fixed_regularization = C is not None or nu is not None
        self._tuned_kernel: TunedKernel | None = None

    @abc.abstractmethod
    def encode_targets(self, rows: RowSample) -> Array:
        """The targets as columns of numbers between 0 and 1."""

    @abc.abstractmethod
    def make_initial_config(self, rows: RowSample) -> ProblemConfig: ...

    @abc.abstractmethod
    def make_kernel_learning_config(self, initial_config: Any) -> ProblemConfig: ...

    def prepare_identifier_offsets(self) -> None:
        """Called before the fit if the table has a repeating identifier."""

    @abc.abstractmethod
    def make_offset_targets(self, rows: RowSample) -> Array:
        """The targets of `fit_random_intercepts`."""

    @abc.abstractmethod
    def compute_offset_scores(self, model: CalibratedModel, values: Array) -> Array:
        """The scores of `fit_random_intercepts`, from decision `values` (outputs, rows)."""

    @abc.abstractmethod
    def make_offset_weights(self, model: CalibratedModel) -> Matrix:
        """The sparse matrix that maps a change in those scores to one in the decision values."""

    def compute_offset_bias(
        self, model: CalibratedModel, scores: Array, offsets: Array, weights: Array
    ) -> float:
        """The constant to add to `offsets`, so that they preserve the mean prediction."""
        return 0.0

    def refine_column_kinds(
        self, table: Table, columns: list[ColumnType], sample: RowSample
    ) -> tuple[list[ColumnType], list[int]]:
        sample_table, targets = table.take_rows(sample.row_indices), self.encode_targets(sample)
        columns = supervised_checks.refine_column_kinds(sample_table, columns, targets)
        return columns, supervised_checks.find_possible_leaks(sample_table, columns, targets)

    def select_estimator(
        self, data: PreprocessedRows, monitor: FitMonitor
    ) -> tuple[Estimator, PreprocessedRows]:
        preprocessor, rows = data
        tuner = Tuner(rows, self.fixed_params, monitor, self.seed)
        initial_config = self.make_initial_config(rows)
        if self.auto_estimator.scale and self.fixed_params == FixedParams("auto", None, None, None):
            self._learning_config = self.make_kernel_learning_config(initial_config)
            executor = Executor(resolve_thread_count(self.auto_estimator.n_jobs))
            self._tuned_kernel = select_learned_kernel(
                tuner,
                initial_config,
                self._learning_config,
                preprocessor.get_source_columns(),
                executor,
            )
        if self._tuned_kernel:
            kernel, best, tuner = self._tuned_kernel
            preprocessor = preprocessor.attach_learned_kernel(kernel.warps, kernel.projection)
            data = PreprocessedRows(preprocessor, tuner.rows)
            self.kernel_learning_seconds = kernel.learning_seconds
            if kernel.projection is None:
                self.remarks.append(Remark(RemarkKind.LEARNED_KERNEL))
            else:
                self.remarks.append(Remark(RemarkKind.LEARNED_PROJECTION))
        else:
            best = tuner.select_candidate(initial_config)
        self.config, self.cv_results = best.config, tuner.first_cv_results
        self.remarks += tuner.remarks
        return self.config.build_estimator(best.params), data

    def prepare_refit(
        self, estimator: Estimator, data: PreprocessedRows, monitor: FitMonitor
    ) -> tuple[Estimator, PreprocessedRows] | None:
        if not self._tuned_kernel:
            return estimator, data
        (preprocessor, rows), previous = data, self._tuned_kernel.kernel
        kernel = learn_kernel(
            previous.base_kernel,
            rows,
            self._learning_config,
            preprocessor.get_source_columns(),
            monitor,
            Executor(),
            self.seed + 1,
            previous.warm_start,
        )
        if not kernel:
            return None
        C = estimator.get_params()["C"] * kernel.rms_multiplier / previous.rms_multiplier
        preprocessor = preprocessor.attach_learned_kernel(kernel.warps, kernel.projection)
        data = PreprocessedRows(preprocessor, kernel.transform_rows(rows))
        return clone(estimator).set_params(C=C), data

    def transform_targets(self, rows: RowSample) -> RowSample:
        return self.config.transform_targets(rows)

    def _set_targets(self, **fields: Array) -> None:
        self.rows = dataclasses.replace(self.rows, **fields)
