"""Subjects as cases of the engine. All that is asked of them runs in one compiled program."""

from typing import Any

import numpy as np
from tqdm import tqdm

from jaxmle.hierarchical.population import Population
from jaxmle.optimizers.protocol import StoppingCriteria
from jaxmle.problem import Problem
from jaxmle.runtime import Batch, Engine, make_batches
from jaxmle.runtime.objective import PopulationArgs
from jaxmle.specification.link import Link

#: BFGS scales an open variable by its size, so `z` is climbed this far from zero.
ORIGIN = 16.0


def cases(
    problem: Problem,
    least: Any = None,
    most: Any = None,
    *,
    offset: Any = 0.0,
    origin: Any = 0.0,
    linked: Any = False,
    normal: Any = False,
    factor: Any = None,
) -> list[Batch]:
    """A case for each group. By default, it is the group's own likelihood on the user's scale."""
    shape = problem.lower.shape
    offset, origin, linked, normal = (np.broadcast_to(value, shape) for value in (offset, origin, linked, normal))
    factor = np.broadcast_to(np.eye(shape[1]) if factor is None else factor, shape + shape[1:])
    population = PopulationArgs(Link(problem.lower, problem.upper, linked), offset, factor, origin, normal)
    bounds = [None if bound is None else np.broadcast_to(bound, shape) for bound in (least, most)]
    return make_batches(problem, np.arange(shape[0]), *bounds, population=population)


class Subjects:
    """Every method takes each job's subject, in ascending order."""

    def __init__(self, problem: Problem, population: Population, engine: Engine, bar: tqdm) -> None:
        self.problem, self.population, self.engine, self.bar = problem, population, engine, bar
        self.keys = problem.groups.hashes[population.group]
        self._linked = self._for_groups(population.link.is_linked)
        self._plain = cases(
            problem,
            np.where(self._linked, -np.inf, problem.lower),
            np.where(self._linked, np.inf, problem.upper),
            linked=self._linked,
        )

    def __len__(self) -> int:
        return len(self.keys)

    def loglik(self, subject: np.ndarray, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The log-likelihood and its gradient at an array of points for each entry, on the link scale."""
        self.engine.batches = self._plain
        case = np.repeat(self.population.group[subject], np.prod(points.shape[1:-1], dtype=int))
        found = self.engine.evaluate_points(case, points.reshape(-1, points.shape[-1]))
        self.bar.update(len(case))
        value = np.where(np.isfinite(found.value), -found.value, -np.inf)
        gradient = np.where(np.isfinite(found.gradient) & np.isfinite(value)[:, None], -found.gradient, 0)
        return value.reshape(points.shape[:-1]), gradient.reshape(points.shape)

    def climb(
        self, vector: np.ndarray, subject: np.ndarray, z: np.ndarray, min_change: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """The mode of the posterior that each start leads to, and its height."""
        population, size = self.population, self.population.size
        normal, factor = np.isin(np.arange(size), population.random), np.zeros((size, size))
        factor[:, population.random] = population.factor(vector)
        self.engine.batches = cases(
            self.problem,
            np.where(normal, -np.inf, ORIGIN),
            np.where(normal, np.inf, ORIGIN),
            offset=self._for_groups(population.mean(vector)),
            origin=ORIGIN,
            linked=self._linked,
            normal=normal,
            factor=factor,
        )
        starts = np.full((len(z), size), ORIGIN)
        starts[:, normal] += z
        ends = self.engine.run_search(
            population.group[subject], starts, StoppingCriteria(100 + 20 * z.shape[1], min_change)
        )
        self.bar.update(len(z))
        return ends.x[:, normal] - ORIGIN, np.where(np.isfinite(ends.value), -ends.value, -np.inf)

    def _for_groups(self, rows: np.ndarray) -> np.ndarray:
        whole = np.zeros(self.problem.lower.shape, rows.dtype)
        whole[self.population.group] = rows
        return whole
