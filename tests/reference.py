"""Naive NumPy reference implementations of the kernels and optimality conditions, and test data."""

from itertools import combinations

import numpy as np
from scipy import sparse
from scipy.spatial.distance import cdist
from sklearn.metrics.pairwise import chi2_kernel


def to_dense(X):
    return np.asarray(X.toarray() if sparse.issparse(X) else X, dtype=float)


def make_blobs(n, d=4, k=2, gap=1.0, seed=0):
    rng = np.random.default_rng(seed)
    y = rng.permutation(np.arange(n) % k)
    return rng.normal(size=(n, d)) + gap * np.cos(np.outer(y + 1, np.arange(1, d + 1))), y


def make_wave(n, d=3, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, d))
    return X, np.sin(2 * X[:, 0]) + X[:, -1] + rng.normal(0, 0.2, n)


def make_documents(n, d=3000, k=2, seed=0):
    """Return unit-norm rows of word counts, with a few frequent words and many rare ones."""
    rng = np.random.default_rng(seed)
    y = rng.permutation(np.arange(n) % k)
    words = (rng.zipf(1.3, (n, 40)) + 7 * y[:, None] * (rng.random((n, 40)) < 0.3)) % d
    X = sparse.csr_array((np.ones(words.size), (np.arange(n).repeat(40), words.ravel())), (n, d))
    return sparse.csr_array(X / np.sqrt(X.power(2).sum(axis=1))[:, None]), y


def compute_kernel_matrix(A, B, kernel="rbf", gamma=1.0, coef0=0.0, degree=3):
    if kernel == "chi2":
        return chi2_kernel(to_dense(A).copy(), to_dense(B).copy(), gamma=gamma)
    metric = {"rbf": "sqeuclidean", "laplacian": "cityblock", "exponential": "euclidean"}.get(
        kernel
    )
    if metric and not (kernel == "rbf" and sparse.issparse(A)):
        return np.exp(-gamma * cdist(to_dense(A), to_dense(B), metric))
    dot_products = to_dense(A @ B.T)
    if kernel == "rbf":
        squared_norms = [np.asarray(M.multiply(M).sum(axis=1)).ravel() for M in (A, B)]
        return np.exp(-gamma * (squared_norms[0][:, None] + squared_norms[1] - 2 * dot_products))
    if kernel == "linear":
        return dot_products
    affine = gamma * dot_products + coef0
    return affine**degree if kernel == "poly" else np.tanh(affine)


def compute_model_kernel(model, A, B):
    return compute_kernel_matrix(A, B, model.kernel, model._gamma, model.coef0, model.degree)


def compute_box_kkt_gap(gradient, multipliers, lower, upper):
    assert (multipliers >= lower * (1 + 1e-9)).all() and (multipliers <= upper * (1 + 1e-9)).all()
    can_decrease, can_increase = multipliers > lower * (1 - 1e-9), multipliers < upper * (1 - 1e-9)
    return gradient[can_decrease].max(initial=0) - gradient[can_increase].min(initial=0)


def iterate_pair_multipliers(model, y):
    """Yield each class pair's row indices, signs, signed multipliers and intercept."""
    coef, class_indices = to_dense(model.dual_coef_), np.searchsorted(model.classes_, y)
    sign = -1 if len(model.classes_) == 2 else 1
    pairs = combinations(range(len(model.classes_)), 2)
    for (first, second), intercept in zip(pairs, model.intercept_, strict=True):
        multipliers, support_classes = np.zeros(len(y)), class_indices[model.support_]
        in_first, in_second = support_classes == first, support_classes == second
        multipliers[model.support_[in_first]] = coef[second - 1, in_first]
        multipliers[model.support_[in_second]] = coef[first, in_second]
        row_indices = np.flatnonzero((class_indices == first) | (class_indices == second))
        signs = np.where(class_indices[row_indices] == first, 1.0, -1.0)
        yield row_indices, signs, sign * multipliers[row_indices], sign * intercept


