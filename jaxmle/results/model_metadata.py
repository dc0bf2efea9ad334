"""What a saved fit stores of its model, and the placeholders for a model or data that were not passed to `load`."""

import reprlib
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NoReturn

import numpy as np

from jaxmle.data import Groups, Table
from jaxmle.errors import DataError, ModelError
from jaxmle.specification import Covariance, Ordered, Param, ParameterSpec, Pytree, Simplex
from jaxmle.specification.formula import Encoding
from jaxmle.specification.model import Model, Variation
from jaxmle.specification.regression import Regression

RELOAD_MESSAGE = "Pass both to `load`: load(path, model=..., data=...)."


class UnloadedData(Mapping[Any, Any]):
    """A placeholder for the table of a loaded fit, which raises `DataError` when it is read."""

    def __repr__(self) -> str:
        return "<not loaded>"

    def __iter__(self, *_: Any) -> Iterator[Any]:
        raise DataError(
            f"This function needs the model and the data, but the fit was loaded without its data. {RELOAD_MESSAGE}"
        )

    def __len__(self) -> int:
        return 0

    __getitem__ = __iter__


class ModelMetadata(Model):
    """A model's name and parameters without its functions, which is all that summaries and Wald intervals need."""

    def __repr__(self) -> str:
        return f"<not loaded: {self.name or 'a model'} with parameters {list(self.params)}>"

    def bind_levels(self, table: Table) -> NoReturn:
        _raise_model_not_loaded()


class RegressionMetadata(Regression):
    """A regression from a file. Its formula is untrusted code, so the methods that would evaluate it raise."""

    def build_matrix(self, groups: Groups) -> NoReturn:
        _raise_model_not_loaded()

    def _build_compact_design(self, groups: Groups) -> NoReturn:
        _raise_model_not_loaded()


def serialize_metadata(model: Model) -> dict[str, Any]:
    """Return the name, parameter specifications, levels and formulas of `model`, in the saved format."""
    regressions = {name: _serialize_regression(regression) for name, regression in model.regressions.items()}
    return {
        "name": model.name,
        "params": {name: _serialize_spec(spec) for name, spec in model.params.items()},
        "pytrees": {name: spec.leaf_shapes for name, spec in model.params.items() if isinstance(spec, Pytree)},
        "varied": {
            name: tuple(variation) for name, variation in model.varied.items() if isinstance(variation, Variation)
        },
        "weights": model.weights,
    } | ({"regressions": regressions} if regressions else {})


def deserialize_metadata(saved: Mapping[str, Any]) -> ModelMetadata:
    """Return a placeholder model for `saved`, a result of `serialize_metadata`."""
    params = {name: _deserialize_spec(*fields) for name, fields in saved["params"].items()}
    for name, leaf_shapes in saved.get("pytrees", {}).items():  # the tree's classes are code, so only paths are saved
        tree = Pytree(OrderedDict((path, np.zeros(shape)) for path, shape in leaf_shapes.items()))
        params[name] = tree.fix_values(params[name].limits[0]) if params[name].is_fixed else tree
    model = ModelMetadata(_raise_model_not_loaded, params, name=saved["name"], simulate=_raise_model_not_loaded)
    model.varied.update({name: Variation(*variation) for name, variation in saved["varied"].items()})
    model.varied.update(_deserialize_regressions(saved))
    return model.bind_weights(saved.get("weights"))


