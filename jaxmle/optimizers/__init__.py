"""Optimizers as pure functions over a named state. They minimize.

`box_bfgs` is the default local optimizer, and an Optax transformation. In `fit`, `annealing` or any other Optax
optimizer can replace it.
"""

from jaxmle.optimizers.transformation import Annealing, BoxBFGS, annealing, box_bfgs

__all__ = ["Annealing", "BoxBFGS", "annealing", "box_bfgs"]
