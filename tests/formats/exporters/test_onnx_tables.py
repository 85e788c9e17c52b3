"""onnxruntime must match `predict` on raw tables, with inputs as docs/models.md specifies."""

import json

import numpy as np
import onnx
import onnxruntime
import pandas as pd
import pytest
from scipy import sparse
from sklearn.base import is_classifier, is_regressor

import widemargin as wm
from widemargin.formats.exporters import onnx_nodes

pytestmark = pytest.mark.filterwarnings("ignore:.*[Cc]olumn:UserWarning")

TOWNS = ["São Paulo", "Großstadt", "İzmir", "12 m²", "a+b (c)", "東京", "01", "2.5", "N/A", None]
TOWNS += ["15%", "$1,200"]
TOWN_VARIANTS = [
    "SÃO  PAULO.",
    "Sa\u0303o\xa0Paulo",
    " GROSSSTADT",
    "\uff11\uff12 m2",
    "1.0",
    "+2.50",
]
TOWN_VARIANTS += [" null ", "elsewhere", "aab (c)", "", "izmir", "東京..", "10", ".15", "1200 €"]
WORDS = "the Good bad service, was très CAFÉ İstanbul it's a 42 x_y naïve -- great! slow"
EDGE_CASE_TEXTS = ["", "N/A", "a", "  good\t\nGOOD a good "]
EDGE_CASE_TEXTS += ["ｇｏｏｄ 🙂good🙂 ÉCAFÉ", "?!", "好 好吃"]  # noqa: RUF001


def to_onnx_input(column, kind):
    if kind == "seconds":
        column = (pd.to_datetime(column, utc=True) - pd.Timestamp(0, tz="UTC")).dt.total_seconds()
    if kind in ("category", "text"):
        return column.astype(object).fillna("").astype(str).to_numpy(object)[:, None]
    if kind == "embedding":
        return np.stack(column)
    return column.to_numpy(float, na_value=np.nan)[:, None]


def assert_onnx_matches(model, table, atol=1e-7, **options):
    onnx.checker.check_model(proto := wm.to_onnx(model, **options))
    session = onnxruntime.InferenceSession(proto.SerializeToString())
    properties = session.get_modelmeta().custom_metadata_map
    metadata = {key: json.loads(value) for key, value in properties.items()}
    inputs = {
        name: to_onnx_input(table[spec["column"]], spec["kind"])
        for name, spec in metadata["inputs"].items()
    }
    empty_outputs = session.run(None, {name: values[:0] for name, values in inputs.items()})
    assert {len(output) for output in empty_outputs} == {0}
    predictions, *other_outputs = session.run(None, inputs)
    if is_regressor(model):
        np.testing.assert_allclose(predictions[:, 0], model.predict(table), rtol=atol, atol=atol)
        return metadata
    np.testing.assert_array_equal(predictions, model.predict(table))
    scores = model.decision_function(table)
    onnx_scores = other_outputs[0][:, -1] if scores.ndim == 1 else other_outputs[0]
    np.testing.assert_allclose(onnx_scores, scores, atol=atol)
    if hasattr(model, "predict_proba"):
        np.testing.assert_allclose(other_outputs[1], model.predict_proba(table), atol=atol)
    assert not is_classifier(model) or metadata["classes"] == model.classes_.tolist()
    return metadata


def make_mixed_table(n_rows=200):
    rng = np.random.default_rng(0)
    seconds = rng.integers(1.5e9, 1.7e9, n_rows)
    table = pd.DataFrame(
        {
            "value": np.where(rng.random(n_rows) < 0.1, np.nan, rng.lognormal(0, 2, n_rows)),
            "town": rng.choice(np.array(TOWNS, object), n_rows),
            "member": rng.choice(["yes", "no"], n_rows),
            "code": rng.choice([3, 10, np.nan], n_rows),
            "/c0": pd.Series(pd.to_datetime(seconds, unit="s")).mask(rng.random(n_rows) < 0.1),
            "unused": 1,
        }
    )
    return table, (table["member"] == "yes") + table["town"].isin(TOWNS[:4]) * 1 + rng.random(
        n_rows
    )