def compute_kkt_gap(model, X, y=None, weights=None):
    """Return the KKT gap that `tol` bounds, computed from the public attributes alone."""
    class_name, n_rows = type(model).__name__, X.shape[0]
    weights = np.ones(n_rows) if weights is None else weights

    def compute_kernel_sums(row_indices, multipliers):
        is_support = multipliers != 0
        kernel_values = compute_model_kernel(model, X[row_indices], X[row_indices[is_support]])
        return kernel_values @ multipliers[is_support]

    if hasattr(model, "classes_"):
        gaps = []
        pairs = iterate_pair_multipliers(model, y)
        for pair_index, (row_indices, signs, coefficients, intercept) in enumerate(pairs):
            assert abs(coefficients.sum()) <= 1e-9 * abs(coefficients).sum()
            gradient = compute_kernel_sums(row_indices, coefficients) + intercept - signs
            pair_row_weights = weights[row_indices]
            C = (
                abs(coefficients).sum() / (model.nu_[pair_index] * pair_row_weights.sum())
                if class_name == "NuSVC"
                else model.C
            )
            lower = np.minimum(signs * C * pair_row_weights, 0)
            upper = np.maximum(signs * C * pair_row_weights, 0)
            groups = [signs > 0, signs < 0] if class_name == "NuSVC" else [slice(None)]
            scale = C if class_name == "NuSVC" else 1
            gaps += [
                compute_box_kkt_gap(
                    gradient[group], coefficients[group], lower[group], upper[group]
                )
                / scale
                for group in groups
            ]
        return max(gaps)

    coefficients, zeros = np.zeros(n_rows), np.zeros(n_rows)
    coefficients[model.support_] = to_dense(model.dual_coef_)[0]
    decision_values = compute_kernel_sums(np.arange(n_rows), coefficients) + model.intercept_[0]
    if class_name == "OneClassSVM":
        assert np.isclose(coefficients.sum(), model.nu_ * weights.sum())
        return compute_box_kkt_gap(decision_values, coefficients, zeros, weights)
    costs = model.C * weights
    residuals = decision_values - y
    positive_part = np.maximum(coefficients, 0)
    negative_part = np.minimum(coefficients, 0)
    assert abs(coefficients.sum()) <= 1e-9 * abs(coefficients).sum()
    if class_name == "NuSVR":
        assert abs(coefficients).sum() <= model.nu * costs.sum() * (1 + 1e-9)
        is_free = (coefficients != 0) & (abs(coefficients) < costs * (1 - 1e-9))
        epsilon = np.median(abs(residuals)[is_free])
        return max(
            compute_box_kkt_gap(residuals + epsilon, positive_part, zeros, costs),
            compute_box_kkt_gap(residuals - epsilon, negative_part, -costs, zeros),
        )
    gradient = np.r_[residuals + model.epsilon, residuals - model.epsilon]
    return compute_box_kkt_gap(
        gradient, np.r_[positive_part, negative_part], np.r_[zeros, -costs], np.r_[costs, zeros]
    )


def compute_outputs(model, X):
    return getattr(model, "decision_function", model.predict)(X)


def compute_linear_objective(model, X, y, weights=1.0):
    coef, scaling = np.atleast_2d(to_dense(model.coef_)), model.intercept_scaling
    scores = X @ coef.T + model.intercept_
    augmented_coef = (
        np.c_[coef, np.atleast_1d(model.intercept_) / scaling]
        if scaling and model.fit_intercept
        else coef
    )
    if not hasattr(model, "classes_"):
        slack = np.maximum(abs(scores[:, 0] - y) - model.epsilon, 0)[:, None]
    elif model.multi_class == "crammer_singer":
        is_true_class = y[:, None] == model.classes_
        slack = (scores + ~is_true_class - scores[is_true_class][:, None]).max(axis=1)
        return (augmented_coef**2).sum() / 2 + model.C * np.sum(weights * slack)
    else:
        is_true_class = y[:, None] == model.classes_[-len(coef) :]
        slack = np.maximum(1 - np.where(is_true_class, scores, -scores), 0)
    loss = (slack**2 if model.loss.startswith("squared") else slack).sum(axis=1)
    penalty = (
        abs(augmented_coef).sum()
        if getattr(model, "penalty", "") == "l1"
        else (augmented_coef**2).sum() / 2
    )
    return penalty + model.C * np.sum(weights * loss)
