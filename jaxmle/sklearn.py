"""A model as a scikit-learn estimator. It needs the `sklearn` extra."""

from collections.abc import Hashable, Mapping
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy.sparse import issparse
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.utils import RegressorTags, Tags, check_array, check_consistent_length
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted, validate_data

from jaxmle.data import Groups, Table, convert_to_pandas, is_dataframe
from jaxmle.data.groups import KeyNames
from jaxmle.data.weights import read_weights
from jaxmle.estimation import fit
from jaxmle.inference.fitted_rows import FittedRows, find_fitted_ids
from jaxmle.inference.prediction import compute_predictions
from jaxmle.problem import make_problem
from jaxmle.problem.user_parameters import broadcast_params
from jaxmle.results import Fit
from jaxmle.specification import Model

__all__ = ["MLEstimator"]

#: The column that holds `sample_weight`. The prefix keeps it distinct from the user's columns.
WEIGHT_COLUMN = "jaxmle sample_weight"


class MLEstimator(TransformerMixin, BaseEstimator):
    """An estimator that fits a model to each group, then scores, predicts or transforms new rows of those groups.

    `X` is a table whose columns the model reads by name, or a matrix, which it reads as `d["x"]`.

    Args:
        model: The log-likelihood and its parameters. If it has `predict`, so has the estimator, and it is a regressor.
        by: The column, or a list of the columns, whose values name the groups.
        response: The name under which the model reads `y`. Without `y`, the response is a column of `X`.
        starts: As for `jaxmle.fit`, like `optimizer`, `max_steps`, `min_change`, `batch_size` and `seed`.

    Attributes:
        fit_: The `Fit`.
    """

    def __init__(
        self,
        model: Model,
        *,
        by: KeyNames = None,
        response: Hashable = "y",
        starts: Any = "auto",
        optimizer: Any = None,
        max_steps: int | None = None,
        min_change: float | None = None,
        batch_size: int | None = None,
        seed: int = 0,
    ) -> None:
        self.model, self.by, self.response, self.starts = model, by, response, starts
        self.optimizer, self.max_steps, self.min_change, self.seed = optimizer, max_steps, min_change, seed
        self.batch_size = batch_size

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Fit each group, and store the result as `fit_`. `sample_weight` has a frequency weight for each row."""
        names = "by", "starts", "optimizer", "max_steps", "min_change", "batch_size", "seed"
        options = {name: getattr(self, name) for name in names}
        data, weights = self._prepare_data(X, y, sample_weight, reset=True), _get_weight_name(sample_weight)
        self.fit_: Fit = fit(self.model, data, weights=weights, **options, progress=False)
        return self

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """Return the mean log-likelihood of an observation, at its group's estimate. NaN if a group's fit failed."""
        data, weights = self._prepare_data(X, y, sample_weight), _get_weight_name(sample_weight)
        fitted_ids = self._find_fitted_ids(Groups(Table(data), self.by))
        problem = make_problem(self.fit_.model.restore_snapshot().bind_weights(weights), data, self.by)
        has_weight = np.bincount(problem.groups.row_group_ids, read_weights(problem.groups, weights)) > 0
        if failed_ids := [
            group_id for group_id in problem.group_errors if has_weight[group_id] or not has_weight.any()
        ]:
            raise problem.group_errors[min(failed_ids)]
        params = broadcast_params(problem.model, self._get_estimates(fitted_ids), problem.groups)
        loglik = problem.compute_loglik(np.arange(len(problem.groups)), params)
        return float(loglik[has_weight].sum() / problem.n_obs.sum())

    @available_if(lambda self: getattr(self.model, "predict", None) is not None)
    def predict(self, X: Any) -> np.ndarray:
        """Return each row's expected response, at its group's estimate. NaN where that depends on a missing value."""
        data = self._prepare_data(X)
        self._find_fitted_ids(Groups(Table(data), self.by))  # its message has a remedy for cross-validation
        rows = FittedRows(self.fit_, data)
        output = rows.trace_predictions()
        predictions = rows.allocate_rows(output)
        for chunk in rows.iterate_chunks():
            predictions[chunk.row_indices] = compute_predictions(rows, output, chunk)
        return _align_to_input(
            rows.groups.table, np.arange(len(predictions)), predictions.reshape(-1, *output.entry_shape)
        )

    def transform(self, X: Any) -> np.ndarray:
        """Return each row's features: its group's estimate of every parameter that is not fixed."""
        groups = Groups(Table(self._prepare_data(X)), self.by)
        layout = self.fit_.model.layout
        estimates = layout.stack_elements(self._get_estimates(self._find_fitted_ids(groups)))[:, layout.is_free_element]
        return _align_to_input(groups.table, np.arange(groups.table.row_count), estimates[groups.row_group_ids])

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        check_is_fitted(self)
        return np.array(self.fit_.model.layout.free_labels, object)

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "fit_")

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        if hasattr(self, "predict"):
            # `score` is a log-likelihood, so it cannot reach the R2 that the estimator checks expect.
            tags.estimator_type, tags.regressor_tags = "regressor", RegressorTags(poor_score=True)
        return tags

    def _prepare_data(self, X: Any, y: Any = None, sample_weight: Any = None, reset: bool = False) -> Any:
        """Validate `X`, `y` and `sample_weight`, and return them as one table.

        `reset` is as in scikit-learn's `validate_data`: true in `fit`, where it records the input features.
        """
        if not reset:
            check_is_fitted(self)
        if is_dataframe(X):
            if reset:  # later tables may lack the response, or have more columns
                validate_data(self, X, skip_check_array=True)
        elif issparse(X) or not isinstance(X, Mapping):  # a sparse DOK matrix is also a dict
            X = {"x": validate_data(self, X, reset=reset)}
        columns: dict[Hashable, Any] = {}
        if isinstance(y, pd.Series):
            columns[self.response] = y.to_numpy()
        elif y is not None:
            columns[self.response] = check_array(y, dtype=None, ensure_2d=False, input_name="y")
        if sample_weight is not None:  # `make_problem` checks the values, and names an invalid row
            columns[WEIGHT_COLUMN] = np.asarray(sample_weight, float)
        if not columns:
            return X
        if isinstance(X, Mapping):
            return {**X, **columns}
        frame = convert_to_pandas(X).copy(deep=False)
        check_consistent_length(frame, *filter(np.ndim, columns.values()))
        for name, values in columns.items():
            frame[name] = values
        return frame

    def _find_fitted_ids(self, groups: Groups) -> np.ndarray:
        """Return the index in `fit_` of each of `groups`, or raise `DataError` if one was not in the training data."""
        return find_fitted_ids(
            self.fit_,
            groups,
            " Split the rows within each group, and not between groups: for example "
            f"cv=list(StratifiedKFold(5).split(X, X.groupby({groups.by}).ngroup())).",
        )

    def _get_estimates(self, fitted_ids: np.ndarray) -> dict[str, np.ndarray]:
        return {name: values[fitted_ids] for name, values in self.fit_.arrays.params.items()}


def _get_weight_name(sample_weight: Any) -> str | None:
    return None if sample_weight is None else WEIGHT_COLUMN


def _align_to_input(table: Table, row_indices: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Reorder `values`, which belong to the rows `row_indices` of `table`, as the input rows. An empty row gets NaN."""
    frame = table.align_to_input(pd.DataFrame(values.reshape(len(values), -1), row_indices))
    return frame.to_numpy(copy=True).reshape(-1, *values.shape[1:])
