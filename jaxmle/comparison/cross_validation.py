"""Held-out log-likelihoods. Terms are masked and no row is dropped, so a sequential model learns from every trial."""

import warnings
from collections.abc import Hashable, Mapping
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd

from jaxmle.comparison.observations import count_row_observations, has_term_per_row
from jaxmle.comparison.refits import format_status_counts, nest_checkpoint, reject_shared_option
from jaxmle.comparison.weighted_folds import hash_positions, split_weighted_rows
from jaxmle.data import Groups, Table
from jaxmle.data.grouping import resolve_grouping
from jaxmle.data.groups import KeyNames
from jaxmle.data.table import is_missing_row
from jaxmle.data.weights import RepeatedGroups, cast_counts, read_weights
from jaxmle.errors import DataError, ModelError, require_count, require_seed
from jaxmle.estimation.fit import run_estimation
from jaxmle.estimation.full_search import make_progress_bar
from jaxmle.estimation.settings import SearchSettings
from jaxmle.estimation.start_spec import StartSpec
from jaxmle.inference.batches import match_fit_data
from jaxmle.inference.fit_access import make_keyed_frame
from jaxmle.inference.replicates import REPLICATE_KEY, Replicates
from jaxmle.inference.simulation import get_estimates_for_groups
from jaxmle.problem import Problem, make_problem
from jaxmle.problem.binding import require_model
from jaxmle.problem.masked_terms import MIN_TERMS_PER_ROW
from jaxmle.problem.user_parameters import broadcast_params
from jaxmle.results import Fit
from jaxmle.results.fit import require_fit
from jaxmle.results.fit_arrays import is_identified
from jaxmle.results.wording import format_group_count
from jaxmle.specification import Model
from jaxmle.status import Status, decode_statuses

#: Rows without a term that are accepted despite `MIN_TERMS_PER_ROW`, as a lagged model has one term for two rows.
MAX_SKIPPED_ROWS = 1


