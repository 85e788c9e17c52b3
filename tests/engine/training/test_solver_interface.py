"""Training needs only `Solver.solve`, and a `Solution` is independent of the solver's state."""

import numpy as np
import pytest
from reference import compute_kernel_matrix, make_blobs, make_wave
from sklearn.base import clone, is_regressor

import widemargin as wm
from widemargin.engine.backends.datasets import LocalDataset
from widemargin.engine.kernels.definitions import Kernel
from widemargin.engine.problems import dual
from widemargin.engine.runtime.fit_monitor import FitMonitor
from widemargin.engine.runtime.solver_status import SolverStatus
from widemargin.engine.runtime.threads import Executor
from widemargin.engine.solvers import decomposition, small_pairs
from widemargin.engine.solvers.decomposition_solver import DecompositionSolver
from widemargin.engine.solvers.interface import Resources, Settings, Solution, Solver
from widemargin.engine.training.gram_construction import build_builtin_gram


class NaiveSmoSolver(Solver):
    """SMO on the maximal violating pair, with the full kernel matrix in float64."""

    def solve_dual(self, problem, settings, warm_start=None):
        rows, multipliers, step_count = problem.rows, problem.start.copy(), 0
        K = self.gram.compute_block(rows, rows, self.resources.executor)[:, : len(rows)]
        gradient = K @ multipliers + problem.linear
        in_group = problem.groups == np.arange(problem.n_groups)[:, None]
        while True:
            up_gradient = np.where(in_group & (multipliers < problem.upper), gradient, np.inf)
            down_gradient = np.where(in_group & (multipliers > problem.lower), gradient, -np.inf)
            gaps = down_gradient.max(axis=1) - up_gradient.min(axis=1)
            if (gap := gaps.max()) <= settings.tol or step_count >= settings.max_steps:
                break
            i, j = up_gradient[gaps.argmax()].argmin(), down_gradient[gaps.argmax()].argmax()
            step = min(
                gap / max(K[i, i] + K[j, j] - 2 * K[i, j], 1e-12),
                problem.upper[i] - multipliers[i],
                multipliers[j] - problem.lower[j],
            )
            multipliers[[i, j]] += step, -step
            multipliers = np.clip(multipliers, problem.lower, problem.upper)
            gradient, step_count = gradient + step * (K[i] - K[j]), step_count + 1
        status = SolverStatus.CONVERGED if gap <= settings.tol else SolverStatus.MAX_ITER
        solution = Solution.from_gradient(self.gram, problem, multipliers, gradient)
        return solution._replace(gap=max(gap, 0.0), steps=step_count, status=status)


def create_mislabeled_blobs():
    X, y = make_blobs(120, gap=3)
    return X, np.where(np.arange(120) < 6, 1 - y, y)


@pytest.mark.parametrize(
    ("model", "data"),
    [
        (wm.SVC(probability=True, random_state=0), make_blobs(150)),
        (wm.SVC(probability=True, random_state=0), make_blobs(150, k=3)),
        (wm.NuSVC(probability=True, random_state=0), make_blobs(150)),
        (wm.RobustSVC(), create_mislabeled_blobs()),
        (wm.OneClassSVM(nu=0.2), make_blobs(100)),
        (wm.SVR(), make_wave(100)),
        (wm.SVR(epsilon=0), make_wave(100)),
        (wm.NuSVR(), make_wave(100)),
        (wm.SVCCV(Cs=[0.01, 3], gammas=[0.1], cv=3), make_blobs(120)),
    ],
    ids=lambda value: type(value).__name__,
)
def test_independent_solver_trains_the_same_model(model, data, monkeypatch):
    model = clone(model).set_params(tol=1e-6)
    expected = clone(model).fit(*data)
    monkeypatch.setattr(LocalDataset, "solver_class", NaiveSmoSolver)
    monkeypatch.delattr(decomposition, "_OuterLoop")
    monkeypatch.delattr(small_pairs, "refit_pairs")
    model.fit(*data)
    method = "predict" if is_regressor(model) else "decision_function"
    X = data[0]
    np.testing.assert_allclose(getattr(model, method)(X), getattr(expected, method)(X), atol=1e-4)
    if hasattr(model, "predict_proba"):
        np.testing.assert_allclose(model.predict_proba(X), expected.predict_proba(X), atol=0.05)


@pytest.mark.parametrize("solver_class", [DecompositionSolver, NaiveSmoSolver])
def test_any_earlier_solution_can_be_resumed_and_is_not_modified(solver_class):
    X, y = make_blobs(500, gap=0.5)
    gram = build_builtin_gram(X, Kernel.from_name("rbf", 0.2), sums_to_zero=False)[0]
    solver = solver_class(gram, Resources(Executor(), 1e8))
    problem = dual.build_classification_dual(np.arange(500), 2.0 * y - 1, np.ones(500))
    settings = Settings(1e-3, np.inf, True, FitMonitor())
    partial = solver.solve_dual(problem, settings._replace(max_steps=20))
    assert partial.status == SolverStatus.MAX_ITER
    original_arrays = partial.multipliers.copy(), partial.gradient.copy()
    for _ in range(2):  # in the second pass, `partial` is no longer the latest solution
        solution = solver.recompute_gradient(solver.resume_solve(partial, settings))
        assert solution.gap <= 1e-3 and solution.steps > 0
        expected_sums = compute_kernel_matrix(X, X, gamma=0.2) @ solution.multipliers
        np.testing.assert_allclose(solution.sums, expected_sums, atol=1e-9)
        np.testing.assert_array_equal((partial.multipliers, partial.gradient), original_arrays)
