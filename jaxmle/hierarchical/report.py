"""Lay out a fitted population as the fields of a `HierarchicalFit`."""

from typing import Any

import numpy as np
import pandas as pd
from scipy.special import ndtri, softmax, stdtr, stdtrit

from jaxmle.hierarchical.ascent import inverse
from jaxmle.hierarchical.marginal import Marginal
from jaxmle.hierarchical.maximum import Maximum
from jaxmle.hierarchical.population import Population
from jaxmle.problem import Problem
from jaxmle.results.population import Distribution
from jaxmle.specification import Layout
from jaxmle.specification.link import Link

#: The upper end of a 95% interval.
QUANTILE = 0.975
#: A logit or a logarithm with a larger standard error is running off toward a bound.
VAGUE = 10.0


def tables(problem: Problem, marginal: Marginal, maximum: Maximum) -> dict[str, Any]:
    population, groups, side = marginal.population, problem.groups, maximum.side
    vector = np.where(side < 0, population.lower, np.where(side > 0, population.upper, maximum.point.vector))
    covariance, adrift = inverse(maximum.information)
    stride = np.array([population.stride(step) for step in np.diag(np.sqrt(np.diag(covariance)))])
    errors = np.where(adrift | (stride > VAGUE), np.nan, np.sqrt(np.diag(covariance)))
    table = _coordinates(population, vector, covariance, errors, side)
    table = _parameters(problem.layout, _typical_link(population), table, covariance)

    factor, names = population.factor(vector)[population.random], [population.names[k] for k in population.random]
    with np.errstate(invalid="ignore"):
        unit = factor / np.linalg.norm(factor, axis=1, keepdims=True)
    mean = np.full(problem.lower.shape, np.nan)
    mean[population.group] = population.mean(vector)
    link = Link(problem.lower, problem.upper, population.linked | (problem.lower == problem.upper))
    failed, value, sample = sorted(problem.group_errors), maximum.point.value, maximum.sample
    count, observations = int((population.lower < population.upper).sum()), problem.n_obs[population.group].sum()
    return {
        "population": table,
        "effects": _effects(population, vector, errors),
        "correlation": pd.DataFrame(unit @ unit.T, names, names),
        "subjects": _subjects(problem, marginal, maximum, vector, table),
        "log_marginal": value,
        "log_marginal_check": float(sample.logs.sum()),
        "log_marginal_check_se": float(np.linalg.norm(sample.errors)),
        "n_params": count,
        "n_obs": observations.item(),
        "aic": 2 * count - 2 * value,
        "bic": float(count * np.log(observations) - 2 * value),
        "status": maximum.status,
        "n_nodes": maximum.nodes,
        "failures": pd.Series(
            [str(problem.group_errors[group]) for group in failed], groups.index[failed], dtype=object
        ),
        "distribution": Distribution(mean, population.factor(vector), link),
    }


def _typical_link(population: Population) -> Link:
    """The link with the median of the subjects' bounds."""
    counted, link = np.where(population.present | population.held, 1, np.nan), population.link
    lower, upper = (np.nanmedian(bound * counted, axis=0) for bound in (link.lower, link.upper))
    return Link(lower, upper, population.linked | population.held)


def _coordinates(
    population: Population, vector: np.ndarray, covariance: np.ndarray, errors: np.ndarray, side: np.ndarray
) -> pd.DataFrame:
    """A row for each coordinate."""
    size, linked, link = population.size, population.linked, _typical_link(population)
    mean, se, sd = vector[:size], errors[:size], np.linalg.norm(population.factor(vector), axis=1)
    estimate, reach = link.apply_inverse(mean), ndtri(QUANTILE) * se
    grid = np.linspace(-12, 12, 2401)
    weights, values = softmax(-(grid**2) / 2), link.apply_inverse(mean + grid[:, None] * sd) - estimate
    sd_se = np.full(size, np.nan)
    for k in np.flatnonzero(sd):
        entries = population.spread_of(k)
        if not np.isnan(errors[entries]).all():
            sd_se[k] = np.sqrt(vector[entries] @ covariance[np.ix_(entries, entries)] @ vector[entries]) / sd[k]
    random = np.isin(np.arange(size), population.random)
    notes = {
        "fixed": population.held,
        "on a bound": side[:size] != 0,
        "not identified": np.isnan(se),
        "no variance": random & (sd == 0),
        "variance not identified": random & np.isnan(sd_se),
        "shared": ~random,
    }
    on_link = {"link_mean": mean, "link_se": se, "link_sd": sd, "link_sd_se": sd_se}
    columns = {
        "estimate": estimate,
        "se": se * link.differentiate_inverse(mean),
        "lower": np.maximum(link.apply_inverse(mean - reach), link.lower),
        "upper": np.minimum(link.apply_inverse(mean + reach), link.upper),
        "mean": estimate + weights @ values,
        "sd": np.sqrt(weights @ (values - weights @ values) ** 2),
        "link": np.where(linked, link.names, ""),
        **{name: np.where(linked, column, np.nan) for name, column in on_link.items()},
        "note": np.select(list(notes.values()), list(notes), ""),
    }
    return pd.DataFrame(columns, population.names)


