"""The base class of the searches: splits, candidate evaluation, `cv_results_` and the refit."""

import abc
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import numpy as np
import sklearn
from sklearn.base import is_classifier
from sklearn.utils.metadata_routing import MetadataRouter, MethodMapping, process_routing

from widemargin.engine.backends.dask_rows import compute_inputs
from widemargin.engine.backends.datasets import select_dataset
from widemargin.engine.kernels.definitions import BUILTIN_KERNEL_NAMES, Kernel
from widemargin.engine.runtime.arrays import Array, Matrix, make_batches
from widemargin.engine.runtime.fit_monitor import FitMonitor
from widemargin.engine.runtime.solver_status import SolverStatus
from widemargin.engine.training.cross_validation import WeightedSplit
from widemargin.engine.training.gamma_heuristics import compute_central_gamma, resolve_gamma
from widemargin.estimators import parameters, validation
from widemargin.estimators.base import Estimator
from widemargin.estimators.dispatch import get_device, prepare_training_features
from widemargin.estimators.kernel_base import KernelEstimator
from widemargin.estimators.parameters import NONE, ParameterRule, make_choice_rule, make_list_rule
from widemargin.tuning import adaptive_grid
from widemargin.tuning.evaluators import ClusterEvaluator, LocalEvaluator, ValidationPlan
from widemargin.tuning.results import SplitResults, build_cv_results, group_by_candidate
from widemargin.tuning.scoring import DecisionValueScorer, Scorer, call_scorer, get_named_scorer

# The fraction of `max_time` reserved for the refit, which costs far less than all the folds.
REFIT_TIME_FRACTION = 0.2


class NoScoreError(ValueError):
    """No setting could be scored on every split."""


