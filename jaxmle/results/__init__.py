"""Result types, their summaries in text and HTML, and their serialization."""

from jaxmle.results.fit import Fit
from jaxmle.results.serialization import load, save

__all__ = ["Fit", "load", "save"]
