"""Converting fitted estimators to and from scikit-learn's SVMs."""

import copy
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.base import is_classifier, is_regressor
from sklearn.utils.extmath import row_norms
from sklearn.utils.validation import check_is_fitted

from widemargin import public
from widemargin.engine.runtime.arrays import Array
from widemargin.estimators.base import Estimator
from widemargin.estimators.fitted_nu import FittedNuEstimator, make_constant_nu
from widemargin.estimators.view import KernelView, make_view
from widemargin.formats.inner_estimator import compact_linear_kernel, unwrap_model
from widemargin.patching import get_originals

_COMMON_ATTRIBUTES = (
    "classes_",
    "class_weight_",
    "feature_names_in_",
    "intercept_",
    "n_features_in_",
    "n_iter_",
)
_KERNEL_ATTRIBUTES = (
    "support_",
    "support_vectors_",
    "n_support_",
    "dual_coef_",
    "fit_status_",
    "shape_fit_",
)
# If the relative rounding error of a score exceeds this, a linear kernel is exported as weights.
MAX_RELATIVE_ERROR = 1e-6
SAMPLE_SIZE = 256  # the number of support vectors from which the typical score is estimated


def from_sklearn(model: Any) -> Any:
    """The widemargin estimator with the same settings and coefficients; nothing is refitted."""
    if isinstance(model, Estimator):  # as under `patch_sklearn`
        check_is_fitted(model)
        return copy.deepcopy(model)
    bases = (base for base in type(model).__mro__ if base.__module__.startswith("sklearn.svm"))
    class_name = next((base.__name__ for base in bases), "")
    if class_name not in public.SKLEARN_ESTIMATOR_NAMES:
        raise TypeError(f"{type(model).__name__} is not one of scikit-learn's SVMs.")
    check_is_fitted(model)
    if callable(getattr(model, "kernel", None)):
        raise ValueError(
            "A model with a callable kernel cannot be converted. Refit it with widemargin."
        )
    converted, is_linear = (
        public.import_public_object(class_name)(),
        class_name.startswith("Linear"),
    )
    params = model.get_params()
    converted.set_params(**{key: params[key] for key in converted.get_params() if key in params})
    state = _copy_attributes(
        model, _COMMON_ATTRIBUTES + (("coef_",) if is_linear else _KERNEL_ATTRIBUTES)
    )
    if "classes_" in state:
        # The public probA_ and probB_ raise a deprecation warning.
        for name in "probA", "probB":
            state[f"{name}_"] = np.array(getattr(model, f"_{name}", []), np.float64)
        converted.probability = len(state["probA_"]) > 0
        state["_decision_weights"] = state["class_weight_"] if converted.probability else None
    if is_linear:
        state["dual_gap_"] = np.nan
    else:
        # scikit-learn has no public attribute for the value that gamma="scale" resolved to.
        state |= {"kkt_gap_": np.nan, "_gamma": float(model._gamma)}
        state |= {
            "_kernel": model.kernel,
            "_coef0": float(model.coef0),
            "_degree": int(model.degree),
        }
        state |= {"_shift": None, "_tie_breaks": None, "_costs": [np.nan] * len(model.intercept_)}
    if isinstance(converted, FittedNuEstimator):
        state["nu_"] = make_constant_nu(converted.nu, len(state.get("classes_", ())))
    converted.restore_fitted_state(state)
    return converted