@pytest.mark.parametrize(
    "model",
    [
        wm.AutoSVC(C=1.0, kernel="rbf", probability=True),
        wm.AutoSVC(C=1.0, kernel="laplacian", threshold=0.3),
        wm.AutoSVR(),
        wm.AutoOneClassSVM(),
    ],
    ids=str,
)
def test_onnx_matches_on_numbers_categories_and_dates(model):
    table, signal = make_mixed_table()
    y = np.exp(2 * signal) if is_regressor(model) else np.array(list("abc"))[signal.astype(int)]
    y = np.where(y == "a", "a", "b") if getattr(model, "threshold", None) else y
    model.set_params(columns={"code": "category"}).fit(table, y)
    table.loc[: len(TOWN_VARIANTS) - 1, "town"] = TOWN_VARIANTS
    table.loc[:3, "member"], table.loc[:1, "code"] = ["Y", "TRUE", "0", "maybe"], [7, 3.5]
    inputs = assert_onnx_matches(model, table)["inputs"]
    assert inputs["value_"] == {"column": "value", "kind": "number"}
    assert [inputs[name]["kind"] for name in ("town", "/c0")] == ["category", "seconds"]
    with pytest.raises(ValueError, match="One matrix cannot hold"):
        wm.to_onnx(model, by_column=False)


@pytest.mark.parametrize(
    ("words", "word_count", "separator", "expected_analyzer"),
    [
        (WORDS.split(), 12, " ", ("word", (1, 2))),
        (WORDS.split(), 2, " ", ("char_wb", (2, 4))),
        ([*"好吃不服务很慢今天的菜", " "], 20, "", ("char_wb", (1, 2))),
    ],
)
@pytest.mark.parametrize("model", [wm.AutoSVC(C=1.0), wm.AutoOneClassSVM()], ids=str)
def test_onnx_matches_on_free_text(model, words, word_count, separator, expected_analyzer):
    rng = np.random.default_rng(0)
    texts = [separator.join(rng.choice(words, word_count)) for _ in range(150)]
    table = pd.DataFrame({"note": texts, "size": rng.normal(size=150)})
    model.set_params(columns={"note": "text"}).fit(table, [words[1] in text for text in texts])
    encoder = model.preprocessor_.schema[0]
    assert (encoder.analyzer, encoder.ngram_range) == expected_analyzer
    table.loc[: len(EDGE_CASE_TEXTS) - 1, "note"] = EDGE_CASE_TEXTS
    assert_onnx_matches(model, table)


def test_onnx_matches_with_a_learned_kernel():
    table, signal = make_mixed_table(400)
    table[list("abcdef")] = np.random.default_rng(1).normal(size=(400, 6))
    model = wm.AutoSVR().fit(table[:300], (signal + 5 * (table["a"] > 0) * (table["b"] > 0))[:300])
    assert model.preprocessor_.feature_transform is not None
    assert_onnx_matches(model, table)


def test_by_column_imputes_missing_values_without_scaling():
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(80, 2)), columns=["a", "b"])
    model = wm.AutoSVC(C=1.0, scale=False).fit(table, table["a"] > 0)
    table.loc[:5, "b"] = np.nan
    assert list(assert_onnx_matches(model, table, by_column=True)["inputs"]) == ["a", "b"]


def test_onnx_matches_on_a_wide_sparse_table():
    X = 5 * sparse.random_array((80, 300), density=0.05, format="csr", random_state=0)
    model = wm.AutoSVR(C=1.0).fit(X, X.sum(axis=1))
    session = onnxruntime.InferenceSession(wm.to_onnx(model).SerializeToString())
    np.testing.assert_allclose(session.run(None, {"X": X.toarray()})[0][:, 0], model.predict(X))


def test_onnx_matches_with_format_1_category_folding():
    table, signal = make_mixed_table()
    model = wm.AutoSVR(C=1.0, kernel="rbf").fit(table[["town"]], signal)
    vars(encoder := model.preprocessor_.schema[0]).pop("_indices", None)
    encoder.matching = "case_folded"
    table.loc[: len(TOWN_VARIANTS) - 1, "town"] = TOWN_VARIANTS
    assert_onnx_matches(model, table[["town"]])


def fit_cycled_cells(cells, declaration=None):
    """Fit a model to `cells`, in which each has its own target."""
    columns = {"code": declaration} if declaration else None
    table = pd.DataFrame({"code": cells * 20})
    return wm.AutoSVR(C=10.0, kernel="rbf", columns=columns).fit(
        table, np.arange(len(table)) % len(cells)
    )


