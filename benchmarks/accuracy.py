"""Compare the automatic estimators with CatBoost and LightGBM, all at their defaults.

    python benchmarks/accuracy.py DIRECTORY [--only NAME...] [--seeds N...] [--libraries NAME...]

DIRECTORY holds raw tables as Parquet files. The last column is the target: text for classes, and
numbers for a regression. Each library is fitted to three quarters of the rows. Its error on the
rest is the root mean square, of the values or of the class probabilities.
"""

import argparse
import time
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.stats import gmean

import widemargin

LIBRARIES = ["catboost", "lightgbm", "widemargin"]


def prepare_model_and_features(library, X, is_classification):
    text_columns = [name for name in X if not pd.api.types.is_numeric_dtype(X[name])]
    if library == "catboost":
        from catboost import CatBoostClassifier, CatBoostRegressor

        estimator_class = CatBoostClassifier if is_classification else CatBoostRegressor
        model = estimator_class(cat_features=text_columns, verbose=0, allow_writing_files=False)
        return model, X.fillna(dict.fromkeys(text_columns, ""))
    if library == "lightgbm":
        from lightgbm import LGBMClassifier, LGBMRegressor

        estimator_class = LGBMClassifier if is_classification else LGBMRegressor
        return estimator_class(verbose=-1), X.astype(dict.fromkeys(text_columns, "category"))
    return widemargin.AutoSVC(probability=True) if is_classification else widemargin.AutoSVR(), X


def measure_fit(library, table, seed):
    """Return the test error and the fit time in seconds."""
    table, n_train = table.sample(frac=1, random_state=seed), len(table) * 3 // 4
    y = table.iloc[:, -1].to_numpy()
    model, X = prepare_model_and_features(
        library, table.iloc[:, :-1], is_classification := y.dtype == object
    )
    start_time = time.perf_counter()
    model.fit(X[:n_train], y[:n_train])
    seconds = time.perf_counter() - start_time
    if is_classification:
        residuals = model.predict_proba(X[n_train:]) - (y[n_train:, None] == model.classes_)
        return np.sqrt((residuals**2).sum(axis=1).mean() / 2), seconds
    return np.sqrt(np.mean((model.predict(X[n_train:]) - y[n_train:]) ** 2)), seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data_directory", type=Path)
    parser.add_argument("--only", nargs="+", metavar="NAME")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--libraries", nargs="+", choices=LIBRARIES, default=LIBRARIES)
    args = parser.parse_args()
    paths = [
        p
        for p in sorted(args.data_directory.glob("*.parquet"))
        if p.stem in (args.only or [p.stem])
    ]
    X = np.random.default_rng(0).normal(size=(3000, 4))
    widemargin.AutoSVR().fit(X, X[:, 0] ** 2)  # warm up the JIT
    widemargin.AutoSVC(probability=True).fit(X, X.argmax(axis=1))
    print(f"Errors as ratios to {args.libraries[0]}'s, and seconds:", *args.libraries)
    results = []
    for path in paths:
        table = pd.read_parquet(path)
        measurements = [
            [measure_fit(name, table, seed) for name in args.libraries] for seed in args.seeds
        ]
        results.append(gmean(measurements))
        print_results(path.stem, results[-1])
    print_results("geometric mean", gmean(results))


def print_results(name, results):
    fields = (f"{error / results[0, 0]:.3f} {seconds:6.1f} s" for error, seconds in results)
    print(f"{name:<16}", *fields, sep="   ", flush=True)


if __name__ == "__main__":
    main()
