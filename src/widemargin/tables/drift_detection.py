"""Detecting data drift: columns whose cells differ in kind or range from the training data."""

from typing import Any, TypeAlias

import numpy as np

from widemargin.engine.runtime.arrays import Array
from widemargin.tables.table import Table
from widemargin.tables.training_column import take_cells

# The kinds of anomalous cell. Model files store these strings.
MISSING, UNPARSABLE, UNKNOWN, OUT_OF_RANGE = "empty", "unreadable", "unseen", "far"
_DESCRIPTIONS = {
    MISSING: "are empty",
    UNKNOWN: "hold values that are absent from the training data",
    OUT_OF_RANGE: "lie far outside the range of the training data",
}
# An anomaly is reported if it spreads to over this fraction of the cells that training predicts
# to be normal.
MIN_DRIFT_FRACTION = 0.5
# A small batch can reach that fraction by chance, so drift must also be significant.
MIN_DRIFT_ROWS, MAX_P_VALUE = 10, 1e-3
MAX_WARNINGS, MAX_QUOTED_LENGTH = 10, 80

# The fraction of the rows that have an anomaly, keyed by (column index, anomaly).
AnomalyFractions: TypeAlias = dict[tuple[int, str], float]


class FormatConflictWarning(UserWarning):
    """A batch has cells in the opposite convention to training, beside ambiguous cells."""


class DriftReport:
    """The anomalous cells that the encoders found in one table."""

    def __init__(self) -> None:
        self.fractions: AnomalyFractions = {}
        self.unparsable_messages: dict[int, str] = {}
        # By column, a cell with the other decimal mark, or the other order of day and month.
        self.opposite_cells: dict[int, Any] = {}

    def record_unparsable(self, table: Table, column: int, rows: Array, expected: str) -> None:
        self.fractions[column, UNPARSABLE] = len(rows) / table.n_rows
        example = str(take_cells(table, column, rows[:1])[0])
        others = f" and {len(rows) - 1:,} more" * (len(rows) > 1)
        self.unparsable_messages[column] = (
            f"should hold a {expected}; {example[:MAX_QUOTED_LENGTH]!r}{others} cannot be parsed, "
            f"and count{'s' * (len(rows) == 1)} as missing."
        )

    def record_anomaly(self, anomaly: str, columns: Array | list[int], mask: Array) -> None:
        """`mask` has one row per table row, and one column for each of `columns`."""
        if mask.any():
            fractions = mask.reshape(len(mask), -1).mean(axis=0)
            for index in fractions.nonzero()[0]:
                self.fractions[int(columns[index]), anomaly] = float(fractions[index])

    def format_warnings(self, table: Table, training_fractions: AnomalyFractions) -> list[str]:
        """Return one warning for each column that has drifted."""
        causes = dict(self.unparsable_messages)
        for (column, anomaly), fraction in self.fractions.items():
            baseline = training_fractions.get((column, anomaly), 0.0)
            may_be_chance = np.power(baseline, fraction * table.n_rows) > MAX_P_VALUE
            if (
                column not in causes
                and fraction > baseline + MIN_DRIFT_FRACTION * (1 - baseline)
                and table.n_rows >= MIN_DRIFT_ROWS
                and not may_be_chance
            ):
                prefix = f"no longer fits the model: {fraction:.0%} of its cells"
                causes[column] = f"{prefix} {_DESCRIPTIONS[anomaly]}."
        messages = [
            f"Column {table.format_column_label(column)} {cause}"
            for column, cause in causes.items()
        ]
        if len(messages) > MAX_WARNINGS:
            messages[MAX_WARNINGS:] = [f"{len(causes) - MAX_WARNINGS:,} more columns do not fit."]
        return messages
