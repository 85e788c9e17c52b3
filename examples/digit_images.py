"""Handwritten digits: the pixels and training images that explain the lowest-margin predictions.

python examples/digit_images.py [OUTPUT_DIRECTORY]
"""

import matplotlib.pyplot as plt
import numpy as np
from figures import save_figure
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import widemargin

X, y = load_digits(return_X_y=True)
X_train, X_test, y_train, y_test = train_test_split(X, y, random_state=0)
model = widemargin.SVC(C=10).fit(X_train, y_train)
print(f"accuracy {model.score(X_test, y_test):.3f}")

explanation = widemargin.explain(model, X_test, baseline=X_train.mean(axis=0), top=3)
_, axes = plt.subplots(3, 5, figsize=(7.5, 5.2), layout="constrained")
lowest_margin_rows = np.argsort(explanation.scores)[:3]
for row, (image_ax, contribution_ax, *support_axes) in zip(lowest_margin_rows, axes, strict=True):
    image_ax.imshow(X_test[row].reshape(8, 8), cmap="gray_r")
    image_ax.set_title("{}, not {}".format(*explanation.classes[row]))
    contributions = explanation.contributions[row].reshape(8, 8)
    limit = abs(contributions).max()
    contribution_ax.imshow(contributions, cmap="RdBu", vmin=-limit, vmax=limit)
    contribution_ax.set_title("blue is for {}".format(*explanation.classes[row]))
    indices, terms = explanation.support[row], explanation.influences[row]
    for ax, index, term in zip(support_axes, indices, terms, strict=True):
        ax.imshow(X_train[index].reshape(8, 8), cmap="gray_r")
        ax.set_title(f"{y_train[index]}: {term:+.2f}")
plt.setp(axes, xticks=[], yticks=[])
save_figure("digits")
