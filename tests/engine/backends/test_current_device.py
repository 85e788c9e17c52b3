"""CuPy computes on the calling thread's current GPU, wherever the arrays are."""

import threading
import types

import numpy as np
import pytest
from reference import compute_kkt_gap, make_blobs

import widemargin as wm
from widemargin.engine.backends.device import Device
from widemargin.estimators import dispatch


class CurrentDevice(threading.local):
    id = 0


class MockGpu:
    """A mock of `cupy.cuda.Device`."""

    current = CurrentDevice()

    def __init__(self, id):
        self.id = id

    def __enter__(self):
        self.previous_id, self.current.id = self.current.id, self.id

    def __exit__(self, *_):
        self.current.id = self.previous_id


class MockCupy(types.ModuleType):
    """NumPy, with functions that can be called only while the second GPU is current."""

    def __getattr__(self, name):
        attribute = getattr(np, name)

        def call_on_current_gpu(*arguments, device=None, **options):
            assert MockGpu.current.id == 1
            return attribute(*arguments, **options)

        return (
            call_on_current_gpu
            if callable(attribute) and not isinstance(attribute, type)
            else attribute
        )


@pytest.mark.parametrize("column_count", [4, 120])
def test_the_chosen_gpu_is_current_in_every_thread_and_only_during_the_fit(
    column_count, monkeypatch
):
    device = Device(MockCupy("cupy"), MockGpu(1), True)
    monkeypatch.setattr(dispatch, "find_device", lambda _: device)
    X, y = make_blobs(2700, d=column_count, k=3)
    assert compute_kkt_gap(wm.SVC(device="cupy:cuda:1", n_jobs=3).fit(X, y), X, y) <= 1e-3
    assert MockGpu.current.id == 0
