"""Two ways to run a solver on many problems: `xla` for any program, and `native` for those that the compiler covers."""

from jaxmle.backends.jobs import (
    Backend,
    Jobs,
    Mode,
    Objective,
    SelectedBackend,
    logger,
    report_fallback,
    require_backend,
)
from jaxmle.backends.worker_pool import WorkerPool

__all__ = [
    "Backend",
    "Jobs",
    "Mode",
    "Objective",
    "SelectedBackend",
    "WorkerPool",
    "logger",
    "report_fallback",
    "require_backend",
]
