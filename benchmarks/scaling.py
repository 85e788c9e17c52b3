"""Past the usual ceiling, on covtype (class 2 against the rest, gamma=0.1, C=10).

python benchmarks/scaling.py nystrom|landmarks|dask|device [--data FOLDER] [--device NAME]
"""

import argparse
import logging
import multiprocessing
import resource
import time

import numpy as np
from datasets import prepare_workload
from sklearn import kernel_approximation, pipeline, svm

import widemargin

SETTINGS, ALL_ROWS = {"gamma": 0.1, "C": 10}, 571_012


def covtype(rows, options):
    workload = {"data": "covtype", "positive": 2, "scale": "standard", "estimator": "SVC"}
    return prepare_workload(workload | {"rows": rows}, options.data)


def timed(label, model, X, y, X_test, y_test):
    began = time.perf_counter()
    model.fit(X, y)
    seconds = time.perf_counter() - began
    print(f"{label}: {seconds:.1f} s, accuracy {model.score(X_test, y_test):.4f}", flush=True)
    return seconds


def warm_up(X, y):
    widemargin.NystromSVC(n_components=700, cache_size=1, tol=0.1).fit(X[:20_000], y[:20_000])


def nystrom(options):
    data = covtype(200_000, options)
    warm_up(*data[:2])
    ours = timed("NystromSVC", widemargin.NystromSVC(n_components=1000, **SETTINGS), *data)
    features = kernel_approximation.Nystroem(gamma=0.1, n_components=1000, random_state=0)
    theirs = timed("scikit-learn", pipeline.make_pipeline(features, svm.LinearSVC(C=10)), *data)
    print(f"speed-up {theirs / ours:.1f}")


def one_size(count, options):
    data = covtype(ALL_ROWS, options)
    warm_up(*data[:2])
    timed(f"{count} landmarks", widemargin.NystromSVC(n_components=count, **SETTINGS), *data)
    print(f"  peak {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10} MB", flush=True)


def landmarks(options):
    for count in options.landmarks:
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            pool.apply(one_size, (count, options))


def dual_objective(model):
    signed = model.dual_coef_[0]
    values = model.decision_function(model.support_vectors_) - model.intercept_
    return abs(signed).sum() - signed @ values / 2


def dask(options):
    import dask.array
    from distributed import Client

    from widemargin.engine.backends.cluster import Cluster
    from widemargin.engine.backends.remote_state import RemoteState

    X, y, *test = covtype(100_000, options)
    model, clusters, rounds = widemargin.SVC(**SETTINGS, n_jobs=2), set(), []
    waits = []
    local = min(timed("two threads", model, X, y, *test) for _ in range(3))
    print(f"  objective {dual_objective(model):.4f}")
    send, move = Cluster._send_messages, RemoteState.update_multipliers

    def send_and_time(cluster, messages):
        start, responses = time.perf_counter(), send(cluster, messages)
        clusters.add(cluster), waits.append(time.perf_counter() - start)
        return responses

    Cluster._send_messages = send_and_time
    RemoteState.update_multipliers = lambda *arguments: (
        rounds.append(move(*arguments)) or rounds[-1]
    )
    workers = {"n_workers": 2, "threads_per_worker": 1, "silence_logs": logging.ERROR}
    with Client(dashboard_address=None, **workers) as client:
        parts = client.scatter(np.array_split(X, 2))
        shape = len(X) // 2, X.shape[1]
        dask_X = dask.array.vstack([dask.array.from_delayed(p, shape, X.dtype) for p in parts])
        seconds = min(timed("two workers", model, dask_X, y, *test) for _ in range(2))
        clusters.clear(), rounds.clear()
        seconds = min(seconds, timed("two workers", model, dask_X, y, *test))
    cluster, count = clusters.pop(), len(rounds)
    print(f"  objective {dual_objective(model):.4f}; {seconds / local:.2f} times as long")
    print(f"  {count} rounds, each with {np.mean(rounds):.0f} moved rows,", end=" ")
    trip_count = cluster.round_trip_count
    print(f"{trip_count / count:.1f} trips and {cluster.n_bytes / count / 1e6:.2f} MB")
    print(f"  of the last fit, {sum(waits[-trip_count:]):.1f} s went in waiting for the workers")


def device(options):
    mnist = {"data": "mnist", "rows": 60_000, "scale": "max", "estimator": "SVC"}
    for data, gamma in (
        (covtype(100_000, options), 0.1),
        (prepare_workload(mnist, options.data), 0.02),
    ):
        for name in "cpu", options.device:
            model = widemargin.SVC(C=10, gamma=gamma, device=name, cache_size=4000)
            timed(name, model.fit(data[0][:10_000], data[1][:10_000]), *data)


if __name__ == "__main__":
    runs = {run.__name__: run for run in (nystrom, landmarks, dask, device)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", choices=runs)
    parser.add_argument("--data", help="a folder of .npz files; by default, OpenML")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--landmarks", type=int, nargs="+", default=[250, 1000, 2000, 4000])
    options = parser.parse_args()
    runs[options.run](options)