def cross_validate(
    model: Model,
    data: Any,
    by: KeyNames = None,
    folds: int | Hashable = 5,
    *,
    batch_ndim: int | None = None,
    weights: Hashable | None = None,
    steps: int = 5,
    starts: Any = "auto",
    seed: int = 0,
    progress: Any = "auto",
    **fit_options: Any,
) -> pd.DataFrame:
    """Cross-validate within each group: for every fold, fit the training observations and score the held-out ones.

    Args:
        model: A model whose log-likelihood has a term for each row.
        data: The table, as for `fit`.
        by: The key column, or a list of the key columns, whose values identify the groups.
        folds: The number of random folds; a column whose values label the folds; or "forward", for forward chaining,
            which splits each group into `steps + 1` consecutive blocks and predicts each block after the first from
            those before it.
        batch_ndim: In place of `by`, the number of leading axes that index the groups in a dict of arrays.
        weights: A column of frequency weights, as for `fit`. Unless `folds` is a column, a row's weight is divided
            among the folds as repeated rows would be.
        steps: For "forward", the number of blocks to predict.
        starts: As for `fit`: "auto", a count or a dict.
        seed: The random seed of the folds and the starts. Models that are given the same seed get the same folds.
        progress: Whether to show a progress bar. "auto" shows one after a few seconds.
        fit_options: As for `fit`.

    Returns:
        A frame with the group's keys, `fold`, the held-out `loglik` and `n_obs`, and the training fit's `status`,
        `identified` and estimates.

    Warns:
        UserWarning: Once, if a fit did not converge or a fold has a likelihood of zero.
    """
    data, by = resolve_grouping(data, by, batch_ndim)
    reject_shared_option(fit_options)
    model = require_model(model).bind_weights(weights)
    problem = make_problem(model, data, by, require_seed(seed), backend=fit_options.pop("backend", "auto"))
    if weights is not None:
        problem.require_valid_group()
    is_forward = isinstance(folds, str) and folds == "forward"
    _require_unsummed_terms(problem, needs_row_alignment=not is_forward and not isinstance(folds, Integral))
    if is_forward:
        folds = require_count(steps, "steps") + 1
    groups, observation_counts, row_fold_ids, fold_labels = _assign_folds(problem, folds, is_forward, seed)

    # There is one refit for each pair of group and fold that has observations. Forward chaining skips the first fold.
    is_scored = (observation_counts > 0) & (row_fold_ids >= (1 if is_forward else 0))
    pair_ids = np.unique((groups.row_group_ids * len(fold_labels) + row_fold_ids)[is_scored])
    group_ids, fold_ids = np.divmod(pair_ids, len(fold_labels))
    if (np.bincount(group_ids) < (1 if is_forward else 2)).all():
        raise DataError("Cross-validation needs observations from at least two folds in a group.")

    search_options = [fit_options.pop(name, None) for name in ("optimizer", "max_steps", "min_change")]
    settings = SearchSettings.parse(problem.layout, *search_options)
    settings = settings.apply_batch_size(fit_options.pop("batch_size", None), seed)
    start_spec = StartSpec.parse(starts, problem.model)
    chunk_frames: list[pd.DataFrame] = []
    with make_progress_bar(progress, " refits", len(group_ids)) as bar:
        # Each refit is a replicate of its group, numbered by its held-out fold.
        for chunk in Replicates(groups, group_ids, fold_ids).split_into_chunks(problem.layout.coordinate_count):
            chunk_problem = make_problem(
                problem.model,
                chunk.make_table(chunk.source_rows),
                [REPLICATE_KEY],
                seed,
                is_validated=True,
                backend=problem.backend,
            )
            fold_offsets = row_fold_ids[chunk.source_rows] - np.repeat(
                chunk.draw_indices, groups.lengths[chunk.group_ids]
            )
            scores = _fit_and_score(
                chunk_problem,
                is_training=fold_offsets < 0 if is_forward else fold_offsets != 0,
                is_held_out=fold_offsets == 0,
                observation_counts=observation_counts[chunk.source_rows],
                start_spec=start_spec,
                settings=settings,
                fit_options=nest_checkpoint(fit_options, f"part-{len(chunk_frames)}"),
            )
            columns = {"fold": fold_labels[chunk.draw_indices]} | {
                name: values[chunk.new_group_ids] for name, values in scores.items()
            }
            chunk_frames.append(make_keyed_frame(groups.index, chunk.group_ids, columns))
            bar.update(len(chunk.group_ids))
    result = pd.concat(chunk_frames, ignore_index=True)
    notes = format_status_counts(result["status"])
    notes += _format_nonfinite_scores(result["loglik"].to_numpy(), groups, group_ids, f"{len(result):,} folds")
    if notes:
        warnings.warn(" ".join(notes), stacklevel=2)
    return result


def score(fit: Fit, data: Any, where: Hashable | None = None, *, weights: Hashable | None = "auto") -> pd.DataFrame:
    """Compute the log-likelihood of new observations from the same groups, at a fit's estimates.

    Args:
        fit: The result of `fit`.
        data: A table with the fit's key columns, or for a fit with `batch_ndim` a dict of arrays.
        where: A column that is true or 1 in the rows to score. A sequential model still learns from the other rows.
        weights: A column of frequency weights, or None. "auto" is the fit's column of weights, if `data` has it.

    Returns:
        A frame of `loglik` and `n_obs`, indexed by the key.

    Warns:
        UserWarning: If a group cannot be scored, or has a likelihood of zero.
    """
    model, data = require_fit(fit).model.restore_snapshot(), match_fit_data(fit, data)
    if isinstance(weights, str) and weights == "auto":
        weights = model.weights if model.weights is not None and model.weights in Table(data) else None
    problem = make_problem(model.bind_weights(weights), data, list(fit.by))
    groups, group_ids, observation_counts = problem.groups, np.arange(len(problem.groups)), problem.n_obs
    if where is not None:
        if not isinstance(where, Hashable):
            raise ModelError(f"`where` must be the name of a column, not a {type(where).__name__}.")
        _require_unsummed_terms(problem, needs_row_alignment=True)
        flags = groups.table.get_numbers(where)
        if (invalid_rows := np.flatnonzero((flags != 0) & (flags != 1))).size:
            row_index = invalid_rows[0]
            raise DataError(
                f"Column {where!r} must be true or false, but is {flags[row_index]} in "
                f"{groups.describe_row(row_index)}."
            )
        row_counts = count_row_observations(problem) * read_weights(groups, weights)
        observation_counts = cast_counts(np.bincount(groups.row_group_ids, row_counts * flags))
        problem = problem.restrict_to_rows(flags == 1)
    loglik = problem.compute_loglik(
        group_ids, broadcast_params(problem.model, get_estimates_for_groups(fit, groups), groups)
    )
    notes = [str(error) for error in list(problem.group_errors.values())[:1]]
    total_text = format_group_count(groups.by, len(groups)) if groups.by else "1 data set"
    notes += _format_nonfinite_scores(loglik, groups, group_ids, total_text)
    if notes:
        warnings.warn(" ".join(notes), stacklevel=2)
    return pd.DataFrame({"loglik": loglik, "n_obs": observation_counts}, groups.index)


