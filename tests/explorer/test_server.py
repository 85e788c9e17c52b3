import contextlib
import http.client
import itertools
import json
import mimetypes
import os
import queue
import urllib.parse
import urllib.request
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest

from widemargin.explorer import file_columns, scene, server, solving
from widemargin.explorer.presets import build_presets
from widemargin.formats.readers.sources import ReadOptions

SLIDERS = {"C": 1, "budget": 30, "nu": 0.4, "epsilon": 0.3, "gamma": 0.5, "degree": 2, "coef0": 1}


def make_request(name, **overrides):
    preset = build_presets()[name]
    common_fields = {"points": preset["points"], "bounds": [-4, 4, -3, 3], "sliders": SLIDERS}
    return preset["settings"] | common_fields | overrides


def solve_preset(name, **overrides):
    return solving.solve_scene(scene.Scene.from_request(make_request(name, **overrides)))


def execute_code(code):
    exec(code.removesuffix("plt.show()"), namespace := {})
    plt.close("all")
    return namespace


def post_request(address, body, path="/solve?token=secret", **headers):
    connection = http.client.HTTPConnection(address, timeout=60)
    connection.request("POST", path, body if type(body) is str else json.dumps(body), headers)
    response = connection.getresponse()
    result = response.status, response.read().decode()
    connection.close()
    return result


@pytest.mark.parametrize("kernel", scene.KERNEL_SLIDERS)
@pytest.mark.parametrize(("task", "formulation"), scene.FORMULATIONS)
def test_response_is_valid_json_for_every_formulation_and_kernel(task, formulation, kernel):
    for name in "separable", "iris":
        response = json.loads(
            json.dumps(
                solve_preset(name, task=task, formulation=formulation, kernel=kernel),
                allow_nan=False,
            )
        )
        assert response.get("statistics") or response["message"]


@pytest.mark.parametrize("name", build_presets())
def test_generated_code_reproduces_support_vectors(name):
    response = solve_preset(name)
    assert execute_code(response["code"])["model"].support_.tolist() == response["support"]


@pytest.mark.parametrize("kernel", ["linear", "chi2"])
def test_slack_segments_end_on_margin(kernel):
    parsed_scene = scene.Scene.from_request(make_request("overlap", kernel=kernel))
    response = solving.solve_scene(parsed_scene)
    namespace = execute_code(response["code"].partition("print(")[0])
    ends = np.array(response["slacks"])[:, 2:] - parsed_scene.origin
    np.testing.assert_allclose(abs(namespace["model"].decision_function(ends)), 1, atol=0.02)
    assert len(ends) > 20


def test_failed_or_adjusted_fit_returns_message(monkeypatch):
    assert "two classes" in solve_preset("rings", points=[[0, 0, 0], [1, 1, 0]])["message"]
    small_budget = solve_preset(
        "iris", formulation="budget", sliders={"budget": 1}, class_names=["a", "b", "c"]
    )
    assert small_budget["message"].startswith("b and c need a budget from")
    small_nu = solve_preset(
        "overlap", formulation="nu", sliders={"nu": 0.02}, class_names=["a", "b"]
    )
    assert f"uses nu={small_nu['raised_nu']:.3g}. Raise nu" in small_nu["message"]
    assert small_nu["boundary"] and small_nu["raised_nu"] > 0.02
    three_classes = solve_preset(
        "iris", formulation="nu", sliders={"nu": 0.02}, class_names=["a", "b", "c"]
    )
    assert "no margin between b and c" in three_classes["message"]
    assert "Try rbf" in solve_preset("overlap", task="outliers", formulation="nu")["message"]
    monkeypatch.setattr(
        "widemargin.engine.runtime.fit_monitor.read_clock", itertools.count(step=1e7).__next__
    )
    assert "not yet the optimum" in solve_preset("iris", class_names=["a", "b", "c"])["message"]


def test_foreign_origin_or_host_is_rejected(address):
    valid_request = make_request("rings")
    assert address.startswith("127.0.0.1:")
    assert post_request(address, valid_request, Origin=f"http://{address}")[0] == 200
    assert post_request(address, valid_request, Origin="http://example.invalid")[0] == 403
    assert post_request(address, valid_request, Origin="null")[0] == 403
    assert post_request(address, valid_request, Host="example.invalid")[0] == 400


@pytest.mark.parametrize(
    ("body", "status"),
    [
        (" " * 270_000, 413),
        ("[" * 100_000, 400),
        ("{", 400),
        ([], 400),
        (make_request("rings", points=[[0, 0, 0]] * 2001), 400),
        (make_request("rings", points=[[np.nan, 0, 0]]), 400),
        (make_request("rings", points=[[0, 0, 99]]), 400),
        (make_request("rings", kernel="precomputed"), 400),
        (make_request("rings", kernel="poly", sliders=SLIDERS | {"degree": 900}), 400),
        (make_request("rings", bounds=[0, 0, 0, 0]), 400),
    ],
    ids=range(10),
)
def test_invalid_request_is_rejected(address, body, status):
    assert post_request(address, body)[0] == status


@pytest.mark.parametrize("name", build_presets())
@pytest.mark.parametrize("formulation", ["budget", "nu"])
def test_infeasible_budget_or_nu_is_adjusted(name, formulation):
    sliders = SLIDERS | {"budget": 0.01, "nu": 0.01}
    response = solve_preset(
        name, task="classification", formulation=formulation, sliders=sliders, adjust=True
    )
    assert response["boundary"] and "message" not in response


