import gc

import numpy as np
import pytest
from reference import make_blobs, make_documents, make_wave

import widemargin as wm

CASES = {
    "small": (wm.SVC(), make_blobs(200)),
    "large": (wm.SVC(probability=True), make_blobs(2500)),
    "huge gamma": (wm.SVC(gamma=1e12), make_blobs(2500)),
    "many classes": (wm.SVC(probability=True), make_blobs(200, k=8)),
    "callable": (wm.SVC(kernel=lambda A, B: A @ B.T), make_blobs(200)),
    "linear kernel": (wm.SVR(kernel="linear"), make_wave(2000)),
    "linear": (wm.LinearSVC(), make_documents(400, k=3)),
    "search": (wm.SVCCV(Cs=1.0, gammas=0.01), make_blobs(200, 100)),
    "landmarks": (wm.NystromSVC(n_components=40, cache_size=0.1), make_blobs(2000)),
    "device": (wm.SVC(device="torch:cpu"), make_blobs(2000)),
}


@pytest.mark.parametrize("case", CASES)
def test_fit_frees_arrays_without_garbage_collection(case):
    model, data = CASES[case]
    if case == "device":
        pytest.importorskip("torch")
    model.fit(*data).predict(data[0])
    gc.collect()
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        model.fit(*data).predict(data[0])
        gc.collect()
        cyclic_objects = [
            item for item in gc.garbage if type(item).__module__.startswith("widemargin")
        ]
        arrays = [item for item in gc.get_referents(*gc.garbage) if isinstance(item, np.ndarray)]
    finally:
        gc.set_debug(0)
        gc.garbage.clear()
    assert not {type(item).__name__ for item in cyclic_objects}
    assert not arrays
