"""Model comparison: joint fits, information criteria, tests, model selection, cross-validation and recovery."""

from jaxmle.comparison.compare import Comparison, compare
from jaxmle.comparison.cross_validation import cross_validate, score
from jaxmle.comparison.recovery import recover
from jaxmle.comparison.recovery_results import ModelRecovery, Recovery
from jaxmle.comparison.selection import bms

__all__ = ["Comparison", "ModelRecovery", "Recovery", "bms", "compare", "cross_validate", "recover", "score"]
