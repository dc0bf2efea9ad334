"""The optimizer and the stopping criteria of a fit, validated and with their defaults."""

from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import optax

from jaxmle.errors import ModelError, require_count
from jaxmle.optimizers import Annealing, BoxBFGS
from jaxmle.optimizers.large_solvers import Minibatches
from jaxmle.optimizers.protocol import StoppingCriteria
from jaxmle.specification import Layout

#: BFGS's step limit is the first plus the second for each parameter, as its matrix takes a step per dimension to learn.
BFGS_BASE_STEPS, BFGS_STEPS_PER_PARAMETER = 150, 20
#: In log-likelihood units. It only has to rank the local maxima, as Newton refinement follows.
BFGS_MIN_CHANGE = 1e-5
#: A first-order optimizer takes many more steps than BFGS, and much smaller ones.
OPTAX_CRITERIA = StoppingCriteria(max_steps=2000, min_change=1e-7)
#: No Newton refinement follows L-BFGS in a large model, so it runs to within about 1e-4 standard errors.
LBFGS_CRITERIA = StoppingCriteria(max_steps=1000, min_change=1e-9)


class SearchSettings(NamedTuple):
    """How each local optimization of a search runs and stops."""

    optimizer: optax.GradientTransformation | Minibatches | None  # None for projected BFGS, or L-BFGS
    criteria: StoppingCriteria  # for runs of `optimizer`
    bfgs_criteria: StoppingCriteria  # for restarts, which always use BFGS
    is_step_limit_strict: bool  # whether the user set `max_steps`, so that a run that reaches it is not refined

    @classmethod
    def parse(
        cls, layout: Layout, optimizer: Any = None, max_steps: Any = None, min_change: Any = None
    ) -> SearchSettings:
        """Return the settings for the parameters of `layout`. The other arguments are those of `fit`."""
        if max_steps is not None:
            require_count(max_steps, "max_steps")
        if isinstance(optimizer, BoxBFGS | Annealing) and optimizer.has_bounds:
            raise ModelError("In `fit` the bounds come from the model, so `optimizer` must be created without bounds.")
        if isinstance(optimizer, BoxBFGS):
            optimizer, min_change = None, optimizer.min_change if min_change is None else min_change
        if min_change is not None and (not isinstance(min_change, Real) or not 0 <= float(min_change) < np.inf):
            raise ModelError(f"`min_change` must be a finite, non-negative number, not {min_change!r}.")
        if isinstance(optimizer, optax.MultiSteps):
            optimizer = optax.GradientTransformationExtraArgs(optimizer.init, optimizer.update)

        def override_criteria(defaults: StoppingCriteria) -> StoppingCriteria:
            return StoppingCriteria(
                max_steps or defaults.max_steps, defaults.min_change if min_change is None else min_change
            )

        bfgs_criteria = override_criteria(
            StoppingCriteria(BFGS_BASE_STEPS + BFGS_STEPS_PER_PARAMETER * layout.coordinate_count, BFGS_MIN_CHANGE)
        )
        if optimizer is None:
            criteria = override_criteria(LBFGS_CRITERIA) if layout.is_limited_memory else bfgs_criteria
        elif isinstance(optimizer, Annealing):
            criteria = override_criteria(StoppingCriteria(optimizer.schedule.steps))
        elif isinstance(optimizer, optax.GradientTransformation):
            criteria = override_criteria(OPTAX_CRITERIA)
        else:
            raise ModelError(f"`optimizer` must be an Optax optimizer, such as optax.adam(0.05), not {optimizer!r}.")
        return cls(optimizer, criteria, bfgs_criteria, max_steps is not None)

    def apply_batch_size(self, batch_size: Any, seed: int) -> SearchSettings:
        """Return the settings for these arguments of `fit`."""
        if batch_size is None:
            return self
        batch_size = require_count(batch_size, "batch_size")
        if self.optimizer is None or isinstance(self.optimizer, Annealing):
            raise ModelError(
                "`batch_size` needs an Optax optimizer that follows noisy gradients, such as "
                "optimizer=optax.adam(1e-3). The built-in optimizers need all the rows in each step."
            )
        return self._replace(optimizer=Minibatches(self.optimizer, batch_size, seed))
