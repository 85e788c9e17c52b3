"""Programs that use sklearn.svm through other libraries: python programs.py OUTPUT.npz"""

import sys

import eli5
import grakel
import nibabel
import numpy as np
from imblearn.over_sampling import SVMSMOTE
from nilearn.decoding import Decoder
from pyod.models.ocsvm import OCSVM
from sklearn import svm
from sklearn.datasets import make_classification
from tslearn.svm import TimeSeriesSVC

X, y = make_classification(120, 8, weights=[0.7], random_state=0)
detector = OCSVM(tol=1e-6).fit(X)
series = TimeSeriesSVC(kernel="gak", gamma=20.0, tol=1e-6).fit(X[:50, :, None], y[:50])
sampler = SVMSMOTE(random_state=0)

rng, graphs = np.random.default_rng(0), []
for label in y[:40]:
    edges = np.triu(rng.random((8, 8)) < 0.3 + 0.3 * label, 1) | np.eye(8, k=1, dtype=bool)
    graphs.append(grakel.Graph((edges | edges.T) * 1.0, dict.fromkeys(range(8), "node")))
gram = grakel.WeisfeilerLehman(n_iter=1, normalize=True).fit_transform(graphs)

images = nibabel.Nifti1Image(X.T.reshape(2, 2, 2, -1), np.eye(4))
mask = nibabel.Nifti1Image(np.ones((2, 2, 2), np.uint8), np.eye(4))
decoder = Decoder("svc", mask=mask, cv=3, screening_percentile=100, n_jobs=2).fit(images, y)

linear = svm.SVC(kernel="linear", tol=1e-6).fit(X, y)
weights = eli5.explain_weights(linear).targets[0].feature_weights
explanation = eli5.explain_prediction(svm.LinearSVC(intercept_scaling=1, tol=1e-8).fit(X, y), X[0])

results = {
    "pyod": detector.decision_scores_,
    "tslearn": series.decision_function(X[50:70, :, None]),
    "imblearn": sampler.fit_resample(X, y)[0],
    "grakel": grakel.cross_validate_Kfold_SVM([gram], y[:40], 1, 3, [1.0, 10.0], random_state=0),
    "grakel_theta": grakel.SvmTheta(random_state=0).fit_transform(graphs[:8]),
    "nilearn": decoder.score(images, y),
    "nilearn_grid": [len(params["C"]) for params in decoder.cv_params_.values()],
    "eli5": [feature.row_norm for feature in weights.pos + weights.neg],
    "eli5_prediction": explanation.targets[0].score,
}
estimators = detector.detector_, series.svm_estimator_, sampler.svm_estimator_, decoder.estimator_
packages = [type(estimator).__module__.partition(".")[0] for estimator in estimators]
np.savez(sys.argv[1], packages=packages, **results)
