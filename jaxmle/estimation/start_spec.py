"""Parse the `starts` argument of `fit`, and choose the size of the first round."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd

from jaxmle.data import Groups, convert_to_pandas, is_dataframe
from jaxmle.errors import ModelError
from jaxmle.problem import Problem
from jaxmle.problem.user_parameters import WarmStarts, make_start_matrix, make_warm_starts
from jaxmle.results import Fit
from jaxmle.runtime.batch import estimate_job_seconds
from jaxmle.specification import Model
from jaxmle.status import decode_statuses

#: The minimum number of random starts in the first round of "auto". A small job gets a multiple of it.
RANDOM_START_COUNT = 32
#: That multiple is at most the squared parameter count, since a larger space needs more starts, within these limits.
START_MULTIPLE_LIMITS = 4, 32
#: How many of a group's maxima in an earlier fit are warm starts, as new data may have changed their order.
REVISITED_OPTIMUM_COUNT = 4


@dataclass
class StartSpec:
    """The parsed `starts` argument.

    Attributes:
        is_auto: Whether it includes "auto".
        random_count: The sum of the integers in it, which is a number of random starts.
        explicit_starts: Arrays with shape (start_count, parameter_count), or with a leading axis of groups. A NaN
            is replaced by a random draw.
        warm_start_frames: Earlier estimates, to be joined on the key.
    """

    is_auto: bool = False
    random_count: int = 0
    explicit_starts: list[np.ndarray] = field(default_factory=list)
    warm_start_frames: list[pd.DataFrame] = field(default_factory=list)

    @classmethod
    def parse(cls, starts: Any, model: Model) -> StartSpec:
        start_spec = cls()
        for item in starts if isinstance(starts, list | tuple) and starts else [starts]:
            if isinstance(item, str) and item == "auto":
                start_spec.is_auto = True
            elif is_start_count(item):
                start_spec.random_count += int(item)
            elif isinstance(item, Mapping) and item:
                start_spec.explicit_starts.append(make_start_matrix(item, model))
            elif isinstance(item, Fit):
                start_spec.warm_start_frames.append(_make_warm_start_frame(item))
            elif is_dataframe(item):
                start_spec.warm_start_frames.append(convert_to_pandas(item))
            else:
                raise ModelError(
                    '`starts` must be "auto", a positive count, a dict of each parameter\'s starts, an earlier fit, a '
                    f"frame of estimates, or a list of these, not {item!r}."
                )
        return start_spec

    @property
    def is_adaptive(self) -> bool:
        """Whether any group may get the rounds of "auto", as one without a usable warm start does."""
        return self.is_auto or bool(self.warm_start_frames)

    def count_supplied_starts(self) -> int:
        """Return the number of starts that were asked for besides "auto". A frame of warm starts counts as one."""
        explicit_count = sum(starts.shape[-2] for starts in self.explicit_starts)
        return self.random_count + explicit_count + len(self.warm_start_frames)

    def make_warm_start_sets(self, model: Model, groups: Groups) -> list[WarmStarts]:
        return [make_warm_starts(model, frame, groups) for frame in self.warm_start_frames]

    def compute_first_round_size(self, problem: Problem) -> int:
        """Return the maximum number of random starts in a group's first round.

        An adaptive search of a small job gets hundreds, since they take about a second in all.
        """
        if not self.is_adaptive:
            return self.random_count
        if (problem.lower == problem.upper).all():
            return 1
        max_multiple = np.clip(problem.layout.coordinate_count**2, *START_MULTIPLE_LIMITS)
        return self.random_count + RANDOM_START_COUNT * int(
            np.clip(estimate_starts_per_second(problem) // RANDOM_START_COUNT, 1, max_multiple)
        )


def is_start_count(value: Any) -> bool:
    """Return whether `value` is a positive integer, and not a boolean."""
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) > 0


def compute_default_start_count(problem: Problem) -> int:
    """Return the size of a default fit's first round. An engine with this `start_count` reuses that fit's kernels."""
    return StartSpec(is_auto=True).compute_first_round_size(problem)


def estimate_starts_per_second(problem: Problem) -> int:
    """Return about how many starts for every group of the whole job one core runs in a second."""
    return int(1 / estimate_job_seconds(problem))


def _make_warm_start_frame(fit: Fit) -> pd.DataFrame:
    """Return a row for each of a group's best few local maxima, with the group's status, indexed by its key."""
    maxima = fit.arrays.maxima
    columns = fit.model.layout.make_packed_columns(maxima.params)
    columns["status"] = decode_statuses(fit.arrays.status[maxima.group_ids])
    return pd.DataFrame(columns, fit.index[maxima.group_ids])[maxima.rank < REVISITED_OPTIMUM_COUNT]
