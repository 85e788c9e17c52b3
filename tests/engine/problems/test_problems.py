import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from widemargin.engine.linear.problems.crammer_singer import CrammerSingerLoss
from widemargin.engine.linear.problems.losses import LossTerms, ScalarLoss, Smoothing
from widemargin.engine.problems import dual
from widemargin.engine.problems.optimality import KktViolations


@given(st.integers(0, 10**6), st.booleans())
def test_projected_start_is_feasible(seed, is_nu):
    rng = np.random.default_rng(seed)
    rows, signs, costs = np.arange(30), np.tile([1.0, -1.0], 15), rng.uniform(0.5, 2, 30)
    problem = dual.build_classification_dual(rows, signs, costs)
    problem = dual.build_nu_classification_dual(rows, signs, costs, 0.4) if is_nu else problem
    start = dual.with_feasible_start(
        problem, rng.normal(size=30) * rng.choice([0, 0.1, 9], 30)
    ).start
    assert (problem.lower <= start).all() and (start <= problem.upper).all()
    np.testing.assert_allclose(np.bincount(problem.groups, start - problem.start), 0, atol=1e-12)


def test_kkt_summary_matches_numpy(rng):
    gradient, multipliers = rng.normal(size=99), rng.choice([0, 0.5, 1], 99)
    groups = rng.integers(0, 2, 99).astype(np.int8)
    kkt = KktViolations(np.zeros(99), np.ones(99), groups, 2)
    parts = [(gradient[groups == g], multipliers[groups == g]) for g in (0, 1)]
    assert kkt.evaluate_point(gradient, multipliers) == max(
        g[b > 0].max() - g[b < 1].min() for g, b in parts
    )
    np.testing.assert_allclose(kkt.rho, [g[b == 0.5].mean() for g, b in parts])
    assert kkt.n_free == np.sum(multipliers == 0.5)


def generate_losses():
    rng = np.random.default_rng(0)
    costs, signs = rng.uniform(0.5, 2, 50), rng.choice([-1.0, 1.0], 50)
    for is_squared in False, True:
        yield ScalarLoss(LossTerms(signs, costs, 0.0, is_squared, True))
        yield ScalarLoss(LossTerms(rng.normal(size=50), costs, 0.3, is_squared, False))
    yield CrammerSingerLoss(rng.integers(0, 4, 50), 4, costs)


@pytest.mark.parametrize("loss", list(generate_losses()))
def test_loss_equals_maximum_over_multipliers(loss, rng):
    scores, change = rng.normal(size=(2, loss.n_outputs, 50))
    optimal = loss.evaluate_smoothed(scores, Smoothing(np.zeros_like(scores), 1e9)).multipliers
    assert loss.compute_dual_value(optimal) - np.vdot(optimal, scores) == pytest.approx(
        loss.compute_value(scores)
    )

    feasible = loss.balance_multipliers(loss.clip_multipliers(optimal + change))
    np.testing.assert_allclose(feasible.sum(axis=1), 0, atol=1e-12)
    np.testing.assert_allclose(loss.clip_multipliers(feasible), feasible, atol=1e-12)
    assert loss.compute_dual_value(feasible) - np.vdot(feasible, scores) < loss.compute_value(
        scores
    )


@pytest.mark.parametrize("loss", list(generate_losses()))
def test_curvatures_match_finite_differences(loss, rng):
    scores, change = rng.normal(size=(2, loss.n_outputs, 50))
    smoothing = Smoothing(np.zeros_like(scores), 0.7)
    multipliers, curvatures, *_ = loss.evaluate_smoothed(scores, smoothing)
    perturbed = loss.evaluate_smoothed(scores + 1e-7 * change, smoothing).multipliers
    np.testing.assert_allclose(
        (multipliers - perturbed) / 1e-7, loss.apply_hessian(curvatures, change), atol=1e-6
    )
