"""Dask input that is merged or read from files, and clusters whose workers change."""

import logging

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from distributed import Client, LocalCluster
from reference import compute_kkt_gap, compute_outputs, make_blobs
from sklearn.base import clone
from sklearn.model_selection import GroupKFold

import widemargin as wm
from widemargin.engine.backends import cluster

# A worker that is closed abruptly leaves its connections for the collector.
pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")

X, y = make_blobs(400, gap=1.5)
COLUMNS = list("abcd")
TABLE = pd.DataFrame(X, columns=COLUMNS).assign(y=y, w=1.0 + (X[:, 1] > 0), g=np.arange(400) % 5)
IN_PROCESS_OPTIONS = {
    "processes": False,
    "host": "127.0.0.1",
    "protocol": "tcp://",
    "threads_per_worker": 1,
    "dashboard_address": None,
    "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"},  # port 8787 may be in use
    "silence_logs": logging.CRITICAL,
}


@pytest.fixture
def client(monkeypatch):
    monkeypatch.setattr(cluster, "POLL_SECONDS", 0.05)
    with LocalCluster(n_workers=2, **IN_PROCESS_OPTIONS) as local, Client(local) as client:
        yield client


@pytest.fixture(params=["no client", "client"])
def optional_client(request):
    if request.param == "client":
        request.getfixturevalue("client")


@pytest.fixture
def frame(tmp_path):
    """A frame whose row order changes per computation, as after a merge. Each read creates a
    file."""

    def read_partition(part):
        (tmp_path / f"{part}-{(read_count := len(list(tmp_path.glob(f'{part}-*'))))}").touch()
        return TABLE[part::4].sample(frac=1, random_state=read_count)

    return dd.from_map(read_partition, range(4), meta=TABLE[:0])


def count_reads(directory):
    return len(list(directory.iterdir())) / 4


def test_each_estimator_reads_rows_labels_and_weights_once_and_together(
    optional_client, frame, tmp_path
):
    models = [
        wm.SVC(),
        wm.SVC(kernel=lambda A, B: np.asarray(A) @ np.asarray(B).T),
        wm.LinearSVC(),
        wm.SVR(),
        wm.NystromSVR(n_components=400),
        wm.SVCCV(Cs=[1], gammas=[0.2], cv=2),
    ]
    for count, model in enumerate(models, 1):
        expected = compute_outputs(clone(model).fit(TABLE[COLUMNS], y, TABLE.w), TABLE[COLUMNS])
        model.fit(frame[COLUMNS], frame.y, frame.w)
        np.testing.assert_allclose(compute_outputs(model, TABLE[COLUMNS]), expected, atol=0.02)
        assert count_reads(tmp_path) == count


def test_groups_stay_aligned_with_rows(optional_client, frame):
    search = wm.SVCCV(Cs=[1], gammas=[0.2], cv=GroupKFold(5))
    expected = search.fit(X, y, groups=TABLE.g).cv_results_["std_test_score"]
    actual = search.fit(frame[COLUMNS], frame.y, groups=frame.g).cv_results_["std_test_score"]
    assert actual == pytest.approx(expected)


def test_auto_svc_accepts_dask_frame(optional_client, frame):
    model = wm.AutoSVC(C=1, gamma=0.2).fit(frame[COLUMNS], frame.y)
    assert model.score(frame[COLUMNS], frame.y) == model.score(TABLE[COLUMNS], y) > 0.8


def test_score_matches_computed_frame(optional_client, frame):
    table, lazy = (
        source.assign(name=source.y.astype(str), a=source.a.astype("Float64"))
        for source in (TABLE, frame)
    )
    searches = (wm.SVCCV(Cs=[1], gammas=[0.2], scoring=name) for name in (None, "roc_auc"))
    for model in wm.SVC(), wm.LinearSVC(), wm.SVR(), *searches:
        target = "y" if isinstance(model, wm.SVR) else "name"
        expected = model.fit(table[COLUMNS], table[target]).score(
            table[COLUMNS], table[target], table.w
        )
        assert model.score(lazy[COLUMNS], lazy[target], lazy.w) == pytest.approx(expected)
    model = wm.SVC().fit(X, y)
    assert model.score(da.from_array(X, 150), da.from_array(y, 70)) == model.score(X, y)


def test_fit_and_score_refuse_separate_conversions_of_a_shuffle(optional_client, frame):
    shuffled, model = frame.shuffle("g"), wm.SVC().fit(X, y)
    for method in wm.SVC().fit, model.score:
        with pytest.raises(ValueError, match="same Dask shuffle"):
            method(shuffled[COLUMNS].values, shuffled.y.values)
    values, persisted_frame = shuffled.values, shuffled.persist()
    for data in (
        (values[:, :4], values[:, 4]),
        (persisted_frame[COLUMNS].values, persisted_frame.y.values),
    ):
        assert wm.SVC().fit(*data).score(X, y) > 0.8


