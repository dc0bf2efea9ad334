"""Sample the true parameters of simulated subjects."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

from jaxmle.compiler.tracing.settings import use_standard_settings
from jaxmle.errors import SEED_BIT_COUNT, ModelError, format_list
from jaxmle.estimation.prior_normalization import BoundedPrior, compute_log_normalizer
from jaxmle.inference.replicates import Replicates
from jaxmle.problem.prior import trace_prior
from jaxmle.results.population import HierarchicalFit
from jaxmle.runtime.objective import compute_log_jacobian
from jaxmle.specification import Model, describe_invalid_value
from jaxmle.specification.layout import make_element_labels
from jaxmle.specification.link import apply_inverse_link
from jaxmle.specification.parameter import find_fixed_elements, restore_fixed_elements

#: Metropolis proposals per coordinate. Step sizes are not adapted, so only a fraction have a suitable scale.
METROPOLIS_SWEEP_COUNT = 3000
#: The range of log10 of a proposal's step on the link scale, which has no units if the coordinate has a bound.
BOUNDED_LOG_STEP_RANGE = (-2.5, 1.5)
#: The same for an unbounded coordinate. It is wide because the coordinate's units are unknown.
UNBOUNDED_LOG_STEP_RANGE = (-7, 7)

#: Each parameter's values, with shape (subjects, *dims).
type TrueParams = dict[str, np.ndarray]


def sample_from_ranges(
    model: Model, ranges: Mapping[str, Any], subject_count: int, rng: np.random.Generator
) -> TrueParams:
    """Sample each parameter in `ranges`, whose entry is a tuple `(low, high)` or a constant.

    Samples are uniform, on the log scale for a parameter that has `log=True` and a positive range. The range of a
    parameter with a formula is that of a value for every row, to which ranges of its coefficients add effects.
    """
    samples: TrueParams = {}
    for name in filter(ranges.__contains__, model.regressions):
        constant_model = model.drop_formulas([name])
        constants = sample_from_ranges(constant_model, {name: ranges[name]}, subject_count, rng)
        samples |= model.expand_param_values(constants)
    ranges = {name: entry for name, entry in ranges.items() if name not in model.regressions}
    for name, entry in [(member, ranges[key]) for key in ranges for member in model.expand_param_name(key)]:
        spec = model.get_param_spec(name)
        limits = entry if isinstance(entry, tuple) else (entry, entry)
        try:
            low, high = (
                restore_fixed_elements(spec, np.broadcast_to(np.asarray(limit, float), spec.dims)) for limit in limits
            )
        except TypeError, ValueError:
            raise ModelError(
                f"Give {name!r} a tuple (low, high) or one value of shape {spec.dims}, not {entry!r}."
            ) from None
        if reason := describe_invalid_value(spec, low) or describe_invalid_value(spec, high):
            raise ModelError(f"Cannot sample {name!r} from {entry}: {reason}.")
        if (low > high).any():
            raise ModelError(f"Cannot sample {name!r} from {entry}: expected (low, high) with low <= high.")
        # The elements of a structure share one fraction, so that a sample satisfies the constraint as both limits do.
        fraction_dims = (1,) * len(spec.dims) if name in model.layout.structures else spec.dims
        fractions = rng.random((subject_count, *fraction_dims))
        is_log_uniform = getattr(spec, "log", False) and ((low > 0) | find_fixed_elements(spec)).all()
        if is_log_uniform:
            samples[name] = low * np.divide(high, low, out=np.ones(spec.dims), where=low > 0) ** fractions
        else:
            samples[name] = low + (high - low) * fractions
    return samples


def sample_from_priors(model: Model, subject_count: int, seed: int) -> TrueParams:
    """Sample the parameters of `model` from their priors, which are flat between finite bounds by default.

    A prior is known only by its density, so each subject is the final state of its own chain of componentwise
    random-walk Metropolis on the link scale.

    Raises:
        ModelError: If the prior is improper, or if a chain finds no point of positive density.
    """
    layout = model.layout
    lower, upper = (bounds[:, None] for bounds in layout.limits)
    with use_standard_settings():
        prior = trace_prior(model)
        improper_names = [
            name
            for name, coordinate_slice in layout.coordinate_slices.items()
            if np.isinf(upper - lower)[coordinate_slice].any() and (prior is None or name not in prior.used_names)
        ]
        if improper_names:
            raise ModelError(f"To sample from the priors, give {format_list(improper_names)} a prior or finite bounds.")

        def compute_log_density(link_x: jax.Array) -> jax.Array:
            x = apply_inverse_link(link_x, lower, upper)
            log_density = compute_log_jacobian(layout, x, lower, upper)
            log_density += 0 if prior is None else prior.compute_densities(layout.unpack_params(x), layout.fixed_values)
            return jnp.where(jnp.isfinite(log_density), log_density, -jnp.inf)

        def take_metropolis_step(iteration: jax.Array, state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, ...]:
            (link_x, log_density), coordinate = state, iteration % layout.coordinate_count
            key = jax.random.fold_in(jax.random.key(seed), iteration)
            scale_draw, step_draw, acceptance_draw = jax.random.uniform(key, (3, subject_count))
            is_unbounded = jnp.asarray(np.isinf(lower) & np.isinf(upper))[coordinate]
            unbounded_log_step, bounded_log_step = (
                (high - low) * scale_draw + low for low, high in (UNBOUNDED_LOG_STEP_RANGE, BOUNDED_LOG_STEP_RANGE)
            )
            step = (2 * step_draw - 1) * 10 ** jnp.where(is_unbounded, unbounded_log_step, bounded_log_step)
            proposal = link_x.at[coordinate].add(step)
            proposal_log_density = compute_log_density(proposal)
            is_accepted = jnp.log(acceptance_draw) < proposal_log_density - log_density
            return jnp.where(is_accepted, proposal, link_x), jnp.where(is_accepted, proposal_log_density, log_density)

        initial_state = jnp.zeros((layout.coordinate_count, subject_count)), jnp.full(subject_count, -jnp.inf)
        step_count = METROPOLIS_SWEEP_COUNT * layout.coordinate_count
        link_x, log_density = jax.jit(lambda: jax.lax.fori_loop(0, step_count, take_metropolis_step, initial_state))()
        x, is_proper = np.asarray(apply_inverse_link(link_x, lower, upper)).T, np.isfinite(log_density).all()
    if is_proper and prior is not None:
        is_proper = np.isfinite(
            compute_log_normalizer(BoundedPrior(prior, layout, lower[:, 0], upper[:, 0]), x[np.argmax(log_density)])
        )
    if not is_proper:
        raise ModelError(
            "Cannot sample from the priors, as they are improper or nowhere positive. Give ranges in `params`."
        )
    return layout.unstack_elements(layout.compute_elements(x))


def sample_from_population(fit: HierarchicalFit, subjects: Replicates, seed: int) -> TrueParams:
    """Sample each of `subjects` from the population of `fit`, with the covariates of the subject that it replicates."""
    draw_seeds = np.random.default_rng(seed).integers(2**SEED_BIT_COUNT, size=subjects.draw_indices.max() + 1)
    samples = pd.concat(fit.draw_subjects(int(draw_seed)) for draw_seed in draw_seeds)
    samples = samples.fillna(0)  # for a level that a subject lacks
    samples = samples.iloc[subjects.draw_indices * len(fit.subjects) + subjects.group_ids]
    return {
        name: samples[make_element_labels(name, spec.dims)].to_numpy().reshape(-1, *spec.dims)
        for name, spec in fit.model.params.items()
    }
