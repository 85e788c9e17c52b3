"""Evaluation plots of automatic models, on their held-out rows.

python examples/held_out_rows.py [OUTPUT_DIRECTORY]
"""

import matplotlib.pyplot as plt
import numpy as np
from figures import save_figure
from sklearn.datasets import make_classification

from widemargin import AutoSVC, AutoSVR, plot

X, is_faulty = make_classification(1000, 6, weights=[0.8], class_sep=0.6, random_state=0)
model = AutoSVC(kernel="rbf", probability=True).fit(X, np.where(is_faulty, "faulty", "sound"))
_, axes = plt.subplots(1, 3, figsize=(13.5, 4.4), layout="constrained")
plot.roc(model, ax=axes[0])
plot.precision_recall(model, ax=axes[1])
plot.calibration(model, ax=axes[2])
save_figure("curves")

rng = np.random.default_rng(0)
sizes = rng.uniform(20, 200, (600, 1))
prices = 3 * sizes[:, 0] * rng.normal(1, 0.15, 600)
model = AutoSVR(kernel="linear").fit(sizes, prices)
_, (left_ax, right_ax) = plt.subplots(1, 2, figsize=(9, 4.4), layout="constrained")
plot.residuals(model, ax=left_ax)
plot.intervals(model, ax=right_ax)
save_figure("errors")