def test_fit_on_parquet_partitions_that_dask_fuses(optional_client, tmp_path):
    dd.from_pandas(TABLE.assign(**dict.fromkeys("ijklmnop", 0.0)), 8).to_parquet(tmp_path)
    table = dd.read_parquet(tmp_path).fillna(0)
    assert table[COLUMNS].optimize().npartitions < table.npartitions
    model = wm.SVC().fit(table[COLUMNS], table.y)
    expected = wm.SVC().fit(X, y).decision_function(X)
    np.testing.assert_allclose(model.decision_function(TABLE[COLUMNS]), expected, atol=0.02)


def test_fit_refuses_labels_with_a_permuted_index(optional_client):
    table = TABLE.sample(frac=1, random_state=0)
    with pytest.raises(ValueError, match="same index labels in different orders"):
        wm.SVC().fit(dd.from_pandas(table[COLUMNS], 4), table.y)
    model = wm.SVC().fit(dd.from_pandas(table[COLUMNS], 4, sort=False), table.y)
    assert model.score(TABLE[COLUMNS], y) > 0.8


def test_lazy_prediction_ignores_later_model_changes():
    model = wm.SVC().fit(X, y)
    expected, lazy = model.decision_function(X), model.decision_function(da.from_array(X, 150))
    model.intercept_ += 1
    model.fit(X, 1 - y)
    np.testing.assert_allclose(lazy.compute(), expected)


def test_an_adaptive_cluster_without_workers_starts_one():
    with LocalCluster(n_workers=0, **IN_PROCESS_OPTIONS) as local, Client(local):
        local.adapt(minimum=0, maximum=1, interval="20ms")
        assert compute_kkt_gap(wm.SVC(device="dask").fit(X, y), X, y) <= 1e-3


def test_fits_inside_tasks_do_not_deadlock(client):
    def fit(model, is_lazy):
        rows = da.from_array(X, 150) if is_lazy else X
        return model.fit(rows, y).score(rows, y)

    models = [wm.SVC(), wm.SVC(device="dask"), wm.SVCCV(Cs=[1], gammas=["scale"], device="dask")]
    futures = client.map(fit, models, [True, False, False])
    assert [future.result(60) for future in futures] == [wm.SVC().fit(X, y).score(X, y)] * 3


def inject_worker_failure(client, monkeypatch, method):
    """Remove a worker just before the first call of the `Cluster` method named `method`."""
    original, workers_to_remove = getattr(cluster.Cluster, method), [min(client.nthreads())]

    def remove_worker_and_call(*arguments):
        if workers_to_remove:
            remove = client.cluster.scheduler.remove_worker
            client.sync(remove, workers_to_remove.pop(), stimulus_id="test")
        return original(*arguments)

    monkeypatch.setattr(cluster.Cluster, method, remove_worker_and_call)
    return workers_to_remove


@pytest.mark.parametrize("is_lazy", [False, True])
def test_fit_recovers_from_worker_failure_during_distribution(client, frame, is_lazy, monkeypatch):
    workers_to_remove = inject_worker_failure(client, monkeypatch, "_start_actors")
    data = (frame[COLUMNS], frame.y) if is_lazy else (TABLE[COLUMNS], y)
    model = wm.SVC(device="dask").fit(*data)
    expected = wm.SVC().fit(X, y).decision_function(X)
    np.testing.assert_allclose(model.decision_function(TABLE[COLUMNS]), expected, atol=0.02)
    assert not workers_to_remove


def test_search_recovers_from_worker_failure(client, monkeypatch):
    workers_to_remove = inject_worker_failure(client, monkeypatch, "send_full_matrix")
    grid = {"Cs": [0.1, 1], "gammas": [0.2], "cv": 3, "refit": False}
    local_results, dask_results = (
        wm.SVCCV(**grid, device=name).fit(X, y).cv_results_ for name in ("cpu", "dask")
    )
    np.testing.assert_allclose(dask_results["mean_test_score"], local_results["mean_test_score"])
    assert not workers_to_remove


def test_fit_rejects_recomputed_shard_with_different_row_order(client, frame, monkeypatch):
    inject_worker_failure(client, monkeypatch, "_send_messages")
    with pytest.raises(RuntimeError, match="no longer match their labels"):
        wm.SVC().fit(frame[COLUMNS], frame.y)
