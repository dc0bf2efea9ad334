"""A log-likelihood with its named parameters."""

import copy
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from types import MappingProxyType
from typing import Any, ClassVar, Self

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from jaxmle.data import Groups, Table
from jaxmle.errors import ModelError, suggest_alternatives
from jaxmle.specification.arguments import is_name, list_names
from jaxmle.specification.fixing import fix_element, fix_parameter, split_element_label
from jaxmle.specification.layout import Layout
from jaxmle.specification.parameter import (
    Param,
    ParameterSpec,
    parse_parameter_spec,
    require_valid_prior,
)
from jaxmle.specification.pytree import Pytree
from jaxmle.specification.regression import Regression
from jaxmle.specification.snapshot import TraceCache
from jaxmle.specification.task import Task
from jaxmle.specification.variation import (
    Variation,
    encode_varied_columns,
    expand_varied_params,
    get_base_name,
    select_row_params,
)

#: The columns of `Fit.table` that are not parameters.
RESERVED_NAMES = frozenset(
    "loglik n_obs n_params aic bic status at_bound identified n_starts n_hits logpost log_evidence".split()  # noqa: SIM905
)
#: The attributes of a model, a trial model and a parameter that can hold the user's code.
FUNCTION_ATTRIBUTES = (
    "loglik",
    "log_prior",
    "simulate",
    "predict",
    "n_obs",
    "task",
    "init",
    "on_miss",
    "prior",
    "lower",
    "upper",
    "start",
)


