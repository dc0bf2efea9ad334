"""Convert the parameter values and the starts that the user gives to arrays."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxmle.data import Groups
from jaxmle.data.array_groups import BatchGroups
from jaxmle.data.rows import Selection, get_rows
from jaxmle.errors import DataError, ModelError, format_list
from jaxmle.specification import Model, describe_invalid_value
from jaxmle.specification.layout import PLACEHOLDER_NAME, make_element_labels
from jaxmle.specification.parameter import convert_to_floats, restore_fixed_elements
from jaxmle.specification.pytree import flatten_value
from jaxmle.status import Status


class WarmStarts(NamedTuple):
    """Earlier estimates to use as starts, sorted by group.

    Attributes:
        group_ids: The group of each start.
        points: The starts, with shape (starts, coordinates). A coordinate that has no finite estimate is NaN.
        is_converged: For each start, false if it comes from a fit that did not converge.
    """

    group_ids: np.ndarray
    points: np.ndarray
    is_converged: np.ndarray

    def select_groups(self, group_ids: Selection) -> WarmStarts:
        """Return the starts of the ascending `group_ids`, which are renumbered from zero."""
        starts = get_rows(self, slice(*np.searchsorted(self.group_ids, [group_ids[0], group_ids[-1] + 1])))
        if isinstance(group_ids, range):
            return starts._replace(group_ids=starts.group_ids - group_ids.start)
        new_ids = np.searchsorted(group_ids, starts.group_ids)
        return get_rows(starts._replace(group_ids=new_ids), group_ids[new_ids] == starts.group_ids)

    def find_usable(self, lower: np.ndarray, upper: np.ndarray) -> np.ndarray:
        """Return whether each start can replace a search: it converged, and is within its group's bounds."""
        lower, upper = get_rows((lower, upper), self.group_ids)
        return self.is_converged & ((lower == upper) | (lower <= self.points) & (self.points <= upper)).all(1)


def broadcast_params(model: Model, params: Any, groups: Groups) -> dict[str, np.ndarray]:
    """Return the value of every parameter in the layout of `model`, with a leading axis of groups.

    `params` is a dict with one value for all groups or a value for each, or a frame such as `Fit.table`, which is
    joined on the keys of `groups`.
    """
    if isinstance(params, pd.DataFrame):
        params = _join_params(model, params, groups)
    if not isinstance(params, Mapping | pd.Series):
        raise ModelError(f"`params` must be a dict of each parameter's value, not {type(params).__name__}.")
    inputs = model.expand_param_values(
        {str(name): _align_to_groups(value, groups) for name, value in params.items() if name != PLACEHOLDER_NAME}
    )
    # An unknown name raises.
    inputs = {name: flatten_value(name, model.get_param_spec(name), value) for name, value in inputs.items()}
    values = {}
    for name, param in model.layout.params.items():
        if name not in inputs and not param.is_fixed:
            raise ModelError(f"`params` has no value for parameter {name!r}.")
        value = param.limits[0] if param.is_fixed else inputs[name]
        value = convert_to_floats(value, f"The value of {name!r} in `params`")
        grouped_shape = (len(groups), *param.dims)
        if value.shape not in ((), param.dims, grouped_shape):
            raise ModelError(
                f"Parameter {name!r} must have shape {param.dims}, or {grouped_shape} with a value for each group, "
                f"not {value.shape}."
            )
        values[name] = np.broadcast_to(restore_fixed_elements(param, value), grouped_shape)
    return values


def _align_to_groups(value: Any, groups: Groups) -> Any:
    """Reorder a series that is indexed by the keys of `groups`. Any other `value` is taken to be in their order."""
    if not isinstance(value, pd.Series) or not groups.by or not value.index.is_unique:
        return value
    series = _index_by_key(value.to_frame("#value"), groups)["#value"]
    has_key_names = list(series.index.names) == groups.by
    return series.reindex(groups.index) if has_key_names or set(series.index) == set(groups.index) else value


def make_start_matrix(starts: Mapping[str, Any], model: Model) -> np.ndarray:
    """Return the user's `starts` with shape (starts, coordinates), and NaN for a parameter that they omit.

    A parameter's single value is used for all starts. The values of a fixed parameter or element are ignored.
    """
    layout, elements = model.layout, {}
    for name, values in model.expand_param_values(starts).items():
        param = model.get_param_spec(name)
        if param.is_fixed:
            continue
        values = convert_to_floats(flatten_value(name, param, values), f"The starts of {name!r}")
        if param.dims not in (values.shape, values.shape[1:]) or not values.size:
            raise ModelError(
                f"The starts of {name!r} have shape {values.shape}. Expected one start of shape {param.dims}, or one "
                "in each row."
            )
        values = restore_fixed_elements(param, values.reshape(-1, *param.dims))
        lower, upper = param.limits
        if (is_outside := ~((lower <= values) & (values <= upper) & np.isfinite(values))).any():
            raise ModelError(f"The start {values[is_outside][0]} of {name!r} is outside its bounds ({lower}, {upper}).")
        for value in values if name in layout.structures else ():
            if violation := describe_invalid_value(param, value):
                raise ModelError(f"Parameter {name!r} cannot start at {value}: {violation}.")
        elements[name] = values.reshape(len(values), -1)
    start_counts = {name: len(values) for name, values in elements.items()}
    if len(set(start_counts.values()) - {1}) > 1:
        raise ModelError(f"Every parameter must have the same number of starts, or one, but they have {start_counts}.")
    matrix = np.full((max(start_counts.values(), default=1), layout.element_count), np.nan)
    for name, values in elements.items():
        matrix[:, layout.element_slices[name]] = values
    return layout.compute_coordinates(matrix)


