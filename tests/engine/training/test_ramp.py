import numpy as np
import pytest
from reference import compute_kkt_gap, make_blobs

from widemargin import SVC, RobustSVC


@pytest.mark.parametrize("distance", [10, 1e3, 1e6])
def test_distant_outlier_does_not_move_linear_boundary(distance):
    X, y = make_blobs(60, 2, gap=4)
    clean = RobustSVC(kernel="linear").fit(X, y)
    outlier = distance * (X[y == 1].mean(axis=0) - X[y == 0].mean(axis=0))
    model = RobustSVC(kernel="linear").fit(np.vstack([X, outlier]), np.r_[y, 0])
    assert 60 in model.outliers_
    np.testing.assert_allclose(model.decision_function(X), clean.decision_function(X), atol=1e-4)


@pytest.mark.parametrize(("row_count", "class_count"), [(300, 2), (3000, 2), (300, 3)])
def test_flipped_labels_are_reported_as_outliers(row_count, class_count, rng):
    X, y_true = make_blobs(row_count, k=class_count, gap=3)
    is_flipped = rng.random(row_count) < 0.15
    y = np.where(is_flipped, (y_true + 1) % class_count, y_true)
    model = RobustSVC(probability=True).fit(X, y)
    assert is_flipped[model.outliers_].mean() > 0.9
    assert len(model.outliers_) > 0.8 * is_flipped.sum()
    assert len(model.support_) < len(SVC().fit(X, y).support_) / 2
    if class_count == 2:
        is_inlier = ~np.isin(np.arange(row_count), model.outliers_)
        assert compute_kkt_gap(model, X, y, is_inlier * 1.0) <= 1e-3
