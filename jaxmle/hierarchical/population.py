"""The population's parameters as one vector, and what it implies for each subject."""

from collections.abc import Hashable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxmle.errors import DataError, ModelError, suggest_alternatives
from jaxmle.hierarchical.covariates import centred, terms_of
from jaxmle.problem import Problem
from jaxmle.specification.layout import make_element_labels
from jaxmle.specification.link import Link

#: The limits of a logit's mean and of a logit's or logarithm's sd. Far beyond them, subjects differ by rounding alone.
FARTHEST, WIDEST = 30.0, 10.0


class Roles(NamedTuple):
    """What the user asked of each coordinate."""

    shared: np.ndarray
    covariates: dict[int, dict[str, np.ndarray]]  # each term's value for every group

    @classmethod
    def parse(cls, problem: Problem, data: Any, shared: list[str], covariates: Mapping[str, list[Hashable]]) -> Roles:
        common = np.zeros(problem.layout.coordinate_count, bool)
        for name in shared:
            common[_coordinates(problem, name, "shared")] = True
        for name, structure in problem.layout.structures.items():
            if not common[problem.layout.coordinate_slices[name]].all():
                raise ModelError(
                    f"Parameter {name!r} has a structure ({type(structure).__name__}), so it cannot differ between "
                    "subjects. Name it in `shared`, or build it in the likelihood from plain parameters."
                )
        terms: dict[int, dict[str, np.ndarray]] = {}
        for name, columns in covariates.items():
            chosen = _coordinates(problem, name, "covariates")
            if name in problem.layout.structures or (problem.lower == problem.upper)[:, chosen].all():
                raise ModelError(f"Parameter {name!r} cannot have covariates, as it is fixed or has a structure.")
            for column in columns:
                found = terms_of(problem.groups, data, column)
                terms |= {k: terms.get(k, {}) | found for k in chosen}
        return cls(common, terms)


class Population:
    """Subject `i` is at `mean[i] + factor @ z` on the link scale, where `z` is standard normal.

    The vector has each coordinate's mean, then the effects, then the entries of the factor. A diagonal entry may take
    either sign, which makes a variance of zero an ordinary point. A shared coordinate with no covariates stays on the
    user's scale, so that it can reach its bounds.
    """

    def __init__(self, problem: Problem, roles: Roles, full: bool) -> None:
        self.group, self.size = problem.valid_groups, problem.layout.coordinate_count
        lower, upper = problem.lower[self.group], problem.upper[self.group]
        self.present = lower < upper
        self.held = ~self.present.any(0)
        self.random = np.flatnonzero(~roles.shared & ~self.held)
        if not self.random.size:
            raise ModelError("Every parameter is shared or fixed, so there is no population. Use `fit`.")
        self.names = _names(problem)

        self.linked = ~self.held & (~roles.shared | np.isin(np.arange(self.size), list(roles.covariates)))
        self.link = Link(lower, upper, self.linked | ~self.present)
        self.effects: list[tuple[int, str]] = []
        columns = [np.ones((len(self.group), self.size))]
        for k in np.flatnonzero(self.linked):
            terms = {term: values[self.group] for term, values in roles.covariates.get(int(k), {}).items()}
            columns.append(centred(terms, self.present[:, k], self.names[k]))
            self.effects += [(int(k), term) for term in terms]
        self.design = np.hstack(columns)
        self.target = np.array([*range(self.size), *(k for k, _ in self.effects)])

        count = len(self.random)
        row, self.column = np.tril_indices(count) if full else np.diag_indices(count)
        self.row = self.random[row]
        #: The coordinate that each entry of the vector moves.
        self.owner = np.concatenate([self.target, self.row])
        self.bounded = self.linked & ((np.isfinite(lower) | np.isfinite(upper)) & self.present).any(0)
        self.lower, self.upper = self._limits(lower, upper)

    def mean(self, vector: np.ndarray) -> np.ndarray:
        """Subjects by coordinates."""
        return (self.design * vector[: len(self.target)]) @ np.eye(self.size)[self.target]

    def factor(self, vector: np.ndarray) -> np.ndarray:
        """Coordinates by dimensions of `z`."""
        factor = np.zeros((self.size, len(self.random)))
        factor[self.row, self.column] = vector[len(self.target) :]
        return factor

    def vector(self, mean: np.ndarray, sd: np.ndarray) -> np.ndarray:
        """The population with these means and sds of the coordinates, and no effects or correlations."""
        entries = np.where(self.row == self.random[self.column], sd[self.row], 0)
        return np.clip(np.concatenate([mean, np.zeros(len(self.effects)), entries]), self.lower, self.upper)

    def scores(self, by_mean: np.ndarray, by_factor: np.ndarray) -> np.ndarray:
        """Each subject's gradient in the vector, from those in its own mean and in the factor."""
        return np.hstack([by_mean[:, self.target] * self.design, by_factor[:, self.row, self.column]])

    def stride(self, step: np.ndarray) -> float:
        """The most that a step changes any logit or logarithm."""
        return float(np.abs(np.vstack([self.mean(step), self.factor(step).T])).max(initial=0, where=self.bounded))

    def spread_of(self, coordinate: int | np.integer) -> np.ndarray:
        """The entries of the vector that make up a coordinate's variance."""
        return len(self.target) + np.flatnonzero(self.row == coordinate)

    def _limits(self, lower: np.ndarray, upper: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        least, most = (
            lower.max(0, initial=-np.inf, where=self.present),
            upper.min(0, initial=np.inf, where=self.present),
        )
        for k in np.flatnonzero(~self.linked & (least >= most)):
            raise DataError(f"No value of the shared {self.names[k]!r} is within the bounds of every subject.")
        logit = (np.isfinite(upper - lower) & self.present).any(0)
        reach = np.where(self.held, 0, np.where(logit, FARTHEST, np.inf))
        rest = np.concatenate([np.full(len(self.effects), np.inf), np.where(self.bounded[self.row], WIDEST, np.inf)])
        plain = ~self.linked & ~self.held
        return np.append(np.where(plain, least, -reach), -rest), np.append(np.where(plain, most, reach), rest)


def as_list(names: Any, what: str) -> list[Any]:
    """One name or several, each once."""
    listed = [names] if isinstance(names, str) or not isinstance(names, Iterable) else list(names)
    if not all(isinstance(name, Hashable) for name in listed):
        raise ModelError(f"{what} must be a name or a list of names, not {names!r}.")
    return list(dict.fromkeys(listed))


def _names(problem: Problem) -> list[str]:
    layout = problem.layout
    return [
        label
        for name, part in layout.coordinate_slices.items()
        for label in (
            [name] * (part.stop - part.start)
            if name in layout.structures
            else make_element_labels(name, layout.params[name].dims)
        )
    ]


def _coordinates(problem: Problem, name: str, argument: str) -> list[int]:
    """Those of a parameter, of all its levels, or of one element. A fixed parameter has none."""
    model, names, slices = problem.model, _names(problem), problem.layout.coordinate_slices
    if name in model.params or name in model.varied:
        parts = [slices[member] for member in model.expand_param_name(name) if member in slices]
        return [k for part in parts for k in range(part.start, part.stop)]
    if name not in names:
        known = [*model.varied, *model.params, *names]
        raise ModelError(f"`{argument}` names {name!r}, which the model lacks. {suggest_alternatives(name, known)}")
    return [names.index(name)]
