"""Figures. They need matplotlib, from the `plot` extra, which is imported when the first one is drawn.

Each function draws on `ax`, or on new axes, and returns them.
"""

from jaxmle.plot.behaviour import latents, predictive
from jaxmle.plot.comparison import comparison, confusion, differences
from jaxmle.plot.diagnostics import residuals
from jaxmle.plot.landscape import likelihood, surface
from jaxmle.plot.parameter_maps import maps
from jaxmle.plot.parameters import estimates, profile, recovery, shrinkage
from jaxmle.plot.regions import contour
from jaxmle.plot.search import misses, waterfall

__all__ = [
    "comparison",
    "confusion",
    "contour",
    "differences",
    "estimates",
    "latents",
    "likelihood",
    "maps",
    "misses",
    "predictive",
    "profile",
    "recovery",
    "residuals",
    "shrinkage",
    "surface",
    "waterfall",
]
