"""onnxruntime must reproduce the predictions of models with numeric input."""

import numpy as np
import onnx
import onnxruntime
import pandas as pd
import pytest
import skl2onnx
from formats.exporters.cases import LABELS, MODELS, make_data
from reference import compute_outputs, make_blobs
from scipy import sparse
from sklearn.base import is_classifier, is_regressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import widemargin as wm
from widemargin.engine.kernels.definitions import BUILTIN_KERNEL_NAMES


def run_onnx(proto, X):
    onnx.checker.check_model(proto)
    assert {node.domain for node in proto.graph.node} <= {"", "ai.onnx.ml"}
    session = onnxruntime.InferenceSession(proto.SerializeToString())
    name = session.get_inputs()[0].name
    assert {len(output) for output in session.run(None, {name: X[:0]})} == {0}
    return session.run(None, {name: X})


PROBABILITY_MODELS = [
    wm.SVC(probability=True),
    wm.SVC(
        probability=True,
        class_weight={**dict.fromkeys([*LABELS, *LABELS.astype(str)], 1), 7: 4, "7": 4},
    ),
    wm.LinearSVC(probability=True),
    wm.AutoSVC(probability=True),
]


@pytest.mark.parametrize("n_classes", [2, 5])
@pytest.mark.parametrize(
    "model", [*MODELS, *PROBABILITY_MODELS, wm.AutoSVR(), wm.AutoOneClassSVM()], ids=str
)
def test_onnxruntime_reproduces_predictions(model, n_classes):
    X, y, queries = make_data(is_regressor(model), n_classes)
    if getattr(model, "scale", False):
        for rows in X, queries:
            rows[:, 1], rows[::9, 0] = np.exp(3 * rows[:, 1]), np.nan
    model.fit(X, y.astype(str) if is_classifier(model) and n_classes == 5 else y)
    predictions, *other_outputs = run_onnx(wm.to_onnx(model), queries)
    if is_regressor(model):
        np.testing.assert_allclose(predictions[:, 0], model.predict(queries), atol=1e-9)
        return
    np.testing.assert_array_equal(predictions, model.predict(queries))
    scores = model.decision_function(queries)
    onnx_scores = other_outputs[0][:, -1] if scores.ndim == 1 else other_outputs[0]
    np.testing.assert_allclose(onnx_scores, scores, atol=1e-9)
    if hasattr(model, "predict_proba"):
        np.testing.assert_allclose(other_outputs[1], model.predict_proba(queries), atol=1e-9)


def test_to_onnx_rejects_a_precomputed_kernel():
    X, y = make_blobs(60)
    with pytest.raises(ValueError, match="precomputed"):
        wm.to_onnx(wm.SVC(kernel="precomputed").fit(X @ X.T, y))


@pytest.mark.parametrize("kernel", BUILTIN_KERNEL_NAMES)
def test_wide_sparse_vectors_stay_sparse_in_onnx(kernel):
    wide = sparse.random_array((120, 40_000), density=0.002, random_state=0)
    X = sparse.hstack([np.arange(120.0)[:, None] / 50, wide], format="csr")
    model = wm.SVC(kernel=kernel, gamma=0.05).fit(X[:100], np.arange(100) % 3)
    proto = wm.to_onnx(model)
    assert proto.ByteSize() < 2e6
    scores = run_onnx(proto, X[95:105].toarray())[1]
    np.testing.assert_allclose(scores, compute_outputs(model, X[95:105]), atol=1e-7)


@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("kernel", BUILTIN_KERNEL_NAMES)
def test_every_kernel_matches_after_save_load_and_onnx_export(kernel, container, tmp_path):
    X, y = make_blobs(100, 4, 3)
    X = np.maximum(X, 0)
    model = wm.SVC(kernel=kernel, gamma=0.3, coef0=-0.1).fit(container(X[:70]), y[:70])
    wm.save(model, tmp_path / "model.wm")
    proto = wm.to_onnx(wm.load(tmp_path / "model.wm"))
    for rows in X, X[:1]:
        np.testing.assert_allclose(
            run_onnx(proto, rows)[1], compute_outputs(model, rows), atol=1e-10
        )


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("model", [*MODELS[:-1], wm.SVR(kernel="laplacian")], ids=str)
def test_skl2onnx_pipeline_reproduces_predictions(model):
    wm.register_with_skl2onnx()
    X, y, queries = make_data(is_regressor(model), 5)
    pipeline = make_pipeline(StandardScaler(), model).fit(X, y)
    queries = queries.astype("f")
    predicted = run_onnx(skl2onnx.to_onnx(pipeline, queries[:1], target_opset=17), queries)[0]
    np.testing.assert_allclose(predicted.ravel(), pipeline.predict(queries), atol=1e-4)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_skl2onnx_options_select_the_outputs():
    wm.register_with_skl2onnx()
    X, y = make_blobs(60, 3, 3)
    X, y = X.astype("f"), np.array(["ant", "bee", "cat"])[y]
    model = wm.SVC(probability=True).fit(X, y)

    def export_and_run(model, **options):
        proto = skl2onnx.to_onnx(model, X[:1], target_opset=17, options=options)
        return dict(
            zip([output.name for output in proto.graph.output], run_onnx(proto, X), strict=True)
        )

    zipmap_outputs, tensor_outputs = export_and_run(model), export_and_run(model, zipmap=False)
    assert (
        list(zipmap_outputs["output_label"])
        == list(tensor_outputs["label"])
        == list(model.predict(X))
    )
    for probabilities in (
        tensor_outputs["probabilities"],
        pd.DataFrame(zipmap_outputs["output_probability"]),
    ):
        np.testing.assert_allclose(probabilities, model.predict_proba(X), atol=1e-6)
    raw_outputs = export_and_run(model, zipmap=False, raw_scores=True, nocl=True)
    np.testing.assert_allclose(raw_outputs["probabilities"], model.decision_function(X), atol=1e-5)
    np.testing.assert_array_equal(model.classes_[raw_outputs["label"]], model.predict(X))
    linear = wm.LinearSVC().fit(X, y)
    assert list(export_and_run(linear)) == ["label", "probabilities"]
