import numpy as np
import pytest
from reference import compute_kernel_matrix, make_blobs, make_documents
from sklearn.preprocessing import scale

from widemargin.engine.kernels import evaluator
from widemargin.engine.kernels.cache import CachedProduct, RowCache
from widemargin.engine.kernels.compression import compress
from widemargin.engine.kernels.definitions import BUILTIN_KERNEL_NAMES, Kernel
from widemargin.engine.kernels.tile import add_tile_product
from widemargin.engine.runtime.threads import Executor
from widemargin.engine.training.gram_construction import build_builtin_gram

DATA = {
    "narrow": make_blobs(150, 5)[0],
    "wide": make_blobs(150, 701)[0] / 20,
    "wide with an offset": make_blobs(150, 300)[0] / 50 + 0.1,
    "several chunks": np.maximum(make_blobs(150, 300)[0] - 0.8, 0) / 5,
    "standardised one-hot": scale(np.eye(12)[np.arange(150) % 12]) / 3,
    "duplicates": make_blobs(50, 3)[0].repeat(3, axis=0),
    "rare columns": make_documents(150)[0],
    "dense text": make_documents(150)[0].toarray(),
}


def build_gram(X, name, gamma=0.3):
    return build_builtin_gram(X, Kernel.from_name(name, gamma, 0.5), sums_to_zero=False)[0]


@pytest.mark.parametrize("name", BUILTIN_KERNEL_NAMES)
@pytest.mark.parametrize("data", DATA)
def test_values_match_numpy_and_errors_are_bounded(data, name, rng):
    X = abs(DATA[data]) if name == "chi2" else DATA[data]
    expected, all_indices = compute_kernel_matrix(X, X, name, 0.3, 0.5), np.arange(150)
    sources, weights = rng.permutation(150)[:70], rng.normal(size=70)
    for gram in (float64_gram := build_gram(X, name)), float64_gram.float32_gram:
        tolerance = 200 * np.finfo(gram.dtype).eps * abs(expected).max()
        block = gram.compute_block(all_indices, all_indices, Executor(2))[:, :150]
        np.testing.assert_allclose(block, expected, atol=tolerance)
        assert (
            block == gram.compute_block(all_indices, all_indices.copy(), Executor())[:, :150].T
        ).all()

        values, error = gram.compute_product(sources, weights, all_indices, Executor(2))
        assert (abs(values - weights @ expected[sources]) <= error + 1e-13).all()
        assert error.max() < 1e4 * tolerance

        sums = np.zeros(70)
        add_tile_product(gram.build_tile(sources, Executor()), weights, sums)
        np.testing.assert_allclose(sums, block[np.ix_(sources, sources)] @ weights, atol=1e-9)


@pytest.mark.parametrize("name", ["rbf", "laplacian", "exponential"])
def test_error_bound_holds_for_widely_varying_norms(name, rng):
    X = rng.normal(size=(400, 6)) + rng.choice([0, 0, 0, 3, 10, 20], (400, 1))
    all_indices, expected = np.arange(400), compute_kernel_matrix(X, X, name, 0.3)
    gram = build_gram(X, name).float32_gram
    assert gram.dtype == np.float32
    for source in range(0, 400, 7):
        values, error = gram.compute_product(
            all_indices[[source]], np.ones(1), all_indices, Executor()
        )
        assert (abs(values - expected[source]) <= error + 1e-13).all()


def test_streamed_blocks_equal_unstreamed_blocks(rng, monkeypatch):
    gram, rows = build_gram(rng.normal(size=(300, 9)), "rbf"), np.arange(300)

    def compute_blocks(variant):
        across, transposed = variant.compute_block_and_transpose(rows[:70], rows[70:], Executor(2))
        return (
            variant.compute_block(rows, rows, Executor(2))[:, :300],
            across[:, :230],
            transposed[:230, :70],
        )

    expected = [compute_blocks(variant) for variant in (gram, gram.float32_gram)]
    evaluate_panels, streamed_flags = evaluator.evaluate_panels, set()

    def record_streaming(arguments, *args):
        streamed_flags.add(arguments.block_outputs.is_streamed)
        evaluate_panels(arguments, *args)

    monkeypatch.setattr(evaluator, "evaluate_panels", record_streaming)
    monkeypatch.setattr(evaluator, "STREAMED_BYTES", 0)
    # Streaming pays only where a register is a cache line, but is valid for any register size.
    monkeypatch.setattr(evaluator, "CACHE_LINE_BYTES", evaluator.REGISTER_BYTES)
    np.testing.assert_equal(
        [compute_blocks(variant) for variant in (gram, gram.float32_gram)], expected
    )
    assert streamed_flags == {True}


