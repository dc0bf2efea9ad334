"""The summary of a fit: its warnings first, then the estimates and the totals."""

import math
import warnings
from itertools import islice
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from jaxmle.errors import format_list
from jaxmle.results.coefficients import COEFFICIENT_LEVEL, compute_coefficients
from jaxmle.results.html import MAX_TABLE_ROWS, Summary, SummaryTable
from jaxmle.results.shared import list_shared_warnings, tabulate_shared_estimates
from jaxmle.results.wording import format_group_count, get_group_noun
from jaxmle.specification import Pytree
from jaxmle.specification.layout import format_element_label
from jaxmle.specification.parameter import find_fixed_elements
from jaxmle.status import Status

if TYPE_CHECKING:
    from jaxmle.results.fit import Fit

STATUS_MESSAGES = {
    Status.UNBOUNDED: "the likelihood has no finite maximum, as a parameter diverges or reaches a singularity. Narrow "
    "its bounds (and check the sign of the log-likelihood). The estimate is the best local maximum, if there is one.",
    Status.MAX_STEPS: "the log-likelihood was still improving. Increase `max_steps`.",
    Status.STALLED: "no step improves the log-likelihood, but the point is not confirmed as a maximum. Look for "
    "discontinuities or rounding error.",
}
FLAT_MESSAGE = "They trade off along a flat direction, or have no effect."
TIE_MESSAGE = "Separate maxima tie, as when labels can be swapped. The standard errors are those of one of them."
NO_ERRORS_MESSAGE = (
    "Standard errors were not computed, as the model has {:,} parameters. `covariance`, `confint` and `derive` compute "
    "them on request, for up to 3,000."
)
#: How many groups a warning names, so that it fits on a line.
MAX_NAMED_GROUPS = 3
#: A maximum that fewer random starts reached is reported as unconfirmed.
HIT_WARNING_THRESHOLD = 2
#: In log-likelihood units. A second maximum this near the best is about within its 95% profile interval.
CLOSE_MAXIMUM_GAP = 2
#: A smaller p-value is shown as an inequality, since the normal approximation says nothing that far into its tail.
MIN_SHOWN_P_VALUE = 1e-16
#: The columns that summarize the estimates of several groups.
QUANTILES = {"median": 0.5, "min": 0, "25%": 0.25, "75%": 0.75, "max": 1}


def format_convergence_warning(fit: Fit) -> str:
    """Return one message about all groups that did not converge, or an empty string."""
    if not (count := np.count_nonzero(fit.arrays.status)):
        return ""
    prefix = "The fit"
    if fit.by:
        prefix = f"{count:,} of {format_group_count(fit.by, fit.group_keys.group_count)}"
    return " ".join([f"{prefix} did not converge.", *_list_status_warnings(fit)])


def summarize_fit(fit: Fit) -> Summary:
    title = f"Fit of {fit.model.name}: " if fit.model.name else "Fit: "
    if fit.by:
        title += format_group_count(fit.by, fit.group_keys.group_count)
        title += f" in a batch of shape {fit.batch_shape}" * (len(fit.batch_shape) > 1)
        title += f"; {fit.arrays.is_converged.sum():,} converged"
    else:
        title += fit.status
    notes = [*_list_status_warnings(fit), *_list_estimate_warnings(fit)]
    tables = [*tabulate_shared_estimates(fit), *_tabulate_estimates(fit)]
    return Summary(title, notes, [*tables, "\n".join([*_list_totals(fit), *_describe_pilot(fit)])])


def list_flagged_labels(fit: Fit, flags: np.ndarray) -> list[str]:
    """Return the labels of the elements for which `flags`, of shape (elements,), is true."""
    return fit.model.layout.select_labels(flags)


def _format_groups(fit: Fit, mask: np.ndarray) -> str:
    """Return a phrase such as " in 2 subjects (4, 9)" for the groups in `mask`."""
    if not fit.by:
        return ""
    group_ids = np.flatnonzero(mask)
    first_keys, count = fit.group_keys.make_index(group_ids[:MAX_NAMED_GROUPS]), len(group_ids)
    keys = [f"({', '.join(map(str, key))})" if isinstance(key, tuple) else key for key in first_keys]
    return f" in {format_group_count(fit.by, count)} ({format_list(keys)}{', ...' * (count > MAX_NAMED_GROUPS)})"


