"""A linear projection under which the norm of a row measures how anomalous the row is.

Numeric features are regressed on the categorical and date features, and the residuals are whitened
by the covariance of the central rows. So a row also has a large norm if its values are typical
individually but not jointly. An indicator that is set in a fraction p of the rows adds -2 log p to
the squared norm, as much as an equally improbable normal deviate does.
"""

import numpy as np
from scipy import sparse

from widemargin.engine.runtime.arrays import Array, Matrix, to_dense
from widemargin.tables.column_types import CategoryColumn, CodeColumn, DateColumn
from widemargin.tables.numeric_encoder import NumericEncoder
from widemargin.tables.preprocessor import Preprocessor

# Up to 15% of the rows may be anomalies. The ridge keeps collinear columns from amplifying noise.
CENTRAL_FRACTION, RIDGE, TRIMMING_ROUNDS = 0.85, 0.02, 3
# A feature that equals its median in over this fraction of the rows gets a ridge of 1 more.
MAX_CONSTANT_FRACTION = 0.5
# These limits bound the cost of the regression and of the eigendecomposition.
MAX_WHITENED_FEATURES, MAX_COVARIATES, SAMPLE_ROWS = 500, 200, 20_000
# An indicator that is never set in training adds this multiple of the boundary's squared norm.
NOVELTY_FACTOR = 3.0


def fit_outlier_projection(
    preprocessor: Preprocessor, encoded: Matrix, outlier_fraction: float
) -> Matrix:
    """Return the projection, or None if no feature needs one or too many are numeric."""
    is_numeric, is_indicator, is_date = _classify_features(preprocessor, encoded.shape[1])
    if not (is_numeric | is_indicator).any() or is_numeric.sum() > MAX_WHITENED_FEATURES:
        return None
    means = np.asarray(encoded.mean(axis=0)).ravel()
    is_novel = is_indicator & (means == 0)
    weights = np.ones(len(means))
    is_seen = is_indicator & ~is_novel
    weights[is_seen] = np.sqrt(-2 * np.log(means[is_seen].clip(max=1)))
    sample, numeric_indices = encoded[:SAMPLE_ROWS], is_numeric.nonzero()[0]
    projection = sparse.diags_array(weights * ~is_numeric).tolil()
    if len(numeric_indices):
        is_covariate = is_date | (is_seen & (means > 0.01))
        indices = np.r_[numeric_indices, is_covariate.nonzero()[0][:MAX_COVARIATES]]
        whitening = _fit_whitening(to_dense(sample[:, indices]), len(numeric_indices))
        projection[np.ix_(indices, numeric_indices)] = whitening
    squared_norms = compute_centered_squared_norms(sample @ projection.tocsr())
    boundary_squared_norm = max(4.0, np.quantile(squared_norms, 1 - outlier_fraction))
    novel_indices = is_novel.nonzero()[0]
    projection[novel_indices, novel_indices] = np.sqrt(NOVELTY_FACTOR * boundary_squared_norm)
    return sparse.csr_array(projection)


def compute_centered_squared_norms(features: Matrix) -> Array:
    """Return each row's squared distance from the median row, or from the mean row if sparse."""
    if isinstance(features, np.ndarray):
        return ((features - np.median(features, axis=0)) ** 2).sum(axis=1)
    center = np.asarray(features.mean(axis=0)).ravel()
    return features.multiply(features).sum(axis=1) - 2 * (features @ center) + center @ center


def _classify_features(preprocessor: Preprocessor, n_features: int) -> Array:
    """Return masks of the numeric, indicator and date features, in shape (3, n_features)."""
    masks, start = np.zeros((3, n_features), bool), 0
    if isinstance(encoder := preprocessor.numeric_encoder, NumericEncoder):
        start = len(encoder.source_columns)
        if len(encoder.asinh_indices):  # not pixel-like data
            masks[0, : len(encoder.columns)] = masks[1, len(encoder.columns) : start] = True
    for entry in preprocessor.encoded_types:
        entry_masks = masks[:, start : (start := start + entry.feature_count)]
        entry_masks[1] = isinstance(entry, CategoryColumn | CodeColumn)
        entry_masks[2] = isinstance(entry, DateColumn)
    return masks


def _fit_whitening(block: Array, n_numeric: int) -> Array:
    """Return the map from `block` to the whitened residuals of its first `n_numeric` columns."""
    squared_norms = (block[:, :n_numeric] ** 2).sum(axis=1)
    # Small samples underestimate the least eigenvalues, and mostly constant columns the variance.
    is_mostly_constant = np.mean(block[:, :n_numeric] == 0, axis=0) > MAX_CONSTANT_FRACTION
    ridge = np.diag(RIDGE + block.shape[1] / len(block) + is_mostly_constant)
    for _ in range(TRIMMING_ROUNDS):
        central_rows = block[squared_norms <= np.quantile(squared_norms, CENTRAL_FRACTION)]
        center = central_rows.mean(axis=0)
        numeric, covariates = np.hsplit(central_rows - center, [n_numeric])
        gram = covariates.T @ covariates + np.eye(covariates.shape[1])
        coefficients = np.linalg.solve(gram, covariates.T @ numeric)
        residuals = numeric - covariates @ coefficients
        covariance = residuals.T @ residuals / len(central_rows) + ridge
        eigenvalues, eigenvectors = np.linalg.eigh(covariance)
        whitening = eigenvectors / np.sqrt(eigenvalues) @ eigenvectors.T
        matrix = np.vstack([whitening, -coefficients @ whitening])
        squared_norms = (((block - center) @ matrix) ** 2).sum(axis=1)
    return matrix
