"""Example point sets, each with the initial settings that suit it."""

from typing import Any

import numpy as np
from sklearn import datasets
from sklearn.preprocessing import scale

from widemargin.engine.runtime.arrays import Array

IRIS_AXES = [{"name": f"sepal {size}, standardised"} for size in ("length", "width")]


def build_presets() -> dict[str, dict[str, Any]]:
    generator = np.random.default_rng(3)

    def make_blobs(point_count: int, offset: float, std: float) -> tuple[Array, Array]:
        labels = np.arange(point_count) % 2
        centers = np.outer(2 * labels - 1, [offset, 0.6 * offset])
        return centers + generator.normal(0, std, (point_count, 2)), labels

    separable, separable_labels = make_blobs(40, 1.3, 0.45)
    rings, ring_labels = datasets.make_circles(120, noise=0.08, factor=0.4, random_state=0)
    moons, moon_labels = datasets.make_moons(140, noise=0.18, random_state=0)
    iris, x = datasets.load_iris(), np.sort(generator.uniform(-3.2, 3.2, 60))
    wave = np.c_[x, 1.4 * np.sin(1.5 * x) + generator.normal(0, 0.25, len(x))]
    with_outlier = np.vstack([separable, [0.55, -0.1]]), np.append(separable_labels, 0)
    return {
        "separable": _make_preset(separable, separable_labels, formulation="hard"),
        "one outlier": _make_preset(*with_outlier, formulation="hard"),
        "overlap": _make_preset(*make_blobs(100, 0.75, 0.8)),
        "rings": _make_preset(2.1 * rings, ring_labels, kernel="rbf"),
        "moons": _make_preset(1.15 * scale(moons), moon_labels, kernel="rbf"),
        "iris": _make_preset(scale(iris.data[:, :2]), iris.target)
        | {"class_names": iris.target_names.tolist(), "axes": IRIS_AXES},
        "wave": _make_preset(wave, wave[:, 1] > 0, task="regression", kernel="rbf"),
    }


def _make_preset(points: Array, labels: Array, **settings: str) -> dict[str, Any]:
    defaults = {"task": "classification", "formulation": "C", "kernel": "linear"}
    return {"points": np.c_[points.round(3), labels].tolist(), "settings": defaults | settings}