def _require_unsummed_terms(problem: Problem, needs_row_alignment: bool) -> None:
    """Raise `ModelError` unless there is about one term per row, or exactly one with `needs_row_alignment`."""
    for block in problem.blocks:
        likelihood, row_count = block.likelihood, block.likelihood.row_count
        is_summed = likelihood.returns_scalar or not (
            MIN_TERMS_PER_ROW * row_count < likelihood.term_shape[0] <= row_count
            or 0 <= row_count - likelihood.term_shape[0] <= MAX_SKIPPED_ROWS
        )
        if is_summed or (needs_row_alignment and not has_term_per_row(problem)):
            output = (
                "one scalar" if likelihood.returns_scalar else f"{likelihood.term_shape[0]} terms for {row_count} rows"
            )
            raise ModelError(
                f"Holding out observations needs one term per row, but the log-likelihood returns {output}. Return the "
                "terms without summing them, with zero for a row that is not scored."
            )


def _assign_folds(
    problem: Problem, folds: Any, is_consecutive: bool, seed: int
) -> tuple[Groups, np.ndarray, np.ndarray, pd.Index]:
    """Return groups in which each row is in one fold, the rows' observation counts and fold indices, and fold labels.

    `folds` is a count or a column. With weights the table is a new one, which has no weight of zero.
    """
    groups, counts, name = problem.groups, count_row_observations(problem), problem.model.weights
    if not isinstance(folds, Integral):
        weights = read_weights(groups, name)
        fold_ids, labels = _read_fold_column(groups, counts * weights > 0, folds)
        if name is None:
            return groups, counts, fold_ids, labels
        rows = groups.row_order[weights[groups.row_order] > 0]
        return RepeatedGroups(groups, rows), (counts * weights)[rows], fold_ids[rows], labels
    if (fold_count := int(folds)) < 2:
        raise ModelError(f"`folds` must be at least 2, not {fold_count}.")
    if name is None:
        fold_ids = _make_equal_folds(groups, counts > 0, fold_count, is_consecutive, seed)
    else:
        groups, rows, fold_ids = split_weighted_rows(groups, name, counts > 0, fold_count, is_consecutive, seed)
        counts = counts[rows] * read_weights(groups, name)
    return groups, counts, fold_ids, pd.RangeIndex(fold_count)


def _read_fold_column(groups: Groups, is_scored: np.ndarray, column_name: Any) -> tuple[np.ndarray, pd.Index]:
    """Return each row's fold index and the fold labels. A value may be missing in a row where `is_scored` is false."""
    if not isinstance(column_name, Hashable):
        raise ModelError(f'`folds` must be a count, the name of a column, or "forward", not {column_name!r}.')
    values = groups.table.get_values(column_name)
    is_missing = is_missing_row(values)
    if (invalid_rows := np.flatnonzero(is_missing & is_scored)).size:
        raise DataError(
            f"Column {column_name!r} labels the folds, but has a missing value in "
            f"{groups.describe_row(invalid_rows[0])}."
        )
    folds = Groups(Table({column_name: np.where(is_missing, values[is_missing.argmin()], values)}), [column_name])
    return folds.row_group_ids, folds.index


