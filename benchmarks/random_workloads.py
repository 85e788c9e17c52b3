"""Kernel workloads drawn at random, so that the library cannot be tuned to a list of them."""

import numpy as np
from datasets import WORKLOADS

KERNEL_PROBABILITIES = {"rbf": 0.7, "poly": 0.2, "linear": 0.1}
MIN_ROWS, TEST_ROWS = 1000, 3000


def draw_workloads(seed, workload_count=24):
    """Return workloads by name. Every source is used once before any is repeated."""
    generator, sources = np.random.default_rng(seed), WORKLOADS["sources"]
    names = np.resize(generator.permutation(list(sources)), workload_count)
    workloads = [_draw_workload(sources[name], generator) for name in names]
    return {
        f"{index}-{name}-{workload['rows']}-{workload['estimator']}-"
        f"{workload['params']['kernel']}": workload
        for index, (name, workload) in enumerate(zip(names, workloads, strict=True))
    }


def _draw_workload(source, generator):
    def draw_log_uniform(low, high):
        return float(np.exp(generator.uniform(np.log(low), np.log(high))))

    estimator, base_gamma = str(generator.choice(source["estimators"])), source["gamma"]
    kernel = str(
        generator.choice(list(KERNEL_PROBABILITIES), p=list(KERNEL_PROBABILITIES.values()))
    )
    kernel = "rbf" if estimator.startswith("Nu") else kernel  # others may have no margin
    params = {
        "rbf": {
            "gamma": draw_log_uniform(base_gamma / 3, base_gamma * 3),
            "C": draw_log_uniform(0.3, 100),
        },
        "poly": {
            "gamma": draw_log_uniform(base_gamma / 3, base_gamma),
            "C": draw_log_uniform(0.3, 3),
            "degree": int(generator.integers(2, 4)),
            "coef0": 1,
        },
        "linear": {"C": draw_log_uniform(0.3, 3)},
    }[kernel]
    if estimator.startswith("Nu"):
        params["nu"] = draw_log_uniform(0.35, 0.55)
    if estimator == "NuSVC":
        del params["C"]
    if estimator == "SVR":
        params["epsilon"] = draw_log_uniform(0.03, 0.3)
    sizes = {"rows": int(draw_log_uniform(MIN_ROWS, source["rows"])), "test_rows": TEST_ROWS}
    return source | sizes | {"estimator": estimator, "params": params | {"kernel": kernel}}
