"""The objective of `solve`: one program whose constants, which may be tracers, are all the data that it reads."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmle.backends import Backend, Objective, native, report_fallback, xla
from jaxmle.compiler import CompiledObjective, get_row_lengths
from jaxmle.compiler.jax_compat import get_aval, get_primitive_name
from jaxmle.compiler.tracing.jaxprs import Program, evaluate_program, iterate_equations, trace_program
from jaxmle.errors import DataError, suggest_alternatives
from jaxmle.estimation.solve_inputs import compute_traced_loglik
from jaxmle.optimizers.protocol import Evaluate, Instance, RunResult, Solver, StoppingCriteria
from jaxmle.problem.prior import compute_log_priors
from jaxmle.problem.schema import convert_trace_error
from jaxmle.problem.tracing import TracedData, UnknownColumnError
from jaxmle.runtime.objective import rank_differentiation_modes
from jaxmle.specification import Layout, Model, Param
from jaxmle.specification.pytree import build_trees


@dataclass(frozen=True, eq=False)
class TracedObjective:
    """A jaxpr from its constants and the free parameters to the log-likelihood and the log prior.

    Each method takes the values of the constants as `consts`, so that JAX can differentiate with respect to them.
    """

    jaxpr: Any
    layout: Layout
    row_count: int
    backend: Backend

    @cached_property
    def objective(self) -> Objective:
        """The negative log-posterior for a back end, whose data are the program's constants."""

        def compute_value(x: Array, instance: Instance, consts: Sequence[Any]) -> Array:
            loglik, log_prior = self._compute_log_densities(consts, x)
            return -(loglik + log_prior)

        outputs = (var for eqn in iterate_equations(self.jaxpr) for var in eqn.outvars)
        footprint = max((getattr(get_aval(var), "size", 1) for var in outputs), default=1)
        return Objective(compute_value, get_row_lengths(self.row_count, self.row_count), footprint)

    def compute_loglik(self, consts: Sequence[Any], x: Array) -> Array:
        return self._compute_log_densities(consts, x)[0]

    def make_evaluator(self, order: int, instance: Instance, consts: Sequence[Any]) -> Evaluate:
        """Return a function from a point to the objective's value and its derivatives up to `order`."""
        primitive_names = {get_primitive_name(eqn) for eqn in iterate_equations(self.jaxpr)}
        mode = rank_differentiation_modes(self.layout.coordinate_count, "scan" in primitive_names)[0]
        if "custom_vjp_call" in primitive_names:  # it has no forward mode
            mode = "reverse"
        elif "while" in primitive_names:  # it has no reverse mode
            mode = "forward"
        return xla.make_derivative_function(self.objective, xla.Differentiation(mode), order, instance, consts)

    def run_solver(
        self, solver: Solver, starts: Array, instance: Instance, consts: Sequence[Any], criteria: StoppingCriteria
    ) -> RunResult:
        """Return the result of a run from each row of `starts`, whose shape is (start_count, parameter_count)."""
        if self.backend != "xla":
            compiled: CompiledObjective | str = "`solve` on a device other than the CPU"
            if jax.default_backend() == "cpu":
                instance_specs, const_specs = jax.tree.map(
                    lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype), (instance, consts)
                )
                compiled = native.compile_derivatives(
                    self.objective, solver.order, instance_specs, const_specs, narrows_floats=False
                )
            if not isinstance(compiled, str):
                return native.run_traced(solver, self.objective, compiled, starts, instance, consts, criteria)
            report_fallback(self.objective, self.backend, compiled)
        evaluate = self.make_evaluator(solver.order, instance, consts)

        def run_from_start(start: Array) -> RunResult:
            state = xla.advance_run(
                solver, solver.init(start, instance), evaluate, instance, criteria, criteria.max_steps + 1
            )
            return solver.get_result(state, instance)

        return jax.vmap(run_from_start)(starts)

    def _compute_log_densities(self, consts: Sequence[Any], x: Array) -> list[Array]:
        return evaluate_program(Program(self.jaxpr, consts), *self.layout.unpack_params(x).values())


def trace_objective(model: Model, data: TracedData, backend: Backend) -> tuple[TracedObjective, list[Any]]:
    """Return the objective and its constants. Nothing goes into the model's cache, which would outlive the tracers."""
    layout = model.layout

    def compute_log_densities(*free_values: Array) -> list[Array]:
        free_params = dict(zip(layout.coordinate_slices, free_values, strict=True))
        fixed_params = {name: jnp.asarray(value) for name, value in layout.fixed_values.items()}
        params = build_trees(model.params, {name: (free_params | fixed_params)[name] for name in model.params})
        loglik, log_prior = compute_traced_loglik(model, params, data), sum(compute_log_priors(model, params))
        return [jnp.asarray(loglik, float), jnp.asarray(log_prior, float)]

    try:
        program = trace_program(
            compute_log_densities, *(jnp.zeros(layout.params[name].dims) for name in layout.coordinate_slices)
        )
    except UnknownColumnError as error:
        name = error.args[0]
        raise DataError(f"`data` has no numeric column {name!r}. {suggest_alternatives(name, list(data))}") from None
    except (TypeError, ValueError, LookupError) as error:
        raise convert_trace_error(model, error) from error
    if jnp.result_type(float) != np.float64:  # the limits of the log scale overflow single precision
        linear_params = {
            name: replace(param, log=False)
            for name, param in model.params.items()
            if isinstance(param, Param) and param.log
        }
        layout = Layout({**model.params, **linear_params})
    consts = [const if hasattr(const, "dtype") else np.asarray(const) for const in program.consts]
    return TracedObjective(program.jaxpr, layout, data.row_count, backend), consts
