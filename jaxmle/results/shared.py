"""The shared parameters of a simultaneous fit, in its summary."""

from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from jaxmle.errors import ModelError, format_list
from jaxmle.results.html import SummaryTable
from jaxmle.status import Status

if TYPE_CHECKING:
    from jaxmle.results.fit import Fit


def reject_shared_fit(fit: Fit, operation: str, alternative: str = "") -> None:
    """Raise `ModelError` if `fit` has shared parameters, since `operation` would treat its groups as independent."""
    if fit.arrays.shared is not None:
        raise ModelError(
            f"{operation} treats the groups as separate fits, so it does not apply to a fit with "
            f"shared={list(fit.arrays.shared.names)}. {alternative}".strip()
        )


def make_shared_table(fit: Fit) -> pd.DataFrame:
    """Return the `estimate`, the `se` and `at_bound` of each free shared element. It has no rows if there is none."""
    arrays, layout, group_id = fit.arrays, fit.model.layout, int(fit.arrays.is_failed.argmin())
    is_listed = layout.is_free_element & (arrays.shared is not None and arrays.shared.is_shared)
    columns = {
        "estimate": layout.stack_elements({name: values[group_id] for name, values in arrays.params.items()})[0],
        "se": arrays.standard_errors[group_id],
        "at_bound": arrays.is_at_bound[group_id],
    }
    return pd.DataFrame(columns, pd.Index(layout.element_labels, name="param"))[is_listed]


def tabulate_shared_estimates(fit: Fit) -> list[SummaryTable | str]:
    """Return the summary's parts about the shared parameters, if `fit` has any."""
    if (report := fit.arrays.shared) is None:
        return []
    table = make_shared_table(fit).rename_axis(None)
    cells = {
        "estimate": table["estimate"].map("{:.7g}".format),
        "se": table["se"].map("{:.4g}".format).mask(table["at_bound"], "on a bound"),
    }
    gaps, caption = report.secondary_gaps, f"Shared by all groups, from {report.start_count:,} starts"
    caption += f"; {len(gaps) + 1} maxima, the next {max(gaps[0], 0):.3g} lower:" if len(gaps) else ":"
    return [SummaryTable(pd.DataFrame(cells), caption=caption)]


def list_shared_warnings(fit: Fit) -> list[str]:
    """Return a line if the shared parameters did not converge, and one if their estimate ignores some groups."""
    if (report := fit.arrays.shared) is None:
        return []
    lines, names = [], format_list(list(report.names))
    if report.status != Status.CONVERGED:
        lines.append(
            f"The shared parameters ({names}) have status '{Status(report.status).label}', and so does every group."
        )
    if count := np.size(report.singular_group_ids):
        lines.append(f"The estimate of {names} leaves out {count:,} of the groups, as their likelihood is unbounded.")
    return lines
