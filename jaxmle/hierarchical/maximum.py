"""From a first guess to the maximum of the marginal likelihood, and the checks on it."""

from functools import partial
from typing import NamedTuple

import numpy as np

from jaxmle.errors import DataError
from jaxmle.hierarchical import rules
from jaxmle.hierarchical.ascent import (
    Ascent,
    Surface,
    ascend,
    definite,
    escape,
    information,
    outer_information,
    pressed,
)
from jaxmle.hierarchical.marginal import Marginal, Point, Sample
from jaxmle.hierarchical.population import Population
from jaxmle.status import Status

#: The most rounds of the approach, then of the finish, and the most steps in one round of that.
APPROACHES, ROUNDS, STEPS = 60, 10, 100
#: The finest level of the default rule.
LEVELS = 3
#: A point that is predicted to be this near the maximum is within half a standard error of it.
NEAR = 0.125


class Maximum(NamedTuple):
    point: Point
    information: np.ndarray
    side: np.ndarray  # for each entry of the vector, -1 or 1 if a bound holds it
    status: str
    nodes: int
    sample: Sample


def maximise(marginal: Marginal, vector: np.ndarray, points: int | None) -> Maximum:
    """By Gauss-Hermite quadrature at the mode with so many points, or with the default rule."""
    population, dimensions, level = marginal.population, marginal.dimensions, 1
    vector, matrix = _approach(marginal, vector)
    for rounds_left in reversed(range(ROUNDS)):
        automatic = partial(rules.automatic, dimensions, seed=marginal.seed)
        marginal.survey(vector)
        before = marginal.adapt(vector, automatic(level, stream=3))
        rule = rules.hermite(dimensions, points) if points else automatic(level)
        surface = partial(marginal.at, rule=rule, following=bool(points))
        start = _possible(marginal, surface(vector))

        # There is no use in climbing far past the error of the integrals.
        error = 0.0 if points else min(float(np.linalg.norm(start.logs - before)), 1)
        tolerance = float(np.clip(error**2 / 10, 1e-10, 1e-2))
        ascent = ascend(surface, population, start, matrix, tolerance, STEPS)
        vector, matrix = ascent.point.vector, ascent.matrix
        if rounds_left and ascent.point.value - start.value > (NEAR if points else np.clip(30 * error, 1e-4, 2)):
            continue
        sample = marginal.sample(vector, level)
        allowed = np.clip(len(start.logs) * rule.size / 200_000, 0.02, 0.25)  # less where nodes are few, and so cheap
        if rounds_left and points is None and level < LEVELS and _misfit(ascent.point, sample) > allowed:
            level += 1
            continue

        side = pressed(population, ascent.point, matrix)
        # A rule that is centred on modes lurches as they cross kinks or vanish, and its curvature then means little.
        lurches = _misfit(ascent.point, sample) > 0.1 or (ascent.stuck and ascent.promise > 1e-4)
        rough = surface if points and not lurches else partial(marginal.at, rule=automatic(level - 1))
        held, noisy = (side != 0) | (population.lower == population.upper), np.mean(sample.errors**2) > 0.02**2
        curvature = information(rough, population, ascent, held, bool(noisy))
        worth = max(1e-4, 10 * tolerance, 0.05 * ascent.stuck)
        higher = escape(surface, population, ascent.point, curvature, worth)
        last = ascend(surface, population, higher or ascent.point, definite(curvature, matrix), tolerance, STEPS)
        vector, matrix = last.point.vector, last.matrix
        if settled := higher is None and last.point.value - ascent.point.value < NEAR:
            break

    point = _without_slight_variances(surface, population, last.point, curvature, worth)
    sample = sample._replace(logs=sample.logs + point.logs - ascent.point.logs)
    return Maximum(point, curvature, side, _status(last, settled), rule.size, sample)


def _approach(marginal: Marginal, vector: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Get near the maximum with a rough rule, and follow the peaks after every few steps."""
    population, matrix, far = marginal.population, None, True
    surface = partial(marginal.at, rule=rules.automatic(marginal.dimensions, 0, marginal.seed))
    marginal.survey(vector)
    for _ in range(APPROACHES):
        start = _possible(marginal, surface(vector))
        matrix = outer_information(population, start) if far or matrix is None else matrix
        ascent = ascend(surface, population, start, matrix, 0.02, 2 if far else 5)
        rise = ascent.point.value - start.value
        vector, matrix, far = ascent.point.vector, ascent.matrix, rise > len(start.logs) / 2
        if rise < 1 + len(start.logs) / 100:
            break
        marginal.track(vector)
    assert matrix is not None
    return vector, matrix


def _misfit(point: Point, sample: Sample) -> float:
    """The typical error in a subject's log marginal likelihood. Estimates are off by about as many standard errors."""
    return float(np.sqrt(max(np.mean((sample.logs - point.logs) ** 2 - sample.errors**2), 0)))


def _possible(marginal: Marginal, point: Point) -> Point:
    if not np.isfinite(point.value):
        bad = np.flatnonzero(~np.isfinite(point.logs + point.scores.sum(1)))
        name = marginal.subjects.problem.groups.describe_group(marginal.population.group[bad[0]])
        raise DataError(
            f"The data of {name} ({len(bad):,} such subjects) are impossible under the populations that suit the "
            "others. If a shared parameter is limited by the data, give it that bound, as in "
            'Param(0, lambda d: d["rt"].min()).'
        )
    return point


def _without_slight_variances(
    surface: Surface, population: Population, point: Point, curvature: np.ndarray, worth: float
) -> Point:
    """Make a variance exactly zero if that costs next to nothing."""
    for coordinate in population.random:
        entries, vector = population.spread_of(coordinate), point.vector.copy()
        if vector[entries] @ curvature[np.ix_(entries, entries)] @ vector[entries] < 0.5:
            vector[entries] = 0
            point = trial if (trial := surface(vector)).value > point.value - worth else point
    return point


def _status(last: Ascent, settled: bool) -> str:
    if settled and last.promise < NEAR:
        return Status.CONVERGED.label
    return (Status.STALLED if last.stuck else Status.MAX_STEPS).label