def _parameters(layout: Layout, link: Link, coordinates: pd.DataFrame, covariance: np.ndarray) -> pd.DataFrame:
    """A row for each parameter, with those that are no coordinate: fixed ones, and the elements of structures."""
    x, note = coordinates["estimate"].to_numpy()[None], coordinates["note"].to_numpy()
    every = pd.DataFrame(layout.make_columns(layout.unstack_elements(layout.compute_elements(x)))).iloc[0]
    moves, bound = (
        layout.apply_jacobian(x, np.eye(layout.coordinate_count)[None])[0],
        layout.find_elements_on_bound(x, note[None] == "on a bound")[0],
    )
    unknown = np.abs(moves) @ (note == "not identified") > 0
    se = np.sqrt(np.abs(np.diag(moves @ covariance[: layout.coordinate_count, : layout.coordinate_count] @ moves.T)))
    se = np.where(bound | unknown, np.nan, se)
    estimate, reach = every[layout.element_labels].to_numpy(), ndtri(QUANTILE) * se
    searched = {
        "se": se,
        "lower": np.maximum(estimate - reach, layout.compute_element_bounds(link.lower[None], 0)[0]),
        "upper": np.minimum(estimate + reach, layout.compute_element_bounds(link.upper[None], 1)[0]),
        "note": np.select([bound, unknown], ["on a bound", "not identified"], "shared"),
    }
    rest = pd.DataFrame({"estimate": every, "mean": every, "sd": 0.0, "link": ""})
    rest = rest.join(pd.DataFrame(searched, layout.element_labels)).fillna({"note": "fixed"})
    plain = coordinates.drop(list(layout.structures))
    return pd.concat([plain, rest.drop(plain.index)]).loc[every.index].rename_axis("param")


def _effects(population: Population, vector: np.ndarray, errors: np.ndarray) -> pd.DataFrame:
    """Maximum likelihood understates a variance, so tests allow for the means that were fitted, as a t-test does."""
    part = slice(population.size, len(population.target))
    coordinate, estimate, se = population.target[part], vector[part], errors[part]
    subjects = population.present.sum(0)[coordinate]
    df = np.where(np.isin(coordinate, population.random), subjects - np.bincount(population.target)[coordinate], np.inf)
    scale = se * np.sqrt(np.maximum(subjects / df, 1))
    reach = stdtrit(df, QUANTILE) * scale
    index = pd.MultiIndex.from_arrays(
        [[population.names[k] for k in coordinate], [term for _, term in population.effects]],
        names=["param", "covariate"],
    )
    columns = {"estimate": estimate, "se": se, "lower": estimate - reach, "upper": estimate + reach, "df": df}
    return pd.DataFrame(columns | {"p_value": 2 * stdtr(df, -np.abs(estimate / scale))}, index)


def _subjects(
    problem: Problem, marginal: Marginal, maximum: Maximum, vector: np.ndarray, table: pd.DataFrame
) -> pd.DataFrame:
    population, layout, sample = marginal.population, problem.layout, maximum.sample
    differs = population.factor(vector).any(1)
    x = np.where(differs, sample.mean, population.link.apply_inverse(population.mean(vector)))
    estimates = pd.DataFrame(layout.make_columns(problem.compute_params(population.group, x)))
    errors = pd.DataFrame(np.tile(table["se"], (len(x), 1)), columns=table.index)
    errors[[population.names[k] for k in np.flatnonzero(differs)]] = sample.sd[:, differs]
    rest = {
        "log_marginal": maximum.point.logs,
        "n_obs": problem.n_obs[population.group],
        "n_peaks": np.bincount(marginal.peaks.subject),
    }
    columns = [estimates, errors.where(estimates.notna()).add_suffix("_se"), pd.DataFrame(rest)]
    whole = pd.concat(columns, axis=1).set_axis(population.group).reindex(range(len(problem.groups)))
    return whole.set_axis(problem.groups.index)