def _make_equal_folds(
    groups: Groups, is_scored: np.ndarray, fold_count: int, is_consecutive: bool, seed: int
) -> np.ndarray:
    """Divide each group's scored rows evenly among folds, and return each row's fold index.

    Args:
        groups: The grouped table.
        is_scored: Whether each row has an observation, with shape (rows,). Other rows join their group's last fold.
        fold_count: The number of folds. A group with fewer scored rows has a fold for each.
        is_consecutive: Whether folds are blocks of consecutive rows. Otherwise they are random.
        seed: Random folds depend only on this, the group's key and the positions of the scored rows in the group.
    """
    positions = np.empty(groups.table.row_count, np.uint64)
    positions[groups.row_order] = np.arange(len(positions)) - np.repeat(groups.offsets, groups.lengths)
    random_keys = hash_positions(groups.hashes, seed, groups.row_group_ids, positions)
    row_order = np.lexsort((positions if is_consecutive else random_keys, ~is_scored, groups.row_group_ids))
    ranks = np.empty(len(row_order), int)
    ranks[row_order] = positions[groups.row_order]
    scored_counts = np.maximum(np.bincount(groups.row_group_ids, is_scored), 1).astype(int)[groups.row_group_ids]
    fold_counts = np.minimum(fold_count, scored_counts)
    return np.minimum(ranks * fold_counts // scored_counts, fold_counts - 1)


def _fit_and_score(
    problem: Problem,
    is_training: np.ndarray,
    is_held_out: np.ndarray,
    observation_counts: np.ndarray,
    start_spec: StartSpec,
    settings: SearchSettings,
    fit_options: Mapping[str, Any],
) -> dict[str, np.ndarray]:
    """Fit each group to its training rows, score its held-out rows, and return result columns of shape (groups,).

    `is_training`, `is_held_out` and `observation_counts` have shape (rows,).
    """
    layout, row_group_ids, group_count = problem.layout, problem.groups.row_group_ids, len(problem.groups)
    empty_groups = np.flatnonzero(np.bincount(row_group_ids, observation_counts * is_training) == 0)
    group_errors = dict.fromkeys(empty_groups.tolist(), DataError("A fold leaves no training observations."))
    training_problem = problem.restrict_to_rows(is_training).exclude_groups(group_errors)
    estimation = run_estimation(training_problem, start_spec, settings, **fit_options)
    valid_groups, estimates = estimation.problem.valid_groups, estimation.estimates

    x = np.full((group_count, layout.coordinate_count), np.nan)
    x[valid_groups] = estimates.maxima.x[:, 0]
    status = np.full(group_count, Status.FAILED)
    status[valid_groups] = estimates.status
    identified = np.zeros(group_count, bool)
    identified[valid_groups] = is_identified(estimates.status, estimates.uncertainty.is_unidentified)

    group_ids = np.arange(group_count)
    scores = {
        "loglik": problem.restrict_to_rows(is_held_out).compute_loglik(
            group_ids, layout.unstack_elements(layout.compute_elements(x))
        ),
        "n_obs": cast_counts(np.bincount(row_group_ids, observation_counts * is_held_out)),
        "status": decode_statuses(status),
        "identified": identified & (status == Status.CONVERGED) if layout.is_limited_memory else identified,
    }
    if layout.is_large:  # it has no Hessian to tell
        del scores["identified"]
    return scores | layout.make_columns(problem.compute_params(group_ids, x))


def _format_nonfinite_scores(loglik: np.ndarray, groups: Groups, group_ids: np.ndarray, total_text: str) -> list[str]:
    """Return a warning for the entries of `loglik` that are -inf, and one for those that are NaN, if there are any.

    `group_ids` is the group of each entry, and `total_text` describes all entries, as in "20 folds".
    """
    conditions = [
        (np.isneginf(loglik), "a likelihood of zero: the data are impossible at the estimate. Add bounds or a prior"),
        (np.isnan(loglik), "no score. Compare sums only over the scores that every model has"),
    ]
    return [
        f"{mask.sum():,} of {total_text}, first for {groups.describe_group(group_ids[mask.argmax()])}, have "
        f"{description}."
        for mask, description in conditions
        if mask.any()
    ]
