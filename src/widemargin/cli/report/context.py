"""The fitted model and its training data, shared by all sections of the report."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from widemargin.engine.runtime.arrays import Array
from widemargin.estimators.custom_kernels import take_rows
from widemargin.inspection.attribution import explain
from widemargin.inspection.explanation import Explanation
from widemargin.inspection.model_adapter import ModelAdapter

MAX_LISTED_ROWS, MAX_EXPLAINED_ROWS = 10, 100
# A limit on rows * features * support vectors, which takes one or two seconds to explain.
EXPLANATION_WORK_BUDGET = 5e7
ROW_NUMBERING_NOTE = "Rows count from 1, without the header and blank lines."


class ReportContext(NamedTuple):
    adapter: ModelAdapter
    X: Any
    y: Array | None
    row_numbers: Array  # each row's 1-based number in the file

    @property
    def model(self) -> Any:
        return self.adapter.model

    @property
    def column_names(self) -> list[str]:
        if isinstance(self.X, pd.DataFrame):
            return self.X.columns.tolist()
        first_number = self.model.preprocessor_.first_column_number
        return [f"feature {first_number + column}" for column in range(self.X.shape[1])]

    def explain_rows(self, row_indices: Array) -> Explanation:
        """Explain the leading `row_indices`, as many as `EXPLANATION_WORK_BUDGET` allows."""
        view = self.adapter.view
        work_per_row = 1 if view.is_linear else max(1, view.vectors.size)
        row_count = int(
            np.clip(EXPLANATION_WORK_BUDGET / work_per_row, MAX_LISTED_ROWS, MAX_EXPLAINED_ROWS)
        )
        return explain(self.model, take_rows(self.X, row_indices[:row_count]), top=0)
