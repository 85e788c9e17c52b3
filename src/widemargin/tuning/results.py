"""The scores of a search, and their table in the form of scikit-learn's `cv_results_`."""

from typing import Any, TypeAlias

import numpy as np
from scipy.stats import rankdata

from widemargin.engine.runtime.solver_status import SolverStatus
from widemargin.engine.training.cross_validation import PathSetting

GridPoint: TypeAlias = tuple[PathSetting, float]  # a setting and its C
# The score and status, keyed by setting, C and split index.
SplitResults: TypeAlias = dict[tuple[PathSetting, float, int], tuple[float, SolverStatus]]


def get_candidate_params(setting: PathSetting, C: float) -> dict[str, Any]:
    """Return the estimator parameters of a candidate."""
    kernel = setting.kernel
    gamma = kernel.get_formula_params().get("gamma")
    values = {"C": C, "epsilon": setting.epsilon, "gamma": gamma, "kernel": kernel.name}
    return {name: value for name, value in values.items() if value is not None}


def group_by_candidate(results: SplitResults, n_splits: int) -> dict[GridPoint, list[float]]:
    candidates = dict.fromkeys((setting, C) for setting, C, _ in results)
    return {
        candidate: [results[*candidate, split][0] for split in range(n_splits)]
        for candidate in candidates
    }


def build_cv_results(results: SplitResults, n_splits: int) -> dict[str, Any]:
    """Build `cv_results_` in GridSearchCV's order, so that the smallest C wins a tie."""
    scores_by_candidate = group_by_candidate(results, n_splits)
    kernel_names = list(dict.fromkeys(setting.kernel.name for setting, _ in scores_by_candidate))

    def get_sort_key(candidate: GridPoint) -> tuple[float, ...]:
        setting, C = candidate
        return (
            C,
            setting.epsilon or 0,
            setting.kernel.gamma,
            kernel_names.index(setting.kernel.name),
        )

    candidates = sorted(scores_by_candidate, key=get_sort_key)
    scores = np.array([scores_by_candidate[candidate] for candidate in candidates])
    params = [get_candidate_params(*candidate) for candidate in candidates]
    means = scores.mean(axis=1)
    table: dict[str, Any] = {"params": params}
    for name in sorted({name for candidate_params in params for name in candidate_params}):
        table[f"param_{name}"] = np.array(
            [candidate_params.get(name, np.nan) for candidate_params in params]
        )
    table |= {f"split{split}_test_score": scores[:, split].copy() for split in range(n_splits)}
    return table | {
        "mean_test_score": means,
        "std_test_score": scores.std(axis=1),
        "rank_test_score": rankdata(-np.nan_to_num(means, nan=-np.inf), "min").astype(np.int32),
    }
