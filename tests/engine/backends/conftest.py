import numpy as np
import pytest
from reference import make_blobs, make_wave

import widemargin as wm

BINARY, MULTICLASS, WIDE = (
    make_blobs(4000, gap=1.5),
    make_blobs(3300, k=3, gap=2),
    make_blobs(2000, d=120, gap=0.3),
)
CASES = {
    "rbf": (wm.SVC(C=3), BINARY),
    "three classes": (wm.SVC(kernel="poly", coef0=1), MULTICLASS),
    "linear": (wm.SVC(kernel="linear"), MULTICLASS),
    "sigmoid": (wm.SVC(kernel="sigmoid", gamma=0.02), BINARY),
    "laplacian": (wm.SVC(kernel="laplacian"), (BINARY[0][:2000], BINARY[1][:2000])),
    "chi2": (wm.SVC(kernel="chi2"), (abs(BINARY[0][:2000]), BINARY[1][:2000])),
    "exponential": (wm.SVR(kernel="exponential"), make_wave(1000)),
    "cached": (wm.SVC(cache_size=2), WIDE),
    "tight": (wm.SVC(C=100, tol=1e-7), BINARY),
    "far apart": (wm.SVC(gamma=1.0), (BINARY[0] + 1e6 * (np.arange(4000) % 3)[:, None], BINARY[1])),
    "nu": (wm.NuSVC(nu=0.4), BINARY),
    "regression": (wm.SVR(C=3), make_wave(2000)),
    "nu regression": (wm.NuSVR(), make_wave(2000)),
    "outliers": (wm.OneClassSVM(nu=0.2), (BINARY[0], None)),
    "small": (wm.SVC(), make_blobs(50)),
}


@pytest.fixture(params=CASES)
def case(request):
    """An estimator and its data. Nearly all cases exceed the size of a locally solved single
    tile."""
    return CASES[request.param]
