"""Fit many groups in chunks, with a short search wherever that is enough and the full search for the rest."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxmle.backends import SelectedBackend
from jaxmle.data.rows import Selection, compress_indices, expand_selection, get_rows, set_rows
from jaxmle.estimation.chunked_problem import MAX_FULL_COORDINATES, MIN_GROUP_COUNT, ChunkedProblem
from jaxmle.estimation.concavity_proof import prove_concavity
from jaxmle.estimation.full_search import Execution, run_full_search
from jaxmle.estimation.pilot import (
    AUDIT_FRACTION,
    MIN_FINISHED_FRACTION,
    PILOT_GROUP_COUNT,
    audit_short_search,
    count_misses,
    plan_short_search,
)
from jaxmle.estimation.report import EstimationResult, make_fit_arrays
from jaxmle.estimation.result_buffer import ResultBuffer
from jaxmle.estimation.settings import SearchSettings
from jaxmle.estimation.short_search import (
    Method,
    ShortResult,
    ShortSearch,
    search_from_one_start,
    search_until_agreement,
)
from jaxmle.estimation.start_spec import StartSpec
from jaxmle.optimizers.modified_newton import MAX_VARIABLE_COUNT
from jaxmle.problem import Problem
from jaxmle.problem.prior import has_prior
from jaxmle.problem.user_parameters import WarmStarts
from jaxmle.results.fit_arrays import FitArrays, PilotReport
from jaxmle.runtime import make_batches
from jaxmle.runtime.batch import estimate_job_seconds
from jaxmle.runtime.engine import supports_single_precision

#: A short search's memory for each group, in jobs beyond its starts: the data table, and a result with a Hessian.
SHORT_SEARCH_COST = 3
#: From one start, a short search takes less time than the full one for this many groups, even if some need both.
MIN_ONE_START_GROUPS = 16
#: From one start, Newton's method replaces BFGS if the two agree on this many evenly spaced groups.
NEWTON_SAMPLE_SIZE = 128
#: Estimated core-seconds for one start in every group. In a shorter job, float32 would not repay its compilation.
MIN_SINGLE_PRECISION_SECONDS = 0.4


def is_large_job(problem: ChunkedProblem, start_spec: StartSpec, settings: SearchSettings) -> bool:
    """Return whether a fit needs chunks, or has enough groups to gain from a short search."""
    may_need_one_start = _has_one_start(start_spec, settings) or (
        bool(problem.model.regressions) and _has_auto_starts(start_spec, settings)  # it is often concave
    )
    return problem.is_large or (len(problem.groups) >= MIN_ONE_START_GROUPS and may_need_one_start)


def _allows_short_search(settings: SearchSettings) -> bool:
    return settings.optimizer is None and not settings.is_step_limit_strict


def _has_auto_starts(start_spec: StartSpec, settings: SearchSettings) -> bool:
    return _allows_short_search(settings) and start_spec.is_auto and not start_spec.count_supplied_starts()


def _has_one_start(start_spec: StartSpec, settings: SearchSettings) -> bool:
    return _allows_short_search(settings) and not start_spec.is_auto and start_spec.count_supplied_starts() == 1


class LargeJob:
    """One call of `fit`. `warm_start_sets` are for all the groups of `problem`.

    Attributes:
        backend: "native" unless some search so far has run on "xla".
    """

    def __init__(
        self,
        problem: ChunkedProblem,
        start_spec: StartSpec,
        warm_start_sets: list[WarmStarts],
        settings: SearchSettings,
        execution: Execution,
    ) -> None:
        self._problem, self._start_spec, self._warm_start_sets = problem, start_spec, warm_start_sets
        self._settings, self._execution, self._group_count = settings, execution, len(problem.groups)
        self._buffer = ResultBuffer(problem.model.layout, self._group_count, has_prior(problem.model))
        self._full_results: list[tuple[np.ndarray, FitArrays]] = []
        self._typical_estimate: np.ndarray | None = None  # the start of every group of a concave job
        self.backend: SelectedBackend = "native"

    def estimate_groups(self) -> FitArrays:
        """Return the results of all groups, or raise the first group's error if none can be fitted."""
        search, report = self._plan_search()
        small_problem = None  # of all the groups, if they are few enough that validating some again would show
        if search:
            for chunk, problem in self._problem.iterate_chunks():
                small_problem = problem if len(chunk) == self._group_count < MIN_GROUP_COUNT else None
                if search.requires_concavity and not prove_concavity(problem):
                    continue
                self._buffer.store_problem(chunk, problem)
                store_result = functools.partial(self._buffer.store_short_search, chunk.start, problem)
                self._run_short_search(chunk, problem, search, store_result)
        is_pending = ~self._buffer.is_finished
        for group_ids, _ in self._full_results:
            is_pending[group_ids] = False
        full_search_count = self._store_full_results()
        for chunk in self._problem.split_groups(np.flatnonzero(is_pending), MAX_FULL_COORDINATES):
            subset = (
                small_problem.select_groups(np.asarray(chunk)) if small_problem else self._problem.build_subset(chunk)
            )
            self._run_full_search(chunk, subset)
            full_search_count += self._store_full_results()
        arrays = self._buffer.build_arrays(report and report._replace(full_search_group_count=full_search_count))
        if len(arrays.error_messages) == self._group_count:
            self._run_full_search(range(1), self._problem.build_subset(range(1))).problem.require_valid_group()
        return arrays

    def _plan_search(self) -> tuple[ShortSearch | None, PilotReport | None]:
        """Return the short search that all groups get first, if any, and the report of a pilot that chose it."""
        spec, settings, layout = self._start_spec, self._settings, self._problem.model.layout
        is_large = self._group_count >= MIN_GROUP_COUNT
        if layout.is_limited_memory:
            return None, None
        if _has_auto_starts(spec, settings) and (concave_search := self._plan_concave_search()):
            return concave_search, None
        if is_large and _has_auto_starts(spec, settings):
            return self._run_pilot()
        if not _has_one_start(spec, settings):
            return None, None
        if spec.random_count:
            is_complete = bool(layout.has_start_value.all())
        else:
            points = self._warm_start_sets[0].points if self._warm_start_sets else spec.explicit_starts[0]
            is_complete = not np.isnan(points).all(0).any()
        search = ShortSearch(Method.NEWTON, settings.criteria)
        may_use_newton = is_large and is_complete and layout.coordinate_count <= MAX_VARIABLE_COUNT
        if not (may_use_newton and self._matches_full_search(search)):
            search = search._replace(method=Method.BFGS)
        return search, None

    def _plan_concave_search(self) -> ShortSearch | None:
        """Return a search from one start, if there are enough groups and the first few are proved concave.

        A regular maximum is then the only one, so there is no pilot. Unless the model has starts, the mean estimate
        of those groups is the start of all, which saves a third of the steps.
        """
        if self._group_count < MIN_ONE_START_GROUPS:
            return None
        chunk = self._problem.split_groups(range(MIN_ONE_START_GROUPS), MAX_FULL_COORDINATES)[0]
        sample = self._problem.build_subset(chunk)
        if not sample.blocks or not prove_concavity(sample):
            return None
        method = Method.NEWTON if sample.layout.coordinate_count <= MAX_VARIABLE_COUNT else Method.BFGS
        search = ShortSearch(method, self._settings.criteria, requires_concavity=True)
        if self._group_count >= MIN_GROUP_COUNT and not sample.layout.has_start_value.any():
            point = self._collect_short_search(sample, search).point
            if len(estimates := point.x[point.is_regular]):
                self._typical_estimate = estimates.mean(0)  # a median would break the correlation of the coordinates
        return search

    def _matches_full_search(self, search: ShortSearch) -> bool:
        """Return whether `search`, from one start, finishes most of a sample of the groups and loses no maximum."""
        group_ids = np.linspace(0, self._group_count - 1, NEWTON_SAMPLE_SIZE).astype(int)
        sample = self._run_full_search(group_ids, self._problem.build_subset(group_ids))
        if not sample.problem.valid_groups.size:
            return False
        result = self._collect_short_search(sample.problem, search, group_ids)
        return not count_misses(sample, result) and result.point.is_regular.mean() >= MIN_FINISHED_FRACTION

    def _run_pilot(self) -> tuple[ShortSearch | None, PilotReport]:
        """Give the pilot and then the audit the full search, and return the short search that they allow."""
        fraction = PILOT_GROUP_COUNT / self._group_count
        problem = self._problem.build_subset(group_ids := self._problem.sample_groups(0, fraction))
        if 2 * len(problem.valid_groups) < len(group_ids):  # as in an image that is mostly masked
            fraction *= len(group_ids) / max(len(problem.valid_groups), 1)
            fraction = min(fraction, AUDIT_FRACTION**-1 * PILOT_GROUP_COUNT / self._group_count)
            problem = self._problem.build_subset(group_ids := self._problem.sample_groups(0, fraction))
        pilot, search = self._run_full_search(group_ids, problem), None
        if 2 * (pilot_count := len(pilot.problem.valid_groups)) >= PILOT_GROUP_COUNT:
            methods = self._list_fast_methods(pilot.problem)
            search = plan_short_search(pilot, methods, self._settings.criteria, self._collect_short_search)
        audit_count = miss_count = 0
        audit_ids = self._problem.sample_groups(fraction, fraction + AUDIT_FRACTION) if search else range(0)
        for chunk in self._problem.split_groups(audit_ids, MAX_FULL_COORDINATES):
            audit = self._run_full_search(chunk, self._problem.build_subset(chunk))
            if search and audit.problem.valid_groups.size:
                search, new_miss_count = audit_short_search(audit, search, self._collect_short_search)
                audit_count, miss_count = audit_count + len(audit.problem.valid_groups), miss_count + new_miss_count
        is_single_precision = search is not None and search.method is Method.SINGLE_PRECISION_BFGS
        hit_count = search.required_hit_count if search else None
        return search, PilotReport(pilot_count, hit_count, audit_count, miss_count, 0, is_single_precision)

    def _list_fast_methods(self, pilot: Problem) -> list[Method]:
        """Return the methods that may be faster than BFGS in float64, fastest first."""
        if self.backend != "native":
            return []
        methods = [Method.NEWTON] * (pilot.layout.coordinate_count <= MAX_VARIABLE_COUNT)
        batches = make_batches(pilot, pilot.valid_groups)
        if estimate_job_seconds(pilot) >= MIN_SINGLE_PRECISION_SECONDS and all(map(supports_single_precision, batches)):
            methods += [Method.SINGLE_PRECISION_BFGS]
        return methods

    def _run_full_search(self, group_ids: Selection, problem: Problem) -> EstimationResult:
        """Search `group_ids`, and keep the results for `_store_full_results`. `problem` has these groups, or all."""
        group_ids = expand_selection(group_ids)
        problem_ids = group_ids if len(problem.groups) == len(group_ids) else np.arange(self._group_count)
        warm_start_sets = [starts.select_groups(problem_ids) for starts in self._warm_start_sets]
        result = run_full_search(problem, self._start_spec, warm_start_sets, self._settings, self._execution)
        self._buffer.store_problem(problem_ids, problem)
        self._full_results.append((group_ids, make_fit_arrays(result)))
        self.backend = "xla" if result.backend == "xla" else self.backend
        return result

    def _store_full_results(self) -> int:
        """Move the kept results of full searches to the buffer, and return how many groups they fitted."""
        results, self._full_results = self._full_results, []
        for group_ids, arrays in results:
            self._buffer.store_full_search(group_ids, arrays)
        return sum(int((~arrays.is_failed).sum()) for _, arrays in results)

    def _run_short_search(
        self, chunk: Selection, problem: Problem, search: ShortSearch, store_result: Callable[[np.ndarray, Any], None]
    ) -> None:
        """Pass the group ids and the result of each shard of `problem` to `store_result`, on any thread.

        `chunk` has the problem's groups among all, by which any warm starts are found.
        """
        if not problem.blocks:
            return
        points, is_searched = self._get_supplied_starts(chunk, problem)
        task = search_until_agreement if search.feature_range else search_from_one_start

        def get_task_args(shard_ids: np.ndarray) -> tuple[Any, ...]:
            return (search,) if search.feature_range else (search, get_rows(points, compress_indices(shard_ids)))

        start_count = search.required_hit_count
        with self._execution.make_dispatcher(problem, start_count, is_job_wide=True) as dispatcher:
            self.backend = "xla" if dispatcher.get_backend() == "xla" else self.backend
            for block in problem.blocks:
                group_ids = block.group_ids if is_searched is None else block.group_ids[is_searched[block.group_ids]]
                cost = start_count + SHORT_SEARCH_COST
                dispatcher.run_shards(task, group_ids, get_task_args, store_result, cost, start_count)

    def _collect_short_search(self, problem: Problem, search: ShortSearch, chunk: Selection = range(0)) -> ShortResult:
        """Return the best point of `search` for each valid group of `problem`. It is not regular if it had no run."""
        result = ShortResult.create_empty(*problem.lower.shape)
        self._run_short_search(chunk, problem, search, functools.partial(set_rows, result))
        return get_rows(result, problem.valid_groups)

    def _get_supplied_starts(self, chunk: Selection, problem: Problem) -> tuple[np.ndarray | None, np.ndarray | None]:
        """Return the one start that is given for each group of `chunk`, if any, and for which groups it is enough."""
        if self._typical_estimate is not None:
            return np.broadcast_to(self._typical_estimate, problem.lower.shape), None
        if self._start_spec.explicit_starts:
            return np.broadcast_to(self._start_spec.explicit_starts[0], problem.lower.shape), None
        if not self._warm_start_sets:
            return None, None
        starts = self._warm_start_sets[0].select_groups(chunk)
        points, is_usable = np.empty(problem.lower.shape), np.zeros(len(chunk), bool)
        points[starts.group_ids] = starts.points
        is_usable[starts.group_ids] = starts.find_usable(problem.lower, problem.upper)
        return points, is_usable & (np.bincount(starts.group_ids, minlength=len(chunk)) == 1)