def bind_to_metadata(model: Any, saved: Mapping[str, Any], path: str) -> Model:
    """Return `model` bound to the levels in `saved`, the serialized metadata from the file `path`.

    Raises:
        ModelError: If the parameters of `model` differ from the saved ones in name, type, shape or bounds.
    """
    if not isinstance(model, Model):
        raise ModelError(f"`model` must be a Model, not a {type(model).__name__}.")
    model = model.refresh_cache().bind_weights(saved.get("weights"))
    saved_columns = {name: by for name, (by, _) in saved["varied"].items()}
    model_columns = {name: each.by for name, each in model.varied.items() if isinstance(each, Variation)}
    if saved_columns != model_columns:
        raise ModelError(
            f"The parameters of the fit in {path!r} vary by {saved_columns}, but those of `model` by {model_columns}."
        )
    model = _bind_regressions(model, _deserialize_regressions(saved), path)
    if levels_by_column := dict(saved["varied"].values()):
        row_count = max(map(len, levels_by_column.values()))
        columns = {by: np.resize(np.array(levels, object), row_count) for by, levels in levels_by_column.items()}
        model = model.bind_levels(Table(columns))
    if list(model.params) != list(saved["params"]):
        raise ModelError(
            f"The fit in {path!r} has the parameters {list(saved['params'])}, but `model` has {list(model.params)}."
        )
    for name, spec in model.params.items():
        leaf_shapes = saved.get("pytrees", {}).get(name, {})
        if list(leaf_shapes.items()) != list(spec.leaf_shapes.items() if isinstance(spec, Pytree) else ()):
            raise ModelError(
                f"Parameter {name!r} differs from that of the fit in {path!r}. Expected "
                + (f"a Pytree with the arrays {reprlib.repr(leaf_shapes)}." if leaf_shapes else "no Pytree.")
            )
        if not all(map(np.array_equal, _serialize_spec(spec), saved["params"][name], strict=False)):
            type_name, shape, lower, upper = saved["params"][name]
            raise ModelError(
                f"Parameter {name!r} differs from that of the fit in {path!r}. Expected a {type_name} with "
                f"shape={shape}, lower={lower} and upper={upper}."
            )
    return model


def _bind_regressions(model: Model, saved: Mapping[str, Regression], path: str) -> Model:
    """Return `model` with the encodings of the `saved` regressions. The formulas that it evaluates remain its own."""
    saved_formulas, model_formulas = (
        {name: (regression.formula, regression.limits) for name, regression in regressions.items()}
        for regressions in (saved, model.regressions)
    )
    if saved_formulas != model_formulas:
        raise ModelError(
            f"The fit in {path!r} has the formulas and bounds {saved_formulas}, but `model` has {model_formulas}."
        )
    regressions = {
        name: replace(each, **vars(saved[name]) | {"start": each.start}) for name, each in model.regressions.items()
    }
    unbound_names = [name for name, regression in model.regressions.items() if not regression.is_bound]
    model = model.bind_variations({name: regressions[name] for name in unbound_names})
    return model.replace_encodings(regressions) if regressions else model


def _serialize_regression(regression: Regression) -> dict[str, Any]:
    fields = {name: value for name, value in vars(regression).items() if name not in ("name", "start")}
    return fields | {"encoding": regression.encoding and regression.encoding._asdict()}


def _deserialize_regressions(saved: Mapping[str, Any]) -> dict[str, Regression]:
    return {
        name: RegressionMetadata(name, **fields | {"encoding": Encoding(**fields["encoding"])})
        for name, fields in saved.get("regressions", {}).items()
    }


def _raise_model_not_loaded(*_: Any) -> NoReturn:
    raise ModelError(
        f"This function needs the model and the data, but the fit was loaded without its model. {RELOAD_MESSAGE}"
    )


def _serialize_spec(spec: ParameterSpec) -> tuple[Any, ...]:
    """Return the type name, shape, lower bound and upper bound of `spec`."""
    type_name = next(cls.__name__ for cls in (Param, Simplex, Ordered, Covariance) if isinstance(spec, cls))
    return type_name, spec.dims, *map(np.array, spec.limits)


def _deserialize_spec(type_name: str, shape: tuple[int, ...], lower: np.ndarray, upper: np.ndarray) -> ParameterSpec:
    match type_name:
        case "Simplex":
            return Simplex(shape[-1], shape[0] if len(shape) > 1 else None)
        case "Ordered":
            return Ordered(shape[0], float(lower[0]), float(upper[0]))
        case "Covariance":
            return Covariance(shape[0])
        case _:
            return Param(lower, upper, shape=shape)
