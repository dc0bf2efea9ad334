"""Global maximum likelihood on JAX, for thousands of data sets at once."""

from jaxmle import models, optimizers, plot
from jaxmle.comparison import Comparison, ModelRecovery, Recovery, bms, compare, cross_validate, recover, score
from jaxmle.errors import DataError, ModelError
from jaxmle.estimation import Solution, fit, solve
from jaxmle.hierarchical import fit_hierarchical
from jaxmle.inference import (
    bootstrap,
    confint,
    covariance,
    derive,
    evaluate,
    latents,
    predict,
    profile,
    residuals,
    simulate,
)
from jaxmle.results import Fit, load, save
from jaxmle.results.population import HierarchicalFit
from jaxmle.specification import Covariance, Model, Ordered, Param, Pytree, Simplex, Task, Trial, TrialModel
from jaxmle.version import __version__ as __version__

__all__ = [
    "Comparison",
    "Covariance",
    "DataError",
    "Fit",
    "HierarchicalFit",
    "Model",
    "ModelError",
    "ModelRecovery",
    "Ordered",
    "Param",
    "Pytree",
    "Recovery",
    "Simplex",
    "Solution",
    "Task",
    "Trial",
    "TrialModel",
    "bms",
    "bootstrap",
    "compare",
    "confint",
    "covariance",
    "cross_validate",
    "derive",
    "evaluate",
    "fit",
    "fit_hierarchical",
    "latents",
    "load",
    "models",
    "optimizers",
    "plot",
    "predict",
    "profile",
    "recover",
    "residuals",
    "save",
    "score",
    "simulate",
    "solve",
]