def make_warm_starts(model: Model, frame: pd.DataFrame, groups: Groups) -> WarmStarts:
    """Return a start for each row of `frame`, a table of earlier estimates, whose key names one of `groups`."""
    frame = _index_by_key(frame, groups)
    key_names = [name for name in frame.index.names if name is not None]
    if groups.by and (key_names != groups.by if key_names else isinstance(frame.index, pd.RangeIndex)):
        actual_key = f"the key {key_names}" if key_names else "no key"
        raise DataError(
            f"Earlier estimates are joined on {groups.by}, but these have {actual_key}. Give them the key as columns "
            "or as their index. For starts that all groups share, pass a dict."
        )
    if frame.index.nlevels != len(groups.by) > 0:
        raise DataError(f"The index of the earlier estimates must have a level for each of {groups.by}.")
    group_ids = groups.index.get_indexer(frame.index) if groups.by else np.zeros(len(frame), int)
    row_indices = np.flatnonzero(group_ids >= 0)[np.argsort(group_ids[group_ids >= 0], kind="stable")]

    frame = _add_coefficient_columns(model, frame)
    column_names = _choose_estimate_columns(model, frame)
    try:
        blocks = [
            np.stack(frame[name].tolist()).reshape(len(frame), model.params[name].dims[0])
            if name in model.layout.packed_names
            else frame.reindex(columns=names).to_numpy(float, na_value=np.nan)
            for name, names in column_names.items()
        ]
        elements = np.concatenate(blocks, axis=1)[row_indices]
    except (TypeError, ValueError) as error:
        raise DataError(f"Earlier estimates must be numbers, in one column for each parameter: {error}") from None
    points = model.layout.compute_coordinates(np.where(np.isfinite(elements), elements, np.nan))
    has_status = "status" in frame
    is_converged = (
        frame["status"].eq(Status.CONVERGED.label).to_numpy(bool) if has_status else np.ones(len(frame), bool)
    )
    return WarmStarts(group_ids[row_indices], points, is_converged[row_indices])


def _add_coefficient_columns(model: Model, frame: pd.DataFrame) -> pd.DataFrame:
    """Return `frame` with the coefficients that it lacks, if it is from a fit with fewer terms or with no formula."""
    columns: dict[str, Any] = {}
    for name, regression in model.regressions.items():
        if name in frame and regression.constant_terms and pd.api.types.is_numeric_dtype(frame[name]):
            columns |= regression.expand_value(
                name, frame[name].to_numpy(float, na_value=np.nan).clip(*regression.limits)
            )
        elif any(member in frame for member in regression.list_members(name)):
            columns |= dict.fromkeys(regression.list_members(name), 0.0)
    new_columns = pd.DataFrame({name: values for name, values in columns.items() if name not in frame}, frame.index)
    return pd.concat([frame, new_columns], axis=1) if columns else frame


def _choose_estimate_columns(model: Model, frame: pd.DataFrame) -> dict[str, list[str]]:
    """Return the names of the columns to read for each parameter of the layout. Raise if `frame` has none of them.

    A level with no column of its own takes that of its parameter, which may not have varied in the earlier fit.
    """
    layout = model.layout
    base_names = {
        member: name
        for name in model.varied.keys() - model.regressions.keys()
        for member in model.expand_param_name(name)
    }
    column_names = {}
    for name in layout.coordinate_slices:
        if name in layout.packed_names and name not in frame:
            raise ModelError(
                f"The earlier estimates have no column for the Pytree {name!r}, as the table of a large model omits "
                "it. Pass the earlier fit itself, or a dict."
            )
        dims = () if name in layout.packed_names else layout.params[name].dims
        labels = zip(
            make_element_labels(name, dims), make_element_labels(base_names.get(name, name), dims), strict=True
        )
        column_names[name] = [label if label in frame else base_label for label, base_label in labels]
    if layout.is_free_element.any() and not any(name in frame for names in column_names.values() for name in names):
        raise ModelError(
            f"The earlier estimates have none of the parameters {format_list(layout.element_labels)}. Their "
            f"columns are {format_list(list(frame.columns))}."
        )
    return column_names


def _index_by_key(frame: pd.DataFrame, groups: Groups) -> pd.DataFrame:
    """Return `frame` with the key of `groups` as its index, or unchanged if it does not have that key."""
    if groups.by and set(groups.by) <= set(frame.columns):
        return frame.set_index(groups.by)
    if isinstance(groups.root, BatchGroups) and list(frame.index.names) == [None] * len(groups.by):
        return frame.rename_axis(groups.by)  # the keys are positions, so they need no names
    if len(groups.by) > 1 and set(frame.index.names) == set(groups.by):
        return frame.reorder_levels([frame.index.names.index(name) for name in groups.by])
    return frame


def _join_params(model: Model, frame: pd.DataFrame, groups: Groups) -> dict[str, np.ndarray]:
    """Return the parameters that `frame` has all the columns of, with a leading axis in the order of `groups`."""
    frame = _index_by_key(frame, groups)
    if not frame.index.is_unique or (not groups.by and len(frame) != 1):
        raise DataError("A frame of parameters must have one row for each group.")
    row_indices = frame.index.get_indexer(groups.index) if groups.by else np.zeros(1, int)
    if (row_indices < 0).any():
        raise DataError(f"The frame of parameters has no row for {groups.describe_group(int(row_indices.argmin()))}.")
    packed_names = model.layout.packed_names
    return {name: np.stack(frame[name].tolist())[row_indices] for name in packed_names if name in frame} | {
        name: convert_to_floats(frame[make_element_labels(name, param.dims)], f"Column {name!r} of `params`")[
            row_indices
        ].reshape(len(row_indices), *param.dims)
        for name, param in model.params.items()
        if name not in packed_names and set(make_element_labels(name, param.dims)) <= set(frame.columns)
    }
