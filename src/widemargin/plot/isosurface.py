"""The zero isosurface of a function of three variables, as a quadrilateral mesh (surface nets)."""

from collections.abc import Sequence

import numpy as np

from widemargin.engine.runtime.arrays import Array


def compute_zero_isosurface(values: Array, grid_axes: Sequence[Array]) -> Array:
    """Return the vertices, of shape (faces, 4, 3), from `values` on an evenly spaced grid.

    A voxel's vertex is the mean of the zero crossings on its edges. Each edge with a crossing
    gives a face through the four voxels that share that edge.
    """
    sums = np.zeros((*np.add(values.shape, 1), 3))
    counts = np.zeros(np.add(values.shape, 1))
    faces = []
    for axis, step in enumerate(np.eye(3, dtype=int)):
        starts = np.argwhere(np.diff(values > 0, axis=axis))
        start_values, end_values = values[tuple(starts.T)], values[tuple((starts + step).T)]
        crossings = starts + (start_values / (start_values - end_values))[:, None] * step
        offsets = [np.insert(offset, axis, 1) for offset in ((0, 0), (0, 1), (1, 1), (1, 0))]
        voxels = starts[:, None] + offsets  # indices in a grid padded by one voxel on every side
        for corner in range(4):
            np.add.at(sums, tuple(voxels[:, corner].T), crossings)
            np.add.at(counts, tuple(voxels[:, corner].T), 1)
        faces.append(voxels)
    indices = tuple(np.moveaxis(np.concatenate(faces), -1, 0))
    origin, next_point = np.array([coordinates[:2] for coordinates in grid_axes]).T
    return origin + (next_point - origin) * sums[indices] / counts[indices][..., None]
