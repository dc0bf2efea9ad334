"""Maximum likelihood estimation: multi-start rounds, Newton refinement, convergence status, `fit` and `solve`."""

from jaxmle.estimation.fit import fit
from jaxmle.estimation.solve import Solution, solve

__all__ = ["Solution", "fit", "solve"]
