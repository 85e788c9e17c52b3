"""Fitting the offsets of repeating identifiers to the residuals of a fitted pipeline."""

import dataclasses
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import clone

from widemargin.automatic.identifier_offsets import IdentifierOffsets
from widemargin.automatic.random_intercepts import build_indicator_matrix, fit_random_intercepts
from widemargin.automatic.sampling import RowSample
from widemargin.automatic.task import CalibratedModel, SupervisedTask
from widemargin.automatic.time_budget import INITIAL_ROWS, fit_with_timeout
from widemargin.engine.runtime.arrays import Array, make_batches
from widemargin.engine.runtime.fit_monitor import FitMonitor
from widemargin.engine.training.calibration import N_FOLDS
from widemargin.estimators.view import make_view
from widemargin.tables import cells
from widemargin.tables.column_types import CategoryColumn, ColumnType, NumberColumn
from widemargin.tables.column_types.categories import VERBATIM
from widemargin.tables.table import Table


def _make_parser(table: Table, entry: ColumnType) -> NumberColumn | CategoryColumn:
    """Integers that float64 holds exactly match by value, and other identifiers verbatim."""
    if isinstance(entry, NumberColumn):
        parser = NumberColumn(entry.column, entry.decimal_mark, entry.units, is_strict=True)
        values, unparsable_rows = parser.parse_column(table)
        values = values[~np.isnan(values)]
        if not len(unparsable_rows) and ((values % 1 == 0) & (np.spacing(abs(values)) < 1)).all():
            return parser
    return CategoryColumn(entry.column, VERBATIM)


class IdentifierFitter:
    """`rows` are all the rows, shuffled and preprocessed; those of `model` come first."""

    def __init__(
        self,
        task: SupervisedTask,
        table: Table,
        identifiers: list[ColumnType],
        model: CalibratedModel,
        rows: RowSample,
    ) -> None:
        self.task, self.table, self.model, self.rows = task, table, model, rows
        self.parsers = [_make_parser(table, entry) for entry in identifiers]
        self.indicators, self.known_values = [], []
        for parser in self.parsers:
            values = parser.parse_column(table).values[rows.row_indices]
            if isinstance(parser, CategoryColumn):
                values[cells.apply_to_distinct(cells.normalize_cell_text, values) == ""] = None
            codes, known_values = pd.factorize(values, sort=True)
            self.indicators.append(build_indicator_matrix(codes))
            self.known_values.append(known_values)
        self.targets = task.make_offset_targets(rows)
        self.scores = np.full(self.targets.shape, np.nan)  # NaN where there was no time

    def compute_scores(self, fitted_count: int, monitor: FitMonitor) -> None:
        """Score each row by a model that was not fitted to it, but to other rows of its identifier.

        The residuals of the training rows are too small. They are used only if time is short, and
        then give offsets that are too small too.
        """
        for batch in reversed(list(make_batches(len(self.rows), INITIAL_ROWS))):
            if batch.stop < len(self.rows) - INITIAL_ROWS and monitor.is_expired():
                break
            self._score_rows(self.model.estimator, np.arange(batch.start, batch.stop))
        fitted = self.task.transform_targets(self.rows.select_prefix(fitted_count))
        estimator = clone(self.model.estimator)
        if "probability" in estimator.get_params():
            estimator.set_params(probability=False)
        ungrouped = dataclasses.replace(fitted, groups=fitted.row_indices, times=None)
        for train, test in ungrouped.make_folds(self.task.seed):
            fit = fit_with_timeout(
                estimator, fitted.select_rows(train), monitor.get_remaining_seconds()
            )
            if fit is None:
                break
            self._score_rows(fit.estimator, test)
            if len(train) > INITIAL_ROWS and fit.seconds > monitor.get_remaining_seconds():
                break

    def _score_rows(self, estimator: Any, indices: Array) -> None:
        values = make_view(estimator).compute_decision_values(self.rows.X[indices])
        self.scores[indices] = self.task.compute_offset_scores(self.model, values)

    def fit_offsets(self) -> list[IdentifierOffsets]:
        """The records of the identifiers that have a significant effect."""
        is_scored, records = ~np.isnan(self.scores[:, 0]), []
        output_weights = self.task.make_offset_weights(self.model)
        for index, offsets in self._fit_intercepts(self.model, is_scored).items():
            parser, is_known = self.parsers[index], self.indicators[index] @ is_scored > 0
            name = None if self.table.names is None else self.table.names[parser.column]
            values = self.known_values[index][is_known]
            known_values = values if isinstance(parser, NumberColumn) else values.tolist()
            records.append(
                IdentifierOffsets(parser, name, known_values, offsets[is_known], output_weights)
            )
        return records

    def evaluate_known_rows(self, model: CalibratedModel, test: RowSample) -> dict[str, Any]:
        """The metrics on the held-out rows `test` of the `model` that never saw them, with offsets
        from the other rows of their identifiers; with `times`, only from the training rows."""
        indices = pd.Index(self.rows.row_indices).get_indexer(test.row_indices)
        view, output_weights = make_view(model.estimator), self.task.make_offset_weights(model)
        values = view.compute_decision_values(test.X)
        is_scored = ~np.isnan(self.scores[:, 0])
        self.scores[indices] = self.task.compute_offset_scores(model, values)
        offsets = np.zeros_like(self.targets[indices])
        fold_count = N_FOLDS if test.times is None else 1
        for fold in range(fold_count):
            in_fold, is_used = indices % fold_count == fold, is_scored.copy()
            is_used[indices[in_fold]] = False
            for index, intercepts in self._fit_intercepts(model, is_used).items():
                offsets[in_fold] += self.indicators[index][:, indices[in_fold]].T @ intercepts
        # Intervals depend on the features, which an estimator on decision values lacks.
        model = CalibratedModel(
            view.copy_for_decision_values(), model.attributes | {"intervals_": None}, []
        )
        test = dataclasses.replace(test, X=values.T + offsets @ output_weights)
        return self.task.evaluate_model(model, test).metrics

    def _fit_intercepts(self, model: CalibratedModel, is_used: Array) -> dict[int, Array]:
        indicators = [matrix[:, is_used] for matrix in self.indicators]
        scores, weights = self.scores[is_used], self.rows.weights[is_used]
        intercepts = fit_random_intercepts(indicators, scores, self.targets[is_used], weights)
        for index, offsets in intercepts.items():
            row_offsets, is_known = indicators[index].T @ offsets, indicators[index].sum(axis=1) > 0
            offsets[is_known] += self.task.compute_offset_bias(model, scores, row_offsets, weights)
        return intercepts
