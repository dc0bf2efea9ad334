"""Options, checkpoint directories and status messages for functions that run several fits."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from jaxmle.data import is_dataframe
from jaxmle.errors import ModelError
from jaxmle.results import Fit
from jaxmle.status import Status

#: The options of `fit` that determine which maximum a search reaches, apart from the seed.
SEARCH_OPTION_NAMES = ("starts", "optimizer", "max_steps", "min_change", "backend")


def select_search_options(fit_options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the entries of `fit_options` with which to repeat the search on simulated data.

    Warm starts are estimates from the observed data, so "auto" replaces them.
    """
    options = {name: fit_options[name] for name in SEARCH_OPTION_NAMES if name in fit_options}
    starts = options.get("starts", "auto")
    entries = starts if isinstance(starts, list | tuple) else [starts]
    return options | {
        "starts": ["auto" if isinstance(entry, Fit) or is_dataframe(entry) else entry for entry in entries]
    }


def reject_shared_option(fit_options: Mapping[str, Any]) -> None:
    if "shared" in fit_options:
        raise ModelError(
            "`shared` is not available here, as each group is fitted separately. Call fit(..., shared=), and pass the "
            "finished fits to `compare` or `score`."
        )


def nest_checkpoint(fit_options: Mapping[str, Any], subdirectory: str) -> dict[str, Any]:
    """Return a copy of `fit_options` whose `checkpoint`, if it has one, is `subdirectory` of the original."""
    directory = fit_options.get("checkpoint")
    return dict(fit_options) | ({"checkpoint": Path(directory, subdirectory)} if directory else {})


def format_status_counts(statuses: pd.Series) -> list[str]:
    """Return a sentence for each value of `statuses` other than "converged", the most frequent first."""
    return [
        f"{count:,} of {len(statuses):,} fits have status {status!r}."
        for status, count in statuses.value_counts().items()
        if status != Status.CONVERGED.label
    ]
