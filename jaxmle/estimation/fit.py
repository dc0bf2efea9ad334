"""The `fit` function, and the search and refinement that other functions share with it."""

import warnings
from collections.abc import Hashable, Mapping, Sequence
from concurrent.futures import Executor
from functools import partial
from typing import Any, Literal

import optax
import pandas as pd
from numpy.typing import ArrayLike

from jaxmle.backends import Backend, require_backend
from jaxmle.data.archive import StrPath
from jaxmle.data.grouping import resolve_grouping
from jaxmle.data.groups import KeyNames
from jaxmle.errors import require_seed
from jaxmle.estimation.chunked_problem import ChunkedProblem
from jaxmle.estimation.fingerprint import compute_fingerprint
from jaxmle.estimation.full_search import open_execution, run_full_search
from jaxmle.estimation.large_job import LargeJob, is_large_job
from jaxmle.estimation.report import EstimationResult, build_fit
from jaxmle.estimation.settings import SearchSettings
from jaxmle.estimation.shared.parameters import parse_shared_names
from jaxmle.estimation.shared.simultaneous_fit import run_simultaneous_fit
from jaxmle.estimation.start_spec import StartSpec
from jaxmle.problem import Problem, bind_groups, build_problem
from jaxmle.problem.binding import require_model
from jaxmle.results import Fit
from jaxmle.results.group_keys import GroupKeys
from jaxmle.results.summary import format_convergence_warning
from jaxmle.specification import Model

Starts = Literal["auto"] | int | Mapping[str, ArrayLike] | Fit | pd.DataFrame


def fit(
    model: Model,
    data: Any,
    *,
    by: KeyNames = None,
    batch_ndim: int | None = None,
    weights: Hashable | None = None,
    shared: str | Sequence[str] | None = None,
    starts: Starts | Sequence[Starts] = "auto",
    optimizer: optax.GradientTransformation | None = None,
    max_steps: int | None = None,
    min_change: float | None = None,
    batch_size: int | None = None,
    seed: int = 0,
    executor: Executor | None = None,
    checkpoint: StrPath | None = None,
    progress: bool | Literal["auto"] = "auto",
    backend: Backend = "auto",
) -> Fit:
    """Find each group's maximum likelihood estimate, by multi-start local optimization and Newton refinement.

    If the model has a prior, the estimate is the posterior mode (maximum a posteriori). A model with more than 500
    parameters is *large*: it gets two starts, no Newton refinement, and standard errors only on request.

    Args:
        model: The log-likelihood and its parameters.
        data: A pandas, Polars or Arrow table, or a dict of arrays whose first axis is the row.
        by: The column, or a list of the columns, whose values name the groups. Each group is fitted separately.
        batch_ndim: In place of `by`, the number of leading axes that index the groups in a dict of arrays. The next
            axis indexes the rows, and an axis of length 1 broadcasts.
        weights: A column of frequency weights. A row of weight 3 counts as three rows, also in `n_obs`, and one of
            weight 0 is ignored. Each row's term must depend on that row alone.
        shared: The parameters that have one value in all groups. The groups are then fitted simultaneously, and every
            standard error allows for these parameters.
        starts: "auto" adds random starts, and starts transferred from other groups, until the best log-likelihood
            stops improving and several runs have reached it. An integer is a number of random starts. A dict gives
            each parameter's starts, for every group. An earlier fit or a frame of estimates gives warm starts, joined
            on the key, and the groups that it lacks get "auto". A list combines these.
        optimizer: Any Optax optimizer. The default is `optimizers.box_bfgs()`, or L-BFGS for a network or a large
            model.
        max_steps: The maximum number of steps in one local optimization. A run that reaches a limit given here is
            not refined.
        min_change: A run stops once a step's predicted improvement in log-likelihood is less than this.
        batch_size: The number of rows that an Optax `optimizer` sees in each step. The rows must be independent. The
            log-likelihood that is reported is still that of all the rows.
        seed: The seed of the random starts and the minibatches.
        executor: Any `concurrent.futures.Executor`, such as Dask's `client.get_executor()`. By default the work runs
            on every core or accelerator of this machine. The results are the same.
        checkpoint: A directory in which to save finished work. The same call resumes from it, and any other raises.
        progress: Whether to show a progress bar. "auto" shows one after a few seconds.
        backend: "native" compiles the whole search to one kernel, and "xla" runs any likelihood and any optimizer.
            "auto" uses "native" where it applies, and logs the reason where it does not.

    Raises:
        DataError: If the table is malformed, or no group's data can be fitted.
        ModelError: If the likelihood cannot be traced, or is not finite at any start, or if
            `backend="native"` does not cover it.

    Warns:
        UserWarning: Once, if any group did not converge.
    """
    data, by = resolve_grouping(data, by, batch_ndim)
    model = require_model(model).bind_weights(weights)
    chunked = ChunkedProblem(*bind_groups(model, data, by), require_seed(seed), require_backend(backend))
    model, groups = chunked.model, chunked.groups
    start_spec = StartSpec.parse(starts, model)
    settings = SearchSettings.parse(model.layout, optimizer, max_steps, min_change).apply_batch_size(batch_size, seed)
    if shared_names := parse_shared_names(shared, model, groups):
        arrays, selected_backend = run_simultaneous_fit(
            chunked, shared_names, start_spec, settings, progress, executor, checkpoint
        )
        result = Fit(arrays, GroupKeys.from_groups(groups), model, data, selected_backend)
    elif is_large_job(chunked, start_spec, settings):
        warm_start_sets = start_spec.make_warm_start_sets(model, groups)
        problems = (problem for _, problem in chunked.iterate_chunks())
        get_fingerprint = partial(compute_fingerprint, problems, start_spec, settings, warm_start_sets)
        with open_execution(progress, executor, checkpoint, get_fingerprint) as execution:
            job = LargeJob(chunked, start_spec, warm_start_sets, settings, execution)
            result = Fit(job.estimate_groups(), GroupKeys.from_groups(groups), model, data, job.backend)
    else:
        problem = build_problem(model, groups, seed, backend=backend)
        result = build_fit(run_estimation(problem, start_spec, settings, progress, executor, checkpoint), data)
    if message := format_convergence_warning(result):
        warnings.warn(message, stacklevel=2)
    return result


def run_estimation(
    problem: Problem,
    start_spec: StartSpec,
    settings: SearchSettings,
    progress: bool | Literal["auto"] = False,
    executor: Executor | None = None,
    checkpoint: StrPath | None = None,
) -> EstimationResult:
    """Run the full search, and raise if every group fails. The last three arguments are those of `fit`."""
    problem.require_valid_group()
    warm_start_sets = start_spec.make_warm_start_sets(problem.model, problem.groups)
    get_fingerprint = partial(compute_fingerprint, [problem], start_spec, settings, warm_start_sets)
    with open_execution(progress, executor, checkpoint, get_fingerprint) as execution:
        result = run_full_search(problem, start_spec, warm_start_sets, settings, execution)
    result.problem.require_valid_group()
    return result
