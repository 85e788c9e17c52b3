import numpy as np
import pandas as pd
import pytest
from scipy import sparse

from widemargin import AutoOneClassSVM, AutoSVC, AutoSVR
from widemargin.automatic.sampling import RowSample


def make_sample(strata, groups, times=None):
    return RowSample(np.arange(len(strata)), strata, np.ones(len(strata)), strata, groups, times)


@pytest.mark.parametrize("n_groups", [5, 40, 400])
@pytest.mark.parametrize("has_times", [False, True])
def test_splits_keep_groups_together_and_train_on_every_class(rng, n_groups, has_times):
    strata, groups = rng.choice(4, 400, p=[0.8, 0.15, 0.04, 0.01]), rng.integers(0, n_groups, 400)
    rows = make_sample(strata, groups, rng.random(400) if has_times else None)
    splits = [rows.make_holdout_split(rng), *rows.make_folds(0)]
    assert len(splits) >= 3
    for train, test in splits:
        assert len(test) and not set(groups[train]) & set(groups[test])
        assert set(strata[train]) == set(strata)


def test_time_splits_test_on_later_rows(rng):
    times = rng.integers(0, 100, 1000)
    rows = make_sample(np.zeros(1000, int), np.arange(1000), times)
    for train, test in rows.make_holdout_split(rng), *rows.make_folds(0):
        assert times[train].max() < times[test].min()
    assert len(rows.make_holdout_split(rng).test) == pytest.approx(200, abs=20)


@pytest.mark.parametrize("grouping", ["labels", "named", "identifier", "copies", "sparse copies"])
def test_grouped_rows_do_not_inflate_the_held_out_score(rng, grouping):
    group_indices = rng.permutation(np.arange(600) // 4)
    X, y = (
        pd.DataFrame(rng.normal(size=(150, 6))[group_indices]).add_prefix("x"),
        rng.random(150)[group_indices] < 0.5,
    )
    if "copies" not in grouping:
        X["visit"] = rng.normal(size=600) > 2
        X["x0"] += rng.normal(size=600) / 100
    if grouping in ("named", "identifier"):
        X["patient_id" if grouping == "identifier" else "region"] = group_indices
    if grouping == "sparse copies":
        X = sparse.hstack([sparse.csr_array(X), sparse.csr_array((600, 200))])
    groups = {"labels": group_indices, "named": "region"}.get(grouping)
    model = AutoSVC(C=100.0, gamma=2.0).fit(X, y, groups=groups)
    assert model.held_out_score_ < 0.75 < model.score(X, y)
    assert model.report_["held_out"]["standard_error"] > 0.07  # from 30 groups, not 120 rows


def test_time_parameter_holds_out_the_latest_rows(rng):
    days, x = rng.permutation(300), rng.normal(size=300)
    dates = (pd.Timestamp("2020-01-01") + pd.to_timedelta(days, "D")).strftime("%d %b %Y")
    X, y = pd.DataFrame({"when": dates, "x": x}), np.where(days < 240, x, -x)
    params = {"kernel": "linear", "columns": {"when": "drop"}}
    assert AutoSVR(time="when", **params).fit(X, y).held_out_score_ < -1
    assert AutoSVR(**params).fit(X, y).held_out_score_ > -1


def test_invalid_groups_time_and_width_raise_descriptive_errors(rng):
    X, y = pd.DataFrame({"x": rng.normal(size=30), "kind": ["a", "b"] * 15}), np.arange(30) % 2
    for groups, message in ([1, 2], "each of the 30 rows"), ("kind", "3 groups"), ("z", "'z'"):
        with pytest.raises(ValueError, match=message):
            AutoSVC().fit(X, y, groups=groups)
    with pytest.raises(ValueError, match="'kind' holds cells such as 'a'"):
        AutoOneClassSVM(time="kind").fit(X)
    with pytest.raises(ValueError, match="features; the limit is"):
        AutoSVC().fit(sparse.csr_array((30, 2**31)), y)


@pytest.mark.parametrize("leak", ["number", "category", "missingness"])
def test_target_leak_is_reported(rng, leak):
    x = rng.normal(size=400)
    y = x + rng.normal(size=400) > 1.5
    columns = {
        "number": y + rng.random(400) / 2,
        "category": np.where(y, "closed", rng.choice(["open", "new"], 400)),
        "missingness": np.where(y, rng.normal(size=400), np.nan),
    }
    model = AutoSVC(C=1.0, gamma=0.1).fit(pd.DataFrame({"x": x, "outcome": columns[leak]}), y)
    assert model.report_["possible_leaks"] == ["outcome"]
    assert "Possible leak: outcome" in model.summary()


@pytest.mark.parametrize("declaration", [{"type": "drop", "day_first": True}, "category"])
def test_time_column_that_is_not_a_date_feature_is_parsed_by_its_format(rng, declaration):
    last_day = 28 if declaration == "category" else 12
    dates = pd.to_datetime(
        {"year": 2024, "month": rng.integers(1, 13, 60), "day": rng.integers(1, last_day + 1, 60)}
    )
    X = pd.DataFrame({"when": dates.dt.strftime("%d/%m/%Y"), "x": rng.normal(size=60)})
    if declaration == "category":
        X = X.astype({"when": "category"})
    model = AutoSVR(kernel="linear", C=1.0, time="when", columns={"when": declaration})
    test_rows = model.fit(X, X["x"]).held_out_["rows"]
    assert dates[test_rows].min() > dates.drop(test_rows).max()


@pytest.mark.parametrize("is_column", [False, True])
def test_categorical_groups_are_verbatim(rng, is_column):
    X = pd.DataFrame(
        {"x": rng.normal(size=40), "site": pd.Categorical(["AA", "Aa", "NA", "1"] * 10)}
    )
    model = AutoSVR(kernel="linear", C=1.0).fit(
        X, X["x"], groups="site" if is_column else X["site"]
    )
    assert "each of 4 groups" in model.summary()
