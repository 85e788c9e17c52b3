"""Crammer and Singer's loss on unscaled images: a large effective C and correlated columns."""

from unittest.mock import Mock

import numpy as np
from scipy import ndimage
from sklearn.datasets import load_digits

import widemargin as wm
from widemargin.engine.linear.solvers import selection


def make_images(row_count):
    """Return digits at random offsets in 14 x 14 pixels from 0 to 255, which barely separate."""
    digits, labels = load_digits(return_X_y=True)
    enlarged = 16 * ndimage.zoom(digits.reshape(-1, 8, 8), (1, 1.5, 1.5), order=1)
    generator = np.random.default_rng(0)
    indices, images = generator.integers(0, len(labels), row_count), np.zeros((row_count, 14, 14))
    for image, index in zip(images, indices, strict=True):
        top, left = generator.integers(0, 3, 2)
        gains = generator.uniform(0.6, 1.3, (12, 12))
        image[top : top + 12, left : left + 12] = enlarged[index] * gains
    return images.reshape(row_count, -1).clip(0, 255).round(), labels[indices]


def test_crammer_singer_converges_without_newton_on_any_thread_count(monkeypatch):
    monkeypatch.setattr(selection, "run_newton", run_newton := Mock())
    X, y = make_images(2000)
    one, many = (wm.LinearSVC(multi_class="crammer_singer", n_jobs=n).fit(X, y) for n in (1, 3))
    run_newton.assert_not_called()
    assert one.dual_gap_ <= one.tol and one.n_iter_ < 100
    np.testing.assert_array_equal(one.coef_, many.coef_)
