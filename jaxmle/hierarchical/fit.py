"""The `fit_hierarchical` function."""

import warnings
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any, Literal

from jaxmle.data.grouping import resolve_grouping
from jaxmle.data.groups import KeyNames
from jaxmle.errors import DataError, ModelError, require_seed
from jaxmle.estimation.full_search import make_progress_bar
from jaxmle.hierarchical.maximum import maximise
from jaxmle.hierarchical.population import Population, Roles, as_list
from jaxmle.hierarchical.report import tables
from jaxmle.hierarchical.start import begin, separate_estimates
from jaxmle.hierarchical.subjects import Subjects, cases
from jaxmle.problem import Problem, make_problem
from jaxmle.problem.binding import require_model
from jaxmle.results.population import HierarchicalFit
from jaxmle.runtime import Engine
from jaxmle.specification import Model

#: The most points along one dimension, and in one subject's grid.
MOST_POINTS, MOST_NODES = 100, 2**16
#: About how many jobs a subject has at once.
STARTS = 32


def fit_hierarchical(
    model: Model,
    data: Any,
    by: KeyNames = None,
    *,
    batch_ndim: int | None = None,
    shared: str | Sequence[str] = (),
    covariates: Mapping[str, Hashable | Sequence[Hashable]] | None = None,
    covariance: Literal["diagonal", "full"] = "diagonal",
    quadrature: int | Literal["auto"] = "auto",
    seed: int = 0,
    progress: bool | Literal["auto"] = "auto",
) -> HierarchicalFit:
    """Fit a population of subjects by maximising the marginal likelihood.

    Subjects' parameters are normal on the link scale: a logit between two bounds, a logarithm beside one, and the
    parameter itself with none. The population takes the place of any prior that the model has.

    Args:
        model: Any model.
        data: A pandas or Polars frame, or a dict of arrays whose first axis is the row.
        by: The column, or a list of the columns, whose values name the subjects.
        batch_ndim: In place of `by`, the number of leading axes that index the subjects in a dict of arrays.
        shared: Parameters that do not differ at random between subjects.
        covariates: For a parameter, the columns that shift its mean. Each has one value for each subject.
        covariance: Whether subjects' parameters are independent, or correlated.
        quadrature: "auto" integrates around every peak of each subject's posterior, with as many nodes as it takes.
            A count is of Gauss-Hermite points for each parameter at the highest peak. 1 is Laplace's approximation.
        seed: Another seed draws other starts and nodes.
        progress: Whether to show a bar. "auto" shows one after a few seconds.

    Raises:
        DataError: If the table is malformed, a covariate is blank or varies within a subject, or subjects are too few.
        ModelError: If an argument names no parameter, or a `Simplex`, `Ordered` or `Covariance` is not shared.

    Warns:
        UserWarning: Once, if the fit did not converge or left subjects out.
    """
    if not isinstance(covariance, str) or covariance not in ("diagonal", "full"):
        raise ModelError(f'`covariance` must be "diagonal" or "full", not {covariance!r}.')
    if not isinstance(covariates, Mapping | None):
        raise ModelError(f'`covariates` must be a dict such as {{"w": ["patient", "age"]}}, not {covariates!r}.')
    points = _points(quadrature)
    common = as_list(() if shared is None else shared, "`shared`")
    columns = {name: as_list(given, f"The covariates of {name!r}") for name, given in (covariates or {}).items()}

    data, by = resolve_grouping(data, by, batch_ndim)
    model = require_model(model).bind_weights(None)
    problem = replace(make_problem(model, data, by, require_seed(seed)), prior=None)
    if len(problem.groups) < 2:
        raise DataError("A population needs several subjects. `by` or `batch_ndim` must identify them.")
    if problem.layout.packed_names:
        raise ModelError(f"`fit_hierarchical` cannot take a large Pytree, such as {problem.layout.packed_names[0]!r}.")
    roles = Roles.parse(problem, data, common, columns)
    _population(problem, roles, covariance, points)  # to refuse before anything is compiled
    with make_progress_bar(progress, " jobs") as bar, Engine(cases(problem), STARTS) as engine:
        problem, estimates = separate_estimates(problem, engine)
        population = _population(problem, roles, covariance, points)
        marginal, vector = begin(Subjects(problem, population, engine, bar), estimates[population.group], seed)
        maximum = maximise(marginal, vector, points)

    result = HierarchicalFit(
        **tables(problem, marginal, maximum),
        model=problem.model,
        data=data,
        by=tuple(problem.groups.by),
        shared=tuple(common),
        covariates=columns,
        covariance=covariance,
        quadrature=quadrature,
    )
    if trouble := result.list_status_warnings():
        warnings.warn(" ".join(trouble), stacklevel=2)
    return result


def _points(quadrature: Any) -> int | None:
    if isinstance(quadrature, str) and quadrature == "auto":
        return None
    if not isinstance(quadrature, Integral) or isinstance(quadrature, bool) or not 1 <= int(quadrature) <= MOST_POINTS:
        raise ModelError(f'`quadrature` must be "auto" or a count from 1 to {MOST_POINTS}, not {quadrature!r}.')
    return int(quadrature)


def _population(problem: Problem, roles: Roles, covariance: str, points: int | None) -> Population:
    problem.require_valid_group()
    if len(problem.valid_groups) < 2:
        raise DataError(f"Only one subject can be fitted. {problem.group_errors[min(problem.group_errors)]}")
    population = Population(problem, roles, covariance == "full")
    if points and (nodes := points ** len(population.random)) > MOST_NODES:
        raise ModelError(
            f"With {len(population.random)} parameters that differ between subjects, quadrature={points} needs "
            f'{nodes:,} nodes for each subject. Use "auto", or fewer points.'
        )
    return population
