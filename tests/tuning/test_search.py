import itertools

import numpy as np
import pytest
import sklearn
from reference import make_blobs, make_documents, make_wave
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import accuracy_score, make_scorer
from sklearn.model_selection import GridSearchCV, GroupKFold, ShuffleSplit
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import check_estimator

from widemargin import SVC, SVCCV, SVR, SVRCV, ScalingWarning

GRID = {"C": [0.3, 3.0, 30.0], "gamma": [0.02, 0.3]}


def assert_same_search(search, grid_search, atol):
    assert search.cv_results_["params"] == grid_search.cv_results_["params"]
    for key in "mean_test_score", "split1_test_score", "std_test_score":
        np.testing.assert_allclose(search.cv_results_[key], grid_search.cv_results_[key], atol=atol)
    assert search.best_score_ == pytest.approx(grid_search.best_score_, abs=atol)


def make_wide_blobs():
    """Scaled for the grid. At unit variance, gamma=0.3 gives kernel values below 1e-10, so that
    decision values are far below `tol` and rounding decides the labels."""
    X, y = make_blobs(300, 80, 3, 0.3)
    return X / 4, y


@pytest.mark.parametrize(
    "data",
    [
        make_blobs(200),
        make_blobs(300, k=4),
        make_blobs(2200),
        make_wide_blobs(),
        make_documents(1700),
    ],
    ids=["small", "four classes", "large", "wide", "text"],
)
def test_scores_match_grid_search(data):
    search = SVCCV(Cs=GRID["C"], gammas=GRID["gamma"], cv=3, tol=1e-6).fit(*data)
    grid_search = GridSearchCV(SVC(tol=1e-6), GRID | {"kernel": ["rbf"]}, cv=3).fit(*data)
    assert_same_search(search, grid_search, 1e-12)
    assert search.best_params_ == grid_search.best_params_
    np.testing.assert_array_equal(
        search.decision_function(data[0]), grid_search.decision_function(data[0])
    )


def test_decision_values_match_grid_search_for_near_identity_kernel():
    def score_margins(model, X, y):
        return model.decision_function(X).mean()

    X, y = make_blobs(300, 80, 3, 0.3)
    X, y, options = X[y > 0], y[y > 0], {"cv": 3, "scoring": score_margins}
    search = SVCCV(Cs=GRID["C"], gammas=GRID["gamma"], tol=1e-6, **options).fit(X, y)
    grid_search = GridSearchCV(SVC(tol=1e-6), GRID | {"kernel": ["rbf"]}, **options).fit(X, y)
    assert_same_search(search, grid_search, 1e-6)


@pytest.mark.parametrize("n_rows", [150, 2000])
@pytest.mark.parametrize("kernel", ["linear", "poly", "rbf"])
def test_regression_with_weights_and_groups_matches_grid_search(kernel, n_rows, rng):
    X, y = make_wave(n_rows)
    fit_params = {"sample_weight": rng.uniform(0, 2, n_rows), "groups": np.arange(n_rows) % 7}
    grid = {"C": [0.3, 3.0], "epsilon": [0.1, 0.5], "kernel": [kernel]}
    grid |= {} if kernel == "linear" else {"gamma": [0.2]}
    search = SVRCV(
        Cs=grid["C"], gammas=0.2, epsilons=grid["epsilon"], kernels=kernel, cv=GroupKFold(3)
    )
    grid_search = GridSearchCV(SVR(tol=1e-5), grid, cv=GroupKFold(3))
    search.set_params(tol=1e-5).fit(X + 1, y + 50, **fit_params)
    assert_same_search(search, grid_search.fit(X + 1, y + 50, **fit_params), 1e-4)


def score_mean_margin(model, X, y):
    return np.mean(model.decision_function(X) * (2 * y - 1)) - len(model.support_) / 1e6


@pytest.mark.parametrize("kernel", ["linear", "rbf"])
@pytest.mark.parametrize("scoring", ["roc_auc", "f1", score_mean_margin])
def test_custom_scorer_and_splitter_match_grid_search(scoring, kernel):
    X, y = make_blobs(300)[0] + 5, (make_blobs(300)[1] > 0) & (np.arange(300) % 3 > 0)
    search_params = {
        "scoring": scoring,
        "cv": ShuffleSplit(3, train_size=0.5, test_size=0.3, random_state=0),
    }
    options = {"class_weight": "balanced", "tol": 1e-7}
    grid = GRID if kernel == "rbf" else {"C": GRID["C"]}
    search = SVCCV(
        Cs=GRID["C"], gammas=GRID["gamma"], kernels=kernel, **options, **search_params
    ).fit(X, y * 1)
    grid_search = GridSearchCV(SVC(**options), grid | {"kernel": [kernel]}, **search_params).fit(
        X, y * 1
    )
    assert_same_search(search, grid_search, 1e-5)
    assert search.score(X, y * 1) == pytest.approx(grid_search.score(X, y * 1))


@pytest.mark.parametrize("data", [make_blobs(200, k=3), make_blobs(1800), make_documents(300)])
def test_gamma_scale_is_resolved_per_kernel(data):
    X, y = abs(data[0]), data[1]
    kernels = ["laplacian", "chi2", "exponential", "rbf"]
    search = SVCCV(Cs=2, gammas="scale", kernels=kernels, cv=2, scoring="f1_macro", tol=1e-6).fit(
        X, y
    )
    grid = [
        {name: [value] for name, value in params.items()} for params in search.cv_results_["params"]
    ]
    grid_search = GridSearchCV(SVC(tol=1e-6), grid, cv=2, scoring="f1_macro").fit(X, y)
    assert_same_search(search, grid_search, 1e-9)
    plain_model = SVC(kernel=search.best_params_["kernel"], C=2, tol=1e-6).fit(X, y)
    np.testing.assert_allclose(
        search.decision_function(X), plain_model.decision_function(X), atol=1e-5
    )
    assert len(set(search.cv_results_["param_gamma"])) == 4


