"""The models and data that the tests of all exporters use."""

import numpy as np
from reference import make_blobs, make_wave

import widemargin as wm

LABELS = np.array([7, -2, 30, 4, 11])
SKLEARN_CLASS_NAMES = ["SVC", "NuSVC", "SVR", "NuSVR", "OneClassSVM", "LinearSVC", "LinearSVR"]
MODELS = [
    *(getattr(wm, name)() for name in SKLEARN_CLASS_NAMES),
    wm.SVC(kernel="linear"),
    wm.SVC(kernel="poly", coef0=1.0),
    wm.SVR(kernel="sigmoid", gamma=0.05, coef0=-0.2),
    wm.NystromSVC(n_components=30),
    wm.NystromSVR(n_components=30),
    wm.SVCCV(Cs=[1.0], gammas=[0.5]),
    wm.AutoSVR(scale=False, C=1.0, gamma=0.3),
]


def make_data(is_regression, n_classes):
    X, y = make_wave(400) if is_regression else make_blobs(400, 3, n_classes, gap=0.6)
    y = y if is_regression else LABELS[y]
    return X[:150], y[:150], X[150:]