class BaseSearch(Estimator):
    _fitted_attribute = "best_params_"
    _parameter_rules = parameters.RULES | {
        "Cs": NONE | make_list_rule(parameters.POSITIVE),
        "gammas": NONE | make_list_rule(parameters.RULES["gamma"]),
        "epsilons": NONE | make_list_rule(parameters.NON_NEGATIVE),
        "kernels": make_list_rule(make_choice_rule(*BUILTIN_KERNEL_NAMES)),
        "refit": parameters.BOOLEAN,
        "scoring": NONE
        | ParameterRule(
            "a name or a callable",
            lambda value: isinstance(value, str | DecisionValueScorer) or callable(value),
        ),
    }

    # With metadata routing, the splitter requests `groups`, and this estimator does not.
    __metadata_request__fit: ClassVar[dict[str, bool]] = {"groups": False}

    Cs: Any
    gammas: Any
    kernels: Any
    cv: Any
    scoring: str | Scorer | DecisionValueScorer | None
    refit: bool
    degree: int
    coef0: float
    cache_size: float

    def fit(
        self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None, **params: Any
    ) -> Self:
        """Search, then refit the best setting on all rows.

        `sample_weight` applies to both training and scoring. `groups` goes to the splitter. With
        metadata routing, the splitter and a scorer object get what they request.
        """
        return self._fit_with_rollback(X, y, sample_weight, groups=groups, **params)

    @abc.abstractmethod
    def _make_estimator(self, **params: Any) -> KernelEstimator:
        """Return the estimator to tune, with `params` set."""

    def _make_fold_estimator(self) -> KernelEstimator:
        """Return the estimator to fit on the folds."""
        return self._make_estimator()

    @abc.abstractmethod
    def _encode_targets(self, y: Any, n_rows: int) -> tuple[Array, Array]:
        """Return y in two encodings: for the scorer, and for the solver."""

    @abc.abstractmethod
    def _compute_training_weights(self, targets: Array, weights: Array) -> Array: ...

    @abc.abstractmethod
    def _compute_scale_and_epsilons(
        self, y: Array, weights: Array
    ) -> tuple[float, Sequence[float | None]]:
        """Return the scale of y, to which the initial C is proportional, and the epsilon values."""

    def _fit(
        self, X: Any, y: Any, sample_weight: Any, monitor: FitMonitor, **params: Any
    ) -> tuple[SolverStatus, float]:
        device, original_X, X = get_device(self), X, prepare_training_features(self, X)
        labels, targets = self._encode_targets(y, X.shape[0])
        weights = validation.check_weights(sample_weight, X.shape[0])
        scorer_weights = None if sample_weight is None else weights
        splitter_metadata, scorer_metadata = self._route_metadata(
            "fit", sample_weight=scorer_weights, **params
        )
        splits = self._make_splits(X, labels, targets, weights, splitter_metadata)
        plan = self._make_plan(labels, targets, splits, scorer_metadata)
        overall_monitor = monitor
        if self.refit and self.max_time is not None:
            monitor = overall_monitor.with_timeout(
                (1 - REFIT_TIME_FRACTION) * overall_monitor.get_remaining_seconds()
            )
        if cluster := select_dataset(X).cluster:
            evaluator: LocalEvaluator | ClusterEvaluator = ClusterEvaluator(plan, cluster, monitor)
        else:
            evaluator = LocalEvaluator(plan, X, original_X, monitor, device)
        results = self._run_search(
            evaluator, self._make_grid_axes(X, targets, weights), len(splits), monitor
        )
        status = max(status for _, status in results.values())
        status = max(status, SolverStatus.MAX_TIME) if monitor.is_expired() else status
        self._store_best_result(build_cv_results(results, len(splits)))
        self.n_splits_ = len(splits)
        self.__dict__.pop("best_estimator_", None)
        if self.refit:
            best_estimator = self._make_estimator(**self.best_params_)
            if self.max_time is not None:
                best_estimator.max_time = max(
                    overall_monitor.get_remaining_seconds(), REFIT_TIME_FRACTION * self.max_time
                )
            self.best_estimator_ = best_estimator.fit(original_X, labels, sample_weight)
        return status, np.nan

    def _make_splits(
        self, X: Matrix, labels: Array, targets: Array, weights: Array, metadata: dict[str, Any]
    ) -> list[WeightedSplit]:
        all_indices, splits = np.arange(len(weights)), []
        from sklearn.model_selection import check_cv  # slow to import, and no prediction needs it

        splitter = check_cv(self.cv, labels, classifier=is_classifier(self))
        rows = all_indices if select_dataset(X).cluster else X
        for train, test in splitter.split(rows, labels, **metadata):
            row_counts = np.bincount(all_indices[train], minlength=len(weights))
            splits.append(
                WeightedSplit(
                    self._compute_training_weights(targets, row_counts * weights), all_indices[test]
                )
            )
        if not splits:
            raise ValueError("cv gave no splits. An iterator can be used only once.")
        return splits

    def _make_plan(
        self, labels: Array, targets: Array, splits: list[WeightedSplit], metadata: dict[str, Any]
    ) -> ValidationPlan:
        template = self._make_fold_estimator()
        shared_names = ("n_features_in_", "feature_names_in_", "classes_")
        template.__dict__.update(
            {name: vars(self)[name] for name in shared_names if name in vars(self)}
        )
        scorer = self.scoring
        if scorer is None or isinstance(scorer, str):
            scorer = get_named_scorer(scorer, is_classifier(self))
        classes, needs_model = vars(self).get("classes_"), callable(self.scoring)
        return ValidationPlan(
            template, classes, labels, targets, splits, scorer, needs_model, metadata
        )

    def get_metadata_routing(self) -> Any:
        """The metadata requests of this estimator, the splitter and a scorer object."""
        router = MetadataRouter(owner=type(self).__name__).add_self_request(self)
        router.add(
            splitter=self.cv, method_mapping=MethodMapping().add(caller="fit", callee="split")
        )
        if hasattr(self.scoring, "get_metadata_routing"):
            mapping = MethodMapping().add(caller="fit", callee="score")
            router.add(
                scorer=self.scoring, method_mapping=mapping.add(caller="score", callee="score")
            )
        return router

    def _route_metadata(self, method: str, **params: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        """Return the metadata for the splitter, and the metadata for the scorer."""
        params = {name: value for name, value in params.items() if value is not None}
        weight_metadata = {name: value for name, value in params.items() if name == "sample_weight"}
        if params and sklearn.get_config()["enable_metadata_routing"]:
            routed = process_routing(self, method, **params)
            scorer_metadata = routed.scorer.score if "scorer" in routed else weight_metadata
            return routed.splitter.get("split", {}), scorer_metadata
        if unexpected_names := sorted(params.keys() - {"sample_weight", "groups"}):
            raise TypeError(
                f"{type(self).__name__}.{method} got the unexpected arguments {unexpected_names}. "
                "Routing them requires sklearn.set_config(enable_metadata_routing=True)."
            )
        return {name: value for name, value in params.items() if name == "groups"}, weight_metadata

    def _run_search(
        self,
        evaluator: LocalEvaluator | ClusterEvaluator,
        axes: adaptive_grid.GridAxes,
        n_splits: int,
        monitor: FitMonitor,
    ) -> SplitResults:
        results: SplitResults = {}
        requests = adaptive_grid.make_initial_requests(axes)
        while requests:
            # With `max_time`, evaluate in batches, so that some candidates finish every split.
            for batch in make_batches(
                len(requests), len(requests) if self.max_time is None else evaluator.parallelism
            ):
                if not (results and monitor.is_expired()):
                    results |= evaluator.evaluate(requests[batch])
            means = {
                key: float(np.mean(split_scores))
                for key, split_scores in group_by_candidate(results, n_splits).items()
            }
            requests = [] if monitor.is_expired() else adaptive_grid.make_next_requests(axes, means)
        return results

    def _make_grid_axes(self, X: Matrix, targets: Array, weights: Array) -> adaptive_grid.GridAxes:
        scale, epsilons = self._compute_scale_and_epsilons(targets, weights)
        kernels, central_Cs = [], {}
        for name in dict.fromkeys(parameters.to_list(self.kernels)):
            gamma = compute_central_gamma(Kernel.from_name(name), X, weights)
            kernels.append(kernel := Kernel.from_name(name, gamma, self.coef0, self.degree))
            # A linear kernel scales with the variance. Rounding to a grid step lets kernels share C
            # values.
            is_linear = kernel.definition.is_linear
            central_Cs[kernel] = scale * (adaptive_grid.round_to_step(gamma) if is_linear else 1)
        Cs = None if self.Cs is None else [float(C) for C in parameters.to_list(self.Cs)]
        gammas = None
        if self.gammas is not None:
            gamma_values = parameters.to_list(self.gammas)
            gammas = {
                kernel: [resolve_gamma(gamma, kernel, X, weights) for gamma in gamma_values]
                for kernel in kernels
            }
        return adaptive_grid.GridAxes(kernels, Cs, gammas, epsilons, central_Cs)

    def _store_best_result(self, table: dict[str, Any]) -> None:
        if np.isnan(table["mean_test_score"]).all():
            raise NoScoreError(
                "No setting has a score: either max_time expired first, or the scorer returned NaN "
                "(the test folds may be too small)."
            )
        self.cv_results_, self.best_index_ = table, int(table["rank_test_score"].argmin())
        self.best_params_ = table["params"][self.best_index_]
        self.best_score_ = float(table["mean_test_score"][self.best_index_])

    def _format_convergence_warning(self, status: SolverStatus, gap: float) -> str:
        if status == SolverStatus.MAX_TIME:
            return (
                f"The search ended early (max_time={self.max_time}); settings that it did not "
                "finish are absent or score NaN."
            )
        return "Some settings are too ill-conditioned for float64 to reach tol. Scale the data."

    def _get_best_estimator(self) -> Any:
        self._require_fitted()
        if "best_estimator_" not in vars(self):
            raise AttributeError("With refit=False there is no model; see best_params_.")
        return self.best_estimator_

    def predict(self, X: Any) -> Array:
        """The predictions of ``best_estimator_``."""
        return self._get_best_estimator().predict(X)

    def score(self, X: Any, y: Any, sample_weight: Any = None, **params: Any) -> float:
        """The score of ``best_estimator_``, by `scoring`."""
        _, metadata = self._route_metadata("score", sample_weight=sample_weight, **params)
        if self.scoring is None or isinstance(self.scoring, DecisionValueScorer):
            return self._get_best_estimator().score(X, y, sample_weight)
        X, y, *values = compute_inputs(X, y, *metadata.values())
        scorer = self.scoring if callable(self.scoring) else get_named_scorer(self.scoring, False)
        return call_scorer(
            scorer, self._get_best_estimator(), X, y, dict(zip(metadata, values, strict=True))
        )

    def _get_shared_params(self, *names: str) -> dict[str, Any]:
        names += "degree", "coef0", "tol", "cache_size", "device", "n_jobs"
        return {name: getattr(self, name) for name in names}

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags
