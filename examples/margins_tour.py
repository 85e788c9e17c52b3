"""The figures of docs/margins.md, from the hyperplane to outliers.

python examples/margins_tour.py [OUTPUT_DIRECTORY]
"""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from figures import save_figure
from sklearn.datasets import load_iris, make_moons
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import widemargin
from widemargin import SVC, SVCCV, SVR, MaxMarginClassifier, OneClassSVM, plot

rng = np.random.default_rng(3)
y = np.arange(40) % 2
X = np.outer(2 * y - 1, [1.3, 0.8]) + rng.normal(0, 0.45, (40, 2))

hard_margin = MaxMarginClassifier().fit(X, y)
print(widemargin.margins(hard_margin, X, y))
_, (left_ax, right_ax) = plt.subplots(1, 2, figsize=(8, 3.8), layout="constrained")
plot.boundary(MaxMarginClassifier().fit(X[:, :1], y), X[:, :1], y, ax=left_ax)
plot.boundary(hard_margin, X, y, ax=right_ax, legend=False)
left_ax.set_title("One feature: a threshold")
right_ax.set_title("Two features: a line")
save_figure("maximal-margin")

X_outlier, y_outlier = np.vstack([X, [0.55, -0.1]]), np.append(y, 0)
plot.sweep(SVC(kernel="linear"), X_outlier, y_outlier, C=[1000, 1, 0.03])
save_figure("soft-margin")

plot.lift()
save_figure("lift")

X_moons, y_moons = make_moons(1000, noise=0.3, random_state=0)
plot.tuning(SVCCV().fit(X_moons, y_moons))
save_figure("tuning")

iris = load_iris(as_frame=True)
sepals, species = iris.data.iloc[:, :2], iris.target_names[iris.target]
pipeline = make_pipeline(StandardScaler(), SVC(gamma=0.3))
plot.sweep(pipeline, sepals, species, kernel=["linear", "poly", "rbf", "sigmoid"])
save_figure("iris-kernels")
plot.sweep(SVC(), sepals, species, gamma=[1, 10, 200], C=[5, 500, 5000])
save_figure("iris-gamma-and-C")

penguins = pd.read_csv(Path(__file__).with_name("penguins.csv")).dropna()
bills = penguins[["bill_length_mm", "bill_depth_mm"]]
model = make_pipeline(StandardScaler(), SVC(C=3, gamma=0.3)).fit(bills, penguins.species)
print(widemargin.margins(model, bills, penguins.species))
plot.boundary(model, bills, penguins.species).figure.set_size_inches(7, 4.8)
save_figure("penguins")

measurements = penguins[["bill_length_mm", "bill_depth_mm", "flipper_length_mm"]]
is_adelie = penguins.species.where(penguins.species == "Adelie", "other")
plot.boundary(model.fit(measurements, is_adelie), measurements, is_adelie)
save_figure("surface")

X_sine = np.sort(rng.uniform(-3, 3, (60, 1)), axis=0)
y_sine = np.sin(1.5 * X_sine[:, 0]) + rng.normal(0, 0.2, 60)
plot.tube(SVR(C=3, epsilon=0.25, gamma=0.5).fit(X_sine, y_sine), X_sine, y_sine)
save_figure("tube")

X_clusters = np.vstack([X, X + rng.normal(0, 0.3, X.shape), rng.uniform(-4, 4, (8, 2))])
plot.boundary(OneClassSVM(nu=0.15, gamma=0.2).fit(X_clusters), X_clusters)
save_figure("outliers")
