import numba
import numpy as np
import pytest

from widemargin.engine.runtime import simd
from widemargin.engine.runtime.arrays import allocate_aligned, make_batches


@numba.njit
def apply_exp2(values):
    for offset in range(0, len(values), simd.count_lanes(values)):
        simd.store(values, offset, simd.exp2(simd.load(values, offset)))


@numba.njit
def reduce_first_vector(values):
    vector = simd.load(values, 0)
    return simd.count_lanes(values), simd.reduce_sum(vector), simd.reduce_max(vector)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_exp2_error_is_below_four_epsilons(dtype):
    values = np.r_[0, np.linspace(-60, 60, 2**16 - 1)].astype(dtype)
    expected = np.exp2(values.astype(float))
    apply_exp2(values)
    assert values[0] == 1
    assert abs(values / expected - 1).max() < 4 * np.finfo(dtype).eps


def test_exp2_clamps_instead_of_underflowing():
    values = np.full(64, -np.inf)
    apply_exp2(values)
    assert (values == 2.0**-511).all()


def test_reductions_match_numpy(rng):
    values = rng.normal(size=64)
    lane_count, total, maximum = reduce_first_vector(values)
    assert total == pytest.approx(values[:lane_count].sum())
    assert maximum == values[:lane_count].max()


def test_aligned_buffers_start_on_cache_line():
    assert all(allocate_aligned((n, 3), np.float32).ctypes.data % 64 == 0 for n in range(1, 9))


def test_batches_cover_each_index_once():
    assert make_batches(5, 2.9) == [slice(0, 2), slice(2, 4), slice(4, 5)]
    assert len(make_batches(3, 0.1)) == 3
