"""Fit several models with cross-model restarts, so that none ends below a point transferred from another."""

from collections.abc import Hashable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from itertools import permutations
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxmle.backends import Backend, SelectedBackend
from jaxmle.comparison.observations import require_same_observations
from jaxmle.comparison.parameter_mapping import MAX_COMBINATIONS, get_parameter_names, map_points
from jaxmle.comparison.refits import nest_checkpoint, reject_shared_option
from jaxmle.compiler.tracing.settings import use_standard_settings
from jaxmle.data.groups import KeyNames
from jaxmle.errors import DataError, ModelError, require_seed
from jaxmle.estimation.candidates import LOGLIK_TOLERANCE, Candidates
from jaxmle.estimation.evidence import compute_log_evidence
from jaxmle.estimation.fit import run_estimation
from jaxmle.estimation.refinement import Estimates, Refiner
from jaxmle.estimation.report import EstimationResult, build_fit
from jaxmle.estimation.roundoff import estimate_penalty
from jaxmle.estimation.settings import SearchSettings
from jaxmle.estimation.start_spec import StartSpec
from jaxmle.problem import Problem, make_problem
from jaxmle.problem.binding import require_model
from jaxmle.problem.prior import trace_prior
from jaxmle.results import Fit
from jaxmle.results.fit_arrays import is_below_singularity
from jaxmle.runtime import Engine, make_batches
from jaxmle.specification import Model
from jaxmle.status import Status

#: Local maxima per group that are mapped to another model, where a secondary one may lead to the best maximum.
TRANSFERRED_OPTIMUM_COUNT = 3
#: Runs per group and source model. They start from the best mapped points, as a run costs far more than an evaluation.
CROSS_MODEL_RESTART_COUNT = 2
#: Rounds of restarts over all pairs of models. An improvement to one model can improve the others in the next round.
MAX_RESTART_ROUNDS = 5
#: In log-likelihood units. A restart that improves by less is discarded, so that the rounds end.
MIN_RESTART_IMPROVEMENT = 1e-7
#: In log-likelihood units. A mapped point that is better than the estimate by less differs only by rounding error.
MIN_ADOPTION_IMPROVEMENT = 1e-11
#: Relative and absolute tolerance on coordinates. An estimate that moves by less keeps its standard errors.
SAME_POINT_RTOL, SAME_POINT_ATOL = 1e-4, 1e-6


def fit_jointly(
    models: Mapping[str, Model],
    data: Any,
    by: KeyNames,
    starts: Any = "auto",
    weights: Hashable | None = None,
    seed: int = 0,
    backend: Backend = "auto",
    optimizer: Any = None,
    max_steps: int | None = None,
    min_change: float | None = None,
    **fit_options: Any,
) -> dict[str, Fit]:
    """Fit each of `models`, and restart it from the others' maxima. The other arguments are those of `fit`."""
    reject_shared_option(fit_options)
    problems = _make_problems(models, data, by, weights, seed, backend)
    require_same_observations(problems)
    # One model's count may include its masked terms.
    observation_counts = np.min([problem.n_obs for problem in problems.values()], axis=0)
    parameter_names = get_parameter_names(*(problem.model for problem in problems.values()))

    candidates: dict[str, CandidateFit] = {}
    with ExitStack() as stack:
        # In order of free parameter count, so that each search includes starts from the smaller models.
        for name in sorted(problems, key=lambda name: (problems[name].lower < problems[name].upper).sum()):
            problem = replace(problems[name], n_obs=observation_counts)
            foreign_names = parameter_names - get_parameter_names(problem.model)
            start_spec = StartSpec.parse(_drop_parameter_starts(starts, foreign_names), problem.model)
            engine = Engine(
                make_batches(problem, np.arange(len(problem.groups))), start_spec.compute_first_round_size(problem)
            )
            settings = SearchSettings.parse(problem.layout, optimizer, max_steps, min_change)
            sources = list(candidates.values())
            candidates[name] = CandidateFit(problem, settings, stack.enter_context(engine))
            candidates[name].run_search(start_spec, sources, nest_checkpoint(fit_options, f"model-{len(candidates)}"))
        _run_cross_model_restarts(list(candidates.values()))
    has_any_prior = any(problem.prior is not None for problem in problems.values())
    return {name: candidates[name].make_result(data, has_any_prior) for name in models}


