"""Finding the columns that identify an entity, such as a customer.

A name only makes a column a candidate. Its values, the other columns or the target must confirm it.
"""

import re
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import stats

from widemargin.engine.runtime.arrays import Array
from widemargin.tables import cells
from widemargin.tables.column_names import normalize_column_name
from widemargin.tables.column_types import (
    CategoryColumn,
    ColumnType,
    DateColumn,
    DroppedColumn,
    EmbeddingColumn,
    NumberColumn,
    TextColumn,
)
from widemargin.tables.column_types.categories import MAX_DENSE_CATEGORIES
from widemargin.tables.notes import ColumnReason
from widemargin.tables.table import Table
from widemargin.tables.training_column import sample_distinct_cells

# A column with fewer distinct values, or with one value in over this fraction of the rows, is a
# category and not an identifier.
MIN_GROUPS, MAX_GROUP_FRACTION = 10, 0.2
# Unless its name marks it as an identifier, a column needs this many groups, and this similarity
# of the other columns within a group.
MIN_UNNAMED_GROUPS, MIN_GROUP_SIMILARITY = 30, 0.5
# The significance level of the tests that the target depends on a column.
EFFECT_SIGNIFICANCE = 0.01
COMPARED_ROWS, COMPARED_COLUMNS = 5000, 40  # the sample sizes that bound the cost of comparisons
_IDENTIFIER_NAME = re.compile(r"\b(id|uuid|guid|unnamed)\b| (key|no|nr)\.?$|^(index|row|#|)$")
_PEOPLE = "customer|client|user|patient|subject|participant|person|member|account|household|session"
_PERSON_COLUMN = re.compile(rf"({_PEOPLE}) ?(id|no|nr|number|key|name)?")
_LOCATION_COLUMN = re.compile(r"zip|postal|postcode|store|shop|branch|city|county|district|region")


class TargetEffect(NamedTuple):
    """Moments of the mean target per value, each multiplied by the row count per value."""

    variance: float  # beyond that of the noise
    adjacent_covariance: float  # between adjacent values


def factorize_column(values: Array) -> Array:
    """Return an integer code per distinct value. Each missing cell gets a unique code."""
    if values.dtype.kind not in "fiubM":
        values = cells.apply_to_distinct(
            lambda cell: cells.normalize_category(cell) or None, values
        )
    codes = pd.factorize(values, sort=True)[0]
    return np.where(codes < 0, codes.max() + np.cumsum(codes < 0), codes)


