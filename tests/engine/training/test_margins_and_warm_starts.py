import re

import numpy as np
import pytest
from reference import compute_kkt_gap, make_blobs, make_wave
from scipy.optimize import linprog
from sklearn.base import clone

from widemargin import SVC, SVR, MaxMarginClassifier, NuSVC, NuSVR, OneClassSVM


def compute_total_slack(model, X, y):
    return np.maximum(1 - (2 * y - 1) * model.decision_function(X), 0).sum()


@pytest.mark.parametrize("row_count", [100, 3000])
@pytest.mark.parametrize(
    "model", [MaxMarginClassifier(), SVC(kernel="linear", C=np.inf, tol=1e-6)], ids=str
)
def test_hard_margin_is_exact(model, row_count):
    X, y = make_blobs(row_count)
    X[:2], y[:2] = 0, (0, 1)  # this pair fixes the margin
    X[:, 0] = (2 * y - 1) * (0.01 + abs(X[:, 0]))
    np.testing.assert_allclose(model.fit(X, y).coef_, [[100, 0, 0, 0]], atol=1e-3)


@pytest.mark.parametrize("row_count", [40, 5000])
def test_inseparable_error_names_the_classes(row_count):
    X, y = make_blobs(row_count, gap=0.3)
    with pytest.raises(ValueError, match="Classes 'a' and 'b' are not separable"):
        MaxMarginClassifier().fit(X, np.array(["a", "b"])[y])
    with pytest.raises(ValueError, match="not separable"):
        SVC(C=np.inf).fit(np.r_[X[:20], X[:1]], np.r_[y[:20], 1 - y[:1]])
    with pytest.raises(ValueError, match="within epsilon"):
        SVR(kernel="linear", C=np.inf).fit(*make_wave(row_count))


@pytest.mark.parametrize(
    ("kernel", "row_count", "fraction"),
    [("linear", 120, 0.7), ("rbf", 120, 0.1), ("rbf", 1800, 0.5)],
)
def test_budget_model_uses_full_budget_and_equals_svc(kernel, row_count, fraction):
    X, y = make_blobs(row_count)
    model = MaxMarginClassifier(kernel=kernel, budget=fraction * row_count).fit(X, y)
    assert (
        fraction * row_count * (1 - 1e-5)
        <= compute_total_slack(model, X, y)
        <= fraction * row_count
    )
    equivalent_svc = SVC(kernel=kernel, C=model.C_, tol=1e-7).fit(X, y)
    np.testing.assert_allclose(
        model.decision_function(X), equivalent_svc.decision_function(X), atol=1e-4
    )


@pytest.mark.parametrize("budget", [1, 500])
def test_unusable_budget_error_reports_the_usable_range(budget):
    X, y = make_blobs(100, 2)
    signed_rows = (2 * y - 1)[:, None] * np.c_[X, np.ones(100)]
    bounds = [(None, None)] * 3 + [(0, None)] * 100
    min_slack = linprog(
        np.r_[0, 0, 0, np.ones(100)], -np.c_[signed_rows, np.eye(100)], -np.ones(100), bounds=bounds
    ).fun
    with pytest.raises(ValueError, match="to below 100") as error:
        MaxMarginClassifier(budget=budget).fit(X, y)
    reported_min_budget = float(re.search(r"from (\S+)", str(error.value))[1])
    assert reported_min_budget == pytest.approx(min_slack, rel=1e-3)
    assert (
        compute_total_slack(MaxMarginClassifier(budget=reported_min_budget).fit(X, y), X, y)
        <= reported_min_budget
    )


@pytest.mark.parametrize(
    ("model", "changed_parameters"),
    [
        (SVC(), {"C": 1.2}),
        (NuSVC(), {"nu": 0.48}),
        (SVR(), {"C": 1.2}),
        (NuSVR(), {"C": 1.2}),
        (OneClassSVM(), {}),
    ],
    ids=str,
)
def test_warm_start_converges_in_fewer_steps(model, changed_parameters):
    X, y = make_wave(1200) if "SVR" in str(model) else make_blobs(1200, k=3)
    cold = clone(model).set_params(gamma=0.3, **changed_parameters).fit(X, y)
    warm = clone(model).set_params(gamma=0.3, warm_start=True).fit(X[:1180], y[:1180])
    assert compute_kkt_gap(warm.set_params(**changed_parameters).fit(X, y), X, y) <= 1e-3
    assert np.sum(warm.n_iter_) < np.sum(cold.n_iter_)
    assert (
        compute_kkt_gap(warm.fit(X[:300] + 1, y[::4]), X[:300] + 1, y[::4]) <= 1e-3
    )  # unrelated data


@pytest.mark.parametrize("row_count", [100, 3000])
@pytest.mark.parametrize("nu", [1e-4, 0.02, 0.5, 1.0])
def test_one_class_flags_at_most_fraction_nu(nu, row_count):
    X, _ = make_blobs(row_count)
    model = OneClassSVM(nu=nu).fit(X)
    assert np.mean(model.predict(X) < 0) <= nu <= len(model.support_) / row_count
