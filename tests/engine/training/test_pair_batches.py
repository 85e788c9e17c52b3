"""Pairs that are solved in batches get the same models as pairs that are solved separately."""

from unittest.mock import Mock

import numpy as np
import pytest
from reference import compute_kernel_matrix, compute_kkt_gap, make_blobs
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning

from widemargin import SVC, NuSVC
from widemargin.engine.solvers import small_pairs
from widemargin.engine.solvers.decomposition import solve_certified


def make_classes(sizes, feature_count=5):
    y = np.random.default_rng(0).permutation(np.arange(len(sizes)).repeat(sizes))
    return make_blobs(len(y), feature_count)[0] + np.cos(
        np.outer(y + 1, np.arange(1, feature_count + 1))
    ), y


@pytest.mark.parametrize(
    "model", [SVC(C=5), SVC(kernel="linear"), SVC(kernel="poly"), NuSVC(nu=0.01)], ids=str
)
def test_imbalanced_weighted_classes_are_optimal_for_any_n_jobs(model, rng):
    X, y = make_classes([300, 2, 90, *range(3, 60), 128, 129])
    weights = rng.uniform(0.9, 1.1, len(y))
    serial, parallel = (
        clone(model).set_params(n_jobs=n_jobs).fit(X, y, weights) for n_jobs in (1, 3)
    )
    np.testing.assert_array_equal(serial.dual_coef_, parallel.dual_coef_)
    assert serial.kkt_gap_ == pytest.approx(compute_kkt_gap(serial, X, y, weights), abs=1e-7)
    assert serial.kkt_gap_ <= 1e-3


@pytest.mark.parametrize("model", [SVC(probability=True), NuSVC(nu=0.1, probability=True)], ids=str)
def test_batched_model_and_probabilities_equal_separate_solves(model, monkeypatch):
    X, y = make_classes([40, 9, 25, 30, 12, 6])
    weights = (y != 3) * (1.0 + np.arange(len(y)) % 2)
    with monkeypatch.context() as patch:
        patch.setattr("widemargin.engine.solvers.decomposition.solve_certified", None)
        batched = clone(model).fit(X, y, weights)
    monkeypatch.setattr(small_pairs, "MIN_CLASSES", 99)
    separate = clone(model).fit(X, y, weights)
    np.testing.assert_array_equal(batched.support_, separate.support_)
    np.testing.assert_allclose(batched.dual_coef_, separate.dual_coef_, atol=1e-7)
    np.testing.assert_allclose(batched.intercept_, separate.intercept_, atol=1e-7)
    np.testing.assert_allclose(batched.predict_proba(X), separate.predict_proba(X), atol=0.05)


@pytest.mark.parametrize("feature_count", [16, 20, 40, 300])
@pytest.mark.parametrize("shared_rows", [0, 2048])
def test_every_source_of_kernel_values_gives_the_optimum(feature_count, shared_rows, monkeypatch):
    monkeypatch.setattr(small_pairs, "MAX_SHARED_ROWS", shared_rows)
    monkeypatch.setattr("widemargin.engine.solvers.decomposition.solve_certified", None)
    X, y = make_classes([200, 3, 170, 40, 65, 64, 190], feature_count)
    assert compute_kkt_gap(SVC(C=3).fit(X, y), X, y) <= 1e-3


def test_precomputed_kernel_gives_the_same_model():
    X, y = make_classes([20] * 8)
    matrix = np.asfortranarray(compute_kernel_matrix(X, X, gamma=0.2)).astype(">f8")
    precomputed, built_in = SVC(kernel="precomputed").fit(matrix, y), SVC(gamma=0.2).fit(X, y)
    np.testing.assert_allclose(precomputed.dual_coef_, built_in.dual_coef_, atol=1e-8)


@pytest.mark.filterwarnings("ignore:.*drown")
def test_unconverged_pairs_fall_back_to_decomposition(monkeypatch):
    X, y = make_classes([40] * 5)
    X *= [1e3, 1, 1, 1, 1]
    batch_solver, decomposition_solver = (
        Mock(wraps=small_pairs.refit_pairs),
        Mock(wraps=solve_certified),
    )
    monkeypatch.setattr(small_pairs, "refit_pairs", batch_solver)
    monkeypatch.setattr(
        "widemargin.engine.solvers.decomposition.solve_certified", decomposition_solver
    )
    assert compute_kkt_gap(SVC(kernel="linear", C=10).fit(X, y), X, y) <= 1e-3
    batch_gaps = np.concatenate([call.args[3].gaps for call in batch_solver.call_args_list])
    assert len(batch_gaps) == 10
    assert decomposition_solver.call_count >= np.count_nonzero(batch_gaps > 1e-3) > 0
    with pytest.warns(ConvergenceWarning, match="max_iter=3"):
        assert (SVC(max_iter=3).fit(X, y).n_iter_ == 3).all()
