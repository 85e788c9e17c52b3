"""Calls each solver method and each kernel storage mode directly, regardless of the thresholds."""

from unittest.mock import Mock

import numpy as np
import pytest
from reference import (
    compute_box_kkt_gap,
    compute_kernel_matrix,
    make_blobs,
    make_documents,
    make_wave,
)

from widemargin.engine.kernels.cache import RowCache
from widemargin.engine.kernels.definitions import Kernel
from widemargin.engine.kernels.full_matrix import ClassBlock
from widemargin.engine.kernels.gram import CostProfile, ValueCost
from widemargin.engine.kernels.low_rank import compute_low_rank_features
from widemargin.engine.kernels.partitioning import partition_rows
from widemargin.engine.problems import dual
from widemargin.engine.runtime.fit_monitor import FitMonitor
from widemargin.engine.runtime.threads import Executor
from widemargin.engine.solvers import decomposition, momentum, storage, working_set
from widemargin.engine.solvers.active_set import iterate_newton_rounds
from widemargin.engine.solvers.decomposition import solve_certified
from widemargin.engine.solvers.interface import Resources, Settings
from widemargin.engine.solvers.local import LocalState
from widemargin.engine.solvers.smo import run_smo
from widemargin.engine.solvers.state import State
from widemargin.engine.solvers.storage import StoragePolicy
from widemargin.engine.training.gram_construction import build_builtin_gram

SETTINGS = Settings(1e-3, np.inf, True, FitMonitor())


def build_gram(X, name="rbf", gamma=0.2, coef0=0.0):
    return build_builtin_gram(X, Kernel.from_name(name, gamma, coef0), sums_to_zero=False)[0]


def build_classification(y, C=3.0):
    return dual.build_classification_dual(np.arange(len(y)), 2.0 * y - 1, np.full(len(y), C))


def compute_true_gap(K, problem, multipliers):
    gradient = K[np.ix_(problem.rows, problem.rows)] @ multipliers + problem.linear
    gaps = []
    for group in range(problem.n_groups):
        in_group = problem.groups == group
        assert multipliers[in_group].sum() == pytest.approx(problem.start[in_group].sum(), abs=1e-9)
        bounded_point = multipliers[in_group], problem.lower[in_group], problem.upper[in_group]
        gaps.append(
            compute_box_kkt_gap(
                gradient[in_group]
                - np.median(gradient[in_group & get_free_mask(problem, multipliers)]),
                *bounded_point,
            )
        )
    return max(gaps)


def get_free_mask(problem, multipliers):
    return (problem.lower < multipliers) & (multipliers < problem.upper)


@pytest.mark.parametrize("method", ["smo", "newton"])
@pytest.mark.parametrize("formulation", ["C", "nu", "regression"])
def test_single_tile_method_reaches_tolerance(formulation, method):
    X, y = make_wave(90) if formulation == "regression" else make_blobs(90)
    rows, ones = np.arange(90), np.ones(90)
    problem = {
        "C": lambda: build_classification(y),
        "nu": lambda: dual.build_nu_classification_dual(rows, 2.0 * y - 1, ones, 0.5),
        "regression": lambda: dual.build_regression_dual(rows, y, ones, 0.1),
    }[formulation]()
    K, tile = (
        compute_kernel_matrix(X, X, gamma=0.2),
        build_gram(X).build_tile(problem.rows, Executor()),
    )
    multipliers = problem.start.copy()
    gradient = K[np.ix_(problem.rows, problem.rows)] @ multipliers + problem.linear
    arguments = tile, gradient, multipliers, problem.lower, problem.upper, problem.groups
    run_smo(*arguments, np.zeros(problem.n_groups), 1e-9, 10**6 if method == "smo" else 20)
    if method == "newton":
        assert sum(iterate_newton_rounds(*arguments, problem.n_groups, 1e-9, np.inf)) > 0
    assert compute_true_gap(K, problem, multipliers) < 1.1e-9


