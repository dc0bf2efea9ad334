"""The fast back end: a solver and its objective as one LLVM kernel, for a CPU's vector lanes or for CUDA threads."""

from jaxmle.backends.native.callback import run_traced
from jaxmle.backends.native.launch import compile_derivatives, find_fallback_reason, run_jobs

__all__ = ["compile_derivatives", "find_fallback_reason", "run_jobs", "run_traced"]