def find_identifiers(
    table: Table, schema: list[ColumnType], targets: Array | None
) -> dict[int, bool]:
    """Map each column that identifies an entity to whether the SVM should go without it.

    The most certain identifier comes first. `targets` has ranks, or an indicator per class.
    """
    if table.names is None:
        return {}
    candidates: list[tuple[float, int, bool]] = []  # score, column, whether to exclude it
    comparable = [
        entry
        for entry in schema
        if entry.is_used and not isinstance(entry, DateColumn | EmbeddingColumn)
    ]
    comparable_columns = {entry.column for entry in comparable}
    for column, entry in enumerate(schema):
        is_serial = isinstance(entry, DroppedColumn) and entry.reason == ColumnReason.IDENTIFIER
        if entry.is_declared or not (column in comparable_columns or is_serial):
            continue
        values, row_count = table.get_column(column), table.n_rows
        name = normalize_column_name(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", table.names[column]))
        if (values.dtype.kind == "f" and (values % 1 > 0).any()) or _LOCATION_COLUMN.search(name):
            continue
        sizes = np.bincount(codes := factorize_column(values))
        if len(sizes) < MIN_GROUPS or sizes.max() > MAX_GROUP_FRACTION * row_count:
            continue
        has_identifier_name = bool(_IDENTIFIER_NAME.search(name))
        # A column with more rows per value than values, such as a store number, is a category.
        is_candidate = _PERSON_COLUMN.fullmatch(name) or (
            row_count < len(sizes) ** 2
            and (has_identifier_name or _has_serial_categories(table, entry, len(sizes)))
        )
        if is_serial or (is_candidate and not _is_quantity(table, entry, targets)):
            candidates.append((1 + sizes.mean(), column, True))
        elif MIN_UNNAMED_GROUPS <= len(sizes) < 0.8 * row_count:
            others = [other for other in comparable[:COMPARED_COLUMNS] if other is not entry]
            similarity = _compute_group_similarity(table, codes, others)
            if similarity > MIN_GROUP_SIMILARITY:
                # A quantity such as an income can identify a customer, and still be a feature.
                is_label = has_identifier_name or (
                    _is_enumeration(entry.parse_column(table).values)
                    if type(entry) is NumberColumn
                    else not isinstance(entry, TextColumn)
                )
                candidates.append((similarity + is_label, column, is_label))
    identifiers = {column: is_label for _, column, is_label in sorted(candidates, reverse=True)}
    return _keep_one_feature(table, schema, identifiers)


def _keep_one_feature(
    table: Table, schema: list[ColumnType], identifiers: dict[int, bool]
) -> dict[int, bool]:
    """If only identifiers vary, remove the one with the fewest values, for the SVM needs input."""
    features = (entry for entry in schema if entry.is_used and not identifiers.get(entry.column))
    if not identifiers or any(np.ptp(entry.compute_sort_keys(table)) for entry in features):
        return identifiers
    feature_column = next((column for column in identifiers if schema[column].is_used), None)
    return {column: value for column, value in identifiers.items() if column != feature_column}


def _has_serial_categories(table: Table, entry: ColumnType, value_count: int) -> bool:
    """Whether the column has very many categories, all with digits, as N14228 has."""
    return (
        isinstance(entry, CategoryColumn)
        and value_count > MAX_DENSE_CATEGORIES
        and all(re.search(r"\d", str(cell)) for cell in sample_distinct_cells(table, entry.column))
    )


def _is_quantity(table: Table, entry: ColumnType, targets: Array | None) -> bool:
    """Whether the column holds numbers that may be a quantity, and not labels.

    They are labels if they sort the table, or if `targets` depend on them but adjacent values have
    unrelated targets. If `targets` do not depend on them, labels are distinct or consecutive.
    Without `targets`, labels are safer to assume: every new one would be an outlier.
    """
    if not isinstance(entry, NumberColumn) or entry.type_name == "code":
        return False
    keys = entry.compute_sort_keys(table)
    if targets is None or (keys[1:] >= keys[:-1]).all():
        return False
    distinct_keys, codes = np.unique(keys, return_inverse=True)
    if effect := estimate_target_effect(codes, targets):
        return 2 * effect.adjacent_covariance > effect.variance
    # Ranges of the numbers also show a dependence if few of them repeat.
    if estimate_target_effect(codes * MIN_GROUPS // len(distinct_keys), targets):
        return True
    return 2 * len(distinct_keys) <= len(keys) and not _is_enumeration(distinct_keys)


def estimate_target_effect(codes: Array, targets: Array) -> TargetEffect | None:
    """A one-way analysis of variance. Returns None if `codes` have no significant effect."""
    sizes, centered = np.bincount(codes), targets - targets.mean(axis=0)
    degrees_of_freedom = len(sizes) - 1, len(codes) - len(sizes)
    if not (all(degrees_of_freedom) and centered.any()):
        return None
    means = np.array([np.bincount(codes, target) / sizes for target in centered.T]).T
    between = np.sum(means[codes] ** 2) / degrees_of_freedom[0]
    within = np.sum((centered - means[codes]) ** 2) / degrees_of_freedom[1]
    # Box's effective number of independent columns in `targets`.
    covariances = centered.T @ centered
    target_count = np.trace(covariances) ** 2 / np.sum(covariances**2)
    critical_ratio = stats.f.isf(EFFECT_SIGNIFICANCE, *target_count * np.array(degrees_of_freedom))
    if between <= within * critical_ratio:
        return None
    products = np.sqrt(sizes[1:] * sizes[:-1]) * (means[1:] * means[:-1]).sum(axis=1)
    return TargetEffect(float(between - within), float(products.mean()))


def _is_enumeration(values: Array) -> bool:
    """Whether `values` are nearly consecutive, and start at 1 or less, or at a large number."""
    numbers = np.unique(values[values < np.finfo(float).max])
    return bool(np.ptp(numbers) < 1.1 * len(numbers) and not 1 < numbers[0] < 10_000)


def _compute_group_similarity(table: Table, codes: Array, others: list[ColumnType]) -> float:
    """Measure how much closer rows with equal `codes` are than rows with adjacent `codes`.

    Distances are between ranks in the columns of `others`. The result is 1 if each group's
    rows are identical, and near 0 for a quantity, whose adjacent values have similar rows too.
    """
    shuffled = np.random.default_rng(0).permutation(len(codes))
    order = shuffled[np.argsort(codes[shuffled], kind="stable")]
    is_same_group = np.diff(codes[order]) == 0
    within_pairs, between_pairs = (
        mask.nonzero()[0][:: mask.sum() // COMPARED_ROWS + 1]
        for mask in (is_same_group, ~is_same_group)
    )
    pair_starts, n_within = np.concatenate([within_pairs, between_pairs]), len(within_pairs)
    sample = table.take_rows(order[np.r_[pair_starts, pair_starts + 1]])
    differences = []
    for entry in others:
        ranks = stats.rankdata(entry.compute_sort_keys(sample))
        if ranks.std():
            distances = np.subtract(*ranks.reshape(2, -1)) ** 2 / (2 * ranks.var())
            differences.append(distances[n_within:].mean() - distances[:n_within].mean())
    return float(np.mean(differences)) if differences else 0.0