@pytest.mark.parametrize("name", ["rbf", "laplacian", "chi2", "exponential"])
def test_kernel_is_accurate_for_close_rows_with_large_norms(name, rng):
    X = np.c_[1e9 * rng.integers(0, 5, 100), rng.random((100, 2))]
    block = build_gram(X, name).compute_block(np.arange(100), np.arange(100), Executor())
    np.testing.assert_allclose(block[:, :100], compute_kernel_matrix(X, X, name, 0.3), atol=1e-14)


@pytest.mark.parametrize("shared", [0, 40, 700])
def test_symmetric_product_matches_general_product(shared, rng, monkeypatch):
    monkeypatch.setattr("widemargin.engine.kernels.evaluator.MAX_REVERSE_ELEMENTS", 3000)
    gram, rows = build_gram(make_blobs(900, 200)[0] / 10, "rbf"), rng.permutation(900)
    sources, targets = rows[: 100 + shared], rng.permutation(rows[100:])
    arguments = sources, rng.normal(size=len(sources)), targets
    values = gram.compute_exact_product(*arguments, Executor(2))
    np.testing.assert_allclose(values, gram.compute_product(*arguments, Executor())[0], atol=1e-12)
    np.testing.assert_array_equal(values, gram.compute_exact_product(*arguments, Executor()))


@pytest.mark.parametrize("source_count", [0, 1, 5, 70])
@pytest.mark.parametrize("target_count", [0, 1, 5, 70])
def test_symmetric_product_supports_few_or_no_rows(source_count, target_count, rng):
    X, weights = DATA["narrow"], rng.normal(size=source_count)
    sources, targets = np.arange(source_count), np.arange(target_count)
    values = build_gram(X, "rbf").compute_exact_product(sources, weights, targets, Executor())
    expected = weights @ compute_kernel_matrix(X, X, "rbf", 0.3)[np.ix_(sources, targets)]
    np.testing.assert_allclose(values, expected, atol=1e-12)


def test_standardised_one_hot_columns_become_sparse_again(rng):
    X = np.eye(30)[rng.integers(0, 30, 500)]
    assert len(build_gram((X - X.mean(0)) / X.std(0), "rbf").rows.values) == 500


def test_compress_grows_buffers_when_density_is_underestimated(rng):
    X = rng.normal(size=(64 * 100, 100))
    X[::100] = 0
    np.testing.assert_array_equal(compress(X, None)[2], X[X != 0])


@pytest.mark.parametrize("with_shared", [False, True])
def test_cached_product_is_bitwise_independent_of_cache_size(with_shared, rng):
    gram, rows = build_gram(DATA["wide"], "rbf").float32_gram, np.arange(150)
    working_sets = [np.sort(rng.permutation(150)[:size]) for size in (60, 90, 60, 150)]
    results = []
    for n_bytes in 1, 1e9:
        halves = rows[:70], rows[70:]
        shared = tuple(RowCache(gram, half, half, n_bytes) for half in halves if with_shared)
        cache = CachedProduct(gram, rows, n_bytes, shared)
        for indices in working_sets:
            tile = cache.build_tile(indices, Executor()).values[:, : len(indices)]
            assert (
                tile == gram.compute_block(indices, indices, Executor())[:, : len(indices)]
            ).all()
            results.append(cache.compute_product(indices, np.cos(indices), Executor(2))[0])
        assert cache.overflowed == (n_bytes == 1)
    np.testing.assert_array_equal(results[:4], results[4:])
    expected = gram.compute_product(rows, np.cos(rows), rows, Executor())[0]
    np.testing.assert_allclose(results[-1], expected, atol=1e-5)
