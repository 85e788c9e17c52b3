import logging
import os
import signal
import subprocess
import sys
from pathlib import Path

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from distributed import Client, LocalCluster, get_task_stream
from reference import (
    compute_kkt_gap,
    compute_linear_objective,
    compute_outputs,
    make_blobs,
    make_documents,
    make_wave,
)
from scipy import sparse
from sklearn.base import clone

import widemargin as wm
from widemargin.engine.backends.cluster import Cluster
from widemargin.engine.backends.sharded_matrix import ShardedMatrix

X, y = make_blobs(4000, gap=1.5)
# A killed worker leaves its sockets for the collector to close.
pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")


@pytest.fixture(scope="module")
def client():
    options = {"host": "127.0.0.1", "dashboard_address": None, "silence_logs": logging.CRITICAL}
    options["scheduler_kwargs"] = {"dashboard_address": "127.0.0.1:0"}  # port 8787 may be in use
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster,
        Client(cluster) as client,
    ):
        yield client


def to_dask_array(X):
    return da.from_array(X, chunks=(700, -1), asarray=False)


def test_distributed_fit_meets_kkt_tolerance(client, case):
    model, (X, y) = clone(case[0]), case[1]
    assert compute_kkt_gap(model.fit(to_dask_array(X), y), X, y) <= model.tol * 1.01
    assert model._gamma == pytest.approx(clone(model).fit(X, y)._gamma)


def test_fit_supports_sparse_chunks_sorted_classes_and_weights(client, rng):
    texts, topics = make_documents(1800)
    model = wm.SVC().fit(to_dask_array(sparse.csr_matrix(texts)), topics)
    assert compute_kkt_gap(model, texts, topics) <= 1e-3
    rows, labels = make_blobs(5400, k=3, gap=2)
    order, weights = np.argsort(labels), rng.integers(0, 3, 5400)
    model = wm.SVC(device="dask").fit(
        rows[order], da.from_array(labels[order]), da.from_array(weights)
    )
    assert compute_kkt_gap(model, rows[order], labels[order], weights) <= 1e-3


@pytest.mark.parametrize(
    "model",
    [
        wm.SVC(probability=True),
        wm.RobustSVC(),
        wm.MaxMarginClassifier(budget=1500),
        wm.NystromSVC(n_components=40),
    ],
    ids=repr,
)
def test_other_classifiers_match_local_fit(client, model):
    expected = getattr(model.fit(X, y), "predict_proba", model.decision_function)(X)
    actual = getattr(model.fit(to_dask_array(X), y), "predict_proba", model.decision_function)(X)
    np.testing.assert_allclose(actual, expected, atol=0.03)


@pytest.mark.parametrize(
    ("model", "data"),
    [
        (wm.LinearSVC(), make_blobs(3000, k=3)),
        (wm.LinearSVC(loss="hinge", intercept_scaling=1), (X + 50, y)),
        (wm.LinearSVC(penalty="l1"), (X, y)),
        (wm.LinearSVC(multi_class="crammer_singer"), make_blobs(3000, k=3)),
        (wm.LinearSVC(), (sparse.csr_matrix(make_documents(900)[0]), make_documents(900)[1])),
        (wm.LinearSVR(), make_wave(3000)),
    ],
    ids=lambda value: type(value).__name__,
)
def test_linear_models_reach_the_local_objective(client, model, data):
    local = compute_linear_objective(clone(model).fit(*data), *data)
    assert compute_linear_objective(
        model.fit(to_dask_array(data[0]), data[1]), *data
    ) == pytest.approx(local, rel=1e-4)


def test_client_fetches_bounded_row_batches(client, monkeypatch):
    rows, labels = make_blobs(30_000, gap=3)
    sizes, fetch = [], ShardedMatrix.__getitem__

    def record_fetch(self, indices):
        sizes.append((actual := fetch(self, indices)).shape[0])
        return actual

    monkeypatch.setattr(ShardedMatrix, "__getitem__", record_fetch)
    monkeypatch.setattr(da.Array, "__array__", None)
    assert compute_kkt_gap(wm.SVC().fit(to_dask_array(rows), labels), rows, labels) <= 1e-3
    assert 0 < max(sizes) <= 2400


