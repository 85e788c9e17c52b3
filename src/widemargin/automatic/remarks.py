"""The decisions of an automatic fit, as records. `report_["remarks"]` holds their text."""

import enum
from typing import Any


@enum.unique
class RemarkKind(enum.Enum):
    """Each value is a template for `str.format`."""

    # Splitting
    GIVEN_GROUPS = "each of {group_count:,} groups is kept on one side of every split"
    INFERRED_GROUPS = "rows that share {column} are kept together in every split"
    DUPLICATE_ROWS = "{row_count:,} rows repeat another, and are kept with it in every split"
    TIME_ORDER = "every split tests on the latest rows by {column}"

    # Model selection
    TUNED = "the best of {setting_count} settings, by cross-validation on {row_count:,} rows"
    NOT_TUNED = "there were too few rows, or too little time, to tune anything"
    LEARNED_KERNEL = "the kernel is learned: each column is stretched where it matters"
    LEARNED_PROJECTION = LEARNED_KERNEL + ", and the numbers are then mixed"
    LEARNED_KERNEL_REJECTED = "a learned kernel was tried, and did no better"
    APPROXIMATION_SELECTED = (
        "an approximate {estimator} with {landmark_count:,} landmarks on {row_count:,} rows beat "
        "the exact model on {exact_row_count:,} rows, by {score:.4f} to {exact_score:.4f}"
    )
    APPROXIMATION_REJECTED = (
        "the exact model on {exact_row_count:,} rows beat an approximate {estimator} with "
        "{landmark_count:,} landmarks on {row_count:,} rows, by {exact_score:.4f} to {score:.4f}"
    )

    # Classification. `purpose` says what the decision rule was chosen for.
    BALANCED_CLASSES = "small classes cost more in the fit, as one is {ratio:.3g} times another"
    THRESHOLD_RULE = "predicts {label} from a probability of {threshold:.3g}, {purpose}"
    WEIGHTED_RULE = "predicts the class with the largest weight times probability, {purpose}"
    ARGMAX_RULE = "predicts the most probable class, {purpose}"

    # Regression
    TARGET_SCALED = "{target} divided by its standard deviation, {scale}"
    BIAS_CORRECTED = "predictions adjusted so that they add up as the targets do"
    LOWER_BOUND = "predictions are at least {bound}"

    # Outlier detection
    OFFSET_MOVED = "the boundary is then moved to leave out {percentage:g}% of new rows"

    # The final fit
    FITTED = "fitted on {row_count:,} rows"
    FITTED_ON_SUBSET = FITTED + "; max_time={max_time:g} s left no time for the rest"


class Remark:
    def __init__(self, kind: RemarkKind, **values: Any) -> None:
        self.kind, self.values = kind, values

    def format_text(self) -> str:
        return self.kind.value.format(**self.values)
