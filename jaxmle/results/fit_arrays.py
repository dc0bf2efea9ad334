"""The results of a fit as arrays. Frames are built from them, and inference reads them."""

from typing import NamedTuple

import numpy as np

from jaxmle.status import Status

#: In log-likelihood units. A run that ends this near a group's best value is a hit.
HIT_TOLERANCE = 1e-3


class LocalMaxima(NamedTuple):
    """Distinct local maxima, in order of group, and best first in each. They are the first axis of every array."""

    group_ids: np.ndarray
    params: dict[str, np.ndarray]
    loglik: np.ndarray
    logpost: np.ndarray | None  # only with a prior
    n_hits: np.ndarray

    @property
    def objective(self) -> np.ndarray:
        """The maximized value: `logpost` if there is a prior, and otherwise `loglik`."""
        return self.loglik if self.logpost is None else self.logpost

    @property
    def rank(self) -> np.ndarray:
        """Each maximum's index within its group."""
        return np.arange(len(self.group_ids)) - np.searchsorted(self.group_ids, self.group_ids)

    def take_rows(self, rows: np.ndarray) -> LocalMaxima:
        """Return the maxima that `rows`, a mask or indices, selects."""
        params = {name: values[rows] for name, values in self.params.items()}
        logpost = None if self.logpost is None else self.logpost[rows]
        return LocalMaxima(self.group_ids[rows], params, self.loglik[rows], logpost, self.n_hits[rows])


class PilotReport(NamedTuple):
    """How a pilot, which is the full search on a sample of the groups, set the number of starts for the others."""

    pilot_group_count: int
    required_hit_count: int | None  # the hits that end a short search; None if every group needs the full search
    audit_group_count: int  # the groups that got the full search to check the result of their short search
    audit_miss_count: int  # those of them in which it found a higher maximum
    full_search_group_count: int  # for any reason, including the pilot and the audit
    is_single_precision: bool  # whether the short search ran in float32


class SharedReport(NamedTuple):
    """What a simultaneous fit adds to the groups' results."""

    names: tuple[str, ...]  # of the shared parameters
    is_shared: np.ndarray  # by element
    parameter_count: int  # of free shared coordinates, which `n_params` divides among the fitted groups
    status: int  # the code of the `Status` of the shared parameters
    loadings: np.ndarray  # groups by elements by shared coordinates. Two groups covary by `loadings[i] @ loadings[j].T`
    surplus_log_prior: float  # the part of the shared parameters' log prior that each group's `logpost` leaves out
    start_count: int
    secondary_x: np.ndarray  # the other maxima, best first, by shared coordinates
    secondary_gaps: np.ndarray  # how much lower each of them is
    singular_group_ids: np.ndarray  # the groups that the shared estimate ignores, as their likelihood is unbounded


class FitArrays(NamedTuple):
    """Every array but those of `secondary_maxima` has the groups as its first axis. Elements are as in `Layout`.

    Any array may be a read-only, strided or broadcast view, and a count may have any integer type. So never write to
    one, and pass counts through `widen_counts` before integer arithmetic.
    """

    params: dict[str, np.ndarray]  # NaN for a failed group, and for a level that a group lacks
    standard_errors: np.ndarray  # groups by elements
    inverse_information: np.ndarray  # groups by elements by elements, or by 0 by 0 if errors were not computed
    is_at_bound: np.ndarray  # groups by elements
    is_unidentified: np.ndarray  # groups by elements
    lower: np.ndarray  # groups by elements
    upper: np.ndarray
    status: np.ndarray  # the codes of `Status`
    loglik: np.ndarray
    logpost: np.ndarray | None  # only with a prior
    log_evidence: np.ndarray | None  # with a prior, or the flat one that `compare` implies
    n_obs: np.ndarray
    n_params: np.ndarray
    n_starts: np.ndarray
    n_hits: np.ndarray
    secondary_maxima: LocalMaxima  # all but the estimates
    error_messages: dict[int, str]  # by failed group, in ascending order
    pilot: PilotReport | None = None
    shared: SharedReport | None = None

    @property
    def maxima(self) -> LocalMaxima:
        """All local maxima, with each group's estimate first. Every read builds new arrays."""
        secondary, fitted_ids = self.secondary_maxima, np.flatnonzero(~self.is_failed)
        positions = np.searchsorted(fitted_ids, secondary.group_ids, side="right")

        def merge_values(estimate_values: np.ndarray, secondary_values: np.ndarray) -> np.ndarray:
            return np.insert(estimate_values[fitted_ids], positions, secondary_values, axis=0)

        # A group's `n_hits` includes those of the maxima that tie with its estimate.
        hit_counts = self.n_hits.astype(np.int64)
        is_tied = secondary.objective >= self.objective[secondary.group_ids] - HIT_TOLERANCE
        np.subtract.at(hit_counts, secondary.group_ids[is_tied], secondary.n_hits[is_tied])
        return LocalMaxima(
            np.insert(fitted_ids, positions, secondary.group_ids),
            {name: merge_values(values, secondary.params[name]) for name, values in self.params.items()},
            merge_values(self.loglik, secondary.loglik),
            None if self.logpost is None else merge_values(self.logpost, secondary.objective),
            merge_values(hit_counts.clip(0), secondary.n_hits),
        )

    @property
    def objective(self) -> np.ndarray:
        """The maximized value: `logpost` if there is a prior, and otherwise `loglik`."""
        return self.loglik if self.logpost is None else self.logpost

    @property
    def has_errors(self) -> bool:
        """Whether standard errors were computed. They are all NaN otherwise, and `is_unidentified` says nothing."""
        return self.inverse_information.shape[1] > 0

    @property
    def aic(self) -> np.ndarray:
        return 2 * (self.n_params - self.loglik)

    @property
    def bic(self) -> np.ndarray:
        with np.errstate(invalid="ignore"):  # a group whose terms are all masked has no penalty
            log_counts = np.log(np.where(self.n_obs == 0, 1, self.n_obs), dtype=float)
            bic = self.n_params * log_counts - 2 * self.loglik
        if self.shared is not None:  # a shared parameter is estimated from the observations of all groups
            counts = self.n_obs[~self.is_failed]
            bic += self.shared.parameter_count / len(counts) * (np.log(max(counts.sum(), 1)) - log_counts)
        return bic

    @property
    def is_converged(self) -> np.ndarray:
        return self.status == Status.CONVERGED

    @property
    def is_failed(self) -> np.ndarray:
        return self.status == Status.FAILED

    @property
    def is_unbounded(self) -> np.ndarray:
        return self.status == Status.UNBOUNDED

    @property
    def is_identified(self) -> np.ndarray:
        return is_identified(self.status, self.is_unidentified)


def widen_counts(values: np.ndarray) -> np.ndarray:
    """Return `values` as int64 if they are integers, and otherwise unchanged."""
    return values.astype(np.int64, copy=False) if values.dtype.kind in "iu" else values


def is_identified(status: np.ndarray, is_unidentified: np.ndarray) -> np.ndarray:
    """Return whether each group has a maximum that determines every element. `is_unidentified` is by elements too."""
    return ~is_unidentified.any(1) & (status != Status.FAILED) & (status != Status.UNBOUNDED)


def is_below_singularity(status: np.ndarray, standard_errors: np.ndarray, is_unidentified: np.ndarray) -> np.ndarray:
    """Return whether each group's estimate is a regular maximum of a likelihood that has a singularity elsewhere."""
    return (status == Status.UNBOUNDED) & np.isfinite(standard_errors).any(1) & ~is_unidentified.any(1)
