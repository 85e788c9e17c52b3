"""Each solver in isolation, regardless of the thresholds that select among them."""

import numpy as np
import pytest
from reference import make_documents, to_dense

from widemargin.engine.linear.designs.small import SmallDesign
from widemargin.engine.linear.designs.stored import StoredDesign
from widemargin.engine.linear.problems.crammer_singer import CrammerSingerLoss
from widemargin.engine.linear.problems.losses import LossTerms, ScalarLoss, Smoothing
from widemargin.engine.linear.problems.primal import FREE_INTERCEPT, NO_INTERCEPT, Primal
from widemargin.engine.linear.solvers import admm, coordinate_descent, inverses, lasso
from widemargin.engine.linear.solvers.newton import run_newton
from widemargin.engine.linear.solvers.newton_equations import NewtonEquations
from widemargin.engine.linear.solvers.newton_state import build_small_state
from widemargin.engine.linear.solvers.proximal_newton import run_proximal_newton
from widemargin.engine.linear.solvers.run import LinearRun, LinearSettings
from widemargin.engine.runtime.blas import limit_blas_threads
from widemargin.engine.runtime.fit_monitor import FitMonitor
from widemargin.engine.runtime.threads import Executor

X, LABELS = make_documents(400, 300, 3)
SIGNS, COSTS = np.where(LABELS, 1.0, -1.0), np.tile([0.0, 1, 2, 5], 100)
DESIGN = StoredDesign(X, False)
LOSSES = {
    "hinge": ScalarLoss(LossTerms(SIGNS, COSTS, 0.0, False, True)),
    "squared": ScalarLoss(LossTerms(SIGNS, COSTS, 0.0, True, True)),
    "epsilon_insensitive": ScalarLoss(LossTerms(LABELS - 1.0, COSTS, 0.1, False, False)),
    "crammer_singer": CrammerSingerLoss(LABELS, 3, COSTS),
}
parametrize_intercept = pytest.mark.parametrize(
    "intercept_scaling", [FREE_INTERCEPT, NO_INTERCEPT, 2.0]
)


def make_run(loss, intercept_scaling, design=DESIGN, is_l1=False):
    problem = Primal(design, LOSSES[loss], intercept_scaling, is_l1)
    return LinearRun(problem, LinearSettings(1e-7, 2000, FitMonitor()), Executor(2))


def assert_same_optimum(*runs):
    for run in runs:
        assert run.certify_gap(run.compute_scores())
        assert run.objective == pytest.approx(runs[0].objective, rel=1e-7)


@pytest.fixture(autouse=True)
def _single_blas_thread():
    with limit_blas_threads():
        yield


@parametrize_intercept
@pytest.mark.parametrize("loss", LOSSES)
def test_coordinate_descent_matches_newton(loss, intercept_scaling, monkeypatch):
    run_newton(newton := make_run(loss, intercept_scaling))
    for min_blocks in 10**6, 100:  # single rows, and blocks of rows
        monkeypatch.setattr(coordinate_descent, "MIN_BLOCKS", min_blocks)
        descent = make_run(loss, intercept_scaling)
        assert coordinate_descent.run_coordinate_descent(descent, DESIGN, np.inf)
        assert_same_optimum(newton, descent)


@parametrize_intercept
@pytest.mark.parametrize("is_dense", [False, True])
def test_admm_matches_newton(intercept_scaling, is_dense):
    design = StoredDesign(to_dense(X[:, :40]), False) if is_dense else DESIGN
    run_newton(newton := make_run("crammer_singer", intercept_scaling, design))
    run = make_run("crammer_singer", intercept_scaling, design)
    assert admm.run_admm(run, design)
    assert_same_optimum(newton, run)


def test_newton_finishes_after_admm_stalls(monkeypatch):
    monkeypatch.setattr(admm, "MAX_STALLED_ROUNDS", 1)
    run = make_run("crammer_singer", FREE_INTERCEPT)
    assert not admm.run_admm(run, DESIGN)
    run_newton(run)
    assert run.gap <= run.target_gap


@parametrize_intercept
@pytest.mark.parametrize("loss", ["hinge", "squared", "epsilon_insensitive"])
def test_compiled_newton_matches_python_newton(loss, intercept_scaling):
    X_narrow = to_dense(X[:, :12])
    runs = [
        make_run(loss, intercept_scaling, design_class(X_narrow, False))
        for design_class in (SmallDesign, StoredDesign)
    ]
    assert build_small_state(runs[0]) and not build_small_state(runs[1])
    for run in runs:
        run_newton(run)
    assert_same_optimum(*runs)


@parametrize_intercept
@pytest.mark.parametrize(
    "inverse_name", ["CholeskyInverse", "WoodburyInverse", "DiagonalInverse", "SampledInverse"]
)
def test_inverse_solves_newton_system(inverse_name, intercept_scaling, rng, monkeypatch):
    monkeypatch.setattr(
        NewtonEquations, "_select_inverse", lambda _: getattr(inverses, inverse_name)
    )
    A = np.c_[to_dense(X), np.ones(400)]
    for name in ["hinge"] if inverse_name == "SampledInverse" else ["hinge", "crammer_singer"]:
        run, loss = make_run(name, intercept_scaling), LOSSES[name]
        equations = NewtonEquations(run.problem, run.executor)
        scores, expected = (
            rng.normal(size=run.multipliers.shape),
            rng.normal(size=run.weights.shape),
        )
        expected[:, -1] *= intercept_scaling != NO_INTERCEPT
        for sigma in 1.0, 1.2, 3.0:  # later steps reuse the earlier matrices
            curvatures = loss.evaluate_smoothed(
                scores, Smoothing(run.multipliers, sigma)
            ).curvatures
            ridge = run.problem.compute_penalty_weights()
            rhs = loss.apply_hessian(curvatures, expected @ A.T) @ A + ridge * expected
            equations.update(curvatures)
            error = equations.solve(rhs) - expected
            residual = loss.apply_hessian(curvatures, error @ A.T) @ A + ridge * error
            limit = 1e-12 if inverse_name in ("CholeskyInverse", "WoodburyInverse") else 0.1
            assert np.vdot(error, residual) < limit * np.vdot(expected, rhs)


@parametrize_intercept
def test_lasso_variants_reach_same_optimum(intercept_scaling, monkeypatch):
    run_proximal_newton(hessian_run := make_run("squared", intercept_scaling, is_l1=True))
    monkeypatch.setattr(lasso, "MAX_ORDER", np.count_nonzero(hessian_run.weights) * 3 // 4)
    run_proximal_newton(sparse_run := make_run("squared", intercept_scaling, is_l1=True))
    dense_design = StoredDesign(to_dense(X) + 1e-100, False)
    run_proximal_newton(
        subset_run := make_run("squared", intercept_scaling, dense_design, is_l1=True)
    )
    assert_same_optimum(hessian_run, sparse_run, subset_run)
