"""Benchmark data, from a directory of .npz files or from OpenML."""

import tomllib
from pathlib import Path

import numpy as np
from scipy import sparse
from sklearn.preprocessing import MinMaxScaler, StandardScaler, normalize

WORKLOADS = tomllib.loads(Path(__file__).with_name("workloads.toml").read_text())
TEST_ROWS = 10_000


def load_dataset(name, data_directory):
    """Return X and y. An .npz file holds X and y, or data, indices, indptr, shape and y for CSR."""
    if data_directory is not None:
        with np.load(Path(data_directory) / f"{name}.npz") as file:
            if "X" in file:
                return file["X"], file["y"]
            parts = file["data"], file["indices"], file["indptr"]
            return sparse.csr_matrix(parts, tuple(file["shape"])), file["y"]
    if name not in WORKLOADS["openml"]:
        raise FileNotFoundError(f"{name} is not on OpenML; put {name}.npz in the --data directory")
    from sklearn.datasets import fetch_openml

    openml_name, version = WORKLOADS["openml"][name]
    X, y = fetch_openml(openml_name, version=version, return_X_y=True, as_frame=False)
    try:
        y = y.astype(float)
    except ValueError:
        y = np.unique(y, return_inverse=True)[1]
    if sparse.issparse(X):
        return X.toarray(), y
    is_text = [isinstance(value, str) for value in X[0]]
    parts = [
        column[:, None] == np.unique(column) if is_categorical else column
        for column, is_categorical in zip(X.T, is_text, strict=True)
    ]
    return np.column_stack(parts).astype(float), y


def embed_rows(X, n_features):
    """Imitate neural embeddings by a random projection to dense unit-norm rows.

    Images also pass through a softplus, because they have fewer pixels than some embeddings have
    columns.
    """
    rows = X @ np.random.default_rng(0).normal(size=(X.shape[1], n_features)).astype(np.float32)
    return normalize(rows if sparse.issparse(X) else np.logaddexp(0, 3 * rows / rows.std()))


def prepare_workload(workload, data_directory):
    """Return X_train, y_train, X_test and y_test."""
    X, y = load_dataset(workload["data"], data_directory)
    n_train = workload["rows"]
    n_test = workload.get("test_rows", TEST_ROWS)
    row_indices = np.random.default_rng(0).permutation(len(y))[: n_train + n_test]
    X, y = X[row_indices].astype(float), y[row_indices]
    if "positive" in workload:
        y = (y % 2 == 0 if workload["positive"] == "even" else y == workload["positive"]) * 1
    if "SVR" in workload["estimator"]:
        y = (y.astype(float) - y.mean(dtype=float)) / y.std(dtype=float)
    if workload.get("scale") == "standard":
        X = StandardScaler().fit(X[:n_train]).transform(X)
    elif workload.get("scale") == "max":
        X = X / X.max()
    elif workload.get("scale") == "range":
        X = MinMaxScaler(clip=True).fit(X[:n_train]).transform(X)
    X = embed_rows(X, workload["embed"]) if "embed" in workload else X
    X = sparse.csr_matrix(X) if workload.get("sparse") else X
    return X[:n_train], y[:n_train], X[n_train:], y[n_train:]
