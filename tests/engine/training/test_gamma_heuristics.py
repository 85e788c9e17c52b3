import numpy as np
import pytest
from reference import compute_kernel_matrix, make_blobs, make_documents
from scipy import sparse

from widemargin import SVC
from widemargin.engine.kernels.definitions import BUILTIN_KERNEL_NAMES, Kernel
from widemargin.engine.training.gamma_heuristics import resolve_gamma


@pytest.mark.parametrize("name", BUILTIN_KERNEL_NAMES)
def test_scale_counts_weights_as_copies_in_dense_and_sparse_rows(name, rng):
    X, repeat_counts = np.maximum(make_blobs(60)[0], 0), rng.integers(0, 4, 60)
    expected = resolve_gamma(
        "scale", Kernel.from_name(name), X.repeat(repeat_counts, 0), np.ones(repeat_counts.sum())
    )
    for matrix in X, sparse.csr_array(X):
        assert resolve_gamma(
            "scale", Kernel.from_name(name), matrix, 1.0 * repeat_counts
        ) == pytest.approx(expected)


@pytest.mark.parametrize(
    "X", [abs(make_blobs(80)[0]), make_documents(80)[0].toarray()], ids=["narrow", "text"]
)
@pytest.mark.parametrize("name", ["rbf", "laplacian", "chi2", "exponential"])
def test_scale_gives_moderate_kernel_values_in_any_units(name, X):
    gammas = (
        resolve_gamma("scale", Kernel.from_name(name), scale * X, np.ones(80)) for scale in (1, 1e4)
    )
    unscaled_gram, scaled_gram = (
        compute_kernel_matrix(scale * X, scale * X, name, gamma)
        for scale, gamma in zip((1, 1e4), gammas, strict=True)
    )
    np.testing.assert_allclose(unscaled_gram, scaled_gram)
    assert 0.1 < np.median(unscaled_gram) < 0.7


def test_chi2_rejects_negative_values_in_fit_and_predict():
    X, y = make_blobs(60)
    with pytest.raises(ValueError, match=r"Negative values.*chi2"):
        SVC(kernel="chi2").fit(X, y)
    with pytest.raises(ValueError, match=r"Negative values.*chi2"):
        SVC(kernel="chi2").fit(abs(X), y).predict(-abs(X[:1]))
