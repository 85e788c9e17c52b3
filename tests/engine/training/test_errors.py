import pickle

import numpy as np
import pytest
from reference import make_blobs, make_wave

from widemargin import SVR, MaxMarginClassifier, NuSVC, OneClassSVM
from widemargin.engine.training import errors

X, y = make_blobs(100, 2, gap=0.8)
LABELS = np.array(["a", "b"])[y]
OVERLAPPING, IDENTICAL = (X, LABELS), (X.repeat(2, axis=0), np.tile(["a", "b"], 100))
PAIR = {"classes": ("a", "b")}


@pytest.mark.parametrize(
    ("model", "data", "error_class", "expected_fields"),
    [
        (MaxMarginClassifier(), OVERLAPPING, errors.NotSeparableError, PAIR),
        (MaxMarginClassifier(budget=1), OVERLAPPING, errors.BudgetTooSmallError, {"budget": 1}),
        (MaxMarginClassifier(budget=500), OVERLAPPING, errors.BudgetTooLargeError, PAIR),
        (MaxMarginClassifier(budget=1), IDENTICAL, errors.NoUsableBudgetError, PAIR),
        (NuSVC(), IDENTICAL, errors.NoMarginError, PAIR | {"max_nu": 1}),
        (OneClassSVM(kernel="linear"), [X - X.mean(axis=0)], errors.NoMarginError, {"max_nu": 1}),
        (
            SVR(kernel="linear", C=np.inf),
            make_wave(40),
            errors.InfeasibleTubeError,
            {"classes": None},
        ),
    ],
)
def test_fit_raises_picklable_error_with_fields(model, data, error_class, expected_fields):
    with pytest.raises(error_class, match=r"^(Classes 'a' and 'b'|These rows) ") as caught:
        model.fit(*data)
    restored = pickle.loads(pickle.dumps(caught.value))
    assert type(restored) is error_class and isinstance(restored, ValueError)
    assert restored.args == (str(caught.value),)
    assert vars(restored) == vars(caught.value)
    assert expected_fields.items() <= vars(restored).items()
