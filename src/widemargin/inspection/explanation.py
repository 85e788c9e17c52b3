"""The result of `explain`, and its text representation."""

import dataclasses
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from widemargin.automatic.summary import (
    MAX_NAME_LENGTH,
    format_grid,
    format_number,
    format_printable,
)
from widemargin.engine.runtime.arrays import Array, Matrix, to_dense

MAX_PRINTED_ROWS, MAX_PRINTED_COLUMNS = 5, 6


@dataclasses.dataclass(frozen=True, repr=False)
class Explanation:
    """The attribution of each row's score. The first axis of every array follows the rows of X.

    Attributes
    ----------
    scores : array
        The decision value, or a regressor's prediction.
    classes : array of shape (n_samples, 2), or None
        A positive score favours the first class over the second.
    base_values : array
        The score of the baseline.
    contributions : array or CSR matrix of shape (n_samples, n_columns)
        Shapley values. Each row sums to its score minus its base value. The matrix is sparse if X
        is, and None for a precomputed or callable kernel.
    feature_names : list of str
    baseline : str
        A description of the baseline that the contributions are relative to.
    is_exact : bool
        False if the contributions were estimated from sampled permutations of the columns.
    support : array of shape (n_samples, top)
        The indices of the training rows with the largest terms in the score, padded with -1. It is
        empty for a linear estimator, which stores no training rows.
    influences : array of shape (n_samples, top)
        Those terms: each support vector's signed multiplier times its kernel value.
    """

    scores: Array
    classes: Array | None
    base_values: Array
    contributions: Matrix | None
    feature_names: list[str]
    baseline: str
    is_exact: bool
    support: Array
    influences: Array
    index: Any

    def require_contributions(self) -> Matrix:
        if self.contributions is None:
            raise ValueError(
                "Column contributions need a built-in kernel, not a precomputed or callable one."
            )
        return self.contributions

    def format_heading(self, row: int, max_length: int = MAX_NAME_LENGTH) -> str:
        text = f"Row {format_printable(self.index[row])}: score {format_number(self.scores[row])}"
        if self.classes is None:
            return text
        positive, negative = (format_printable(label, max_length) for label in self.classes[row])
        return f"{text} for {positive} against {negative}"

    def to_frame(self) -> pd.DataFrame:
        """Return the contributions, with the index and the column names of X."""
        arguments = self.require_contributions(), self.index, self.feature_names
        if sparse.issparse(self.contributions):
            return pd.DataFrame.sparse.from_spmatrix(*arguments).astype(pd.SparseDtype(float, 0.0))
        return pd.DataFrame(*arguments)

    def __repr__(self) -> str:
        lines = []
        if self.contributions is not None:
            kind = "Exact" if self.is_exact else "Estimated"
            lines.append(f"{kind} Shapley values against {self.baseline}")
        for row in range(min(len(self.scores), MAX_PRINTED_ROWS)):
            lines += ["", *self._format_row(row)]
        if len(self.scores) > MAX_PRINTED_ROWS:
            lines += ["", f"and {len(self.scores) - MAX_PRINTED_ROWS:,} more rows; see to_frame()"]
        return "\n".join(lines).lstrip()

    def _format_row(self, row: int) -> list[str]:
        table = []
        if self.contributions is not None:
            values = to_dense(self.contributions[[row]])[0]
            order = np.argsort(-abs(values), kind="stable")[: np.count_nonzero(values)]
            printed, omitted = order[:MAX_PRINTED_COLUMNS], order[MAX_PRINTED_COLUMNS:]
            table.append(["baseline", format_number(self.base_values[row])])
            table += [
                [format_printable(self.feature_names[c]), _format_signed(values[c])]
                for c in printed
            ]
            if len(omitted):
                table.append([f"{len(omitted):,} more", _format_signed(values[omitted].sum())])
        terms = zip(self.support[row], self.influences[row], strict=True)
        vectors = ", ".join(
            f"{vector} ({_format_signed(term)})" for vector, term in terms if vector >= 0
        )
        footer = [f"  by training rows {vectors}"] if vectors else []
        return [self.format_heading(row), *format_grid(table), *footer]


def _format_signed(value: float) -> str:
    return "+" * bool(value >= 0) + format_number(value)