def test_request_without_valid_token_is_rejected(address):
    queries = "", "?token=", "?token=%C3%A9", "?.js"
    for path in "/", "/index.html", *(f"/config{query}" for query in queries):
        connection = http.client.HTTPConnection(address, timeout=60)
        connection.request("GET", path)
        assert connection.getresponse().status == 403
        connection.close()
    assert post_request(address, make_request("rings"), "/solve?token=secre")[0] == 403


def test_token_is_unique_and_absent_from_browser_command_line(monkeypatch, capsys):
    opened_urls, printed_urls = queue.Queue(), set()
    monkeypatch.setattr(server.webbrowser, "open", opened_urls.put)

    def check_redirect_file(*_):
        page = Path(urllib.request.url2pathname(urllib.parse.urlparse(opened_urls.get()).path))
        printed_urls.add(address := capsys.readouterr().out.split()[4])
        assert "?token=" in address and address in page.read_text()
        assert os.name == "nt" or page.parent.stat().st_mode & 0o077 == 0

    monkeypatch.setattr(server.uvicorn.Server, "run", check_redirect_file)
    for _ in range(2):
        server.serve({}, 0, True)
    assert len(printed_urls) == 2


@pytest.fixture
def sales_path(tmp_path, rng):
    """Prices as text, a name with quotes, classes in two spellings, and one class of two rows."""
    size, price = rng.normal(80, 20, 3000), rng.normal(5e4, 9e3, 3000)
    frame = pd.DataFrame({'it\'s "size"': size.round(1), "price": [f"${p:,.0f}" for p in price]})
    frame["kind"] = np.where(size > 80, rng.choice(["Big", "big"], 3000), "small")
    frame["sold"] = np.isin(np.arange(3000), [1234, 2345]) * 1
    frame["town"] = [f"town {number % 9}" for number in range(3000)]
    frame.loc[5::40, "price"] = ""
    frame.to_csv(path := tmp_path / "sales.csv", index=False, encoding="utf-16")
    return path


def test_read_columns_samples_rare_class_and_reports_distinct_count(sales_path):
    table = file_columns.read_columns(sales_path, "sold", ReadOptions("utf-16"))
    assert (
        table["class_columns"][0]["names"] == [0, 1]
        and sum(table["class_columns"][0]["values"]) == 2
    )
    assert len(table["row_indices"]) == 500
    with pytest.raises(ValueError, match="distinct values is 9"):
        file_columns.read_columns(sales_path, "town", ReadOptions("utf-16"))


@pytest.mark.parametrize("kernel", ["rbf", "chi2"])
@pytest.mark.parametrize("task", ["classification", "regression", "outliers"])
def test_generated_code_keeps_file_column_names_and_units(sales_path, task, kernel):
    table = file_columns.read_columns(sales_path, "kind", ReadOptions("utf-16"))
    axes, labels = table["numeric_columns"][:2], table["class_columns"][0]["values"]
    rows = zip(axes[0]["values"], axes[1]["values"], labels, table["row_indices"], strict=True)
    points = [*[list(row) for row in rows if None not in row][:80], [0.5, 0.25, 1]]
    overrides = {"task": task, "kernel": kernel, "formulation": "nu" if task == "outliers" else "C"}
    request = make_request(
        "rings", points=points, columns={"x_column": 0, "y_column": 1, "class_column": 0}
    )
    parsed_scene = scene.Scene.from_request(request | overrides | {"bounds": [-5, 5, -5, 5]}, table)
    namespace = execute_code(solving.solve_scene(parsed_scene)["code"])
    model, X = namespace["model"], namespace["X"]
    page_model = parsed_scene.create_estimator().fit(*parsed_scene.get_training_data())
    page_X = parsed_scene.get_training_data()[0]
    assert X.columns[0] == 'it\'s "size"' and 70 < X.iloc[:, 0].mean() < 90 and len(X) == 81
    if task == "regression":
        expected = axes[1]["mean"] + axes[1]["std"] * (
            page_model.predict(page_X) + parsed_scene.origin[1]
        )
        np.testing.assert_allclose(model.predict(X), expected, rtol=1e-3)
    else:
        magnitudes = abs(model.decision_function(X)), abs(page_model.decision_function(page_X))
        np.testing.assert_allclose(*magnitudes, atol=0.01)
    if task == "classification":
        assert model.score(X, namespace["y"]) > 0.9 and len(model.classes_) == 2


def test_read_table_names_libsvm_features_by_file_index(tmp_path):
    (path := tmp_path / "rows.svm").write_text("1 1:2 2:1\n-1 1:1\n1 2:4\n")
    frame = file_columns.read_table(path, ["1", "2"], "label")
    assert frame.to_numpy().tolist() == [[2, 1, 1], [1, 0, -1], [0, 4, 1]]


def test_static_media_types_ignore_windows_registry(monkeypatch, request):
    def read_registry(database, strict=True):
        for suffix in ".html", ".css", ".js":
            database.add_type("text/plain", suffix)

    monkeypatch.setattr(mimetypes.MimeTypes, "read_windows_registry", read_registry)
    monkeypatch.setattr(mimetypes, "knownfiles", [])  # Windows has no /etc/mime.types
    for name in "_db", "types_map":  # restored after the test
        monkeypatch.setattr(mimetypes, name, getattr(mimetypes, name))
    mimetypes.init()
    assert mimetypes.guess_type("explorer.js")[0] == "text/plain"
    address = request.getfixturevalue("regression_address")
    expected_types = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
    for path in Path(server.__file__).with_name("static").iterdir():
        with contextlib.closing(http.client.HTTPConnection(address, timeout=60)) as connection:
            connection.request("GET", f"/{path.name}?token=secret")
            media_type = connection.getresponse().headers.get_content_type()
        assert media_type == expected_types[path.suffix]
