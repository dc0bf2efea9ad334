"""A model bound to a table: validated, with its bounds computed and its groups padded into blocks for the engine."""

from jaxmle.problem.binding import bind_groups, bind_table, build_problem, make_problem
from jaxmle.problem.problem import Problem

__all__ = ["Problem", "bind_groups", "bind_table", "build_problem", "make_problem"]
