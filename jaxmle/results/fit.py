"""The result of a fit."""

from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from jaxmle.backends import SelectedBackend
from jaxmle.errors import ModelError
from jaxmle.results.coefficients import compute_coefficients
from jaxmle.results.fit_arrays import FitArrays, widen_counts
from jaxmle.results.frames import make_long_frame
from jaxmle.results.group_keys import GroupKeys
from jaxmle.results.shared import make_shared_table
from jaxmle.results.summary import summarize_fit
from jaxmle.specification import Layout, Model, Pytree
from jaxmle.specification.pytree import build_trees
from jaxmle.status import decode_statuses


@dataclass(frozen=True, eq=False, repr=False)
class Fit:
    """Estimates, with their standard errors and convergence diagnostics. Print it for a summary.

    With `by`, arrays have a leading axis of groups in sorted key order. Without it they have none. With
    `batch_ndim`, their leading axes are those of the batch.

    Attributes:
        params: Each parameter's estimate. That of a `Pytree` is a tree of the same structure.
        se: Its standard error. NaN where that is not valid: on a bound, along a flat direction, at a nonsmooth point,
            or for a fixed parameter. A model with more than 500 parameters has none: use `covariance` or `confint`.
        loglik: The log-likelihood at exactly `params`, without any prior.
        status: "converged", "stalled", "max_steps", "unbounded" or "failed".
        table: One row for each group, indexed by its key.
        coefficients: One row for each group and free parameter: the group keys, `param`, `estimate`, `se`, the Wald
            test against zero (`z`, `p_value`) and the 95% Wald interval within the bounds (`lower`, `upper`). The
            test is NaN unless zero is strictly between the bounds, and all four are NaN where `se` is.
        optima: Each group's best distinct local maxima, highest first.
        unidentified: For each group, the parameters that its data do not determine, separated by commas.
        failures: For each group that failed, the error message.
        shared: The `estimate`, `se` and `at_bound` of each shared parameter, which `params` repeats for each group.
        inverse_information: The matrices from which `se` is computed, always with an axis of groups or the batch
            axes. Prefer `covariance`.
        limits: The lower and the upper bounds, with the same leading axes and then the elements that were optimized.
        by: The key columns. For a batch of arrays they are "axis0", "axis1", ..., and the keys are positions.
        batch_shape: The shape of `loglik`, which is that of the leading axes of each array in `params` and `se`.
        model: The model that was fitted.
        data: The table or the arrays that it was fitted to.
        backend: The back end that ran the optimizer: "native" or "xla".
    """

    arrays: FitArrays
    group_keys: GroupKeys
    model: Model
    data: Any
    backend: SelectedBackend

    @property
    def by(self) -> tuple[Hashable, ...]:
        return self.group_keys.names

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return self.group_keys.batch_shape

    @cached_property
    def index(self) -> pd.Index:
        return self.group_keys.make_index()

    @cached_property
    def params(self) -> dict[str, Any]:
        return self._export_params(self.arrays.params)

    @cached_property
    def se(self) -> dict[str, Any]:
        return self._export_params(self._standard_errors)

    @cached_property
    def loglik(self) -> Any:
        return self._export_array(self.arrays.loglik)

    @cached_property
    def status(self) -> Any:
        return self._export_array(decode_statuses(self.arrays.status))

    @cached_property
    def table(self) -> pd.DataFrame:
        arrays, layout = self.arrays, self.model.layout
        is_examined = arrays.is_converged if layout.is_limited_memory else True  # by its Hessian
        columns = {
            **layout.make_columns(arrays.params),
            **{f"{label}_se": column for label, column in layout.make_columns(self._standard_errors).items()},
            "loglik": arrays.loglik,
            "n_obs": widen_counts(arrays.n_obs),
            "n_params": widen_counts(arrays.n_params),
            "aic": arrays.aic,
            "bic": arrays.bic,
            "status": decode_statuses(arrays.status),
            "at_bound": _join_labels(layout, arrays.is_at_bound),
            "identified": arrays.is_identified & is_examined if arrays.has_errors else None,
            "n_starts": widen_counts(arrays.n_starts),
            "n_hits": widen_counts(arrays.n_hits),
            "logpost": arrays.logpost,
            "log_evidence": arrays.log_evidence,
        }
        return _make_frame(columns, self.index)

    @cached_property
    def coefficients(self) -> pd.DataFrame:
        return make_long_frame(self.index, "param", self.model.layout.free_labels, compute_coefficients(self))

    @cached_property
    def optima(self) -> pd.DataFrame:
        maxima = self.arrays.maxima
        columns = {"loglik": maxima.loglik, "logpost": maxima.logpost, "n_hits": maxima.n_hits}
        return _make_frame(
            self.model.layout.make_columns(maxima.params) | columns, self.index[maxima.group_ids] if self.by else None
        )

    @cached_property
    def unidentified(self) -> pd.Series:
        return pd.Series(_join_labels(self.model.layout, self.arrays.is_unidentified), self.index)

    @cached_property
    def failures(self) -> pd.Series:
        messages = self.arrays.error_messages
        return pd.Series(list(messages.values()), self.group_keys.make_index(np.fromiter(messages, int)), dtype=object)

    @cached_property
    def shared(self) -> pd.DataFrame:
        return make_shared_table(self)

    @cached_property
    def inverse_information(self) -> np.ndarray:
        return self._export_by_group(self.arrays.inverse_information)

    @cached_property
    def limits(self) -> tuple[np.ndarray, np.ndarray]:
        return self._export_by_group(self.arrays.lower), self._export_by_group(self.arrays.upper)

    def __getstate__(self) -> dict[str, Any]:
        """Omit the cached `params` and `se` if they hold trees, whose constant leaves only a `Pytree` can pickle."""
        has_tree = any(isinstance(spec, Pytree) for spec in self.model.params.values())
        return {name: value for name, value in vars(self).items() if not (has_tree and name in ("params", "se"))}

    def __repr__(self) -> str:
        return summarize_fit(self).render_text()

    def _repr_html_(self) -> str:
        return summarize_fit(self).render_html()

    @property
    def _standard_errors(self) -> dict[str, np.ndarray]:
        layout = self.model.layout
        return layout.unstack_elements(self.arrays.standard_errors, dict.fromkeys(layout.fixed_values, np.nan))

    def _export_params(self, params: dict[str, np.ndarray]) -> dict[str, Any]:
        return build_trees(self.model.params, {name: self._export_array(params[name]) for name in self.model.params})

    def _export_array(self, values: np.ndarray) -> Any:
        """Return a copy, so that a user's changes to it cannot reach inference, with the groups in `batch_shape`."""
        return values.copy().reshape(self.batch_shape + values.shape[1:])[()]

    def _export_by_group(self, values: np.ndarray) -> np.ndarray:
        """Like `_export_array`, but a fit without keys keeps its axis of one group."""
        return self._export_array(values) if self.by else values.copy()


def require_fit(fit: Any) -> Fit:
    """Return `fit`, or raise `ModelError` if it is not a `Fit`."""
    if not isinstance(fit, Fit):
        raise ModelError(f"Expected the result of `fit`, not a {type(fit).__name__}.")
    return fit


def _make_frame(columns: dict[str, Any], index: pd.Index | None) -> pd.DataFrame:
    """Return a frame of those `columns` that are not None."""
    return pd.DataFrame({name: values for name, values in columns.items() if values is not None}, index)


def _join_labels(layout: Layout, mask: np.ndarray) -> np.ndarray:
    """Return, for each row of `mask` (rows by elements), their labels separated by commas."""
    texts, rows = np.full(len(mask), "", object), np.flatnonzero(mask.any(1))
    packed = np.packbits(mask[rows], axis=1)
    row_keys = packed.view(f"V{packed.shape[1]}").ravel()  # so that each distinct row is joined only once
    _, first_indices, pattern_ids = np.unique(row_keys, return_index=True, return_inverse=True)
    patterns = mask[rows[first_indices]]
    texts[rows] = np.array([",".join(layout.select_labels(pattern)) for pattern in patterns], object)[pattern_ids]
    return texts
