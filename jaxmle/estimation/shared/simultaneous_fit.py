"""The steps of a simultaneous fit, from the separate searches to every group's status."""

from concurrent.futures import Executor
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from jaxmle.backends import SelectedBackend, WorkerPool
from jaxmle.compiler.tracing.digest import compute_digest
from jaxmle.data.archive import StrPath
from jaxmle.data.rows import Selection, get_rows
from jaxmle.errors import ModelError
from jaxmle.estimation.candidates import Candidates
from jaxmle.estimation.chunked_problem import ChunkedProblem
from jaxmle.estimation.fingerprint import compute_fingerprint
from jaxmle.estimation.full_search import Execution, exclude_infeasible_groups, open_execution, run_full_search
from jaxmle.estimation.large_job import LargeJob
from jaxmle.estimation.multistart import MultistartSearch
from jaxmle.estimation.refinement import Estimates, Refiner
from jaxmle.estimation.report import make_fit_arrays
from jaxmle.estimation.result_buffer import replace_groups
from jaxmle.estimation.settings import SearchSettings
from jaxmle.estimation.shard_tasks import SearchState
from jaxmle.estimation.shared.engine import SharedEngine
from jaxmle.estimation.shared.objective import JointObjective, JointPoint
from jaxmle.estimation.shared.parameters import SharedParameters
from jaxmle.estimation.shared.report import make_joint_arrays
from jaxmle.estimation.shared.search import MAX_PROPOSAL_COUNT, MAX_SAMPLE_SIZE, SharedSearch, maximize_shared
from jaxmle.estimation.start_spec import StartSpec
from jaxmle.optimizers.large_solvers import Minibatches
from jaxmle.problem import Problem
from jaxmle.problem.user_parameters import WarmStarts
from jaxmle.results.fit_arrays import FitArrays
from jaxmle.runtime import make_batches
from jaxmle.runtime.checkpoint import Fingerprint
from jaxmle.runtime.engine import select_batch_devices
from jaxmle.specification.bounds import move_inside
from jaxmle.specification.layout import MAX_DENSE_COORDINATES
from jaxmle.status import Status

#: The random starts of every group's first, separate search. It only supplies starts, and finds the infeasible groups.
SEPARATE_START_COUNT = 4
#: In log-likelihood units. A group's value differs from the one that the shared estimate rests on beyond this.
OWN_VALUE_TOLERANCE = 1e-6
#: The limit on full searches of the own parameters. Each but the last finds a better maximum in some group.
MAX_OWN_SEARCH_COUNT = 8


@dataclass(frozen=True)
class RestrictedProblem(ChunkedProblem):
    """Its subsets have the common bounds of `shared`, or those parameters fixed at `shared_x`."""

    shared: SharedParameters
    shared_x: np.ndarray | None = None

    def build_subset(self, group_ids: Selection) -> Problem:
        return self.shared.restrict_problem(super().build_subset(group_ids), self.shared_x)


def run_simultaneous_fit(
    chunked: ChunkedProblem,
    names: tuple[str, ...],
    start_spec: StartSpec,
    settings: SearchSettings,
    progress: bool | Literal["auto"],
    executor: Executor | None,
    checkpoint: StrPath | None,
) -> tuple[FitArrays, SelectedBackend]:
    """Fit all groups with the shared parameters `names`. The last three arguments are those of `fit`."""
    if chunked.model.layout.is_limited_memory or isinstance(settings.optimizer, Minibatches):
        raise ModelError(
            "`shared` needs each group's full Hessian, so it does not apply to a network, to a model with more than "
            f"{MAX_DENSE_COORDINATES} parameters in a group, or with `batch_size`."
        )
    problem = chunked.build_subset(range(len(chunked.groups)))
    warm_start_sets = start_spec.make_warm_start_sets(chunked.model, chunked.groups)

    def get_fingerprint() -> Fingerprint:
        fingerprint = compute_fingerprint([problem], start_spec, settings, warm_start_sets)
        return fingerprint._replace(model=compute_digest(fingerprint.model, names))

    with open_execution(progress, executor, checkpoint, get_fingerprint) as execution:
        job = SimultaneousFit(chunked, problem, names, start_spec, warm_start_sets, settings, execution)
        return job.estimate_groups(), job.backend


