"""The version, and the module that defines each public name.

Names are imported on first use, so that the command can start without NumPy and Numba.
"""

import importlib
from typing import Any

__version__ = "0.3.0.dev0"

# The estimators that `sklearn.svm` also defines.
SKLEARN_ESTIMATOR_NAMES = "SVC", "NuSVC", "SVR", "NuSVR", "OneClassSVM", "LinearSVC", "LinearSVR"
MODULES_BY_NAME = {
    "SVC": "estimators.classifiers",
    "NuSVC": "estimators.classifiers",
    "MaxMarginClassifier": "estimators.classifiers",
    "SVR": "estimators.regressors",
    "NuSVR": "estimators.regressors",
    "OneClassSVM": "estimators.outliers",
    "LinearSVC": "estimators.linear",
    "LinearSVR": "estimators.linear",
    "l1_min_c": "estimators.linear",
    "AutoOneClassSVM": "automatic.outliers",
    "AutoSVC": "automatic.classification",
    "AutoSVR": "automatic.regression",
    "NystromSVC": "estimators.nystrom",
    "NystromSVR": "estimators.nystrom",
    "RobustSVC": "estimators.classifiers",
    "SVCCV": "tuning.search",
    "SVRCV": "tuning.search",
    "ScalingWarning": "estimators.scaling",
    "from_libsvm": "formats.exporters.libsvm_model",
    "to_libsvm": "formats.exporters.libsvm_model",
    "from_sklearn": "formats.exporters.scikit_learn",
    "to_sklearn": "formats.exporters.scikit_learn",
    "patch_sklearn": "patching",
    "unpatch_sklearn": "patching",
    "trusted_types": "formats.model_files.model_file",
    "to_onnx": "formats.exporters.onnx_export",
    "register_with_skl2onnx": "formats.exporters.onnx_pipelines",
    "margins": "inspection.geometry",
    "explain": "inspection.attribution",
    "load": "formats.model_files.model_file",
    "save": "formats.model_files.model_file",
}


def import_public_object(name: str) -> Any:
    """Import and return the public class or function `name`."""
    return getattr(importlib.import_module(f"widemargin.{MODULES_BY_NAME[name]}"), name)