def _list_status_warnings(fit: Fit) -> list[str]:
    messages = {Status.FAILED: next(iter(fit.arrays.error_messages.values()), ""), **STATUS_MESSAGES}
    return list_shared_warnings(fit) + [
        f"Status '{status.label}'{_format_groups(fit, mask)}: {message}"
        for status, message in messages.items()
        if (mask := fit.arrays.status == status).any()
    ]


def _list_estimate_warnings(fit: Fit) -> list[str]:
    arrays = fit.arrays
    lines = [] if arrays.has_errors else [NO_ERRORS_MESSAGE.format(fit.model.layout.coordinate_count)]
    is_unidentified = arrays.is_unidentified & arrays.is_converged[:, None]
    is_tied = np.isfinite(arrays.standard_errors) | arrays.is_at_bound
    for flags, reason in ((is_unidentified & ~is_tied, FLAT_MESSAGE), (is_unidentified & is_tied, TIE_MESSAGE)):
        if names := list_flagged_labels(fit, flags.any(0)):
            groups = _format_groups(fit, flags.any(1))
            reason = "The likelihood is flat there." if reason == FLAT_MESSAGE and len(names) == 1 else reason
            lines.append(f"Not identified{groups}: other values of {format_list(names)} fit as well. {reason}")
    if names := list_flagged_labels(fit, arrays.is_unidentified[arrays.is_unbounded].any(0)):
        lines.append(f"Diverging, or not determined, where there is no maximum: {format_list(names)}.")
    if (is_unconfirmed := arrays.is_converged & (arrays.n_hits < HIT_WARNING_THRESHOLD) & (arrays.n_starts > 1)).any():
        groups = _format_groups(fit, is_unconfirmed)
        lines.append(f"Fewer than two independent starts reached the maximum{groups}, so a higher one may exist.")
    if names := list_flagged_labels(fit, arrays.is_at_bound.any(0)):
        lines.append(
            f"On a bound{_format_groups(fit, arrays.is_at_bound.any(1))}, with no standard error: {format_list(names)}."
        )
    return lines


def _tabulate_estimates(fit: Fit) -> list[SummaryTable | str]:
    arrays, layout, rows = fit.arrays, fit.model.layout, {}
    if not fit.model.params:
        return ["The model has no parameters."]
    shared_names = arrays.shared.names if arrays.shared else ()
    network_names = [
        name for name, spec in fit.model.params.items() if isinstance(spec, Pytree) and spec.dims[0] > MAX_TABLE_ROWS
    ]
    specs = {name: spec for name, spec in fit.model.params.items() if name not in [*network_names, *shared_names]}
    bound_counts = layout.unstack_elements(arrays.is_at_bound.sum(0)[None])
    standard_errors = layout.unstack_elements(arrays.standard_errors[:1])
    elements = ((name, index) for name, spec in specs.items() for index in np.ndindex(spec.dims))
    for name, index in islice(elements, MAX_TABLE_ROWS):
        label, is_fixed = format_element_label(name, index), find_fixed_elements(specs[name])[index]
        estimates, bound_count = arrays.params[name][:, *index], bound_counts[name][0, *index]
        if fit.by:
            with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # if no group has an estimate
                quantiles = np.nanquantile(estimates, list(QUANTILES.values()))
            rows[label] = dict(zip(QUANTILES, map("{:.4g}".format, quantiles), strict=True))
            rows[label]["on a bound"] = "fixed" if is_fixed else f"{bound_count:,}"
        else:
            se_text = (
                "fixed" if is_fixed else "on a bound" if bound_count else f"{standard_errors[name][0, *index]:.4g}"
            )
            rows[label] = {"estimate": f"{estimates.item():.7g}"} | ({"se": se_text} if arrays.has_errors else {})
    frame = pd.DataFrame.from_dict(rows, orient="index")
    if rows and arrays.has_errors and not fit.by:
        frame = frame.assign(**_format_coefficients(fit, list(rows)))
    parts: list[SummaryTable | str] = [SummaryTable(frame)] if rows else []
    if (hidden_count := sum(math.prod(spec.dims) for spec in specs.values()) - MAX_TABLE_ROWS) > 0:
        parts.append(f"... and {hidden_count:,} more in .table")
    return parts + [f"{name}: {fit.model.params[name]!r}, in .params" for name in network_names]


