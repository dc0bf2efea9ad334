"""The model specification: models, parameters with their bounds transforms, tasks and trial models."""

from jaxmle.specification.layout import Layout
from jaxmle.specification.model import Model
from jaxmle.specification.parameter import Param, ParameterSpec, describe_invalid_value
from jaxmle.specification.pytree import Pytree
from jaxmle.specification.structures import Covariance, Ordered, Simplex
from jaxmle.specification.task import Task
from jaxmle.specification.trial import Trial
from jaxmle.specification.trial_model import TrialModel

__all__ = [
    "Covariance",
    "Layout",
    "Model",
    "Ordered",
    "Param",
    "ParameterSpec",
    "Pytree",
    "Simplex",
    "Task",
    "Trial",
    "TrialModel",
    "describe_invalid_value",
]