@dataclass(frozen=True, eq=False)
class Model:
    """A log-likelihood and its parameters. It is immutable, and can be pickled if its functions can.

    A model caches its traces, so reuse one model across fits. It is traced again when a global or a closure variable
    that its functions read has changed.

    Args:
        loglik: A pure JAX function of `(p, d)`, the dicts of parameters and of one group's columns.
            It returns one term for each observation, or their sum.
        params: For each parameter's name, `(lower, upper)`, a `Param`, `Simplex`, `Ordered`, `Covariance`
            or `Pytree`. It is empty for a model with no parameters, such as a chance baseline.
        name: The model's name in summaries.
        log_prior: A joint log-density of `p`, or an object with `log_prob`. It is added to the parameters' own priors.
        simulate: A pure JAX function of `(key, p, d)` that returns a dict of sampled columns.
        predict: A pure JAX function of `(p, d)` that returns the expected response of each row.
        n_obs: A function of one group's columns that counts its observations. By default the count is the
            number of terms, or of rows if `loglik` returns a sum, without those that the data mask.
    """

    loglik: Callable[..., Any]
    params: Mapping[str, Any]
    _: KW_ONLY
    name: str | None = None
    log_prior: Any = None
    simulate: Callable[[Any, Any, Any], Mapping[Any, Any]] | None = None
    predict: Callable[[Any, Any], ArrayLike] | None = None
    n_obs: Callable[[Any], ArrayLike] | None = None
    varied: dict[str, Variation | Regression] = field(default_factory=dict, init=False)
    #: The column of frequency weights, which `bind_weights` sets from the argument `weights` of `fit`.
    weights: Hashable | None = field(default=None, init=False, repr=False)
    #: Whether a row's result is guaranteed not to depend on later rows, so that groups can be padded without a test.
    is_causal: ClassVar[bool] = False

    def __post_init__(self) -> None:
        if not callable(self.loglik):
            raise ModelError(f"The log-likelihood must be a function of (p, d), not {self.loglik!r}.")
        if not isinstance(self.params, Mapping):
            raise ModelError("`params` must be a dict of each parameter's name to (lower, upper) or a Param.")
        for name in self.params:
            if not isinstance(name, str):
                raise ModelError(f"Parameter names must be strings, not {name!r}.")
            if name in RESERVED_NAMES or (name.endswith("_se") and name.removesuffix("_se") in self.params):
                raise ModelError(f"Rename the parameter {name!r}: the table of results has a column of that name.")
        require_valid_prior(self.log_prior, "`log_prior`")
        if self.simulate is not None and not callable(self.simulate):
            raise ModelError(f"`simulate` must be a function of (key, p, d), not {self.simulate!r}.")
        if self.predict is not None and not callable(self.predict):
            raise ModelError(f"`predict` must be a function of (p, d), not {self.predict!r}.")
        if self.n_obs is not None and not callable(self.n_obs):
            raise ModelError(f"`n_obs` must be a function of one group's columns, not {self.n_obs!r}.")
        specs = {name: parse_parameter_spec(name, spec) for name, spec in self.params.items()}
        object.__setattr__(self, "params", MappingProxyType(specs))

    def fix(self, /, **values: ArrayLike) -> Self:
        """Return the nested model in which the named parameters are fixed at the given values, within their bounds.

        `**{"b[1]": 0}` fixes one element of an array. For a parameter that varies, its plain name fixes every level,
        `**{"alpha[a]": 0.5}` one level, and `**{"b[a][1]": 0}` one element of one level. For one that has a
        formula, `**{"rate[x]": 0}` fixes a coefficient, and its plain name fixes the parameter and drops the formula.
        """
        if names := [name for name in values if name in self.regressions]:
            return self.drop_formulas(names).fix(**values)
        params = dict(self.params)
        for label, value in values.items():
            name, index = self._parse_fixed_label(label)
            for member, spec in self._find_member_specs(name).items():
                if index:
                    params[member] = fix_element(member, params.get(member, spec), index, value)
                else:
                    params[member] = fix_parameter(member, spec, value)
        assignments = ", ".join(
            f"{name} fixed" if isinstance(params.get(name), Pytree) else f"{name}={value!s}"
            for name, value in values.items()
        )
        model_name = self.name and f"{self.name} with {assignments}"
        return self._replace_attributes(params=params, name=model_name, cache=self.cache)

    def vary(self, *names: str | Sequence[str], by: Hashable) -> Self:
        """Return the larger model in which the named parameters have a value for each level of the column `by`.

        They become `alpha[a]`, `alpha[b]`, ... for the levels in the whole table, and `loglik` receives one value for
        each row. A level that a group lacks is NaN, and is not counted as a parameter.
        """
        param_names = [name for entry in names for name in list_names(entry, "Each parameter of `vary`")]
        if not param_names or not all(isinstance(name, str) for name in param_names) or not is_name(by):
            raise ModelError('`vary` takes the names of parameters and one column, as in vary("alpha", by="cue").')
        for name in param_names:
            if name in self.varied or get_base_name(name) in self.varied:
                raise ModelError(
                    f"Parameter {name!r} already varies. To cross two columns, join them into one, or use a formula."
                )
            if not isinstance(spec := self.get_param_spec(name), Param) or spec.is_fixed or isinstance(spec, Pytree):
                raise ModelError(f"Parameter {name!r} cannot vary, as it is fixed or has a structure.")
        model_name = self.name and f"{self.name} with {', '.join(param_names)} by {by}"
        return self._replace_attributes(varied=self.varied | dict.fromkeys(param_names, Variation(by)), name=model_name)

    def regress(self, /, **formulas: str) -> Self:
        """Return the larger model in which each named parameter is a linear predictor, as in `rate="x * site"`.

        The predictor is on the link scale that the parameter's bounds imply: identity with none, log with one and
        logit with two. The parameter becomes its coefficients, `rate[Intercept]`, `rate[site[T.south]]`, ..., and
        `loglik` receives one value for each row. The formulas are formulaic's, without a left side. They are
        evaluated as Python code, so never take one from an untrusted source.
        """
        if not formulas:
            raise ModelError('`regress` takes a formula for each of some parameters, as in regress(rate="x * site").')
        if names := [name for name in formulas if get_base_name(name) in self.varied]:
            raise ModelError(f"Parameter {names[0]!r} already varies. Put all of its terms in one formula.")
        regressions = {
            name: Regression.from_spec(name, self.get_param_spec(name), formula) for name, formula in formulas.items()
        }
        description = ", ".join(f"{name} ~ {formula}" for name, formula in formulas.items())
        model_name = self.name and f"{self.name} with {description}"
        return self._replace_attributes(varied=self.varied | regressions, name=model_name)

    # The remaining members are internal to jaxmle. `TrialModel` overrides many of them.

    def get_param_spec(self, name: str) -> ParameterSpec:
        """Return the specification of parameter `name`, or raise a `ModelError` that suggests a spelling."""
        if name not in self.params:
            raise ModelError(f"The model has no parameter {name!r}. {suggest_alternatives(name, self.params)}")
        return self.params[name]

    def expand_param_name(self, name: str) -> list[str]:
        """Return the name of each level or coefficient of `name` if it has known ones, and otherwise `[name]`."""
        return self.varied[name].list_members(name) if name in self.varied else [name]

    def expand_param_values(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Return `values` with that of a varied parameter replaced by its members', unless they have their own."""
        expanded_values: dict[str, Any] = {}
        for name in filter(self.varied.__contains__, values):
            expanded_values |= self.varied[name].expand_value(name, values[name])
        return expanded_values | {name: value for name, value in values.items() if name not in self.varied}

    @property
    def regressions(self) -> dict[str, Regression]:
        """The entries of `varied` that have a formula."""
        return {name: variation for name, variation in self.varied.items() if isinstance(variation, Regression)}

    def drop_formulas(self, names: Sequence[str]) -> Self:
        """Return the model in which the parameters `names`, which have formulas, are constant again."""
        params: dict[str, ParameterSpec] = {}
        for name, spec in self.params.items():
            base_name = get_base_name(name)
            params |= {base_name: Param(*self.regressions[base_name].limits)} if base_name in names else {name: spec}
        varied = {name: variation for name, variation in self.varied.items() if name not in names}
        return self._replace_attributes(params=params, varied=varied)

    def _parse_fixed_label(self, label: str) -> tuple[str, tuple[int, ...]]:
        """Return the parameter or level that the keyword `label` of `fix` names, and the index of any element."""
        name, index = split_element_label(label)
        is_level = name in self.varied and (
            name in self.params or not self.params[self.expand_param_name(name)[0]].dims
        )
        return (label, ()) if label in self.params or is_level else (name, index)

    def _find_member_specs(self, name: str) -> dict[str, ParameterSpec]:
        """Return the specification of the parameter or level `name`, or those of its levels, by name."""
        base_name = get_base_name(name)
        if base_name not in self.varied or self.varied[base_name].is_bound:
            return {member: self.get_param_spec(member) for member in self.expand_param_name(name)}
        # Until the model is bound to a table, a level has its own specification only if `fix` has named it.
        if name.endswith("]"):
            return {name: Param() if base_name in self.regressions else self.params[base_name]}
        free_levels = {
            key: spec for key, spec in self.params.items() if get_base_name(key) == name and not spec.is_fixed
        }
        return {name: self.get_param_spec(name)} | free_levels

    @cached_property
    def layout(self) -> Layout:
        return Layout(self.params)

    @property
    def can_simulate(self) -> bool:
        return self.simulate is not None

    # Binding to a table

    @property
    def design_columns(self) -> list[Hashable]:
        """The columns that `derive_columns` reads even from a table with no responses."""
        return [name for variation in self.varied.values() for name in variation.column_names]

    def bind_levels(self, table: Table) -> Self:
        """Return the model with a parameter for each level or term in `table`. Those already known are kept."""
        return self.bind_variations(
            {name: variation.bind_table(table) for name, variation in self.varied.items() if not variation.is_bound}
        )

    def bind_variations(self, new_variations: Mapping[str, Variation | Regression]) -> Self:
        """Return the model with the bound `new_variations` in place of the entries of `varied`, which are not bound."""
        if not new_variations:
            return self
        varied = {**self.varied, **new_variations}
        cache_key = tuple((name, variation.trace_key) for name, variation in varied.items())
        return self._replace_attributes(
            params=expand_varied_params(self.params, new_variations),
            varied=varied,
            cache=self.cache.get_or_build(cache_key, lambda: TraceCache(self.cache)),
        )

    def replace_encodings(self, regressions: Mapping[str, Regression]) -> Self:
        """Return the model with `regressions`, which have the formulas and the terms of its own."""
        return self._replace_attributes(varied={**self.varied, **regressions}, cache=self.cache)

    def derive_columns(self, groups: Groups, has_responses: bool = True) -> None:
        """Add the model's derived columns to `groups.table`. Unless `has_responses`, read only the design columns."""
        groups.table.add_derived_columns(encode_varied_columns(self.varied, groups, is_optional=False))

    def bind_weights(self, name: Any) -> Self:
        """Return the model whose terms are multiplied by the column `name`, or by nothing if that is None."""
        if name is not None and not is_name(name):
            raise ModelError(f"`weights` must be the name of one column of `data`, not a {type(name).__name__}.")
        return self if name == self.weights else self._replace_attributes(weights=name, cache=self.cache)

    def decode_column(self, name: Hashable, values: np.ndarray) -> np.ndarray:
        """Return `values`, the simulated column `name`, in the encoding of the user's tables."""
        return values

    # The functions that are traced. `p` holds the parameters, with an entry for each level, and `d` one group's
    # columns. Those that return columns all take a random `key`, whether or not they use it.

    def compute_terms(self, p: Mapping[str, Array], d: Any) -> Any:
        """Return the log-likelihood of each observation, or their sum."""
        return self.loglik(select_row_params(self.varied, p, d), d)

    def draw_columns(self, key: Any, p: Mapping[str, Array], d: Any) -> Mapping[Any, Any]:
        """Return the simulated columns."""
        assert self.simulate is not None
        return self.simulate(key, select_row_params(self.varied, p, d), d)

    def compute_predictions(self, key: Any, p: Mapping[str, Array], d: Any) -> Mapping[Any, Any]:
        """Return the column "expected", which holds the result of `predict` for each row."""
        assert self.predict is not None
        mean = jnp.asarray(self.predict(select_row_params(self.varied, p, d), d), float)
        if mean.shape[:1] not in ((), (d.row_count,)):
            raise ModelError(
                f"`predict` must give a value for each of {d.row_count} rows, but gave shape {mean.shape}."
            )
        return {"expected": jnp.broadcast_to(mean, (d.row_count, *mean.shape[1:]))}

    def compute_row_params(self, key: Any, p: Mapping[str, Array], d: Any) -> Mapping[Any, Any]:
        """Return a column for each parameter that has a formula or varies, with its value in each row."""
        row_params = select_row_params(self.varied, p, d)
        return {name: row_params[name] for name in self.varied}

    # Caching

    @cached_property
    def cache(self) -> TraceCache:
        """Traces and compiled programs, shared with the models that `fix` makes from this one."""
        return TraceCache()

    def replace_cache(self, cache: TraceCache) -> Self:
        """Return a copy of the model that stores its traces and programs in `cache`."""
        return self._replace_attributes(cache=cache)

    def refresh_cache(self) -> Self:
        """Return the model with a cache that is valid for the current values that its functions read."""
        for cache in (self.cache, self.cache.successor):
            if cache is not None and cache.is_current(self._list_functions()):
                return self if cache is self.cache else self.replace_cache(cache)
        self.cache.successor = TraceCache()
        return self.replace_cache(self.cache.successor).refresh_cache()

    def restore_snapshot(self) -> Self:
        """Return the model with functions that read the values in its cache's snapshot, as a finished fit needs."""
        if self.cache.is_current(self._list_functions()):
            return self
        params = {name: copy.copy(spec) for name, spec in self.params.items()}
        restored_model = self._replace_attributes(params=params, cache=self.cache)
        for owner in (restored_model, *params.values()):
            vars(owner).update({name: self.cache.get_copy(value) for name, value in vars(owner).items()})
        return restored_model

    def get_trace[Trace](self, key: Hashable, trace: Callable[[], Trace]) -> Trace:
        """Return the result of `trace`, which runs this model's functions, cached under `key`."""
        return self.cache.get_trace(key, self._list_functions, trace)

    def _list_functions(self) -> list[Any]:
        """Return the distinct functions, prior distributions and tasks of the model and of its parameters."""
        values = (vars(owner).get(name) for owner in (self, *self.params.values()) for name in FUNCTION_ATTRIBUTES)
        functions_by_id = {
            id(value): value
            for value in values
            if callable(value) or hasattr(value, "log_prob") or isinstance(value, Task)
        }
        return list(functions_by_id.values())

    # Copying and pickling

    def _replace_attributes(self, **changes: Any) -> Self:
        """Return a copy with `changes`, without validation. Its cache is empty unless `changes` has one."""
        new_model = copy.copy(self)
        new_model.__setstate__(self.__getstate__() | changes)
        return new_model

    def __deepcopy__(self, memo: Any) -> Self:
        return self  # it is immutable, and a copy would compile again

    def __getstate__(self) -> dict[str, Any]:
        state = {name: value for name, value in vars(self).items() if name not in ("cache", "layout")}
        return state | {"params": dict(self.params)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state | {"params": MappingProxyType(state["params"])})
