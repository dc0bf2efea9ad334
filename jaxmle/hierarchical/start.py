"""A first guess at the population, from a quick separate fit of each subject."""

import numpy as np

from jaxmle.estimation.candidates import find_segment_argmin
from jaxmle.estimation.report import diagnose_infeasible_group
from jaxmle.hierarchical.marginal import Marginal
from jaxmle.hierarchical.subjects import Subjects
from jaxmle.optimizers.protocol import RunResult, StoppingCriteria
from jaxmle.problem import Problem
from jaxmle.runtime import Engine

#: About how many separate climbs there are in all, and at least how many for each subject.
CLIMBS, LEAST = 1024, 3
#: How many subjects judge the guesses, and how many of their estimates are tried as the mean.
JUDGES, GUESSES = 48, 6


def separate_estimates(problem: Problem, engine: Engine) -> tuple[Problem, np.ndarray]:
    """The problem without the groups whose likelihood is nowhere finite, and a rough estimate for each group."""
    x: np.ndarray = np.full(problem.lower.shape, np.nan)

    def climb(group: np.ndarray, count: int) -> RunResult:
        case, starts = np.repeat(group, count), problem.start_sampler.sample_random_starts(group, np.arange(count))
        ends = engine.run_search(case, starts.reshape(len(case), -1), StoppingCriteria(50 + 10 * x.shape[1], 1e-3))
        finite = np.flatnonzero(np.isfinite(ends.value))
        best = finite[find_segment_argmin(case[finite], ends.value[finite])]
        x[case[best]] = ends.x[best]
        return ends

    climb(problem.valid_groups, int(np.clip(CLIMBS // len(problem.valid_groups), LEAST, 64)))
    errors = {}
    for group in problem.valid_groups[np.isnan(x[problem.valid_groups, 0])]:
        infinite = np.isneginf(climb(np.array([group]), CLIMBS).value).any()
        if np.isnan(x[group, 0]):
            errors[group] = diagnose_infeasible_group(problem, group, CLIMBS, bool(infinite))
    return problem.exclude_groups(errors), x


def begin(subjects: Subjects, estimates: np.ndarray, seed: int) -> tuple[Marginal, np.ndarray]:
    """The marginal likelihood, and the most promising of some populations."""
    population, link = subjects.population, subjects.population.link
    with np.errstate(all="ignore"):
        own = link.apply(estimates)
        gap = np.minimum(estimates - link.lower, link.upper - estimates)
    inside = population.present & (gap > 1e-6 * np.minimum(link.upper - link.lower, 1)) & np.isfinite(own)
    fresh = link.apply(subjects.problem.start_sampler.sample_random_starts(population.group, np.zeros(1, int))[:, 0])
    usable = np.where(inside, own, np.where(inside.any(0), np.nan, np.nan_to_num(fresh)))
    low, middle, high = np.nanquantile(usable, [0.25, 0.5, 0.75], axis=0)
    unit = np.where(high > low, (high - low) / 1.35, 0.1 * np.abs(middle) + 0.1)
    unit = np.where(population.bounded, np.minimum(unit, 1), unit)
    own = np.where(
        inside, own, np.where(population.linked, middle + 3 * unit * np.sign(np.nan_to_num(own - middle)), middle)
    )

    # Medians say nothing of a parameter that no one subject determines, or whose labels can be swapped.
    judges = np.sort(np.argsort(subjects.keys)[:JUDGES])
    means = np.vstack([own[judges], np.nan_to_num(fresh[judges])])
    means = np.clip(means, population.lower[: population.size], population.upper[: population.size])
    pooled, _ = subjects.loglik(judges, np.broadcast_to(means, (len(judges), *means.shape)))
    means = means[np.argsort(-pooled.sum(0), kind="stable")[:GUESSES]]
    mixed = np.where(population.linked, middle, means[0])
    guesses = [population.vector(mean, unit) for mean in [middle, mixed, *means]]
    zero = np.zeros((len(judges), len(population.random)))
    heights = np.array([subjects.climb(guess, judges, zero, 1e-2)[1] for guess in guesses])
    possible = np.isfinite(heights)
    score = heights.sum(1, where=possible) + (np.arange(len(guesses)) == 0) * len(judges) / 2
    return Marginal(subjects, own, unit, seed), guesses[np.lexsort((score, possible.sum(1)))[-1]]
