"""Each subject's marginal likelihood by a rule around its peaks, with the exact gradient of that sum."""

from typing import NamedTuple

import numpy as np
from scipy.special import softmax

from jaxmle.hierarchical.peaks import SLOTS, STEP, Peaks, smoother, times
from jaxmle.hierarchical.rules import Rule
from jaxmle.hierarchical.subjects import Subjects

#: Nodes times coordinates in hand at once.
SLAB = 2**19


class Integrals(NamedTuple):
    """One for each peak. Over a subject's peaks, they add up to its marginal likelihood."""

    log: np.ndarray
    by_mean: np.ndarray  # the gradient of `log`
    by_factor: np.ndarray
    shift: np.ndarray  # better values for those of `Peaks`
    stretch: np.ndarray
    moments: np.ndarray  # the posterior's mean and variance on the user's scale, if they were asked for


def integrate(
    subjects: Subjects, vector: np.ndarray, peaks: Peaks, rule: Rule, following: bool = False, moments: bool = False
) -> Integrals:
    """With `following`, the gradient is for peaks that are found afresh for every population, as in lme4."""
    mean, factor = subjects.population.mean(vector), subjects.population.factor(vector)
    together = max(SLAB // (rule.size * len(factor)), SLOTS)
    cuts = [*np.unique(np.searchsorted(peaks.subject, peaks.subject[::together])), len(peaks.subject)]
    with np.errstate(all="ignore"):
        parts = [
            _integrate(subjects, mean, factor, peaks.rows(part), rule, following, moments)
            for part in map(slice, cuts, cuts[1:], strict=False)
        ]
    return Integrals(*map(np.concatenate, zip(*parts, strict=True)))


def totals(subject: np.ndarray, log: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Each subject's log marginal likelihood, and each peak's share of it."""
    total = np.full(count, -np.inf)
    np.logaddexp.at(total, subject, log)
    return total, np.exp(log - np.where(np.isfinite(total), total, 0)[subject])


def averaged(subject: np.ndarray, share: np.ndarray, values: np.ndarray, count: int) -> np.ndarray:
    """For each subject, the weighted mean of its peaks' values."""
    total = np.zeros((count, *values.shape[1:]))
    np.add.at(total, subject, np.where(share > 0, share * values.T, 0).T)
    return total


def _integrate(
    subjects: Subjects, mean: np.ndarray, factor: np.ndarray, peaks: Peaks, rule: Rule, following: bool, moments: bool
) -> Integrals:
    normal = peaks.normal(mean, factor)
    centre, root = normal.centre, normal.root
    standard, log_weights = rule.for_subjects(subjects.keys[peaks.subject])
    t = peaks.shift[:, None] + standard @ peaks.stretch.mT
    z = centre[:, None] + t @ root.mT
    x = mean[peaks.subject, None] + z @ factor.T
    loglik, gradient = subjects.loglik(peaks.subject, x)
    _apportion(peaks, x, loglik, gradient)
    terms = loglik - np.einsum("nki,nki->nk", z, z) / 2 + log_weights
    top = np.nan_to_num(terms.max(1), neginf=0)
    weight = np.exp(terms - top[:, None])
    log = top + np.log(weight.sum(1)) + np.linalg.slogdet(root @ peaks.stretch)[1]
    weight = (weight / np.maximum(weight.sum(1, keepdims=True), 1e-300))[:, :, None]

    # The gradient with the nodes held in `z`, and then what comes of their following the centre and the root.
    pulls, identity = weight * gradient, np.eye(factor.shape[1])
    by_mean, by_factor, slopes = pulls.sum(1), pulls.mT @ z, pulls @ factor - weight * z
    by_centre, lower = slopes.sum(1), np.tril(t.mT @ slopes @ root + identity) * (1 - identity / 2)
    by_precision = normal.uneased(-root @ (lower + lower.mT) @ root.mT / 2)
    if following:
        twist = _twist(subjects, peaks, factor, root, by_precision)
        by_mean, by_centre = by_mean + twist, by_centre + twist @ factor
        by_factor += twist[:, :, None] * centre[:, None]
    lead, stiffness = times(normal.give, by_centre), peaks.information @ factor
    crossed = lead[:, :, None] * centre[:, None]
    by_factor += peaks.slope_at(mean[peaks.subject])[:, :, None] * lead[:, None]
    by_factor += stiffness @ (2 * by_precision - crossed - crossed.mT)
    by_mean -= times(stiffness, lead)

    # Few effective nodes say little about the shape, which then stays near what it was.
    shift, trust = (weight.mT @ t)[:, 0], 1 / (1 + 2 * len(identity) * (weight**2).sum(1, keepdims=True))
    spread = trust * ((weight * t).mT @ t - shift[:, :, None] * shift[:, None])
    stretch = np.linalg.cholesky(spread + (1 - trust) * peaks.stretch @ peaks.stretch.mT + 1e-12 * identity)
    summary = np.zeros((len(x), 2, 0))
    if moments:
        values = np.where(weight > 0, subjects.population.link.get_rows(peaks.subject[:, None]).apply_inverse(x), 0)
        average = weight.mT @ values
        summary = np.hstack([average, weight.mT @ (values - average) ** 2])
    return Integrals(log, by_mean, by_factor, shift, stretch, summary)


def _apportion(peaks: Peaks, x: np.ndarray, loglik: np.ndarray, gradient: np.ndarray) -> None:
    """Where a subject has several peaks, leave each its own part of the likelihood. The parts sum to one."""
    first, count = np.searchsorted(peaks.subject, peaks.subject), np.bincount(peaks.subject)[peaks.subject]
    if not (own := np.flatnonzero(count > 1)).size:
        return
    slot = np.arange(count.max())[:, None]
    rivals = peaks.rows(first[own] + np.minimum(slot, count[own] - 1))
    away = x[own] - rivals.x[:, :, None]
    slope = rivals.gradient[:, :, None] - away @ rivals.information
    height = rivals.loglik[:, :, None] + (away * (slope + rivals.gradient[:, :, None])).sum(-1) / 2
    part = softmax(np.where((slot < count[own])[:, :, None], height, -np.inf), axis=0)
    mine = own - first[own], np.arange(len(own))
    loglik[own] += np.log(part[mine])
    gradient[own] += slope[mine] - (part[..., None] * slope).sum(0)


def _twist(
    subjects: Subjects, peaks: Peaks, factor: np.ndarray, root: np.ndarray, by_precision: np.ndarray
) -> np.ndarray:
    """The gradient that comes of the curvature's changing with the mode: third derivatives, as differences."""
    whiten = np.linalg.inv(root)
    weights, vectors = np.linalg.eigh(whiten @ by_precision @ whiten.mT)
    moves = STEP * (factor @ root @ vectors).mT[:, None] * np.array([1, 2, -1, -2])[:, None, None]
    _, slopes = subjects.loglik(peaks.subject, peaks.x[:, None, None] + moves)
    ahead, behind = (slopes[:, k + 1] - 2 * slopes[:, k] + peaks.gradient[:, None] for k in (0, 2))
    return -(weights[:, None] @ smoother(ahead, behind))[:, 0] / STEP**2
