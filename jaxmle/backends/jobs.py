"""The work that a back end is given."""

import logging
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, get_args

import jax
import numpy as np
from jax import Array

from jaxmle.cache import Cache
from jaxmle.errors import ModelError
from jaxmle.optimizers.protocol import Instance, StoppingCriteria

Backend = Literal["auto", "native", "xla"]
SelectedBackend = Literal["native", "xla"]
Mode = Literal["forward", "reverse", "differences"]

#: How many compiled programs an objective keeps. It bounds the memory that a long-lived model holds.
KERNEL_CACHE_SIZE = 64

#: Every fallback to a slower way of running a fit is logged here, with its reason.
logger = logging.getLogger("jaxmle")


def require_backend(backend: Any) -> Backend:
    """Return `backend`, or raise if it is not the name of a back end."""
    if not isinstance(backend, str) or backend not in get_args(Backend):
        raise ModelError(f'`backend` must be "auto", "native" or "xla", not {backend!r}.')
    return backend  # type: ignore[return-value]


@dataclass(frozen=True, eq=False)
class Objective:
    """A function to minimize, and the programs that have been compiled from it.

    Attributes:
        function: A JAX function of one point, its instance and its data arrays.
        row_lengths: The lengths of the axes that stand for rows of data.
        footprint: The element count of its largest array.
        shared_count: How many data arrays, at the start, are the same for all groups.
        masked_length: If the last data array is a mask of the terms that count, the length of its first axis.
        block_count: The number of blocks of rows. If there are several, the objective is the sum of `function` on each.
        slice_block: Then it maps the data arrays and a block's index to the data of that block.
    """

    function: Callable[[Array, Instance, Sequence[Array]], Array]
    row_lengths: Container[int]
    footprint: int = 1
    shared_count: int = 0
    masked_length: int | None = None
    block_count: int = 1
    slice_block: Callable[[Sequence[Array], Array], Sequence[Array]] | None = None
    cache: Cache = field(default_factory=lambda: Cache(KERNEL_CACHE_SIZE), repr=False)


def report_fallback(objective: Objective, backend: Backend, fallback_reason: str) -> None:
    """Log, once for each objective, why it cannot use the native back end. Raise if `backend` requires that one."""
    if backend == "native":
        raise ModelError(f'The native back end does not cover {fallback_reason}. Use backend="auto" or "xla".')
    objective.cache.get_or_build(
        fallback_reason, lambda: logger.info("Using the xla back end, because of %s.", fallback_reason)
    )


class Jobs(NamedTuple):
    """Runs of a solver. A job is an instance and a start, and an instance belongs to a group of the data."""

    starts: Any  # by job
    instance_ids: Any  # by job, in order of group
    instances: Instance  # each array by instance
    group_ids: np.ndarray  # by instance
    data: tuple[Any, ...]  # each array by group, or with a first axis of length 1
    criteria: StoppingCriteria
    table_cache: Cache | None = None  # for the data tables of all groups, if other launches have the same `data`
    unpadded_count: int | None = None  # on a device, the jobs after this many are padding, whose results are zero

    @property
    def is_on_device(self) -> bool:
        """Whether the instances and the data are JAX arrays, and not NumPy's."""
        return isinstance(self.instances.lower, Array)

    def get_rows(self, rows: Any) -> Jobs:
        return self._replace(starts=self.starts[rows], instance_ids=self.instance_ids[rows], unpadded_count=None)


def get_element_specs(tree: Any) -> Any:
    """Return the shapes and dtypes of the arrays in `tree`, without their first axis."""
    return jax.tree.map(lambda array: jax.ShapeDtypeStruct(array.shape[1:], array.dtype), tree)
