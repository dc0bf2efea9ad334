"""Evaluate the log-likelihood at given parameters."""

import warnings
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from jaxmle.data.grouping import resolve_grouping
from jaxmle.data.groups import KeyNames
from jaxmle.inference.batches import flatten_batch_params
from jaxmle.problem import make_problem
from jaxmle.problem.binding import require_model
from jaxmle.problem.user_parameters import broadcast_params
from jaxmle.results.group_keys import GroupKeys
from jaxmle.results.wording import format_group_count
from jaxmle.specification import Model


def evaluate(
    model: Model,
    params: Mapping[str, ArrayLike] | pd.DataFrame,
    data: Any,
    by: KeyNames = None,
    *,
    batch_ndim: int | None = None,
    weights: Hashable | None = None,
) -> Any:
    """Compute the log-likelihood at the given parameters, without any prior.

    Args:
        model: The model.
        params: Each parameter's value, for all groups or with leading axes of groups, as in `Fit.params`,
            or a frame like `Fit.table`. A fixed parameter keeps its value. Other bounds are not enforced.
        data: A pandas, Polars or Arrow table, or a dict of columns. It is validated as in `fit`.
        by: The key column, or a list of the key columns, whose values identify the groups.
        batch_ndim: In place of `by`, the number of leading axes that index the groups in a dict of arrays.
        weights: A column of frequency weights, as for `fit`.

    Returns:
        A scalar, or with `by` an array with an entry for each group, in sorted key order. With `batch_ndim`, an array
        of the batch shape, to which `params` and `data` broadcast.

    Warns:
        UserWarning: If some groups fail validation. Their entries are NaN.
    """
    data, by = resolve_grouping(data, by, batch_ndim)
    params, data = flatten_batch_params(require_model(model), params, data)
    problem = make_problem(model.bind_weights(weights), data, by)
    groups, errors = problem.groups, problem.group_errors
    group_params = broadcast_params(problem.model, params, groups)
    if errors:
        first_error = errors[min(errors)]
        if not problem.blocks:
            raise first_error
        total = format_group_count(groups.by, len(groups))
        warnings.warn(f"The log-likelihood is NaN for {len(errors):,} of {total}. {first_error}", stacklevel=2)

    loglik = problem.compute_loglik(np.arange(len(groups)), group_params)
    return loglik.reshape(GroupKeys.from_groups(groups).batch_shape)[()]
