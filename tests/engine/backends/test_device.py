import importlib.util

import numpy as np
import pytest
from reference import compute_kkt_gap, compute_outputs, make_blobs, make_documents, make_wave
from sklearn.base import clone

import widemargin as wm
from widemargin.engine.backends import device
from widemargin.engine.backends.gpu.gram import DeviceGram
from widemargin.estimators import dispatch

X, y = make_blobs(2400, gap=1.5)


def is_available(name):
    try:
        return device.find_device(name) is not None
    except ValueError:
        return False


@pytest.fixture(params=["numpy", "torch:cpu", "torch:cuda", "cupy:cuda"])
def name(request, monkeypatch):
    """A device name. The "numpy" case mocks a GPU library, so it runs without a GPU."""
    if request.param == "numpy":
        monkeypatch.setattr(dispatch, "find_device", lambda _: device.Device(np, "cpu", False))
        return "cuda"
    if not is_available(request.param):
        pytest.skip(f"needs {request.param}")
    return request.param


def test_device_fit_meets_kkt_tolerance(case, name):
    model, (X, y) = clone(case[0]).set_params(device=name), case[1]
    assert compute_kkt_gap(model.fit(X, y), X, y) <= model.tol * 1.01


def test_certificate_holds_with_reduced_precision_products(name, monkeypatch):
    compute_block, dtypes = DeviceGram._compute_block, set()

    def compute_perturbed_block(self, *operands):
        dtypes.add(self.dtype.name)
        return compute_block(self, *operands) * (1 + 1e-3 * (self.dtype == np.float32))

    monkeypatch.setattr(DeviceGram, "_compute_block", compute_perturbed_block)
    assert compute_kkt_gap(wm.SVC(C=10, device=name).fit(X, y), X, y) <= 1e-3
    assert dtypes == {"float32", "float64"}


def test_invalid_values_are_rejected_as_on_the_cpu(name):
    with pytest.raises(ValueError, match="Negative values in data: the chi2 kernel"):
        wm.SVC(kernel="chi2", gamma=1.0, device=name).fit(X, y)
    with pytest.raises(ValueError, match="kernel values overflow"):
        wm.SVC(kernel="poly", gamma=1e100, device=name).fit(X, y)


def test_the_input_is_not_modified(name):
    features = X + 5
    features.flags.writeable = False
    wm.SVC(device=name).fit(writable := features.copy(), y)
    np.testing.assert_array_equal(writable, features)
    assert compute_kkt_gap(wm.SVC(device=name).fit(features, y), features, y) <= 1e-3


def test_device_supports_sparse_rows_probabilities_and_searches(name):
    texts, topics = make_documents(1700, d=1200)
    assert compute_kkt_gap(wm.SVC(device=name).fit(texts, topics), texts, topics) <= 1e-3
    cpu_model, device_model = (wm.SVC(probability=True, device=d).fit(X, y) for d in ("cpu", name))
    np.testing.assert_allclose(device_model.predict_proba(X), cpu_model.predict_proba(X), atol=0.02)
    cpu_model, device_model = (
        wm.SVCCV(Cs=[1, 4], gammas=[0.1], cv=3, device=d).fit(X, y) for d in ("cpu", name)
    )
    scores = [search.cv_results_["mean_test_score"] for search in (cpu_model, device_model)]
    np.testing.assert_allclose(*scores, atol=1e-3)


def test_tensors_are_accepted(tmp_path):
    torch = pytest.importorskip("torch")
    tensor, labels = torch.tensor(X, requires_grad=True), torch.tensor(y)
    for model in wm.SVC(device="torch:cpu"), wm.LinearSVC(), wm.SVCCV(Cs=[1], gammas=[0.1]):
        expected = compute_outputs(clone(model).fit(X, y), X)
        actual = compute_outputs(model.fit(tensor, labels, torch.ones(len(y))), tensor)
        np.testing.assert_array_equal(actual, expected)
    wm.save(wm.SVC(device=torch.device("cpu")).fit(tensor.bfloat16(), labels), tmp_path / "m.wm")
    assert wm.load(tmp_path / "m.wm").score(X, y) > 0.8


def test_unavailable_device_error_names_device(monkeypatch):
    for model in wm.SVC(device="cuda:99"), wm.SVCCV(device="cuda:99"), wm.AutoSVC(device="cuda:99"):
        with pytest.raises(ValueError, match="device='cuda:99' is not available"):
            model.fit(X, y)
    with pytest.raises(ValueError, match="such as 'cuda'"):
        wm.SVC(device="gpu").fit(X, y)
    with pytest.raises(ValueError, match="requires a built-in kernel"):
        wm.SVC(device="cuda", kernel="precomputed").fit(np.eye(4), y[:4])
    monkeypatch.setattr(importlib.util, "find_spec", lambda _: None)
    with pytest.raises(ValueError, match="torch is not installed, and cupy is not installed"):
        wm.SVC(device="cuda").fit(X, y)


def test_nu_is_raised_as_on_the_cpu(name):
    X, y = make_blobs(2500, 2, gap=0.8)
    with pytest.warns(UserWarning, match="too small for a margin"):
        local, remote = (wm.NuSVC(nu=0.1, device=target).fit(X, y) for target in ("cpu", name))
    assert remote.nu_ == pytest.approx(local.nu_, rel=0.03)
    assert compute_kkt_gap(remote, X, y) <= remote.tol


def test_regression_gap_matches_stored_coefficients(name):
    X, y = make_wave(1200)
    model = wm.NuSVR(nu=1, device=name).fit(X, y)
    assert model.kkt_gap_ == pytest.approx(compute_kkt_gap(model, X, y), abs=2e-7)
