"""A compiler from jaxprs of one problem to LLVM functions that compute several problems in the lanes of a vector."""

from jaxmle.compiler.codegen import Function
from jaxmle.compiler.formats import FLOAT32, FLOAT64, FloatFormat
from jaxmle.compiler.functions import (
    CompiledObjective,
    ObjectiveProgram,
    compile_objective,
    compile_solver_function,
    get_row_lengths,
)
from jaxmle.compiler.graph import UnsupportedError
from jaxmle.compiler.lowering import call_objective

__all__ = [
    "FLOAT32",
    "FLOAT64",
    "CompiledObjective",
    "FloatFormat",
    "Function",
    "ObjectiveProgram",
    "UnsupportedError",
    "call_objective",
    "compile_objective",
    "compile_solver_function",
    "get_row_lengths",
]
