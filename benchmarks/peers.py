"""Multi-start maximum likelihood with other libraries, the peers that jaxmle is compared with.

Each peer is a function `run_multistart(unconstrained_starts)`. Its argument has shape (groups, starts, parameters). It
returns each group's best log-likelihood and the elapsed seconds, which exclude compilation.
"""

import functools

import jax
import jax.numpy as jnp
import losses
import numpy as np
import optax
import optimistix
import scipy.optimize
import statsmodels.api
from harness import time_call_with_repeats
from iminuit import Minuit

#: Local optimizations in one vmapped call. With fewer groups than this, a call takes several starts for each group.
TARGET_BATCH_SIZE = 32
#: Added to the lower bound of a parameter with no upper bound, because a scale parameter must not be 0.
LOWER_BOUND_OFFSET = 1e-8
#: `optax.lbfgs` has no stopping rule, so it stops after this many steps or at this largest absolute gradient entry.
MAX_LBFGS_STEPS = 100
LBFGS_GRADIENT_TOLERANCE = 1e-3


class PeerProblem:
    """The first `max_group_count` groups of a case's data, in the form that the peers take.

    Attributes:
        case: The `cases.Case`.
        groups: A dict of columns for each group.
        bounds: The lower and upper bounds, of shape (groups, parameters, 2).
        loss: The case's function in `losses.py`.
    """

    def __init__(self, case, data, max_group_count):
        columns = {name: np.array(data[name]) for name in data}
        split_indices = np.flatnonzero(np.diff(columns.pop(case.by))) + 1 if case.by else []
        split_columns = [np.split(column, split_indices)[:max_group_count] for column in columns.values()]
        self.case = case
        self.groups = [dict(zip(columns, arrays, strict=True)) for arrays in zip(*split_columns, strict=True)]
        bounds = [
            [[bound(group) if callable(bound) else bound for bound in pair] for pair in case.bounds.values()]
            for group in self.groups
        ]
        self.bounds = np.repeat(np.array(bounds, float), np.prod(case.parameter_shape, dtype=int), axis=1)
        self.loss = getattr(losses, case.loss_name)

    def compute_loglik(self, group_index, x):
        """Evaluate one group's log-likelihood at the parameter vector `x`, with the Numba loss."""
        result = self.loss(x, *self.groups[group_index].values())
        return -(result[0] if isinstance(result, tuple) else result)


def constrain_parameters(z, bounds):
    """Map unconstrained `z`, of shape (..., parameters), into `bounds`, of shape (parameters, 2).

    The transform is a sigmoid for two finite bounds, a softplus for a lower bound alone, and otherwise the identity.
    """
    is_finite = jnp.isfinite(bounds)
    (lower, upper), (has_lower, has_upper) = jnp.where(is_finite, bounds, 0).T, is_finite.T
    return jnp.where(
        has_upper, lower + (upper - lower) * jax.nn.sigmoid(z), jnp.where(has_lower, lower + jax.nn.softplus(z), z)
    )


def make_sequential_peer(minimize, problem):
    """Return a peer that runs one local optimization at a time on the Numba loss.

    Args:
        minimize: A function `(loss, start, columns, bounds, has_gradient)` that returns the final loss.
        problem: The `PeerProblem`.
    """

    def maximize_groups(groups, starts):
        logliks = [
            [-minimize(problem.loss, x, tuple(group.values()), group_bounds, has_gradient) for x in group_starts]
            for group, group_bounds, group_starts in zip(groups, bounds, starts, strict=False)
        ]
        return np.fmax.reduce(logliks, axis=1)

    def run_multistart(unconstrained_starts):
        starts = np.asarray(jax.vmap(constrain_parameters)(unconstrained_starts, problem.bounds)).copy()
        return time_call_with_repeats(maximize_groups, problem.groups, starts)

    bounds = problem.bounds + [LOWER_BOUND_OFFSET, 0] * np.isinf(problem.bounds[..., 1:])
    parameter_count = problem.bounds.shape[1]
    first_start = np.array(
        constrain_parameters(problem.case.first_start + np.zeros(parameter_count), problem.bounds[0])
    )
    has_gradient = isinstance(problem.loss(first_start, *problem.groups[0].values()), tuple)
    maximize_groups(problem.groups[:1], [[first_start]])  # Compile before any timing.
    return run_multistart


def minimize_with_scipy(loss, start, columns, bounds, has_gradient):
    return scipy.optimize.minimize(loss, start, columns, method="L-BFGS-B", jac=has_gradient, bounds=bounds).fun


