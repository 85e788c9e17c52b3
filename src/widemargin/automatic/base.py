"""The base class of the automatic estimators: parameters, report and input transformation."""

import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import is_outlier_detector

from widemargin.automatic import relevance
from widemargin.automatic.identifier_offsets import IdentifierOffsets
from widemargin.automatic.procedure import FitProcedure, FittedPipeline
from widemargin.automatic.records import check_no_nan
from widemargin.automatic.sampling import RowSample
from widemargin.automatic.summary import format_summary, get_relevant_params
from widemargin.automatic.table_profile import profile_table
from widemargin.automatic.task import AutoTask
from widemargin.engine.backends.dask_rows import compute_inputs
from widemargin.engine.kernels.definitions import BUILTIN_KERNEL_NAMES
from widemargin.engine.runtime.arrays import Array, Matrix
from widemargin.engine.runtime.fit_monitor import FitMonitor
from widemargin.engine.runtime.solver_status import SolverStatus
from widemargin.estimators import parameters, validation
from widemargin.estimators.base import Estimator, suppress_fit_warnings
from widemargin.estimators.dispatch import get_device
from widemargin.estimators.docstrings import append_docstring_sections
from widemargin.estimators.fitted_nu import format_raised_nu_message
from widemargin.estimators.parameters import NONE, RULES, ParameterRule, make_choice_rule
from widemargin.estimators.view import make_view
from widemargin.tables.drift_detection import DriftReport, FormatConflictWarning
from widemargin.tables.preprocessor import Preprocessor
from widemargin.tables.schema import convert_numeric_columns, infer_schema
from widemargin.tables.table import Table

_PARAMETERS = {
    "kernel": """str
        The name of a built-in kernel, or "auto" to choose one by validation.""",
    "C": """float or None
        None is tuned. Like `gamma`, it refers to the preprocessed data.""",
    "gamma": """float, "scale", "auto" or None
        None is chosen from the data.""",
    "nu": """float or None
        The maximum fraction of rows that violate the margin. It selects the nu formulation.""",
    "columns": """dict or None
        Maps a column name to its type: "number", "duration", "category", "date", "text",
        "embedding", or "drop" to ignore the column. A dict gives the "type" with its format:
        "decimal", "unit", "format" or "day_first". Whatever is not declared is inferred.""",
    "time": """str or None
        A column of dates or numbers. Scores and tuning then test on the latest rows.""",
    "scale": """bool
        False leaves numeric columns, and a regression's target, as they are.""",
    "max_time": """float or None
        Seconds for the whole fit. If time is short, fewer rows are used; the summary says so.""",
    "random_state": """int or None
        Seeds the held-out rows and the folds.""",
}
_ATTRIBUTES = """
estimator_ : the fitted model, which takes the preprocessed columns
best_params_ : dict
held_out_score_ : float
    Accuracy, R^2 or the fraction flagged, on rows that neither preprocessing nor tuning saw.
    With a repeating identifier, it is the score on unseen values of that column.
held_out_ : dict or None
    Those rows' indices ("rows"), their "truth", and what was "predicted". It is not saved.
feature_importances_ : array of shape (n_features_in_,)
    Each column's permutation importance for the decision values, normalized to sum to 1. Outlier
    detectors lack it, as do nonlinear models of over 2,000 columns.
support_ : array
    The support vectors' rows in the training data; empty for a linear estimator.
cv_results_ : dict or None
    The results of the first search, as in `SVCCV`. The score is the negative log loss, or the
    negative fraction of unexplained deviance.
report_ : dict
    What ``summary()`` says, as plain data.
"""


def add_docstring(cls: Any, **parameter_docs: str) -> Any:
    return append_docstring_sections(cls, _ATTRIBUTES, **_PARAMETERS | parameter_docs)


