"""Inferring a column's decimal mark, from its own cells or else from the rest of the table."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from widemargin.tables.training_column import MIN_PARSED_FRACTION, TrainingColumn


class DecimalEvidence(NamedTuple):
    has_point: bool
    has_comma: bool
    has_regular_comma: bool  # whether most cells of some column have a decimal comma

    @property
    def decimal_mark(self) -> str | None:
        """The mark of the whole table; None if its columns prove both marks or neither."""
        if self.has_point == self.has_regular_comma:
            return None
        return "." if self.has_point else ","


def collect_decimal_evidence(
    columns: Sequence[TrainingColumn], hint: str | None
) -> DecimalEvidence:
    groups = [column.numbers_by_decimal_mark for column in columns]
    return DecimalEvidence(
        hint == "." or any("." in group for group in groups),
        any("," in group for group in groups),
        hint == "," or any(map(_has_regular_comma, columns)),
    )


def _has_regular_comma(column: TrainingColumn) -> bool:
    """Lists such as "1,3" beside "1,2,4", and addresses such as 192.168.100.101, prove nothing."""
    groups = column.numbers_by_decimal_mark
    fraction_count = sum("," in text for text in groups.get(",", ()))
    has_lists = any(text.count(",") > 1 for text in column.texts)
    return fraction_count > len(groups.get("", ())) and not has_lists


def infer_decimal_mark(column: TrainingColumn) -> str:
    """Raise ValueError if the value of a cell such as 1.482 remains ambiguous."""
    groups, evidence = column.numbers_by_decimal_mark, column.get_decimal_evidence()
    points, commas, ambiguous, integers = (groups.get(key, []) for key in (".", ",", "?", ""))
    if points or commas:
        mark, majority = (",", commas) if len(commas) > len(points) else (".", points)
        if not ambiguous:
            return evidence.decimal_mark or mark
        is_unanimous = len(majority) > MIN_PARSED_FRACTION * len(points + commas)
        if is_unanimous and evidence.decimal_mark in (None, mark):
            return mark
    elif evidence.decimal_mark or not ambiguous:
        return evidence.decimal_mark or "."
    elif evidence.has_point or not evidence.has_comma:
        # These are conventional: three decimals in every cell, $1,200, and 1,482 beside 950.
        has_points, example = any(re.search(r"\.\d", text) for text in ambiguous), ambiguous[0]
        is_conventional = has_points != bool(integers) or (not has_points and "$" in example)
        if is_conventional and "€" not in example:
            return "."
    cause = f"holds {ambiguous[0]!r}, which could have decimals or thousands"
    raise column.make_error(cause, {"decimal": ","}, "--decimal , or --decimal .")
