"""One interface to any fitted model, for inspection and plotting."""

from typing import Any

import numpy as np
from sklearn.base import is_classifier, is_regressor
from sklearn.model_selection import GridSearchCV, RandomizedSearchCV
from sklearn.pipeline import Pipeline

from widemargin.automatic.base import AutoEstimator
from widemargin.automatic.regression import AutoSVR
from widemargin.automatic.target_parsing import parse_class_labels, parse_target
from widemargin.engine.backends.dask_rows import compute_inputs
from widemargin.engine.models import voting
from widemargin.engine.runtime.arrays import Array, Matrix
from widemargin.engine.runtime.lazy import lazy_property
from widemargin.estimators.custom_kernels import count_rows
from widemargin.estimators.validation import check_features, check_targets, to_label_list
from widemargin.estimators.view import KernelView, make_view
from widemargin.formats.inner_estimator import unwrap_model
from widemargin.tables.containers import to_frame_if_tabular
from widemargin.tables.preprocessor import Preprocessor
from widemargin.tables.table import Table


class ModelAdapter:
    """Unwraps a pipeline, search or automatic model, and converts its input to features.

    `estimator` is the innermost plain estimator. It takes those features, and checks no column
    names.
    """

    def __init__(self, model: Any) -> None:
        self._transformers: list[Any] = []
        while isinstance(model, Pipeline | GridSearchCV | RandomizedSearchCV):
            if isinstance(model, Pipeline):
                self._transformers += [model[:-1]] * (len(model) > 1)
            model = model[-1] if isinstance(model, Pipeline) else model.best_estimator_
        self.model = model
        self._original_estimator, preprocessor, self.target_transform, self._rule = unwrap_model(
            model
        )
        # Whitening and the learned RBF kernel project the encoded columns linearly, after which a
        # feature no longer belongs to a single input column.
        self.feature_projection: Matrix = None if preprocessor is None else preprocessor.projection
        self.view = make_view(self._original_estimator)
        self.estimator, self.classes = self.view.estimator, self.view.classes
        self.is_classifier, self.is_regressor = is_classifier(model), is_regressor(model)
        self.has_support_vectors = isinstance(self.view, KernelView)

    @property
    def support_indices(self) -> Array:
        """The row indices of the support vectors in the user's training data."""
        return (self.model if isinstance(self.model, AutoEstimator) else self.estimator).support_

    def matches_support_vectors(self, features: Matrix) -> bool:
        """Return whether `features` has the support vectors at their training row indices."""
        n_rows, support = count_rows(features), self.support_indices
        if self.view.is_approximate:
            return False
        if isinstance(
            self.model, AutoEstimator
        ):  # It may have been fitted to a subset of the rows.
            if n_rows <= support.max(initial=-1):
                return False
        elif n_rows != self.estimator.shape_fit_[0]:
            return False
        if self.view.kernel is None or not len(support):
            return True
        vectors = self.view.vectors
        return bool(abs(features[support] - vectors).max() <= 1e-6 * abs(vectors).max())

    @property
    def input_preprocessor(self) -> Preprocessor | None:
        """An automatic model's preprocessor, unless a pipeline transforms the input before it."""
        return None if self._transformers else getattr(self.model, "preprocessor_", None)

    def materialize_inputs(self, X: Any, *others: Any) -> tuple[Any, ...]:
        """Return the arguments in memory. For an automatic model, a table in any container with
        labelled columns becomes a DataFrame."""
        X, *rest = compute_inputs(X, *others)
        return to_frame_if_tabular(X) if self.input_preprocessor else X, *rest

    def parse_regression_target(self, y: Any, n_rows: int) -> Array:
        y = parse_target(self.model.target_parser_, y) if isinstance(self.model, AutoSVR) else y
        return check_targets(self.model, y, n_rows)

    def compute_input_features(self, X: Any) -> Matrix:
        return self.project_features(self.encode_columns(X))

    def encode_columns(self, X: Any) -> Matrix:
        """Return the features of `X` before `feature_projection` is applied."""
        for transformer in self._transformers:
            X = transformer.transform(X)
        if isinstance(self.model, AutoEstimator):
            return self.model.preprocessor_.encode_table(Table(X, type(self.model).__name__))
        if self.view.is_callable:
            return X
        return check_features(self._original_estimator, X, reset=False)

    def compute_identifier_offsets(self, X: Any) -> dict[int, Array]:
        """Return, per identifier column, what it adds to the decision values (rows, outputs)."""
        if not (records := getattr(self.model, "identifier_offsets_", ())):
            return {}
        for transformer in self._transformers:
            X = transformer.transform(X)
        return {record.column: record.compute_value_offsets(Table(X)) for record in records}

    def project_features(self, encoded: Matrix) -> Matrix:
        return (
            encoded
            if self.feature_projection is None
            else self.model.preprocessor_.apply_projection(encoded)
        )

    def clip_to_kernel_domain(self, features: Matrix) -> Matrix:
        """Clip synthetic points, such as a plot's grid, at zero if the kernel requires it."""
        if self.view.kernel is None or self.view.kernel.definition.metric.allows_negatives:
            return features
        return (features + abs(features)) / 2

    def postprocess_scores(self, scores: Array, class_index: int) -> Array:
        """Convert the estimator's `scores` to those of the outer model: invert a regressor's target
        transform, or subtract a classifier's decision threshold for `class_index`."""
        if self.is_regressor:
            return self.target_transform.compute_predictions(scores)
        return (
            scores
            if self._rule is None
            else scores - (2 * class_index - 1) * self._rule.decision_offset
        )

    @property
    def _column_count(self) -> int:
        if self.view.is_callable:
            return np.shape(self.view.vectors)[1]
        return self.model.n_features_in_

    @lazy_property
    def input_names(self) -> list[str]:
        """The names of the model's input columns."""
        names, transformers = getattr(self.model, "feature_names_in_", None), self._transformers
        if (
            names is None
            and transformers
            and hasattr(transformers[-1][-1], "get_feature_names_out")
        ):
            names = transformers[-1].get_feature_names_out()
        if names is None:
            return self.make_default_names(self._column_count)
        return list(map(str, names))

    @lazy_property
    def source_columns(self) -> Array:
        """For each feature, the index of the input column that it is derived from."""
        if isinstance(self.model, AutoEstimator):
            return self.model.preprocessor_.get_source_columns()
        return np.arange(self._column_count)

    def make_default_names(self, column_count: int) -> list[str]:
        """Return x0, x1, and so on. The columns of a LIBSVM file keep the file's numbering."""
        offset = (
            self.model.preprocessor_.first_column_number
            if isinstance(self.model, AutoEstimator)
            else 0
        )
        return [f"x{column + offset}" for column in range(column_count)]

    def encode_class_labels(self, y: Any, n_rows: int) -> Array:
        """Return the class index of each label in `y`."""
        y = np.asarray(parse_class_labels(y)).ravel()
        if len(y) != n_rows:
            raise ValueError(f"X has {n_rows} rows, so y needs as many labels; it has {len(y)}.")
        y = y.astype(self.classes.dtype) if self.classes.dtype.kind in "Mm" else y
        index_by_label = {label: index for index, label in enumerate(to_label_list(self.classes))}
        try:
            return np.array([index_by_label[label] for label in to_label_list(y)], np.intp)
        except KeyError as error:
            raise ValueError(
                f"y contains {error}, which is none of the model's classes {list(index_by_label)}."
            ) from None

    def predict_class_indices(self, features: Matrix) -> Array:
        """Return each row's predicted class index, or an outlier detector's mask of outliers."""
        y_pred = self.estimator.predict(features)
        return np.searchsorted(self.classes, y_pred) if self.is_classifier else y_pred < 0

    def get_output_signs(self, positive: int, negative: int) -> dict[int, float]:
        """Return a sign per output index. The signed sum of those outputs is the score of the class
        with index `positive` against the class with index `negative`."""
        if self.view.is_one_vs_rest:
            return {positive: 1.0, negative: -1.0}
        is_aligned = (positive < negative) != (len(self.classes) == 2)
        output = voting.get_pair_indices(len(self.classes))[
            positive, negative - (negative > positive)
        ]
        return {output: 1.0 if is_aligned else -1.0}

    def compute_pair_scores(self, values: Array, class_index: int) -> Array:
        """Return the scores of `class_index` against each other class, from the decision `values`.
        The shape is (classes - 1, rows), and a positive score favours `class_index`."""
        others = (other for other in range(len(self.classes)) if other != class_index)
        pairs = (self.get_output_signs(class_index, other).items() for other in others)
        return np.array([sum(sign * values[output] for output, sign in pair) for pair in pairs])

    def compute_min_pair_scores(self, values: Array) -> Array:
        """Return each class's minimum pairwise score, of shape (classes, rows). For a model without
        classes, return the decision `values` unchanged."""
        if not self.is_classifier:
            return values
        class_indices = range(len(self.classes))
        return np.array([self.compute_pair_scores(values, c).min(axis=0) for c in class_indices])
