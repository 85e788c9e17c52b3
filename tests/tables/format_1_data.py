"""The data of fixtures/format-1-*.wm. Run this script with widemargin 0.1.0 to write them."""

import json
import warnings
from pathlib import Path

import numpy as np
import pandas as pd

FIXTURES = Path(__file__).parent / "fixtures"
ROW_INDICES = np.arange(72)
DAYS = pd.Timestamp("2020-01-01") + pd.to_timedelta(ROW_INDICES * 37 % 800, "D")
TRAINING_TABLE = pd.DataFrame(
    {
        "size": [f"{value:.1f} mm" for value in 40 + 5 * np.sin(ROW_INDICES)],
        "income": np.where(
            ROW_INDICES % 9 == 0, np.nan, np.exp(3 * np.cos(ROW_INDICES * 1.7) ** 9)
        ),
        "member": np.where(ROW_INDICES % 3 == 0, "yes", "no"),
        "flag": ROW_INDICES % 5 < 2,
        "wait": pd.to_timedelta(ROW_INDICES * 7 % 50, "min"),
        "day": DAYS.strftime("%d/%m/%Y"),
        "note": [
            f"a {'good' if n % 2 else 'poor'} day no{n % 7} of no{n % 11}" for n in ROW_INDICES
        ],
    }
)
SIGNAL = (
    np.sin(ROW_INDICES)
    + (ROW_INDICES % 3 == 0)
    + (ROW_INDICES % 5 < 2)
    + DAYS.year.to_numpy()
    - 2020
)
# Format 1 could parse only some of these spellings.
QUERIES = TRAINING_TABLE[:6].assign(
    member=["yes", True, "Y", "NO", None, 1],
    flag=["yes", "true", 0, "n", None, 1],
    wait=["00:20:00", 1200, "20 min", None, pd.Timedelta(minutes=3), "60"],
    day=["05-Jan-21", "20210105", "12/25/2020", "2021-01-05T10:00:00", "05/01/2021", "2021-01"],
)


def compute_predictions(model):
    with warnings.catch_warnings(action="ignore"):
        methods = ("predict", "decision_function", "predict_proba", "score_samples")
        return {
            name: getattr(model, name)(pd.concat([QUERIES, TRAINING_TABLE[::6]])).tolist()
            for name in methods
            if hasattr(model, name)
        }


if __name__ == "__main__":
    import widemargin as wm

    assert wm.__version__.startswith("0.1.0")
    models = {
        "classes": wm.AutoSVC(probability=True, kernel="rbf").fit(TRAINING_TABLE, SIGNAL > 3),
        "values": wm.AutoSVR(kernel="linear").fit(TRAINING_TABLE, 100 * SIGNAL),
        "outliers": wm.AutoOneClassSVM(nu=0.2).fit(TRAINING_TABLE),
    }
    for name, model in models.items():
        wm.save(model, FIXTURES / f"format-1-{name}.wm")
    expected = {
        name: compute_predictions(model) | {"summary": model.summary()}
        for name, model in models.items()
    }
    (FIXTURES / "format-1.json").write_text(json.dumps(expected) + "\n")
