import multiprocessing.util
import operator
import pickle
import sys
import warnings

import joblib
import pytest
from reference import make_blobs
from sklearn import svm
from sklearn.exceptions import InconsistentVersionWarning

import widemargin as wm
from widemargin import public


def test_patch_warns_about_earlier_importers_and_unpatch_restores_svm(monkeypatch):
    original_attributes, (X, y) = dict(vars(svm)), make_blobs(40)
    monkeypatch.setitem(sys.modules, "early_importer", module := type(sys)("early_importer"))
    module.SVC = svm.SVC
    try:
        for _ in range(2):
            with pytest.warns(UserWarning, match="early_importer.* before patch_sklearn"):
                wm.patch_sklearn()
        assert all(
            getattr(svm, name) is getattr(wm, name) for name in public.SKLEARN_ESTIMATOR_NAMES
        )
        sklearn_model = wm.to_sklearn(wm.from_sklearn(svm.SVC().fit(X, y)))
        assert type(pickle.loads(pickle.dumps(sklearn_model))) is original_attributes["SVC"]
    finally:
        wm.unpatch_sklearn()
    assert vars(svm) == original_attributes


def test_unpatch_restores_import_system_and_process_launchers():
    def get_state():
        flags = multiprocessing.util._args_from_interpreter_flags()
        return flags, joblib.parallel.LokyBackend.configure, list(sys.meta_path)

    expected = get_state()
    with warnings.catch_warnings(action="ignore"):  # other tests import scikit-learn's classes
        wm.patch_sklearn()
    patched_state = get_state()
    wm.unpatch_sklearn()
    assert all(map(operator.ne, patched_state, expected))
    assert get_state() == expected


@pytest.mark.parametrize("model", [wm.SVC(), wm.LinearSVC()], ids=str)
def test_unpickling_in_another_version_warns(model, monkeypatch):
    X, y = make_blobs(40)
    content = pickle.dumps(model.fit(X, y))
    assert vars(pickle.loads(content)).keys() == vars(model).keys()
    monkeypatch.setattr(public, "__version__", "9.0")
    with pytest.warns(InconsistentVersionWarning, match=f"widemargin {wm.__version__}, .* in 9.0"):
        assert (pickle.loads(content).predict(X) == model.predict(X)).all()