def _format_coefficients(fit: Fit, labels: list[str]) -> dict[str, list[str]]:
    """Return the Wald tests and intervals of a single fit's elements `labels`, by heading. NaN is an empty cell."""
    columns = {name: values[0] for name, values in compute_coefficients(fit).items()}
    frame, tail = pd.DataFrame(columns, fit.model.layout.free_labels).reindex(labels), (1 - COEFFICIENT_LEVEL) / 2
    headings = {"z": "z", "p_value": "p_value", "lower": f"{tail:.1%}", "upper": f"{1 - tail:.1%}"}

    def format_cell(name: str, value: float, se: float) -> str:
        if name == "p_value":
            return f"<{MIN_SHOWN_P_VALUE:g}" if value < MIN_SHOWN_P_VALUE else f"{value:.3g}"
        if name == "z":
            return f"{value:.2f}"
        return f"{value:.{max(int(np.log10(abs(value) / se + 1)) + 3, 4)}g}"  # enough digits to resolve `se`

    return {
        heading: [
            "" if np.isnan(value) else format_cell(name, value, se)
            for value, se in zip(frame[name], frame["se"], strict=True)
        ]
        for name, heading in headings.items()
        if frame[name].notna().any()
    }


def _list_totals(fit: Fit) -> list[str]:
    """Return the lines about the summed log-likelihood and criteria, the starts, and the secondary maxima."""
    arrays, is_fitted = fit.arrays, ~fit.arrays.is_failed
    loglik, aic, bic, n_obs = (
        values[is_fitted].sum() for values in (arrays.loglik, arrays.aic, arrays.bic, arrays.n_obs)
    )
    scores_text = f"log-likelihood {loglik:,.3f}, AIC {aic:,.3f}, BIC {bic:,.3f}, observations {round(n_obs, 3):,}"
    scores_text += f" (weighted by {fit.model.weights!r})" * (fit.model.weights is not None)
    if arrays.logpost is not None and arrays.log_evidence is not None:
        logpost, evidence = arrays.logpost[is_fitted].sum(), arrays.log_evidence[is_fitted].sum()
        scores_text += f"; log posterior {logpost:,.3f}"
        scores_text += f", log evidence {evidence:,.3f}" * (not fit.model.layout.is_limited_memory)
    secondary = arrays.secondary_maxima
    gaps = np.abs(arrays.objective[secondary.group_ids] - secondary.objective)[secondary.rank == 0]
    start_count, hit_count = (np.median(counts[is_fitted]) for counts in (arrays.n_starts, arrays.n_hits))
    search_text = f"starts {start_count:,.0f}, of which {hit_count:,.0f} independent ones reached the maximum"
    if not fit.by:
        maxima_text = (
            f"{len(secondary.group_ids) + 1} maxima, the next {gaps[0]:.3g} lower"
            if len(gaps)
            else "no other was found"
        )
        return [_capitalize_first(scores_text), f"{_capitalize_first(search_text)}; {maxima_text}"]
    maxima_text = f"{_capitalize_first(get_group_noun(fit.by))} with several maxima: {len(gaps):,}"
    if len(gaps):
        maxima_text += (
            f"; the second is a median of {np.median(gaps):.3g} lower, and within {CLOSE_MAXIMUM_GAP} in "
            f"{(gaps < CLOSE_MAXIMUM_GAP).sum():,}"
        )
    return [
        f"Summed over {format_group_count(fit.by, int(is_fitted.sum()))}: {scores_text}",
        f"Median {search_text}",
        maxima_text,
    ]


def _describe_pilot(fit: Fit) -> list[str]:
    """Return the lines about the pilot and the audit of a large job, if it had them."""
    if (pilot := fit.arrays.pilot) is None:
        return []
    prefix = f"A pilot of {format_group_count(fit.by, pilot.pilot_group_count)} with the full search showed that"
    if pilot.required_hit_count is None:
        return [f"{prefix} a shorter one could miss maxima, so all got the full search."]
    precision_text = " It ran in float32, and its results were refined in float64." * pilot.is_single_precision
    audit_text = (
        f"{pilot.audit_miss_count:,}, so more starts were required of all" if pilot.audit_miss_count else "none"
    )
    return [
        f"{prefix} a search can stop once {pilot.required_hit_count:,} starts reach its best value.{precision_text}",
        f"In all, {pilot.full_search_group_count:,} got the full search, {pilot.audit_group_count:,} of them as an "
        f"audit, which found a higher maximum in {audit_text}.",
    ]


def _capitalize_first(text: str) -> str:
    return text[0].upper() + text[1:]
