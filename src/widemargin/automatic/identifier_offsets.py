"""The offsets that known values of a repeating identifier add to a model's decision values.

The SVM never gets the identifier. So a row with an unknown value has the prediction of the model
without that column.
"""

import dataclasses
from typing import Any

import numpy as np

from widemargin.engine.runtime.arrays import Array, Matrix
from widemargin.engine.runtime.lazy import lazy_property
from widemargin.tables.column_names import find_column
from widemargin.tables.column_types import CategoryColumn, NumberColumn
from widemargin.tables.table import Table


@dataclasses.dataclass
class IdentifierOffsets:
    parser: NumberColumn | CategoryColumn
    column_name: str | None  # None if the training table had no names
    known_values: Array | list[str]  # as `parser` gives them
    offsets: Array  # (known values, classes), or one column for a regression
    output_weights: Matrix  # sparse; maps the columns of `offsets` to the estimator's outputs

    def __post_init__(self) -> None:
        expected_shape = len(self.known_values), self.output_weights.shape[0]
        if self.offsets.shape != expected_shape:
            raise ValueError(
                f"The model's identifier offsets have the shape {self.offsets.shape}, but its "
                f"known_values and output_weights need {expected_shape}."
            )

    @property
    def column(self) -> int:
        return self.parser.column

    @lazy_property
    def _value_indices(self) -> dict[Any, int]:
        return {value: index for index, value in enumerate(self.known_values)}

    @lazy_property
    def _transposed_weights(self) -> Matrix:
        """SciPy would transpose `output_weights` in each product, which costs more than a row."""
        return self.output_weights.T

    def compute_value_offsets(self, table: Table) -> Array:
        """Shape (rows, outputs). `table` may lack the column, and is not aligned to the model."""
        column: int | None = self.column
        if self.column_name is not None and table.names is not None:
            column = find_column(table.names, self.column_name)
        indices = np.full(table.n_rows, -1)
        if column is not None and column < table.n_columns:
            values = dataclasses.replace(self.parser, column=column).parse_column(table).values
            indices = np.array([self._value_indices.get(value, -1) for value in values.tolist()])
        return (self._transposed_weights @ (self.offsets[indices].T * (indices >= 0))).T
