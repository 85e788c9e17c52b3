"""LIBSVM's tools and widemargin must predict the same from each other's model files."""

import shutil
import subprocess

import numpy as np
import pandas as pd
import pytest
from formats.exporters.cases import MODELS, make_data
from reference import make_blobs
from sklearn.base import is_regressor
from sklearn.datasets import dump_svmlight_file

import widemargin as wm

needs_libsvm = pytest.mark.skipif(not shutil.which("svm-predict"), reason="needs libsvm-tools")


def run_command(directory, *arguments):
    subprocess.run(arguments, cwd=directory, check=True, capture_output=True)


def run_svm_predict(directory, X, *options):
    dump_svmlight_file(X, np.zeros(len(X)), str(directory / "test"), zero_based=False)
    run_command(directory, "svm-predict", *options, "test", "model", "out")
    return np.loadtxt(directory / "out", skiprows=len(options) // 2)


@needs_libsvm
@pytest.mark.parametrize("n_classes", [2, 5])
@pytest.mark.parametrize("model", MODELS, ids=str)
def test_svm_predict_reproduces_exported_model(model, n_classes, tmp_path):
    X, y, queries = make_data(is_regressor(model), n_classes)
    wm.to_libsvm(model.fit(X, y), tmp_path / "model")
    np.testing.assert_allclose(
        run_svm_predict(tmp_path, queries), model.predict(queries), atol=1e-5
    )


@needs_libsvm
@pytest.mark.parametrize("n_classes", [2, 5])
@pytest.mark.parametrize("kernel_type", range(4))
@pytest.mark.parametrize("svm_type", range(5))
def test_svm_train_model_round_trips_with_the_same_predictions(
    svm_type, kernel_type, n_classes, tmp_path
):
    X, y, queries = make_data(svm_type > 2, n_classes)
    dump_svmlight_file(X, y, str(tmp_path / "train"), zero_based=False)
    run_command(
        tmp_path,
        "svm-train",
        "-s",
        str(svm_type),
        "-t",
        str(kernel_type),
        "-r",
        "0.5",
        "train",
        "model",
    )
    expected, model = run_svm_predict(tmp_path, queries), wm.from_libsvm(tmp_path / "model")
    wm.save(model, tmp_path / "model.wm")
    np.testing.assert_allclose(wm.load(tmp_path / "model.wm").predict(queries), expected, atol=1e-4)
    wm.to_libsvm(model, tmp_path / "model")
    np.testing.assert_allclose(run_svm_predict(tmp_path, queries), expected, atol=1e-4)


@needs_libsvm
@pytest.mark.parametrize("n_classes", [2, 5])
def test_probabilities_match_after_import_and_export(n_classes, tmp_path):
    X, y, queries = make_data(False, n_classes)
    dump_svmlight_file(X, y, str(tmp_path / "train"), zero_based=False)
    run_command(tmp_path, "svm-train", "-b", "1", "train", "model")
    expected = run_svm_predict(tmp_path, queries, "-b", "1")[:, 1:][:, np.argsort(pd.unique(y))]
    np.testing.assert_allclose(
        wm.from_libsvm(tmp_path / "model").predict_proba(queries), expected, atol=5e-3
    )
    for model in [wm.SVC(probability=True), wm.LinearSVC(probability=True)][: 1 + (n_classes == 2)]:
        wm.to_libsvm(model.fit(X, y), tmp_path / "model")
        np.testing.assert_allclose(
            run_svm_predict(tmp_path, queries, "-b", "1")[:, 1:],
            model.predict_proba(queries),
            atol=5e-3,
        )


def test_to_libsvm_rejects_unsupported_models(tmp_path):
    X, y = make_blobs(60)
    with pytest.raises(ValueError, match="prepares its columns"):
        wm.to_libsvm(wm.AutoSVC().fit(X, y), tmp_path / "model")
    with pytest.raises(ValueError, match="32-bit integers"):
        wm.to_libsvm(wm.SVC().fit(X, y.astype(str)), tmp_path / "model")
    with pytest.raises(ValueError, match="no laplacian kernel"):
        wm.to_libsvm(wm.SVC(kernel="laplacian").fit(X, y), tmp_path / "model")
    for model in wm.SVC(), wm.LinearSVC():
        model.set_params(probability=True, class_weight={0: 2}).fit(X, y)
        with pytest.raises(ValueError, match="by a class weight"):
            wm.to_libsvm(model, tmp_path / "model")
        wm.to_libsvm(model.set_params(probability=False), tmp_path / "model")
        np.testing.assert_array_equal(
            wm.from_libsvm(tmp_path / "model").predict(X), model.predict(X)
        )


def test_from_libsvm_names_a_missing_field(tmp_path):
    (tmp_path / "model").write_text("svm_type c_svc\nSV\n")
    with pytest.raises(ValueError, match="'kernel_type' is missing"):
        wm.from_libsvm(tmp_path / "model")