def _make_problems(
    models: Mapping[str, Model], data: Any, by: KeyNames, weights: Hashable | None, seed: int, backend: Backend
) -> dict[str, Problem]:
    """Bind each model to `data`. An error names the model, unless its name is empty."""
    problems: dict[str, Problem] = {}
    for name, model in models.items():
        try:
            weighted_model = require_model(model).bind_weights(weights)
            problems[name] = make_problem(
                weighted_model, data, by, require_seed(seed), backend=backend, reports_keys=not problems
            )
            problems[name].require_valid_group()
            if problems[name].layout.packed_names:
                raise ModelError(
                    "Information criteria do not apply to a large network, and its maxima cannot be transferred. "
                    "Compare it on held-out rows, with `cross_validate` or `score`."
                )
        except (DataError, ModelError) as error:
            raise type(error)(f"Model {name!r}: {error}" if name else str(error)) from error
    return problems


def _drop_parameter_starts(starts: Any, names: set[str]) -> Any:
    """Return the argument `starts` without the entries for the parameters `names`. An emptied dict becomes "auto"."""
    if isinstance(starts, Mapping) and starts:
        return {name: values for name, values in starts.items() if name not in names} or "auto"
    return [_drop_parameter_starts(entry, names) for entry in starts] if isinstance(starts, list | tuple) else starts


def _run_cross_model_restarts(candidates: list[CandidateFit]) -> None:
    """Restart each candidate from every other until none improves, and then adopt any better mapped point."""
    pairs = list(permutations(candidates, 2))
    for _ in range(MAX_RESTART_ROUNDS):
        improved_count = sum(target.restart_from(source) for target, source in pairs)
        if not improved_count:
            break
    for target, source in pairs:
        target.adopt_mapped_points(source)


def _compute_flat_prior_log_evidence(problem: Problem, maxima: Candidates) -> np.ndarray:
    """Return each valid group's log evidence under a uniform prior between the bounds of `problem`."""
    with use_standard_settings():
        prior = trace_prior(Model(problem.model.loglik, problem.model.params, log_prior=lambda _: 0.0))
    return compute_log_evidence(replace(problem, prior=prior), maxima)


class TransferState(NamedTuple):
    """The latest transfer of each group's maxima from a source model to a target. Arrays are updated in place."""

    source_values: np.ndarray  # the source's `best_values` at that time, with shape (groups,)
    points: np.ndarray  # the best mapped point, with shape (groups, target coordinates)
    values: np.ndarray  # the target's objective at `points`, with shape (groups,)


