"""Match parameters and new data to a batch of arrays, and give results its shape."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from jaxmle.data import ArrayBatch
from jaxmle.data.grouping import wrap_arrays
from jaxmle.errors import ModelError
from jaxmle.results import Fit
from jaxmle.results.population import HierarchicalFit
from jaxmle.specification import Model
from jaxmle.specification.parameter import convert_to_floats
from jaxmle.specification.pytree import flatten_value

#: The name of an array that stores nothing, and only makes the other arrays of a batch broadcast to its shape.
SHAPE_ARRAY_NAME = "#shape"


def match_fit_data(fit: Fit | HierarchicalFit, data: Any) -> Any:
    """Return new `data` in the form of the fit's own. Arrays broadcast to its batch shape along axes of length 1."""
    if isinstance(fit, Fit):
        shape = fit.batch_shape if fit.group_keys.is_positional else None
    else:
        shape = fit.data.batch_shape if isinstance(fit.data, ArrayBatch) else None
    if shape is None or not isinstance(data := wrap_arrays(data, fit.by), ArrayBatch):
        return data
    return _expand_batch(data, shape)


def flatten_batch_params(model: Model, params: Any, data: Any) -> tuple[Any, Any]:
    """Broadcast the batch axes of the user's `params` and of `data` together, if `data` is an `ArrayBatch`.

    Returns:
        `params` with one axis of groups in place of any batch axes, as `broadcast_params` takes them, and `data`.
    """
    if not isinstance(data, ArrayBatch) or not isinstance(params, Mapping) or not (ndim := len(data.batch_shape)):
        return params, data
    dims = {name.partition("[")[0]: spec.dims for name, spec in model.params.items()}  # a level has its parameter's
    dims |= {name: spec.dims for name, spec in model.params.items()}
    batch_params = {}
    for name, value in params.items():
        param_dims = dims.get(name, dims.get(str(name).partition("[")[0]))
        if param_dims is not None and not isinstance(value, pd.Series):
            value = flatten_value(name, model.params.get(name), value)
            values = convert_to_floats(value, f"The value of {name!r} in `params`")
            if values.ndim == ndim + len(param_dims):
                batch_params[name], data = values, _expand_batch(data, values.shape[:ndim])
    for name, values in batch_params.items():
        shape, entry_shape = data.batch_shape, values.shape[ndim:]
        if any(length not in (1, expected) for length, expected in zip(values.shape, shape, strict=False)):
            raise ModelError(
                f"Parameter {name!r} has shape {values.shape}, which does not broadcast to the batch shape {shape}."
            )
        batch_params[name] = np.broadcast_to(values, shape + entry_shape).reshape(math.prod(shape), *entry_shape)
    return dict(params) | batch_params, data


def _expand_batch(batch: ArrayBatch, shape: tuple[int, ...]) -> ArrayBatch:
    """Return `batch` with each batch axis of length 1 broadcast to its length in `shape`."""
    new_shape = tuple(new if old == 1 else old for old, new in zip(batch.batch_shape, shape, strict=True))
    if new_shape == batch.batch_shape:
        return batch
    return ArrayBatch({**batch, SHAPE_ARRAY_NAME: np.broadcast_to(0, (*new_shape, 1))}, len(shape))
