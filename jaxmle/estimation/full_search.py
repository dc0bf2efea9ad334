"""The full search of one problem: every round of starts, and then the refinement of all its candidates."""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from contextlib import contextmanager
from typing import Literal, NamedTuple

import numpy as np
import optax
from tqdm import tqdm

from jaxmle.data.archive import StrPath
from jaxmle.errors import ModelError
from jaxmle.estimation.concave_search import run_concave_search
from jaxmle.estimation.concavity_proof import prove_concavity
from jaxmle.estimation.local_search import run_local_search
from jaxmle.estimation.multistart import MultistartSearch
from jaxmle.estimation.refinement import Estimates
from jaxmle.estimation.report import EstimationResult, diagnose_infeasible_group
from jaxmle.estimation.settings import SearchSettings
from jaxmle.estimation.shard_tasks import SearchState
from jaxmle.estimation.start_spec import RANDOM_START_COUNT, StartSpec, estimate_starts_per_second
from jaxmle.optimizers.large_solvers import Minibatches
from jaxmle.problem import Problem
from jaxmle.problem.user_parameters import WarmStarts
from jaxmle.runtime.checkpoint import Checkpoint, Fingerprint
from jaxmle.runtime.dispatch import Dispatcher
from jaxmle.runtime.minibatches import require_separable_rows

#: Seconds before `progress="auto"` shows a bar, so that a short fit prints nothing.
PROGRESS_DELAY = 3.0
#: The minimum seconds between redraws of the bar, which limits its output to a log or a notebook.
PROGRESS_REFRESH_INTERVAL = 1


class Execution(NamedTuple):
    """Where the shards of a fit run, and what records them."""

    progress_bar: tqdm
    executor: Executor | None
    checkpoint: Checkpoint | None

    def make_dispatcher(
        self,
        problem: Problem,
        start_count: int,
        optimizer: optax.GradientTransformation | None = None,
        is_job_wide: bool = False,
    ) -> Dispatcher:
        return Dispatcher(problem, start_count, optimizer, *self, is_job_wide=is_job_wide)


@contextmanager
def open_execution(
    progress: bool | Literal["auto"],
    executor: Executor | None,
    checkpoint: StrPath | None,
    compute_fingerprint: Callable[[], Fingerprint],
) -> Iterator[Execution]:
    """Validate these arguments of `fit`, open any checkpoint, and show the progress bar until the block ends."""
    if executor is not None and not isinstance(executor, Executor):
        raise ModelError(
            f"`executor` must be a concurrent.futures.Executor, not a {type(executor).__name__}. For Dask, pass "
            "client.get_executor()."
        )
    if checkpoint is not None and not (isinstance(checkpoint, str | os.PathLike) and os.fspath(checkpoint)):
        raise ModelError(f"`checkpoint` must be the path of a directory, not {checkpoint!r}.")
    checkpoint_store = None if checkpoint is None else Checkpoint(checkpoint, compute_fingerprint())
    with make_progress_bar(progress, " starts") as bar:
        yield Execution(bar, executor, checkpoint_store)


def make_progress_bar(progress: bool | Literal["auto"], unit: str, total: int = 0) -> tqdm:
    """Return a bar that counts to `total`, with `unit` after each number. `progress` is as in `fit`."""
    return tqdm(
        total=total,
        desc="jaxmle",
        unit=unit,
        delay=PROGRESS_DELAY if progress == "auto" else 0,
        mininterval=PROGRESS_REFRESH_INTERVAL,
        leave=False,
        disable=not progress,
    )


def run_full_search(
    problem: Problem,
    start_spec: StartSpec,
    warm_start_sets: list[WarmStarts],
    settings: SearchSettings,
    execution: Execution,
) -> EstimationResult:
    """Run the multi-start search and the refinement. All groups may have failed, before or in the result."""
    estimates, start_counts = Estimates.create_empty(problem.layout), np.zeros(len(problem.groups), int)
    if not problem.valid_groups.size:
        return EstimationResult(problem, estimates, start_counts, "native")
    if isinstance(settings.optimizer, Minibatches):
        require_separable_rows(problem, settings.optimizer.batch_size)
    if problem.layout.is_limited_memory or isinstance(settings.optimizer, Minibatches):
        with execution.make_dispatcher(problem, 1, settings.optimizer) as dispatcher:
            return run_local_search(problem, start_spec, warm_start_sets, settings, dispatcher)
    max_round_size = max(
        [start_spec.compute_first_round_size(problem), *(starts.shape[-2] for starts in start_spec.explicit_starts)]
    )
    with execution.make_dispatcher(problem, max_round_size, settings.optimizer) as dispatcher:
        if _needs_one_start(start_spec, settings, dispatcher) and (concave_estimates := run_concave_search(dispatcher)):
            start_counts[problem.valid_groups] = 1
            return EstimationResult(problem, concave_estimates, start_counts, "xla")
        search = MultistartSearch(problem, start_spec, dispatcher, settings.criteria)
        search.run_rounds(warm_start_sets)
        problem = exclude_infeasible_groups(problem, search.state)
        if problem.valid_groups.size:
            estimates = search.refine_candidates(problem.valid_groups, settings.is_step_limit_strict)
        return EstimationResult(problem, estimates, search.state.start_counts, dispatcher.get_backend())


def _needs_one_start(start_spec: StartSpec, settings: SearchSettings, dispatcher: Dispatcher) -> bool:
    """Return whether this is a default search on the xla back end, of a costly problem that is proved concave."""
    problem = dispatcher.problem
    return (
        start_spec.is_auto
        and not start_spec.count_supplied_starts()
        and estimate_starts_per_second(problem) < RANDOM_START_COUNT
        and settings == SearchSettings.parse(problem.layout)
        and not problem.layout.structures
        and dispatcher.get_backend() == "xla"
        and prove_concavity(problem)
    )


def exclude_infeasible_groups(problem: Problem, state: SearchState) -> Problem:
    """Return `problem` with an error for each valid group in which no run ended with a finite log-likelihood."""
    is_infeasible = np.isinf(state.candidates.value[:, 0]) & np.isinf(state.singularities.value[:, 0])
    errors = {
        group_id: diagnose_infeasible_group(
            problem, group_id, state.start_counts[group_id], state.has_infinite_loglik[group_id]
        )
        for group_id in problem.valid_groups[is_infeasible[problem.valid_groups]].tolist()
    }
    return problem.exclude_groups(errors)
