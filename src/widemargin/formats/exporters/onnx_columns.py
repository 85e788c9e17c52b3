"""One column's ONNX input, with the operators that column types build their features from."""

from typing import Any

import numpy as np

from widemargin.engine.runtime.arrays import Array
from widemargin.formats.exporters import onnx_strings
from widemargin.formats.exporters.onnx_nodes import DOUBLE, Graph
from widemargin.tables.column_types.categories import CASE_FOLDED, VERBATIM


class ColumnInput:
    """`tensor` holds the column, or if `index` is given, a matrix with the column at `index`."""

    def __init__(self, op: Graph, tensor: str, index: int | None = None) -> None:
        self.op, self._tensor, self._index = op, tensor, index

    def add_numbers(self) -> str:
        X = self._tensor
        if self._index is not None:
            X = self.op("Gather", X, np.array([self._index], np.int64), axis=1)
        return self.op("Cast", X, to=DOUBLE)

    def add_parsed_numbers(self, matches: str, numbers: Array) -> str:
        """Parse strings. One that has an indicator in `matches` has that entry of `numbers`."""
        op, is_nan = self.op, np.isnan(numbers)[:, None]
        is_known = op("Greater", op.add_row_sums(matches, len(numbers)), 0.0)
        unknown_strings = op("Where", is_known, np.array("0", object), self._tensor)
        known = op("MatMul", matches, np.nan_to_num(numbers)[:, None])
        known = op("Where", op("Greater", op("MatMul", matches, 1.0 * is_nan), 0.0), np.nan, known)
        return op("Add", known, onnx_strings.add_plain_numbers(op, unknown_strings))

    def add_number_matches(self, numbers: Array) -> str:
        """Return a float64 indicator for each of `numbers`, where NaN matches NaN."""
        op, X = self.op, self.add_numbers()
        numbers = np.array([_round_category(number, op.input_dtype) for number in numbers])
        matches = op("Or", op("Equal", X, numbers), op("And", op("IsNaN", X), np.isnan(numbers)))
        return op("Cast", matches, to=DOUBLE)

    def add_name_matches(self, names: list[str], aliases: dict[str, str], matching: str) -> str:
        """Return a float64 indicator for each of `names`."""
        op, strings = self.op, self._tensor
        if matching == VERBATIM:
            matches = onnx_strings.add_pattern_matches(
                op, strings, map(onnx_strings.build_verbatim_pattern, names)
            )
            return op("Cast", matches, to=DOUBLE)
        spellings = {name: [name] for name in names}
        for alias, name in aliases.items():
            spellings[name].append(alias)
        builder = onnx_strings.CategoryPatternBuilder(matching == CASE_FOLDED)
        matches = onnx_strings.add_pattern_matches(
            op, strings, map(builder.build_pattern, spellings.values())
        )
        is_missing_category = [name == "" for name in names]
        is_missing = onnx_strings.add_is_missing(op, strings)
        matches = op(
            "Or",
            op("And", matches, op("Not", is_missing)),
            op("And", is_missing, is_missing_category),
        )
        return op("Cast", matches, to=DOUBLE)

    def add_term_counts(self, vocabulary: list[str], is_by_word: bool) -> str:
        return onnx_strings.add_term_counts(self.op, self._tensor, vocabulary, is_by_word)


def _round_category(number: float, dtype: np.dtype[Any]) -> float:
    """Return `number` as the graph receives it. Raise if another category could arrive as it."""
    if np.isnan(number) or dtype == np.float64:
        return number
    with np.errstate(all="ignore"):
        rounded, successor = np.array([number, abs(number) + 1]).astype(dtype)
    if float(str(rounded)) != number or successor == abs(rounded):
        raise ValueError(f"dtype={dtype} cannot hold its category {number}. Use dtype=np.float64.")
    return float(rounded)
