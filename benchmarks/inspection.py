"""Time `explain` against shap's KernelExplainer, and measure the explorer's latency in a browser.

python benchmarks/inspection.py
"""

import itertools
import shutil
import subprocess
import sys
import tempfile
import timeit
from pathlib import Path

import numpy as np
import pandas as pd
import shap
from playwright.sync_api import sync_playwright
from sklearn import svm
from sklearn.datasets import make_classification, make_moons

import widemargin

# Measures the time from a point's move to the first frame after the response is rendered.
LATENCY_SCRIPT = """async () => {
  const plot = document.getElementById("plot"), box = plot.getBoundingClientRect(), latencies = [];
  for (let step = 0; step < 20; step++) {
    const rendered = new Promise((resolve) => new MutationObserver(() => {
      if (plot.getAttribute("aria-busy") === "false") requestAnimationFrame(resolve);
    }).observe(plot, { attributes: true }));
    const startTime = performance.now(), position = { clientY: box.top + box.height / 2 };
    plot.onpointermove({ ...position, clientX: box.left + box.width / 2 + 3 * step });
    await rendered;
    latencies.push(performance.now() - startTime);
    await new Promise((resolve) => setTimeout(resolve, 30));
  }
  return latencies;
}"""


def benchmark_explanations():
    X, y = make_classification(2000, 15, n_informative=8, random_state=0)
    model, sklearn_model = widemargin.SVC().fit(X, y), svm.SVC().fit(X, y)
    for baseline in X.mean(axis=0, keepdims=True), X[-10:]:
        explainer = shap.KernelExplainer(sklearn_model.decision_function, baseline)
        runs = {
            5: lambda e=explainer: e.shap_values(X[:5], silent=True),
            1: lambda b=baseline: widemargin.explain(model, X[:1], baseline=b).contributions,
            200: lambda b=baseline: widemargin.explain(model, X[:200], baseline=b).contributions,
        }
        shap_seconds, single_seconds, batch_seconds = (
            min(timeit.repeat(run, number=1, repeat=3)) / n_rows for n_rows, run in runs.items()
        )
        shap_error = abs(runs[5]() - runs[200]()[:5]).max()
        print(
            f"{len(baseline)} baseline rows, {len(model.support_)} support vectors, ms per row: "
            f"shap {1e3 * shap_seconds:.0f}, widemargin {1e3 * single_seconds:.2f} alone and "
            f"{1e3 * batch_seconds:.2f} in a batch of 200; shap's maximum error {shap_error:.1g}"
        )


def measure_drag_latency(page):
    page.wait_for_selector("#plot[aria-busy=false]")
    formulations = [
        ("classification", formulation) for formulation in ("hard", "budget", "C", "nu")
    ]
    formulations += [("regression", "C"), ("regression", "nu"), ("outliers", "nu")]
    for (task, formulation), kernel in itertools.product(
        formulations, ["linear", "poly", "rbf", "sigmoid"]
    ):
        for name, value in ("task", task), ("formulation", formulation), ("kernel", kernel):
            page.check(f"[name={name}][value={value}]")
        if formulation == "budget":
            page.fill("#budget", "2.3")
        page.locator("#points path").last.hover(force=True)
        page.mouse.down()
        page.wait_for_selector("#plot[aria-busy=false]")
        latencies = page.evaluate(LATENCY_SCRIPT)
        page.mouse.up()
        message = page.inner_text("#message")[:40] * page.is_visible("#message")
        summary = f"median {np.median(latencies):4.0f} ms, worst {max(latencies):4.0f}"
        print(f"{task:<15}{formulation:<7}{kernel:<8}{summary}  {message}")


def benchmark_explorer():
    X, y = make_moons(500, noise=0.25, random_state=0)
    with tempfile.TemporaryDirectory() as directory, sync_playwright() as playwright:
        pd.DataFrame(X).assign(side=y).add_prefix("c").to_csv(
            path := Path(directory, "m.csv"), index=False
        )
        command = [sys.executable, "-m", "widemargin", "explore", path, "--no-browser"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
            try:
                browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
                page = browser.new_page()
                page.goto(next(word for word in server.stdout.readline().split() if "://" in word))
                measure_drag_latency(page)
            finally:
                server.terminate()


if __name__ == "__main__":
    benchmark_explanations()
    benchmark_explorer()