class SimultaneousFit:
    """One call of `fit` with the shared parameters `names`. `problem` has all the groups of `chunked`.

    Attributes:
        backend: The back end of the last search of the own parameters.
    """

    def __init__(
        self,
        chunked: ChunkedProblem,
        problem: Problem,
        names: tuple[str, ...],
        start_spec: StartSpec,
        warm_start_sets: list[WarmStarts],
        settings: SearchSettings,
        execution: Execution,
    ) -> None:
        problem.require_valid_group()
        self._shared = SharedParameters.from_problem(problem, names)
        self._chunked = RestrictedProblem(chunked.model, chunked.groups, chunked.seed, chunked.backend, self._shared)
        self._problem, self._start_spec, self._warm_start_sets = problem, start_spec, warm_start_sets
        self._settings, self._execution = settings, execution
        self.backend: SelectedBackend = "native"

    @np.errstate(all="ignore")  # a search reaches extreme values by design
    def estimate_groups(self) -> FitArrays:
        """Return the results of all groups, or raise the first group's error if none can be fitted."""
        shared, spec = self._shared, self._start_spec
        self._problem, separate = self._search_all_separately(shared.restrict_problem(self._problem))
        supplied_x = [*spec.explicit_starts, *(starts.points for starts in self._warm_start_sets)]
        supplied_x = [np.unique(x[:, shared.indices], axis=0) for x in [separate.x[:0, 0], *supplied_x]]
        devices = select_batch_devices(make_batches(self._problem, self._problem.valid_groups), SEPARATE_START_COUNT)
        with WorkerPool(devices) as pool:
            search = SharedSearch(
                self._problem,
                shared,
                separate,
                self._chunked.build_subset,
                self._search_sample_separately,
                np.vstack([x[:: 1 + len(x) // MAX_PROPOSAL_COUNT] for x in supplied_x]),
                None if spec.is_adaptive else spec.random_count,
                pool,
            )
            best, *others = search.find_maxima()
            objective, point = search.objective, best.point
            for _ in range(MAX_OWN_SEARCH_COUNT):
                point, estimates = _refine_shared(objective, point)
                arrays = self._search_own(point)
                x = self._get_coordinates(arrays, point)
                is_improved = -arrays.objective[self._problem.valid_groups] < point.group_values - OWN_VALUE_TOLERANCE
                is_improved &= ~objective.is_excluded & ~arrays.is_unbounded[self._problem.valid_groups]
                starts = np.where(is_improved[:, None], x, point.x)[:, None]
                maxima = maximize_shared(objective, point.shared_x[None], starts) if is_improved.any() else []
                if not maxima or maxima[0].value > point.value - OWN_VALUE_TOLERANCE:
                    break
                point = maxima[0].point
            else:
                estimates.status[:] = Status.STALLED
            point = objective.solve_own(estimates.maxima.x[:, 0], x[:, None], 0)[0]
            secondary = [other.point for other in others if other.is_strict]
            return make_joint_arrays(objective, arrays, point, estimates, secondary, search.proposal_count)

    def _run_rounds(self, problem: Problem, start_spec: StartSpec) -> SearchState:
        """Search each valid group of `problem` separately, without refinement."""
        start_count = max(start_spec.compute_first_round_size(problem), start_spec.count_supplied_starts())
        with self._execution.make_dispatcher(problem, start_count, self._settings.optimizer) as dispatcher:
            search = MultistartSearch(problem, start_spec, dispatcher, self._settings.criteria)
            search.run_rounds([])
            return search.state

    def _search_sample_separately(self, problem: Problem) -> Candidates:
        """Return the candidates of the valid groups of `problem`, from the user's starts if there are few groups."""
        spec = self._start_spec
        if len(problem.valid_groups) > 2 * MAX_SAMPLE_SIZE:
            spec = StartSpec(random_count=SEPARATE_START_COUNT)
        return self._run_rounds(problem, spec).candidates.get_rows(problem.valid_groups)

    def _search_all_separately(self, problem: Problem) -> tuple[Problem, Candidates]:
        """Return `problem` without the groups that are infeasible at any shared value, and a point for each other."""
        spec = StartSpec(random_count=SEPARATE_START_COUNT, explicit_starts=self._start_spec.explicit_starts)
        state = self._run_rounds(problem, spec)
        best = _select_best_points(state)
        if (missed_ids := problem.valid_groups[np.isinf(best.value[problem.valid_groups, 0])]).size:
            subset = self._chunked.build_subset(missed_ids)
            subset_state = self._run_rounds(subset, replace(spec, is_auto=True))
            best.set_rows(missed_ids, _select_best_points(subset_state))
            errors = exclude_infeasible_groups(subset, subset_state).group_errors
            problem = problem.exclude_groups({int(missed_ids[index]): error for index, error in errors.items()})
            problem.require_valid_group()
        return problem, best.get_rows(problem.valid_groups)

    def _search_own(self, point: JointPoint) -> FitArrays:
        """Return the groups' separate fits with the shared parameters fixed at `point`. None is worse than there."""
        chunked, valid_ids = replace(self._chunked, shared_x=point.shared_x), self._problem.valid_groups
        spec, settings, execution = self._start_spec, self._settings, self._execution
        own_starts = WarmStarts(valid_ids, point.x, np.ones(len(valid_ids), bool))
        if not chunked.is_large:
            problem = self._shared.restrict_problem(self._problem, point.shared_x)
            result = run_full_search(problem, spec, [*self._warm_start_sets, own_starts], settings, execution)
            result.problem.require_valid_group()
            self.backend = result.backend
            return make_fit_arrays(result)
        job = LargeJob(chunked, spec, self._warm_start_sets, settings, execution)
        arrays, self.backend = job.estimate_groups(), job.backend
        is_missed = ~(-arrays.objective[valid_ids] <= point.group_values + OWN_VALUE_TOLERANCE)
        if (missed_ids := valid_ids[is_missed & np.isfinite(point.group_values)]).size:
            starts = [own_starts.select_groups(missed_ids)]
            result = run_full_search(
                chunked.build_subset(missed_ids), StartSpec(is_auto=True), starts, settings, execution
            )
            arrays = replace_groups(arrays, missed_ids, make_fit_arrays(result))
        return arrays

    def _get_coordinates(self, arrays: FitArrays, point: JointPoint) -> np.ndarray:
        """Return the estimates in `arrays` for the valid groups, with those of `point` for any that are NaN."""
        layout = self._problem.layout
        x = layout.compute_coordinates(layout.stack_elements(arrays.params)[self._problem.valid_groups])
        return np.where(np.isnan(x), point.x, x)


def _select_best_points(state: SearchState) -> Candidates:
    """Return each group's best candidate in one slot, or its singularity if it has no other."""
    best = Candidates(*(array[:, :1].copy() for array in state.candidates))
    is_empty = np.isinf(best.value[:, 0])
    best.set_rows(is_empty, get_rows(state.singularities, is_empty))
    return best


def _refine_shared(objective: JointObjective, point: JointPoint) -> tuple[JointPoint, Estimates]:
    """Return the point that refinement reaches from `point`, and the status and errors of its shared coordinates."""
    engine, candidates = SharedEngine(objective, [point]), Candidates.create_empty(1, 1, len(point.shared_x))
    candidates.x[0, 0], candidates.value[0, 0] = move_inside(point.shared_x, *engine.lower, *engine.upper), point.value
    estimates = Refiner(engine, engine.lower, engine.upper, False).refine_candidates(np.zeros(1, int), candidates)
    return engine.move_point(0, estimates.maxima.x[0, 0]), estimates
