"""Hash the inputs of a fit, so that a checkpoint is reused only by an equivalent call."""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmle.compiler.tracing.digest import compute_digest
from jaxmle.compiler.tracing.jaxprs import has_callback, trace_program
from jaxmle.compiler.tracing.settings import use_standard_settings
from jaxmle.estimation.settings import SearchSettings
from jaxmle.estimation.start_spec import StartSpec
from jaxmle.optimizers import Annealing
from jaxmle.optimizers.large_solvers import Minibatches
from jaxmle.optimizers.optax_solver import init_optimizer, update_optimizer
from jaxmle.problem import Problem
from jaxmle.problem.user_parameters import WarmStarts
from jaxmle.runtime import make_batches
from jaxmle.runtime.checkpoint import Fingerprint
from jaxmle.version import __version__


def compute_fingerprint(
    chunks: Iterable[Problem], start_spec: StartSpec, settings: SearchSettings, warm_start_sets: list[WarmStarts]
) -> Fingerprint:
    """Return the fingerprint of a search of all `chunks`. `warm_start_sets` has the starts from each frame."""
    fingerprints = [_compute_chunk_fingerprint(problem, start_spec, settings) for problem in chunks]
    software, data, model, chunk_settings = zip(*fingerprints, strict=True)
    return Fingerprint(
        software[0], compute_digest(data), compute_digest(model), compute_digest(chunk_settings, warm_start_sets)
    )


def _compute_chunk_fingerprint(problem: Problem, start_spec: StartSpec, settings: SearchSettings) -> Fingerprint:
    batches, layout = make_batches(problem, np.arange(len(problem.groups))), problem.layout
    platform = jax.device_put(0).device.platform
    data = [(batch.instance_ids, batch.data, batch.term_mask) for batch in batches]
    programs = [(batch.programs, batch.likelihood.factor, batch.args) for batch in batches]
    input_names = list(layout.params), problem.prior and problem.prior.used_names
    parameter_specs = [
        (type(layout.params[name]).__name__, name, box.log, box.start) for name, box in layout.coordinate_params.items()
    ]
    start_values = problem.start_functions.compute_values() if problem.start_functions else None
    callback_terms = _evaluate_callback_terms(problem) if problem.blocks else None
    return Fingerprint(
        software=f"jaxmle {__version__} and jax {jax.__version__} on a {platform.upper()}",
        data=compute_digest(problem.groups.hashes, problem.groups.lengths, data),
        model=compute_digest(
            programs,
            input_names,
            callback_terms,
            layout.fixed_values,
            parameter_specs,
            problem.lower,
            problem.upper,
            start_values,
        ),
        settings=compute_digest(
            start_spec.is_auto,
            start_spec.random_count,
            start_spec.explicit_starts,
            problem.start_sampler.seed,
            _describe_optimizer(settings.optimizer, layout.coordinate_count),
            problem.backend,
            (*map(float, settings.criteria), settings.is_step_limit_strict),
        ),
    )


def _evaluate_callback_terms(problem: Problem) -> np.ndarray | None:
    """Return one group's terms at a few points if the likelihood has Python callbacks, which its program hides."""
    block = problem.blocks[0]
    with use_standard_settings():
        return (
            problem.block_builder.probe_terms(block.take_groups(np.zeros(1, int)))
            if has_callback(block.likelihood.program)
            else None
        )


def _describe_optimizer(optimizer: Any, parameter_count: int) -> Any:
    """Return what identifies `optimizer`: its annealing schedule, or the program of its first update."""
    if optimizer is None:
        return None
    if isinstance(optimizer, Minibatches):
        return _describe_optimizer(optimizer.optimizer, parameter_count), optimizer.batch_size
    if isinstance(optimizer, Annealing):
        return repr(optimizer.schedule)

    def compute_first_update(x: jax.Array, value: jax.Array) -> Any:
        placeholders = {"value_fn": jnp.sum, "obj_fn": jnp.sum, "grad_fn": lambda point, _: point}
        return update_optimizer(optimizer, *init_optimizer(optimizer, x), x, value=value, **placeholders)

    with use_standard_settings():
        return trace_program(compute_first_update, np.zeros(parameter_count), np.zeros(()))
