"""Save a fit to a file, and load it."""

import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from jaxmle.data import archive
from jaxmle.data.archive import StrPath
from jaxmle.data.grouping import wrap_arrays
from jaxmle.errors import ModelError
from jaxmle.results.fit import Fit, require_fit
from jaxmle.results.fit_arrays import FitArrays, LocalMaxima, PilotReport, SharedReport
from jaxmle.results.group_keys import GroupKeys
from jaxmle.results.model_metadata import UnloadedData, bind_to_metadata, deserialize_metadata, serialize_metadata
from jaxmle.specification import Model
from jaxmle.specification.layout import PLACEHOLDER_NAME, make_element_labels
from jaxmle.status import STATUS_LABELS, encode_statuses

#: The frames of a `Fit` to which a user may add columns. A file stores one only if it was modified.
EDITABLE_FRAME_NAMES = ("table", "optima")


def save(fit: Fit, path: StrPath) -> None:
    """Write a fit to one file, which every later release can read. It holds no code, no pickle and no data.

    An existing file is replaced atomically, once the new one is complete.
    """
    require_fit(fit)
    _require_path(path)
    arrays = fit.arrays
    fields = _map_arrays(_drop_broadcast_rows, arrays._asdict()) | {
        "secondary_maxima": arrays.secondary_maxima._asdict(),
        "error_messages": (
            np.fromiter(arrays.error_messages, int),
            np.array([*arrays.error_messages.values()], object),
        ),
        "pilot": arrays.pilot and arrays.pilot._asdict(),
        "shared": arrays.shared and arrays.shared._asdict(),
    }
    saved = {
        "arrays": fields,
        "status_labels": STATUS_LABELS,
        "group_keys": fit.group_keys._asdict(),
        "model": serialize_metadata(fit.model),
        "backend": fit.backend,
    }
    for name in EDITABLE_FRAME_NAMES:
        if name in vars(fit) and not vars(fit)[name].equals(getattr(replace(fit), name)):
            saved[name] = vars(fit)[name]
    archive.write_archive(path, "fit", saved)


def load(path: StrPath, model: Model | None = None, data: Any = None) -> Fit:
    """Read a fit that `save` wrote.

    Args:
        path: The file.
        model: The model that was fitted. Only functions that evaluate the likelihood need it, such as `profile`.
        data: The table or the arrays that it was fitted to, which the same functions need.

    Raises:
        DataError: If the file is truncated, corrupt, of another kind or from a newer version of the format.
        ModelError: If the model's parameters are not those of the fit.
    """
    _require_path(path)
    saved = archive.read_archive(path, "fit")
    metadata = saved["model"]
    model = deserialize_metadata(metadata) if model is None else bind_to_metadata(model, metadata, os.fspath(path))
    backend = saved.get("backend", "xla")  # version 1 has no such field, and had no other back end
    if "arrays" in saved:
        group_keys = GroupKeys(**saved["group_keys"])
        arrays = _restore_arrays(saved["arrays"], group_keys.group_count)
    else:
        group_keys, arrays = GroupKeys.from_index(saved["table"].index, saved["by"]), _parse_frames(saved, model)
    if data is None:
        data = UnloadedData()
    elif group_keys.is_positional and not isinstance(data, UnloadedData):
        data = wrap_arrays(data, group_keys.names)
    fit = Fit(arrays, group_keys, model, data, backend)
    vars(fit).update({name: saved[name] for name in EDITABLE_FRAME_NAMES if name in saved})
    return fit


def _require_path(path: Any) -> None:
    if not isinstance(path, str | os.PathLike):
        raise ModelError(f"`path` must be a string or a path object, not a {type(path).__name__}.")


def _map_arrays(convert_array: Callable[[np.ndarray], np.ndarray], value: Any) -> Any:
    """Apply `convert_array` to `value` if it is an array, and to the arrays in it if it is a dict."""
    if isinstance(value, dict):
        return {key: _map_arrays(convert_array, item) for key, item in value.items()}
    return convert_array(value) if isinstance(value, np.ndarray) else value


def _drop_broadcast_rows(values: np.ndarray) -> np.ndarray:
    """Return only the first row of `values` if the others are a broadcast of it."""
    return values if values.strides[0] else values[:1]


def _restore_arrays(fields: Mapping[str, Any], group_count: int) -> FitArrays:
    """Return the arrays that `save` stored as `fields`."""
    fields = dict(fields)
    secondary_maxima, (failed_ids, messages), pilot = map(fields.pop, ("secondary_maxima", "error_messages", "pilot"))
    shared = fields.pop("shared", None)
    return FitArrays(
        **_map_arrays(lambda values: np.broadcast_to(values, (group_count, *values.shape[1:])), fields),
        secondary_maxima=LocalMaxima(**secondary_maxima),
        error_messages=dict(zip(failed_ids.tolist(), messages, strict=True)),
        pilot=pilot and PilotReport(**pilot),
        shared=shared and SharedReport(**shared),
    )


def _parse_frames(saved: Mapping[str, Any], model: Model) -> FitArrays:
    """Return the arrays of a file in version 1 or 2, which stores the public attributes of `Fit`."""
    table, optima, layout = saved["table"], saved["optima"], model.layout
    group_count = len(table)

    def restore_group_axis(values: Mapping[str, Any], placeholder_value: float) -> dict[str, np.ndarray]:
        values = values or {PLACEHOLDER_NAME: np.full(group_count, placeholder_value)}
        return {name: np.reshape(values[name], (group_count, *spec.dims)) for name, spec in layout.params.items()}

    def get_column(frame: pd.DataFrame, name: str) -> Any:
        return frame[name].to_numpy() if name in frame else None

    maxima = LocalMaxima(
        group_ids=table.index.get_indexer(optima.index) if saved["by"] else np.zeros(len(optima), int),
        params={
            name: optima[make_element_labels(name, spec.dims)].to_numpy().reshape(len(optima), *spec.dims)
            for name, spec in model.params.items()
        }
        or {PLACEHOLDER_NAME: np.zeros(len(optima))},
        **{name: get_column(optima, name) for name in ("loglik", "logpost", "n_hits")},
    )
    return FitArrays(
        params=restore_group_axis(saved["params"], 0.0),
        standard_errors=layout.stack_elements(restore_group_axis(saved["se"], np.nan)),
        inverse_information=saved["inverse_information"],
        is_at_bound=_parse_labels(table.get("at_bound", [""] * group_count), layout.element_labels),
        is_unidentified=_parse_labels(saved["unidentified"], layout.element_labels),
        lower=saved["limits"][0],
        upper=saved["limits"][1],
        status=encode_statuses(saved["status"]),
        loglik=np.reshape(saved["loglik"], group_count),
        secondary_maxima=maxima.take_rows(maxima.rank > 0),
        error_messages=dict(
            zip(table.index.get_indexer(saved["failures"].index).tolist(), saved["failures"], strict=True)
        ),
        **{
            name: get_column(table, name)
            for name in ("logpost", "log_evidence", "n_obs", "n_params", "n_starts", "n_hits")
        },
    )


def _parse_labels(texts: Any, all_labels: list[str]) -> np.ndarray:
    """Return a mask, with shape (texts, labels), of those of `all_labels` that each comma-separated text contains."""
    codes, distinct_texts = pd.factorize(np.asarray(texts, object))
    return np.array([[f",{label}," in f",{text}," for label in all_labels] for text in distinct_texts])[codes]