def minimize_with_migrad(loss, start, columns, bounds, has_gradient):
    if has_gradient:
        # Minuit requests the value and the gradient separately, so cache the last evaluation.
        cached_loss = functools.lru_cache(1)(lambda x_bytes: loss(np.frombuffer(x_bytes).copy(), *columns))
        minuit = Minuit(lambda x: cached_loss(x.tobytes())[0], start, grad=lambda x: cached_loss(x.tobytes())[1])
    else:
        minuit = Minuit(lambda x: loss(x, *columns), start)
    minuit.errordef, minuit.limits, minuit.strategy = Minuit.LIKELIHOOD, bounds, 0
    return minuit.migrad().fval


def minimize_with_statsmodels(loss, start, columns, bounds, has_gradient):
    """Fit statsmodels' own logistic regression, which uses only `start` and `columns`."""
    design_matrix, sign = columns
    return -statsmodels.api.Logit(sign > 0, design_matrix, hasconst=False, check_rank=False).fit(start, disp=False).llf


def make_vmapped_peer(minimize, problem):
    """Return a peer that optimizes all groups at once on the JAX likelihood, padded and masked if lengths differ.

    Args:
        minimize: A function `(loss, start)` that returns the minimizer, on the unconstrained scale.
        problem: The `PeerProblem`.
    """
    case, lengths = problem.case, np.array([len(next(iter(group.values()))) for group in problem.groups])
    padded_row_indices = [np.arange(lengths.max()) % length for length in lengths]
    data = {
        name: jnp.stack(
            [group[name][indices] for group, indices in zip(problem.groups, padded_row_indices, strict=True)]
        )
        for name in problem.groups[0]
    }
    group_args = data, jnp.asarray(problem.bounds), jnp.asarray(lengths)

    def maximize_loglik(start, columns, bounds, length):
        def compute_loss(z):
            x = constrain_parameters(z, bounds).reshape(len(case.bounds), *case.parameter_shape)
            terms = case.loglik(dict(zip(case.bounds, x, strict=True)), columns)
            return -(terms.sum(where=jnp.arange(terms.size) < length) if np.ptp(lengths) else terms.sum())

        return -compute_loss(minimize(compute_loss, start))

    @functools.cache
    def compile_batch(batch_shape):
        maximize_batch = jax.vmap(jax.vmap(maximize_loglik, (0, None, None, None)))
        executable = jax.jit(maximize_batch).lower(jnp.zeros(batch_shape), *group_args).compile()
        return lambda starts: np.asarray(executable(starts, *group_args))

    def run_multistart(unconstrained_starts):
        group_count, start_count = unconstrained_starts.shape[:2]
        # A power of two, like `start_count`, so that the batches have equal shapes.
        starts_per_batch = min(start_count, 1 << (max(TARGET_BATCH_SIZE // group_count, 1).bit_length() - 1))
        batches = np.split(unconstrained_starts, start_count // starts_per_batch, axis=1)
        results = [time_call_with_repeats(compile_batch(batch.shape), batch) for batch in batches]
        logliks, seconds = zip(*results, strict=True)
        return np.fmax.reduce(np.hstack(logliks), axis=1), sum(seconds)

    return run_multistart


def minimize_with_optimistix(loss, start):
    solver = optimistix.BFGS(rtol=1e-6, atol=1e-4)
    return optimistix.minimise(lambda z, _: loss(z), solver, start, max_steps=200 + 20 * start.size, throw=False).value


def minimize_with_optax(loss, start):
    optimizer, value_and_grad = optax.lbfgs(), optax.value_and_grad_from_state(loss)

    def take_step(carry):
        z, state = carry
        value, gradient = value_and_grad(z, state=state)
        updates, state = optimizer.update(gradient, state, z, value=value, grad=gradient, value_fn=loss)
        return z + updates, state

    def should_continue(carry):
        step_count, gradient = (optax.tree.get(carry[1], name) for name in ("count", "grad"))
        return (step_count == 0) | (
            (step_count < MAX_LBFGS_STEPS) & (jnp.abs(gradient).max() > LBFGS_GRADIENT_TOLERANCE)
        )

    return jax.lax.while_loop(should_continue, take_step, (start, optimizer.init(start)))[0]


def get_peer_factories(case):
    """Return, by name, a function from a `PeerProblem` to a peer, for each peer that applies to `case`."""
    methods = {"statsmodels": (make_sequential_peer, minimize_with_statsmodels)} if case.is_logistic_regression else {}
    methods |= {
        "SciPy with Numba": (make_sequential_peer, minimize_with_scipy),
        "iminuit with Numba": (make_sequential_peer, minimize_with_migrad),
        "Optimistix BFGS": (make_vmapped_peer, minimize_with_optimistix),
        "optax.lbfgs": (make_vmapped_peer, minimize_with_optax),
    }
    return {name: functools.partial(make_peer, minimize) for name, (make_peer, minimize) in methods.items()}