class CandidateFit:
    """The fit in progress of one candidate model. Call `run_search` before any other method.

    Attributes:
        problem: The model and the data. `run_search` excludes the groups that have no feasible start.
        settings: The optimizer and the stopping criteria.
        engine: The engine for evaluations and restarts. Its instances are the groups.
        best_values: The minimized objective (the negative log-likelihood, with any prior), with shape (groups,).
            It is infinite for a failed group.
        transfers: The state of the transfer from each other candidate.
        estimates: The current estimates, with a row for each valid group.
        start_counts: The number of starts so far, with shape (groups,).
        backend: The name of the back end that ran the search.
    """

    estimates: Estimates
    start_counts: np.ndarray
    backend: SelectedBackend

    def __init__(self, problem: Problem, settings: SearchSettings, engine: Engine) -> None:
        self.problem, self.settings, self.engine = problem, settings, engine
        self.best_values = np.full(len(problem.groups), np.inf)
        self.transfers: dict[CandidateFit, TransferState] = {}

    def run_search(self, start_spec: StartSpec, sources: list[CandidateFit], fit_options: Mapping[str, Any]) -> None:
        """Run the multi-start search from `start_spec` and from the maxima of the fitted candidates `sources`."""
        transferred_starts = []
        for source in sources:
            group_ids, starts = self._transfer_maxima(source)
            padded_starts = np.full((len(self.best_values), *starts.shape[1:]), np.nan)
            padded_starts[group_ids] = starts
            transferred_starts.append(padded_starts)
        if transferred_starts:
            start_spec = replace(
                start_spec, explicit_starts=[*start_spec.explicit_starts, np.concatenate(transferred_starts, axis=1)]
            )
        self.problem, search_estimates, self.start_counts, self.backend = run_estimation(
            self.problem, start_spec, self.settings, **fit_options
        )
        # Reserve slots for the maxima that restarts find.
        empty_slots = Candidates.create_empty(
            len(search_estimates.status), CROSS_MODEL_RESTART_COUNT, self.problem.layout.coordinate_count
        )
        self.estimates = search_estimates._replace(maxima=search_estimates.maxima.concatenate_slots(empty_slots))
        self.best_values[self.problem.valid_groups] = self.estimates.maxima.value[:, 0]

    def restart_from(self, source: CandidateFit) -> int:
        """Optimize from the maxima of `source` that have changed, and return the number of groups that improved."""
        group_ids, starts = self._transfer_maxima(source)
        if not group_ids.size:
            return 0
        end_points = self._run_restarts(group_ids, starts)
        is_better = end_points.value.min(1) < self.best_values[group_ids] - MIN_RESTART_IMPROVEMENT
        improved_count = 0
        for chunk in self.problem.split_valid_groups(self.estimates.maxima.value.shape[1] + CROSS_MODEL_RESTART_COUNT):
            if (is_selected := is_better & np.isin(group_ids, chunk)).any():
                improved_count += self._merge_end_points(group_ids[is_selected], end_points.get_rows(is_selected))
        return improved_count

    def adopt_mapped_points(self, source: CandidateFit) -> None:
        """Make the best point mapped from `source` the estimate of each group where it is still the better one.

        That occurs if every run from the point was discarded, because of rounding error or a singularity.
        """
        self._transfer_maxima(source)
        transfer = self.transfers[source]
        is_worse = np.isfinite(self.best_values) & (transfer.values < self.best_values - MIN_ADOPTION_IMPROVEMENT)
        if self.problem.prior is None and source.problem.prior is None:
            is_worse &= source.best_values < self.best_values
        if not (group_ids := np.flatnonzero(is_worse)).size:
            return
        previous, points, values = self._get_rows(group_ids), transfer.points[group_ids], transfer.values[group_ids]
        is_distinct = values < self.best_values[group_ids] - LOGLIK_TOLERANCE

        # A point that is marked as having reached a strict step limit is classified without being moved.
        shape = (len(group_ids), 1)
        adopted = Candidates(points[:, None], values[:, None], np.zeros(shape, int), np.ones(shape, bool))
        classified = self._make_refiner(is_step_limit_strict=True).refine_candidates(group_ids, adopted)

        # A distinct point is inserted before the previous estimate. Any other replaces it, and inherits its hits.
        maxima = adopted.concatenate_slots(previous.maxima)
        shifted_maxima = Candidates(*(np.roll(array, -1, 1) for array in maxima.get_rows(~is_distinct)))
        maxima.set_rows(np.flatnonzero(~is_distinct), shifted_maxima)
        maxima.x[:, 0], maxima.value[:, 0] = points, values
        maxima.value[~is_distinct, -1] = np.inf

        is_stalled = is_distinct & (previous.status == Status.CONVERGED) & (classified.status != Status.CONVERGED)
        status = np.where(is_stalled, Status.STALLED, previous.status)
        is_close = np.isclose(points, previous.maxima.x[:, 0], rtol=SAME_POINT_RTOL, atol=SAME_POINT_ATOL).all(1)
        is_same_point = is_close & ~is_distinct
        for array, previous_array in zip(classified.uncertainty, previous.uncertainty, strict=True):
            array[is_same_point] = previous_array[is_same_point]
        hit_counts = np.where(is_distinct, 0, previous.n_hits)
        self._set_rows(group_ids, Estimates(maxima, status, classified.uncertainty, hit_counts))

    def make_result(self, data: Any, needs_evidence: bool) -> Fit:
        """Return the `Fit` to the table `data`.

        With `needs_evidence`, a model that has finite bounds and no prior gets the log evidence under a flat prior.
        Finite bounds imply the same prior for those parameters in a model that has a prior on others.
        """
        problem = self.problem
        has_flat_prior = needs_evidence and problem.prior is None and np.isfinite(problem.upper - problem.lower).all()
        flat_log_evidence = _compute_flat_prior_log_evidence(problem, self.estimates.maxima) if has_flat_prior else None
        return build_fit(
            EstimationResult(problem, self.estimates, self.start_counts, self.backend), data, flat_log_evidence
        )

    def _transfer_maxima(self, source: CandidateFit) -> tuple[np.ndarray, np.ndarray]:
        """Map the maxima of `source` that changed since the last transfer to this model, and update `transfers`.

        Returns:
            The valid groups whose best value under `source` changed, and their best mapped points, with shape
            (len(group_ids), CROSS_MODEL_RESTART_COUNT, coordinates).
        """
        problem, group_count, coordinate_count = (
            self.problem,
            len(self.best_values),
            self.problem.layout.coordinate_count,
        )
        if source not in self.transfers:
            self.transfers[source] = TransferState(
                np.full(group_count, np.inf), np.zeros((group_count, coordinate_count)), np.full(group_count, np.inf)
            )
        transfer = self.transfers[source]
        has_changed = source.best_values != transfer.source_values
        starts = np.zeros((group_count, CROSS_MODEL_RESTART_COUNT, coordinate_count))
        # `coordinate_count` points take the memory of one Hessian.
        for chunk in problem.split_valid_groups(
            max(TRANSFERRED_OPTIMUM_COUNT * MAX_COMBINATIONS // coordinate_count, 1)
        ):
            if not (group_ids := chunk[has_changed[chunk]]).size:
                continue
            points, values = self._evaluate_mapped_points(source, group_ids)
            best_indices = np.argsort(values, axis=1, kind="stable")
            best_indices = best_indices[:, np.arange(CROSS_MODEL_RESTART_COUNT) % values.shape[1]]
            starts[group_ids] = np.take_along_axis(points, best_indices[..., None], 1)
            transfer.points[group_ids], transfer.values[group_ids] = starts[group_ids, 0], values.min(1)
        transfer.source_values[:] = source.best_values
        group_ids = problem.valid_groups[has_changed[problem.valid_groups]]
        return group_ids, starts[group_ids]

    def _evaluate_mapped_points(self, source: CandidateFit, group_ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Map the best maxima of `source` to this model, and evaluate this model's objective there.

        Returns:
            The points, with shape (len(group_ids), points, coordinates), and their objective values. A value is
            infinite if the objective is not finite, or if the point only pads a group that has fewer maxima.
        """
        maxima = source._get_rows(group_ids).maxima
        is_occupied = np.isfinite(maxima.value[:, :TRANSFERRED_OPTIMUM_COUNT])
        slot_count = is_occupied.shape[1]
        source_points = np.where(is_occupied[..., None], maxima.x[:, :slot_count], maxima.x[:, :1])
        point_group_ids = np.repeat(group_ids, slot_count)
        source_params = source.problem.compute_params(point_group_ids, source_points.reshape(len(point_group_ids), -1))
        points = map_points(self.problem, point_group_ids, source.problem.model, source_params)
        points = points.reshape(len(group_ids), -1, self.problem.layout.coordinate_count)

        is_valid = np.repeat(is_occupied, points.shape[1] // slot_count, axis=1)
        values: np.ndarray = np.full(is_valid.shape, np.inf)
        values[is_valid] = self.engine.evaluate_points(group_ids[is_valid.nonzero()[0]], points[is_valid]).value
        values[~np.isfinite(values)] = np.inf
        return points, values

    def _run_restarts(self, group_ids: np.ndarray, starts: np.ndarray) -> Candidates:
        """Run BFGS from `starts`, of shape (len(group_ids), restarts, coordinates), and return the end points."""
        problem, shape = self.problem, starts.shape[:2]
        instance_ids = np.repeat(group_ids, shape[1])
        interior_starts = problem.start_sampler.move_inside_bounds(group_ids, starts).reshape(len(instance_ids), -1)
        runs = self.engine.run_bfgs(instance_ids, interior_starts, self.settings.bfgs_criteria)
        values = runs.value + estimate_penalty(self.engine, instance_ids, runs.x)
        values = np.where(np.isfinite(values), values, np.inf).reshape(shape)
        self.start_counts[group_ids] += shape[1]
        return Candidates(
            runs.x.reshape(starts.shape), values, np.zeros(shape, int), runs.reached_max_steps.reshape(shape)
        )

    def _merge_end_points(self, group_ids: np.ndarray, end_points: Candidates) -> int:
        """Refine `end_points` together with the current maxima, and return the number of groups that improved."""
        previous = self._get_rows(group_ids)
        refiner = self._make_refiner(self.settings.is_step_limit_strict)
        refined = refiner.refine_candidates(group_ids, previous.maxima.concatenate_slots(end_points))
        # `previous` does not list a singularity, so its status must be carried over.
        standard_errors, is_unidentified = previous.uncertainty.standard_errors, previous.uncertainty.is_unidentified
        has_singularity = is_below_singularity(previous.status, standard_errors, is_unidentified)
        refined.status[has_singularity] = Status.UNBOUNDED
        is_improved = refined.maxima.value[:, 0] < self.best_values[group_ids] - MIN_RESTART_IMPROVEMENT
        self._set_rows(group_ids, refined)
        return int(is_improved.sum())

    def _make_refiner(self, is_step_limit_strict: bool) -> Refiner:
        return Refiner(self.engine, self.problem.lower, self.problem.upper, is_step_limit_strict)

    def _get_rows(self, group_ids: np.ndarray) -> Estimates:
        """Return a copy of the estimates of the valid groups `group_ids`."""
        row_indices = np.searchsorted(self.problem.valid_groups, group_ids)
        return jax.tree.map(lambda array: array[row_indices], self.estimates)

    def _set_rows(self, group_ids: np.ndarray, rows: Estimates) -> None:
        """Overwrite the estimates of the valid groups `group_ids`. Maxima beyond the last slot are dropped."""
        row_indices, slot_count = (
            np.searchsorted(self.problem.valid_groups, group_ids),
            self.estimates.maxima.value.shape[1],
        )
        rows = rows._replace(maxima=Candidates(*(array[:, :slot_count] for array in rows.maxima)))
        for array, values in zip(jax.tree.leaves(self.estimates), jax.tree.leaves(rows), strict=True):
            array[row_indices] = values
        self.best_values[group_ids] = rows.maxima.value[:, 0]