@pytest.mark.parametrize("formulation", ["C", "nu"])
def test_momentum_reduces_steps_and_keeps_gradient_exact(formulation):
    (X, y), rows = make_blobs(600, gap=0.3), np.arange(600)
    problem = build_classification(y, C=100.0)
    if formulation == "nu":
        problem = dual.build_nu_classification_dual(rows, 2.0 * y - 1, np.full(600, 100.0), 0.4)
    K, tile = compute_kernel_matrix(X, X, gamma=0.2), build_gram(X).build_tile(rows, Executor())
    step_counts = []
    # the first is too few for a momentum step
    for steps_per_call in momentum.MIN_STEP_INTERVAL - 1, 10**6:
        multipliers, steps, gap = problem.start.copy(), 0, np.inf
        gradient = K @ multipliers + problem.linear
        arguments = tile, gradient, multipliers, problem.lower, problem.upper, problem.groups
        while gap > 1e-6:
            call_steps, gap = run_smo(*arguments, np.zeros(problem.n_groups), 1e-6, steps_per_call)
            steps += call_steps
        np.testing.assert_allclose(gradient, K @ multipliers + problem.linear, atol=1e-9)
        assert compute_true_gap(K, problem, multipliers) < 1.01e-6
        assert ((problem.lower <= multipliers) & (multipliers <= problem.upper)).all()
        step_counts.append(steps)
    assert step_counts[1] < 0.6 * step_counts[0]


def create_state(gram, problem, cache_bytes=1e8):
    return LocalState.from_start(problem, gram, Resources(Executor(2), cache_bytes), FitMonitor())


def solve_problem(gram, problem, cache_bytes=1e8):
    return solve_certified(create_state(gram, problem, cache_bytes), SETTINGS)


def test_local_working_sets_reduce_steps(monkeypatch):
    (X, y), solutions = make_blobs(3500, 4, gap=0.3), []
    monkeypatch.setattr(working_set, "FULL_MATRIX_SECONDS", np.inf)
    monkeypatch.setattr(working_set, "LARGE_COUNT", 1100)
    # the base method finds no neighbors
    for find_neighbors in State.find_violator_neighbors, LocalState.find_violator_neighbors:
        monkeypatch.setattr(LocalState, "find_violator_neighbors", find_neighbors)
        solutions.append(
            solve_problem(build_gram(X, gamma=3.0), problem := build_classification(y, C=100.0))
        )
    assert (
        compute_true_gap(compute_kernel_matrix(X, X, gamma=3.0), problem, solutions[1].multipliers)
        <= 1e-3
    )
    assert solutions[1].steps < solutions[0].steps


@pytest.mark.parametrize("has_memory", [True, False])
def test_full_matrix_is_stored_when_most_variables_are_free(has_memory, monkeypatch):
    (X, y), sizes, matrix_class = make_blobs(2500, 60, gap=0.1), [], storage.FullMatrix
    monkeypatch.setattr(storage, "TILE_BYTES", 0)
    monkeypatch.setattr(
        storage,
        "FullMatrix",
        lambda *arguments: sizes.append(len(arguments[1])) or matrix_class(*arguments),
    )
    problem = build_classification(y)
    solution = solve_problem(build_gram(X, gamma=0.03), problem, 1e8 if has_memory else 1e6)
    assert (
        compute_true_gap(compute_kernel_matrix(X, X, gamma=0.03), problem, solution.multipliers)
        <= 1e-3
    )
    assert (2500 in sizes) == has_memory


def test_float32_linear_matrix_gives_float64_optimum():
    X, y = make_blobs(2000, 400, gap=0.05)
    state = create_state(build_gram(X, "linear"), problem := build_classification(y, C=0.01))
    solution = solve_certified(state, SETTINGS)
    assert state.gram.dtype == np.float32
    assert solution.gap == pytest.approx(compute_true_gap(X @ X.T, problem, solution.multipliers))
    assert solution.gap <= 1e-3


def test_rare_class_problem_uses_single_tile():
    X, y = make_blobs(2500)[0], (np.arange(2500) < 40).astype(int)
    solve_certified(
        state := create_state(build_gram(X), problem := build_classification(y)), SETTINGS
    )
    assert state.full_tile is not None
    assert (
        compute_true_gap(compute_kernel_matrix(X, X, gamma=0.2), problem, state.multipliers) <= 1e-3
    )


@pytest.mark.parametrize("is_pair", [False, True])
@pytest.mark.parametrize("storage_mode", ["float64 matrix", "float32 matrix", "rows", "few rows"])
@pytest.mark.parametrize(
    "data", [make_blobs(1700, 150, gap=0.15), make_documents(1700)], ids=["dense", "text"]
)
def test_expensive_kernel_is_certified_in_every_storage_mode(
    data, storage_mode, is_pair, monkeypatch
):
    order = np.argsort(data[1], kind="stable")
    X, y, gamma = data[0][order], data[1][order], 1.0 if hasattr(data[0], "nnz") else 0.005
    gram, problem = build_gram(X, gamma=gamma), build_classification(y)
    gram.cost_profile = gram.float32_gram.cost_profile = CostProfile(ValueCost.HIGH)
    full_gram = {"float64 matrix": gram, "float32 matrix": gram.float32_gram}.get(storage_mode)
    monkeypatch.setattr(StoragePolicy, "choose_full_gram", lambda *_: full_gram)
    n_bytes = 1e6 if storage_mode == "few rows" else 1e8
    class_rows = np.split(np.arange(1700), 2) * is_pair
    multipliers = []
    for executor in Executor(1), Executor(3):
        caches = tuple(
            RowCache(gram.float32_gram, rows, rows, n_bytes) for rows in class_rows if not full_gram
        )
        blocks = tuple(
            ClassBlock(full_gram, rows, is_kept=rows[0] > 0) for rows in class_rows if full_gram
        )
        state = LocalState.from_start(
            problem, gram, Resources(executor, n_bytes, caches, blocks), FitMonitor()
        )
        assert state.gram is (full_gram or gram.float32_gram)
        gap = solve_certified(state, SETTINGS).gap
        multipliers.append(state.multipliers)
    np.testing.assert_array_equal(*multipliers)
    assert gap == pytest.approx(
        compute_true_gap(compute_kernel_matrix(X, X, gamma=gamma), problem, multipliers[0]),
        abs=2e-7,
    )
    assert gap <= 1e-3


def test_full_matrix_requires_memory_and_many_support_vectors():
    def choose_gram(gap, n_rows=4000):
        X, y = make_blobs(n_rows, 200, gap=gap)
        policy = StoragePolicy(build_gram(X, gamma=1e-3), Resources(Executor(), 0))
        return policy.choose_full_gram(build_classification(y))

    assert choose_gram(gap=0.0) is not None
    assert choose_gram(gap=2.0) is None
    assert choose_gram(gap=0.0, n_rows=6000) is None


def test_cluster_passes_cover_all_rows_and_reach_optimum(monkeypatch):
    X, y = make_blobs(3000, 3, gap=0.5)
    monkeypatch.setattr(working_set, "choose_partition_depth", lambda state: 3)
    state = LocalState.from_start(
        build_classification(y), build_gram(X, gamma=2), Resources(Executor(), 0), FitMonitor()
    )
    monkeypatch.setattr(
        state, "merge_subproblem", merge_subproblem := Mock(wraps=state.merge_subproblem)
    )
    solve_certified(state, SETTINGS)
    # A depth of 3 gives the first pass 8 clusters and the second 2. Each pass covers every row.
    clusters = [call.args[0] for call in merge_subproblem.call_args_list]
    for pass_clusters in clusters[:8], clusters[8:10]:
        np.testing.assert_array_equal(np.sort(np.concatenate(pass_clusters)), np.arange(3000))
    assert (
        compute_true_gap(
            compute_kernel_matrix(X, X, gamma=2), build_classification(y), state.multipliers
        )
        <= 1e-3
    )


def test_row_partition_recovers_clusters(rng):
    cluster = rng.permutation(np.arange(1200) % 4)
    X = rng.normal(size=(1200, 2)) + np.array([[0, 0], [0, 6], [20, 0], [20, 6]])[cluster]
    groups = partition_rows(build_gram(X, gamma=0.003), np.arange(1200), 2, Executor())
    assert sorted(np.concatenate(groups)) == list(range(1200))
    assert all(np.bincount(cluster[group]).max() > 290 for group in groups)


@pytest.mark.parametrize("retry_ratio", [1, 1e9], ids=["in float64", "in float32"])
def test_certify_corrects_float32_gap_error(retry_ratio, monkeypatch, rng):
    X, y = make_blobs(2000, gap=0.5)
    monkeypatch.setattr(decomposition, "MAX_FLOAT32_RETRY_RATIO", retry_ratio)
    state = LocalState.from_start(
        build_classification(y), build_gram(X), Resources(Executor(), 0), FitMonitor()
    )
    state.gradient += rng.uniform(-2e-3, 2e-3, 2000)
    state.gradient_error += 2e-3
    gap = solve_certified(state, SETTINGS).gap
    K = compute_kernel_matrix(X, X, gamma=0.2)
    assert (
        1e-3
        >= gap
        == pytest.approx(compute_true_gap(K, build_classification(y), state.multipliers), abs=2e-7)
    )


def test_low_rank_features_reproduce_kernel_matrix():
    X, rows = make_blobs(400, 4)[0], np.arange(400)
    features = compute_low_rank_features(build_gram(X, "poly", 1.0, 1.0), rows, 100, Executor())
    assert features.shape == (400, 35)  # the monomials of degree 3 or less in four variables
    np.testing.assert_allclose(
        features @ features.T, compute_kernel_matrix(X, X, "poly", 1, 1), atol=1e-7
    )
    assert compute_low_rank_features(build_gram(X), rows, 100, Executor()) is None
