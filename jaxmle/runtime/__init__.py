"""The engine, which runs a solver's jobs on a back end, and the shards, executors and checkpoints that drive it.

An *instance* is one optimization problem: a group's data with bounds and arguments. A *job* is an instance and a start.
A *shard* is a subset of the groups that is dispatched as one unit of work.
"""

from jaxmle.runtime.batch import Batch, make_batches
from jaxmle.runtime.engine import Engine

__all__ = ["Batch", "Engine", "make_batches"]