def test_predictions_are_lazy(client):
    frame = pd.DataFrame(make_blobs(900, k=3)[0], columns=list("abcd"))
    labels, lazy_frame = np.array(list("xyz"))[make_blobs(900, k=3)[1]], dd.from_pandas(frame, 3)
    model = wm.SVC(probability=True).fit(lazy_frame, labels)
    assert model.feature_names_in_.tolist() == list("abcd")
    np.testing.assert_array_equal(model.predict(lazy_frame).compute(), model.predict(frame))
    for model in wm.SVC(probability=True), wm.LinearSVC(), wm.SVR(), wm.OneClassSVM():
        model.fit(X[:300], y[:300])
        for name in {"predict", "decision_function", "predict_proba"} & set(dir(model)):
            if hasattr(model, name):
                lazy = getattr(model, name)(da.from_array(X, chunks=((3000, 0, 1000), 2)))
                assert lazy.chunks[0] == (3000, 0, 1000)
                np.testing.assert_allclose(lazy.compute(), getattr(model, name)(X))


def test_search_runs_on_all_workers(client):
    grid = {"Cs": [0.1, 1], "gammas": [0.05, 0.5], "cv": 3}
    for scoring in None, lambda model, X, y: -np.mean(compute_outputs(model, X) ** 2):
        local = wm.SVCCV(**grid, scoring=scoring).fit(X, y)
        with get_task_stream() as tasks:
            search = wm.SVCCV(**grid, scoring=scoring).fit(to_dask_array(X), y)
        assert len({task["worker"] for task in tasks.data if "run_on_worker" in task["key"]}) == 2
        scores = [fitted.cv_results_["split2_test_score"] for fitted in (local, search)]
        np.testing.assert_allclose(*scores, atol=2e-3)
    assert isinstance(search.predict(to_dask_array(X)), da.Array)


def test_nan_error_reports_global_row_index(client):
    X_with_nan = X.copy()
    X_with_nan[3500, 2] = np.nan
    with pytest.raises(ValueError, match="NaN at row 3500, column 2"):
        wm.SVC().fit(to_dask_array(X_with_nan), y)


def test_cli_trains_on_given_scheduler(client, tmp_path):
    data = Path(__file__).parents[3] / "examples" / "penguins.csv"
    options = [
        "--target",
        "species",
        "-o",
        tmp_path / "m.wm",
        "--scheduler",
        client.scheduler.address,
    ]
    with get_task_stream() as tasks:
        subprocess.run([sys.executable, "-m", "widemargin", "train", data, *options], check=True)
    assert any("run_on_worker" in task["key"] for task in tasks.data)
    assert wm.load(tmp_path / "m.wm").held_out_score_ > 0.95


@pytest.mark.parametrize(
    ("model", "data", "failure_round_trip"),
    [
        (wm.SVC(C=3), make_blobs(12_000, gap=2), 20),
        (wm.SVC(n_jobs=3, device="dask"), make_blobs(6000, k=3, gap=2), 25),
        (wm.LinearSVC(loss="hinge"), (X, y), 15),
    ],
    ids=["SVC", "threads", "LinearSVC"],
)
def test_fit_recovers_from_killed_worker(client, model, data, failure_round_trip, monkeypatch):
    client.wait_for_workers(2)
    pids_to_kill, clusters, send = (
        [min(client.run(os.getpid).values())],
        set(),
        Cluster._send_messages,
    )

    def send_and_kill(self, messages):
        clusters.add(self)
        if self.round_trip_count >= failure_round_trip and pids_to_kill:
            os.kill(pids_to_kill.pop(), getattr(signal, "SIGKILL", signal.SIGTERM))
        return send(self, messages)

    monkeypatch.setattr(Cluster, "_send_messages", send_and_kill)
    model.fit(data[0] if "dask" in repr(model) else to_dask_array(data[0]), data[1])
    assert clusters.pop().epoch > 0
    if isinstance(model, wm.SVC):
        assert compute_kkt_gap(model, *data) <= 1e-3
    else:
        local = compute_linear_objective(clone(model).fit(*data), *data)
        assert compute_linear_objective(model, *data) == pytest.approx(local, rel=1e-4)
