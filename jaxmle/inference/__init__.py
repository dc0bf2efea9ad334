"""Inference from a fit: covariances, intervals, profiles, the bootstrap, prediction, residuals and simulation."""

from jaxmle.inference.delta import covariance, derive
from jaxmle.inference.evaluation import evaluate
from jaxmle.inference.intervals import confint
from jaxmle.inference.prediction import predict
from jaxmle.inference.profile_curves import profile
from jaxmle.inference.resampling import bootstrap
from jaxmle.inference.residual_analysis import residuals
from jaxmle.inference.simulation import latents, simulate

__all__ = [
    "bootstrap",
    "confint",
    "covariance",
    "derive",
    "evaluate",
    "latents",
    "predict",
    "profile",
    "residuals",
    "simulate",
]
