"""Matplotlib plots of fitted models. Each function takes ``ax=`` and returns the axes."""

from widemargin.plot.bar_charts import contributions
from widemargin.plot.boundaries import boundary
from widemargin.plot.classification_curves import calibration, precision_recall, roc
from widemargin.plot.feature_map import lift
from widemargin.plot.heat_maps import tuning
from widemargin.plot.parameter_sweep import sweep
from widemargin.plot.regression_errors import intervals, residuals
from widemargin.plot.tubes import tube

__all__ = [
    "boundary",
    "calibration",
    "contributions",
    "intervals",
    "lift",
    "precision_recall",
    "residuals",
    "roc",
    "sweep",
    "tube",
    "tuning",
]
