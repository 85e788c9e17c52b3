"""Splitting and ordering rows, so that no group is divided and no class is lost."""

import dataclasses
from typing import NamedTuple

import numpy as np

from widemargin.engine.runtime.arrays import Array, Matrix
from widemargin.engine.training.calibration import N_FOLDS, assign_folds

HOLDOUT_FRACTION, MIN_ROWS_FOR_HOLDOUT = 0.2, 10
# More test rows than this do not improve a score, unless a class has fewer than its own target.
TARGET_TEST_ROWS, TARGET_TEST_ROWS_PER_CLASS = 10_000, 200
# At most this fraction of new rows is assumed to duplicate a training row.
MAX_DUPLICATE_TEST_FRACTION = 0.25
# A shuffled sample starts with an equal number of rows of each class, within these two limits.
MAX_BALANCED_ROWS_PER_CLASS, MAX_BALANCED_ROWS = 400, 1500


class RowSplit(NamedTuple):
    train: Array
    test: Array


@dataclasses.dataclass(frozen=True)
class RowSample:
    """Rows with their metadata. After `shuffle_rows`, every prefix is a stratified sample."""

    row_indices: Array  # in the user's data
    y: Array
    weights: Array
    strata: Array  # class indices, or zeros
    groups: Array  # rows of one group stay on one side of every split
    times: Array | None  # if given, every split tests on later rows than it trains on
    X: Matrix = None  # the features, after preprocessing
    is_duplicate: Array | None = None  # whether another row has the same cells and target
    is_kernel_training_row: Array | None = None  # X was learned on these, so they are never tested

    def __len__(self) -> int:
        return len(self.row_indices)

    def select_rows(self, indices: Array | slice) -> "RowSample":
        fields = {name: array[indices] for name, array in vars(self).items() if array is not None}
        return dataclasses.replace(self, **fields)

    def shuffle_rows(self, generator: np.random.Generator) -> "RowSample":
        ranks, quantiles = _draw_stratum_ranks(self.strata, generator)
        class_count = self.strata.max() + 1
        balanced_count = max(2, min(MAX_BALANCED_ROWS_PER_CLASS, MAX_BALANCED_ROWS // class_count))
        sort_keys = np.where(ranks < balanced_count, ranks - balanced_count, quantiles)
        return self.select_rows(np.argsort(sort_keys, kind="stable"))

    def select_prefix(self, row_count: int) -> "RowSample":
        """A prefix oversamples small classes, so its weights restore the class proportions."""
        if row_count >= len(self):
            return self
        prefix = self.select_rows(slice(max(row_count, 2 * (self.strata.max() + 1))))
        expected_totals = np.bincount(self.strata, self.weights) * len(prefix) / len(self)
        actual_totals = np.bincount(prefix.strata, prefix.weights)
        factors = expected_totals[prefix.strata] / actual_totals[prefix.strata]
        return dataclasses.replace(prefix, weights=prefix.weights * factors)

    def draw_independent_rows(self, max_rows: int, generator: np.random.Generator) -> "RowSample":
        """At most one row per group, in random order."""
        shuffled = self.shuffle_rows(generator)
        first_indices = np.sort(np.unique(shuffled.groups, return_index=True)[1])[:max_rows]
        return shuffled.select_rows(generator.permutation(first_indices))

    def reserve_kernel_training_rows(
        self, test_fraction: float, generator: np.random.Generator
    ) -> "RowSample":
        """Reserve all but `test_fraction`, and reorder so that a prefix is one third test rows."""
        is_training = np.ones(len(self), bool)
        is_training[self.make_holdout_split(generator, test_fraction).test] = False
        sort_keys = np.where(is_training, np.cumsum(is_training), 2 * np.cumsum(~is_training))
        marked = dataclasses.replace(self, is_kernel_training_row=is_training)
        return marked.select_rows(np.argsort(sort_keys, kind="stable"))

    def make_holdout_split(
        self, generator: np.random.Generator, test_fraction: float = HOLDOUT_FRACTION
    ) -> RowSplit:
        """Training and test indices, both ascending."""
        if (is_reserved := self.is_kernel_training_row) is not None:
            return self._make_split(is_reserved, ~is_reserved)
        if len(self) < MIN_ROWS_FOR_HOLDOUT:
            return RowSplit(np.arange(len(self)), np.arange(0))
        class_sizes = np.bincount(self.strata)
        sufficient_fraction = max(
            TARGET_TEST_ROWS / len(self),
            TARGET_TEST_ROWS_PER_CLASS / class_sizes[class_sizes > 0].min(),
        )
        test_fraction = min(test_fraction, sufficient_fraction)
        if self.times is not None:
            is_test = self._compute_time_quantiles() > 1 - test_fraction
        else:
            groups, strata = self._index_groups()
            ranks, quantiles = _draw_stratum_ranks(strata, generator)
            quantiles[ranks < 2] = 0  # each class keeps two groups for training
            is_test = (quantiles > min(1 - test_fraction, max(0, quantiles.max() - 1e-9)))[groups]
        return self._make_split(~is_test, is_test)

    def make_folds(self, seed: int, split_test_rows: bool = False) -> list[RowSplit]:
        """With `times`, each tenth of the later half is tested by training on all earlier rows.

        If kernel training rows are reserved, the other rows form a single test set, unless
        `split_test_rows` is true.
        """
        is_reserved = self.is_kernel_training_row
        if is_reserved is not None and not (split_test_rows and self.times is None):
            masks = [(is_reserved, ~is_reserved)]
        elif self.times is not None:
            row_folds = np.ceil(2 * N_FOLDS * self._compute_time_quantiles()) - N_FOLDS - 1
            masks = [(row_folds < fold, row_folds == fold) for fold in reversed(range(N_FOLDS))]
        else:
            groups, strata = self._index_groups()
            row_folds = assign_folds(strata, np.ones(len(strata)), seed)[groups]
            row_folds = row_folds if is_reserved is None else np.where(is_reserved, -1, row_folds)
            masks = [(row_folds != fold, row_folds == fold) for fold in range(N_FOLDS)]
        return [split for mask in masks if len((split := self._make_split(*mask)).test)]

    def add_duplicates_to_test(self, split: RowSplit) -> RowSplit:
        """If the data has exact duplicates, new rows will duplicate training rows too. To model
        that, also test on some of the duplicated training rows."""
        if self.is_duplicate is None:
            return split
        fraction = min(MAX_DUPLICATE_TEST_FRACTION, float(self.is_duplicate.mean()))
        candidates = split.train[self.is_duplicate[split.train]]
        row_count = min(len(candidates), int(len(split.test) * fraction / (1 - fraction)))
        duplicates = np.random.default_rng(split.test[0]).permutation(candidates)[:row_count]
        return RowSplit(split.train, np.sort(np.r_[split.test, duplicates]))

    def _index_groups(self) -> tuple[Array, Array]:
        """Each row's group index, counted from 0, and each group's rarest class."""
        groups = np.unique(self.groups, return_inverse=True)[1]
        classes_by_size = np.argsort(np.bincount(self.strata), kind="stable")
        rarest_ranks = np.full(groups.max() + 1, len(classes_by_size))
        np.minimum.at(rarest_ranks, groups, np.argsort(classes_by_size)[self.strata])
        return groups, classes_by_size[rarest_ranks]

    def _compute_time_quantiles(self) -> Array:
        """Per row, the fraction of rows whose group starts no later than the row's group."""
        assert self.times is not None
        groups = self._index_groups()[0]
        starts = np.full(groups.max() + 1, np.inf)
        np.minimum.at(starts, groups, self.times)
        return np.searchsorted(np.sort(starts[groups]), starts[groups], "right") / len(self)

    def _make_split(self, is_train: Array, is_test: Array) -> RowSplit:
        """If a class has no training row, its first group moves to the training set."""
        for label in np.setdiff1d(self.strata, self.strata[is_train]):
            class_indices = (self.strata == label).nonzero()[0]
            first_row = class_indices[
                0 if self.times is None else self.times[class_indices].argmin()
            ]
            is_train = is_train | (self.groups == self.groups[first_row])
        return RowSplit(is_train.nonzero()[0], (is_test & ~is_train).nonzero()[0])


def _draw_stratum_ranks(strata: Array, generator: np.random.Generator) -> tuple[Array, Array]:
    """Each row's random rank within its stratum, and that rank as a fraction of the stratum."""
    order, sizes = generator.permutation(len(strata)), np.bincount(strata)
    order = order[np.argsort(strata[order].astype(np.int16), kind="stable")]  # a radix sort
    ranks = np.empty(len(strata), np.intp)
    ranks[order] = np.arange(len(strata)) - (np.cumsum(sizes) - sizes)[strata[order]]
    return ranks, (ranks + generator.random(len(sizes))[strata]) / sizes[strata]
