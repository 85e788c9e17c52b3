"""AutoOneClassSVM, and the steps of the automatic fit that are specific to outlier detection."""

from typing import Any, Self

import numpy as np
from sklearn.base import OutlierMixin, clone

from widemargin.automatic.base import AutoEstimator, add_docstring
from widemargin.automatic.evaluation import OutlierMetrics
from widemargin.automatic.remarks import Remark, RemarkKind
from widemargin.automatic.sampling import RowSample
from widemargin.automatic.task import AutoTask, CalibratedModel, HoldoutEvaluation, PreprocessedRows
from widemargin.engine.kernels.definitions import Kernel
from widemargin.engine.runtime.arrays import Array, Matrix, to_dense
from widemargin.engine.runtime.fit_monitor import FitMonitor
from widemargin.engine.training.gamma_heuristics import compute_central_gamma
from widemargin.estimators.base import Estimator
from widemargin.estimators.outliers import OneClassSVM
from widemargin.tables import supervised_checks, whitening
from widemargin.tables.column_types import ColumnType
from widemargin.tables.preprocessor import Preprocessor
from widemargin.tables.preprocessor_fitting import fit_preprocessor
from widemargin.tables.schema import drop_monotonic_columns
from widemargin.tables.table import Table

# With a small nu, anomalies among the training rows become the support vectors, and the boundary
# encloses them. With this nu they have no more weight than other rows. The offset is then moved to
# flag the requested fraction.
ROBUST_NU = 0.5
# gamma is this value over the median squared norm. So wide a kernel still separates distant rows
# from very distant ones.
RELATIVE_GAMMA = 0.02
# Half of the rows are support vectors, and more rows than this do not change so smooth a boundary.
MAX_FIT_ROWS = 4000
DEFAULT_NU = 0.05


class AutoOutlierTask(AutoTask):
    name = "outlier detection"

    def __init__(self, auto_estimator: "AutoOneClassSVM", y: Any, weights: Array) -> None:
        super().__init__(auto_estimator, y, weights)
        self.outlier_fraction = auto_estimator.nu or DEFAULT_NU
        # A given kernel or gamma refers to columns that are scaled, but not whitened.
        self.uses_robust_fit = (
            auto_estimator.scale
            and auto_estimator.kernel == "auto"
            and auto_estimator.gamma is None
        )
        self.max_rows = MAX_FIT_ROWS if self.uses_robust_fit else None

    def refine_column_kinds(
        self, table: Table, columns: list[ColumnType], sample: RowSample
    ) -> tuple[list[ColumnType], list[int]]:
        columns = drop_monotonic_columns(table, columns)
        return supervised_checks.refine_column_kinds(
            table.take_rows(sample.row_indices), columns, None
        ), []

    def fit_preprocessor(
        self, table: Table, columns: list[ColumnType]
    ) -> tuple[Preprocessor, Matrix]:
        scale = self.auto_estimator.scale
        preprocessor, encoded = fit_preprocessor(table, columns, scale=scale, for_outliers=True)
        if self.uses_robust_fit:
            preprocessor.projection = whitening.fit_outlier_projection(
                preprocessor, encoded, self.outlier_fraction
            )
        return preprocessor, preprocessor.apply_projection(encoded)

    def select_estimator(
        self, data: PreprocessedRows, monitor: FitMonitor
    ) -> tuple[Estimator, PreprocessedRows]:
        rows = data.rows
        kernel = "rbf" if self.auto_estimator.kernel == "auto" else self.auto_estimator.kernel
        nu, gamma = self.outlier_fraction, self.auto_estimator.gamma
        if gamma is None:
            gamma = compute_central_gamma(Kernel.from_name(kernel), rows.X, rows.weights) / 2
        if self.uses_robust_fit:
            squared_norms = whitening.compute_centered_squared_norms(
                rows.X[: whitening.SAMPLE_ROWS]
            )
            median = float(np.median(squared_norms))
            nu, gamma = ROBUST_NU, RELATIVE_GAMMA / median if median > 0 else gamma
        return OneClassSVM(nu=nu, kernel=kernel, gamma=gamma, **self.common_params), data

    def calibrate_model(
        self, estimator: Any, rows: RowSample, out_of_fold_values: Array | None
    ) -> CalibratedModel:
        if not self.uses_robust_fit:
            return CalibratedModel(estimator, {}, [])
        rows, calibrated = rows.select_prefix(100 * MAX_FIT_ROWS), clone(estimator)
        # Remove each row's own term from its score, since a new row has no such term. The term is
        # significant where the rows are far apart.
        scores, multipliers = estimator.score_samples(rows.X), np.zeros(len(rows))
        multipliers[estimator.support_] = to_dense(estimator.dual_coef_)[0]
        total = multipliers.sum()
        self_terms = np.minimum(multipliers, total / 2)
        values = (scores - self_terms) * total / (total - self_terms) - estimator.offset_
        lowest_inlier_value = np.quantile(
            values, self.outlier_fraction, weights=rows.weights, method="inverted_cdf"
        )
        rounding_margin = 1e-12 * abs(estimator.intercept_)
        intercept = estimator.intercept_ - lowest_inlier_value + rounding_margin
        calibrated.restore_fitted_state(estimator.get_fitted_state() | {"intercept_": intercept})
        remark = Remark(RemarkKind.OFFSET_MOVED, percentage=100 * self.outlier_fraction)
        return CalibratedModel(calibrated, {}, [remark])

    def evaluate_model(self, model: CalibratedModel, rows: RowSample) -> HoldoutEvaluation:
        predictions = model.estimator.predict(rows.X)
        metrics = OutlierMetrics().add_predictions(predictions, rows.weights, rows.groups)
        return HoldoutEvaluation(metrics.compute_metrics(), {"predicted": predictions})


class AutoOneClassSVM(OutlierMixin, AutoEstimator):
    """Outlier detection for a raw table, which may itself hold some outliers."""

    _task_type = AutoOutlierTask

    nu: float
    kernel: str
    gamma: float | str | None

    def __init__(
        self,
        *,
        nu: float = DEFAULT_NU,
        kernel: str = "auto",
        gamma: float | str | None = None,
        degree: int = 3,
        coef0: float = 0.0,
        columns: dict[Any, str] | None = None,
        time: str | int | None = None,
        scale: bool = True,
        max_time: float | None = 60.0,
        verbose: bool | int = False,
        random_state: int | None = None,
        device: str = "cpu",
        n_jobs: int | None = None,
    ) -> None:
        self._store_parameters(locals())

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None, groups: Any = None) -> Self:
        """Estimate the boundary of the inliers in X. `y` is ignored."""
        return super().fit(X, y, sample_weight, groups)

    @property
    def offset_(self) -> Array:
        """The score at the boundary."""
        return self.estimator_.offset_

    def predict(self, X: Any) -> Array:
        """+1 for inliers and -1 for outliers."""
        estimator, inputs = self._prepare_prediction(X)
        return estimator.predict(inputs)

    def decision_function(self, X: Any) -> Array:
        """Signed distance from the boundary: negative for outliers."""
        estimator, inputs = self._prepare_prediction(X)
        return estimator.decision_function(inputs)

    def score_samples(self, X: Any) -> Array:
        """Lower is more unusual."""
        return self.decision_function(X) + self.offset_


add_docstring(
    AutoOneClassSVM,
    nu="""float
        The maximum fraction of the training rows to flag.""",
)