def to_sklearn(model: Any) -> Any:
    """The fitted scikit-learn estimator that gives the same answers; nothing is refitted.

    A search gives its best model. The estimators that scikit-learn lacks become its `SVC` or `SVR`.
    What it cannot express is refused, with the cause.
    """
    estimator, preprocessor, target_transform, _ = unwrap_model(model)
    if preprocessor is not None or not target_transform.is_proportional:
        raise ValueError(
            "This model prepares its columns or its target, and scikit-learn's SVMs have no "
            "preprocessing. Export it as ONNX, or train on numeric columns with scale=False."
        )
    if (view := make_view(estimator)).sigmoids is not None:
        raise ValueError(
            "This model predicts by its probabilities, and scikit-learn's SVMs by the margin. "
            "Export it as ONNX, or call set_params(probability=False)."
        )
    if isinstance(view, KernelView) and view.is_linear and _has_cancelling_terms(view):
        view = make_view(compact_linear_kernel(estimator))
    params, ignored_keys = view.estimator.get_params(), {"probability"}
    base_names = (base.__name__ for base in type(estimator).__mro__)
    class_name = next((name for name in base_names if name in get_originals()), None)
    if class_name is None:
        class_name = "SVC" if is_classifier(model) else "SVR"
        ignored_keys.add("max_iter")
    converted = get_originals()[class_name]()
    shared_keys = params.keys() & converted.get_params().keys() - ignored_keys
    converted.set_params(**{key: params[key] for key in shared_keys if params[key] is not None})
    state = _copy_attributes(estimator, _COMMON_ATTRIBUTES) | _copy_attributes(
        model, ("feature_names_in_",)
    )
    state["intercept_"] *= target_transform.scale
    if isinstance(view, KernelView):
        state |= _build_libsvm_state(view, state["intercept_"], target_transform.scale)
    else:
        state["coef_"] = estimator.coef_ * target_transform.scale
    vars(converted).update(state)
    return converted


def _has_cancelling_terms(view: KernelView) -> bool:
    """Whether scikit-learn's float64 sum over the support vectors would lose too much precision."""
    squared_norms = row_norms(view.vectors, squared=True)
    absolute_sum = (abs(view.get_output_weights()) @ squared_norms).max()
    typical_score = (
        abs(view.compute_decision_values(view.vectors[:SAMPLE_SIZE])).mean()
        if absolute_sum
        else 0.0
    )
    return bool(np.finfo(float).eps * absolute_sum > MAX_RELATIVE_ERROR * typical_score)


def _copy_attributes(model: Any, names: tuple[str, ...]) -> dict[str, Any]:
    return {name: copy.deepcopy(getattr(model, name)) for name in names if hasattr(model, name)}


def _build_libsvm_state(view: KernelView, intercepts: Array, scale: float) -> dict[str, Any]:
    """Return the attributes that scikit-learn predicts from; some have no public setter."""
    if view.is_callable or (view.kernel and not view.kernel.definition.is_in_scikit_learn):
        raise ValueError(
            f"scikit-learn's SVMs have no {view.kernel.name} kernel. Export the model as ONNX."
            if view.kernel
            else "scikit-learn needs every training row for a callable kernel, and this model has "
            "only its support vectors. Use kernel='precomputed'."
        )
    if view.kernel and view.to_expansion().tie_breaks is not None:
        raise ValueError(
            "This model breaks tied votes in the order of its LIBSVM file, and scikit-learn in "
            "that of the sorted classes."
        )
    estimator, (dual_coef, _, n_support) = view.estimator, view.coefficients
    dual_coef, vectors = np.ascontiguousarray(dual_coef * scale), view.vectors.copy()
    if is_sparse := sparse.issparse(vectors):
        # scikit-learn reads `dual_coef.data` as a dense matrix, so zeros must be stored too.
        elements, dual_coef = dual_coef, sparse.csr_matrix(np.ones_like(dual_coef))
        dual_coef.data = elements.ravel()
    sign = -1 if len(n_support) == 2 else 1
    state = _copy_attributes(estimator, ("support_", "fit_status_", "shape_fit_")) | {
        "support_vectors_": vectors,
        "dual_coef_": dual_coef,
        "_dual_coef_": sign * dual_coef,
        "_intercept_": sign * intercepts,
        "_n_support": np.resize(n_support, max(2, len(n_support))).astype(np.int32),
        "_gamma": estimator.gamma,
        "_sparse": is_sparse,
        "_probA": np.empty(0),
        "_probB": np.empty(0),
        "_effective_probability": False,
    }
    is_one_class = not (len(view.classes) or is_regressor(estimator))
    return state | ({"offset_": -intercepts} if is_one_class else {})