def score_unweighted_accuracy(model, X, y):
    return np.mean(model.predict(X) == y)


@pytest.mark.filterwarnings("ignore:The scoring .* does not support sample_weight")
@pytest.mark.parametrize(
    "scoring",
    [
        score_unweighted_accuracy,
        make_scorer(lambda y, y_pred: np.mean(y == y_pred)),
        "neg_max_error",
    ],
)
def test_scorer_without_sample_weight_is_called_unweighted(scoring, rng):
    (X, y), weights = make_blobs(150), rng.uniform(0, 2, 150)
    search = SVCCV(Cs=GRID["C"], gammas=GRID["gamma"], cv=3, scoring=scoring).fit(X, y, weights)
    grid_search = GridSearchCV(SVC(), GRID | {"kernel": ["rbf"]}, cv=3, scoring=scoring)
    assert_same_search(search, grid_search.fit(X, y, sample_weight=weights), 1e-12)
    assert search.score(X, y, weights) == grid_search.score(X, y)


def test_metadata_is_routed_to_splitter_and_scorer(rng):
    (X, y), groups, weights = make_blobs(150), np.arange(150) % 7, rng.uniform(0, 2, 150)
    search = SVCCV(Cs=GRID["C"], gammas=GRID["gamma"], cv=GroupKFold(3))
    by_groups, weighted = (
        sklearn.clone(search).fit(X, y, sample_weight, groups) for sample_weight in (None, weights)
    )
    with pytest.raises(TypeError, match="enable_metadata_routing"):
        search.fit(X, y, site=groups)
    with sklearn.config_context(enable_metadata_routing=True):
        assert_same_search(make_pipeline(search).fit(X, y, groups=groups)[0], by_groups, 0)
        assert_same_search(search.fit(X, y, weights, groups), weighted, 0)
        scoring = make_scorer(accuracy_score).set_score_request(sample_weight="score_weight")
        search.set_params(cv=GroupKFold(3).set_split_request(groups="site"), scoring=scoring)
        grid_search = GridSearchCV(SVC(), GRID | {"kernel": ["rbf"]}, cv=search.cv, scoring=scoring)
        actual = (
            make_pipeline(search)
            .fit(X, y, site=groups, score_weight=weights)
            .score(X, y, score_weight=weights)
        )
        expected = grid_search.fit(X, y, site=groups, score_weight=weights).score(
            X, y, score_weight=weights
        )
    assert_same_search(search, grid_search, 1e-12)
    assert actual == expected


def test_class_missing_from_training_fold_matches_grid_search():
    X, y = make_blobs(90, k=3)
    splits = [(np.flatnonzero(y != missing_class), np.arange(90)) for missing_class in range(3)]
    search = SVCCV(Cs=1.0, gammas=0.3, cv=splits).fit(X, y)
    assert_same_search(
        search,
        GridSearchCV(SVC(), {"C": [1], "gamma": [0.3], "kernel": ["rbf"]}, cv=splits).fit(X, y),
        1e-9,
    )


def test_adaptive_grid_reaches_distant_optimum(rng):
    X = 100 * rng.random((900, 2))
    y = (np.sin(X[:, 0] / 4) * np.sin(X[:, 1] / 4) > 0) * 1
    search = SVCCV(kernels=["linear", "rbf"]).fit(X, y)
    assert search.best_params_["gamma"] > 10 / X.var(axis=0).sum()
    assert search.best_score_ > 0.8
    assert len(search.cv_results_["params"]) < 80


def test_thread_count_does_not_change_scores():
    serial, parallel = (
        SVCCV(n_jobs=n_jobs).fit(*make_blobs(400, k=3)).cv_results_ for n_jobs in (1, 4)
    )
    np.testing.assert_array_equal(serial["mean_test_score"], parallel["mean_test_score"])


@pytest.mark.parametrize("n_jobs", [1, 2])
def test_timeout_keeps_finished_candidates(n_jobs, monkeypatch):
    monkeypatch.setattr(
        "widemargin.engine.runtime.fit_monitor.read_clock", itertools.count().__next__
    )  # the clock advances by one second per read
    search = SVCCV(Cs=[1e-2, 1e9], gammas=0.1, cv=3, refit=False, max_time=50, n_jobs=n_jobs)
    with pytest.warns(ConvergenceWarning, match="max_time"):
        search.fit(*make_blobs(2000, 6, gap=0))
    assert search.best_params_["C"] == 1e-2


def test_scaling_warning_is_issued_once_and_names_columns():
    X, y = make_blobs(100)
    for model in SVC(), SVR(kernel="poly"), SVCCV(Cs=[1, 2], gammas=["scale"]):
        with pytest.warns(ScalingWarning, match="Column 2 will drown.*StandardScaler") as caught:
            model.fit(X * [1, 1, 500, 1], y)
        assert len(caught) == 1
    SVC().fit(X * [1, 1, 50, 0], y), SVC(kernel="linear").fit(X * [1, 1, 500, 1], y)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("model", [SVCCV(cv=2), SVRCV(cv=2)], ids=str)
def test_search_passes_sklearn_checks(model):
    results = check_estimator(model, on_fail=None)
    assert not {
        result["check_name"]: result["exception"]
        for result in results
        if result["status"] == "failed"
    }