class AutoEstimator(Estimator):
    _fitted_attribute = "estimator_"
    _task_type: ClassVar[type[AutoTask]]
    _parameter_rules = RULES | {
        "C": NONE | parameters.POSITIVE,
        "columns": NONE | ParameterRule("a dict", lambda value: isinstance(value, Mapping)),
        "gamma": NONE | RULES["gamma"],
        "kernel": make_choice_rule("auto", *BUILTIN_KERNEL_NAMES),
        "nu": NONE | RULES["nu"],
        "random_state": parameters.COUNT | NONE,
        "scale": parameters.BOOLEAN,
        "time": NONE
        | ParameterRule("the name of a column", lambda value: isinstance(value, str | int)),
    }

    columns: dict[Any, Any] | None
    time: str | int | None
    scale: bool
    estimator_: Any
    preprocessor_: Preprocessor
    held_out_: dict[str, Any] | None = None
    identifier_offsets_: Sequence[IdentifierOffsets] = ()

    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> Self:
        """Preprocess X, select a model, score it on held-out rows, and refit it to all rows.

        Parameters
        ----------
        X : DataFrame, array, sparse matrix, or list of texts
        y : array of shape (n_samples,)
        sample_weight : array of shape (n_samples,), optional
            It applies to fitting and scoring; a row of weight 0 is left out.
        groups : array of shape (n_samples,), or the name of a column, optional
            Rows with the same label stay on one side of every split. By default, rows are grouped
            by an identifier column, if there is one.
        """
        return self._fit_with_rollback(X, y, sample_weight, groups=groups)

    def _fit(
        self, X: Any, y: Any, sample_weight: Any, monitor: FitMonitor, groups: Any = None
    ) -> tuple[SolverStatus, float]:
        get_device(self)  # raises for an unavailable device before any work is done
        table = X if isinstance(X, Table) else Table(X)
        y = self._prepare_target(y, table)
        task = self._task_type(self, y, validation.check_weights(sample_weight, table.n_rows))
        schema = infer_schema(table, self.columns, self.scale)
        table = convert_numeric_columns(table, schema, groups)
        profile = profile_table(table, task, schema, groups, self.time)
        with suppress_fit_warnings(SolverStatus.MAX_TIME):
            procedure = FitProcedure(task, table, profile, monitor)
            self._store_pipeline(procedure.fit_pipeline(), table)
        remarks = [remark.format_text() for remark in procedure.remarks]
        if message := format_raised_nu_message(self.estimator_):
            remarks.append(message)
            warnings.warn(f"{message}; see estimator_.nu_.", UserWarning, stacklevel=4)
        self.cv_results_, metrics = task.cv_results, procedure.holdout_metrics
        self.held_out_ = procedure.holdout_outputs
        self.held_out_score_ = next(iter(metrics["scores"].values())) if metrics else math.nan
        notes, importances = self.preprocessor_.notes, getattr(self, "feature_importances_", [])
        self.report_: dict[str, Any] = {
            "task": task.name,
            "rows": len(procedure.rows),
            "columns": [[note.name, note.format_text()] for note in notes],
            # A wide sparse matrix has a single note for all its columns, and no relevance.
            "relevance": list(map(float, importances)) if len(importances) == len(notes) else None,
            "estimator": type(self.estimator_).__name__,
            "settings": self.best_params_,
            "remarks": remarks,
            "tuned_for": task.tuning_metric,
            "groups": groups if isinstance(groups, str) else None,
            "possible_leaks": procedure.possible_leaks,
            "held_out": metrics,
            "identifiers": [notes[record.column].name for record in self.identifier_offsets_],
            "held_out_known": procedure.known_identifier_metrics,
        }
        return SolverStatus.CONVERGED, 0.0

    def _prepare_target(self, y: Any, table: Table) -> Any:
        return y

    def _store_pipeline(self, pipeline: FittedPipeline, table: Table) -> None:
        self.preprocessor_, self.estimator_ = pipeline.preprocessor, pipeline.model.estimator
        self.__dict__.update(pipeline.model.attributes)
        self.identifier_offsets_, rows = list(pipeline.identifier_offsets), pipeline.training_rows
        self.support_: Array = rows.row_indices[getattr(self.estimator_, "support_", slice(0))]
        self.__dict__.pop("feature_importances_", None)
        if (importances := self._compute_importances(rows, table)) is not None:
            self.feature_importances_ = importances
        self.best_params_ = get_relevant_params(self.estimator_)
        self.n_features_in_ = table.n_columns
        self.__dict__.pop("feature_names_in_", None)
        if table.names is not None:
            self.feature_names_in_ = np.array(table.names, object)

    def _compute_importances(self, rows: RowSample, table: Table) -> Array | None:
        if is_outlier_detector(self):
            return None
        # Shuffle, because permutation importance swaps values between adjacent rows, and the first
        # rows cycle through the classes.
        indices = np.random.default_rng(0).permutation(len(rows))[: relevance.PREDICTION_BUDGET]
        X, preprocessor = rows.X[indices], self.preprocessor_
        if preprocessor.projection is not None:
            X = preprocessor.encode_table(table.take_rows(rows.row_indices[indices]))
        offsets = {
            record.column: record.compute_value_offsets(table.take_rows(rows.row_indices[indices]))
            for record in self.identifier_offsets_
        }
        return relevance.compute_column_importances(self.estimator_, preprocessor, X, offsets)

    def summary(self) -> str:
        """Describe each column's preprocessing, the selected model and its held-out scores."""
        self._require_fitted()
        return format_summary(self.report_)

    def _transform_input(self, X: Any) -> tuple[Matrix, list[Array]]:
        """The features, and each identifier's offsets to the decision values."""
        self._require_fitted()
        table, faults = Table(compute_inputs(X)[0], type(self).__name__), DriftReport()
        table.first_column_number = self.preprocessor_.first_column_number
        offsets = [record.compute_value_offsets(table) for record in self.identifier_offsets_]
        features = self.preprocessor_.transform(table, faults)
        for message in faults.format_warnings(table, self.preprocessor_.training_anomaly_fractions):
            warnings.warn(message, stacklevel=4)
        if conflict := self.preprocessor_.format_conflict_warning(table, faults):
            warnings.warn(conflict, FormatConflictWarning, stacklevel=4)
        return features, offsets

    def _prepare_prediction(self, X: Any, on_values: bool = False) -> tuple[Any, Matrix]:
        """An estimator and its input, which with `on_values` is always the decision values."""
        features, offsets = self._transform_input(X)
        if not (offsets or on_values):
            return self.estimator_, features
        view = make_view(self.estimator_)
        return view.copy_for_decision_values(), view.compute_decision_values(features).T + sum(
            offsets
        )

    def get_fitted_state(self) -> dict[str, Any]:
        """A model file keeps the scores of the held-out rows, but not their targets."""
        return {
            name: value for name, value in super().get_fitted_state().items() if name != "held_out_"
        }

    def _check_state(self) -> None:
        super()._check_state()
        if not isinstance(self.estimator_, Estimator) or not isinstance(
            self.preprocessor_, Preprocessor
        ):
            raise ValueError("The model's estimator_ or preprocessor_ has the wrong type.")
        check_no_nan(list(vars(self).values()))
        feature_counts = (
            self.preprocessor_.n_columns,
            self.preprocessor_.transform_empty_row().shape[1],
        )
        if feature_counts != (self.n_features_in_, self.estimator_.n_features_in_):
            raise ValueError(
                "The model's preprocessor_ and estimator_ do not agree on the feature count."
            )

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = tags.input_tags.allow_nan = tags.input_tags.string = True
        return tags