def test_onnx_matches_on_codes_and_fails_on_unknown_formatted_numbers():
    model = fit_cycled_cells(["4", "04", "$1,200", "2.5", "-3", "f", "r", ""])
    cells = ["4.0", "1200", "$1,200", " F ", "r", "", "N/A", "x", "7", "-.5e1", "4x4", "-3"]
    assert_onnx_matches(model, pd.DataFrame({"code": cells}))
    with pytest.raises(Exception, match="Cast"):
        assert_onnx_matches(model, pd.DataFrame({"code": ["$1,300"]}))
    with pytest.raises(ValueError, match=r"'code'.*decimal comma"):
        wm.to_onnx(fit_cycled_cells(["4,5", "1,5", "2,5", "f"]))


def test_onnx_matches_on_verbatim_categories():
    model = fit_cycled_cells(cells := ["Aa", "AA", "2.10", "2.1", "NA", "", "a+(b"], "category")
    assert_onnx_matches(model, pd.DataFrame({"code": [*cells, "aa", " AA ", "2.100", "na"]}))


@pytest.mark.parametrize("kernel", ["rbf", "laplacian"])
def test_onnx_matches_on_embeddings(rng, kernel):
    vectors = rng.normal(size=(60, 5))
    table = pd.DataFrame({"vector": list(vectors), "size": rng.normal(size=60)})
    model = wm.AutoSVC(C=1.0, kernel=kernel, probability=True).fit(
        table, vectors[:, :3].argmax(axis=1)
    )
    table.at[0, "vector"] = np.full(5, np.nan)
    assert_onnx_matches(model, table)


def test_float32_graph_matches_numeric_categories_or_is_rejected():
    model = fit_cycled_cells(cells := [0.1, 0.2, 3.0], "category")
    session = onnxruntime.InferenceSession(wm.to_onnx(model, dtype=np.float32).SerializeToString())
    actual = session.run(None, {"X": np.array(cells, np.float32)[:, None]})[0][:, 0]
    np.testing.assert_allclose(actual, model.predict(pd.DataFrame({"code": cells})), atol=1e-9)
    for code in 20_000_000, 20_000_001, 0.123456789:
        with pytest.raises(ValueError, match=r"'code'.*float32"):
            wm.to_onnx(fit_cycled_cells([1, code], "category"), dtype=np.float32)


def test_category_pattern_is_bounded():
    model = fit_cycled_cells(cells := ["other" + "." * 20 + " specify", "yes"])
    assert wm.to_onnx(model).ByteSize() < 500_000
    assert_onnx_matches(model, pd.DataFrame({"code": [*cells, "other" + "…" * 6 + ".. specify"]}))
    with pytest.raises(ValueError, match=r"'code'.*verbatim"):
        wm.to_onnx(fit_cycled_cells(["other" + "." * 500 + "?", "yes"]))


@pytest.mark.parametrize("kernel", ["rbf", "laplacian"])
def test_size_limit_applies_to_the_whole_graph(monkeypatch, rng, kernel):
    model = wm.SVC(kernel=kernel).fit(rng.normal(size=(300, 6)), np.arange(300) % 4)
    monkeypatch.setattr(onnx_nodes, "MAX_GRAPH_BYTES", int(0.85 * wm.to_onnx(model).ByteSize()))
    assert model.support_vectors_.nbytes < onnx_nodes.MAX_GRAPH_BYTES
    with pytest.raises(ValueError, match="2 GB"):
        wm.to_onnx(model)


@pytest.mark.parametrize("estimator_type", [wm.AutoSVC, wm.AutoSVR])
@pytest.mark.parametrize(
    "format_user", [lambda user: f" U {user}", lambda user: user, lambda user: 10**12 + user]
)
def test_identifier_offsets_match(rng, estimator_type, format_user):
    users = rng.integers(0, 40, 330)
    table = pd.DataFrame({"x": rng.normal(size=330), "user_id": list(map(format_user, users))})
    y = np.digitize(table["x"] + 2 * rng.normal(size=40)[users], [-1, 1])
    model = estimator_type(kernel="rbf", C=1.0, gamma=0.1).fit(table[users < 35], y[users < 35])
    assert model.identifier_offsets_
    table["user_id"] = table["user_id"].mask(np.arange(330) % 50 == 0)
    for rows in table, table[:1]:
        assert_onnx_matches(model, rows, by_column=True)
