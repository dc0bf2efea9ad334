"""Random-effects Bayesian model selection."""

from typing import Any

import numpy as np
import pandas as pd
import scipy  # which loads `stats` and `integrate` when they are first used
from scipy import special

from jaxmle.data import convert_to_pandas, is_dataframe
from jaxmle.errors import DataError

#: The change in a Dirichlet concentration at which iteration stops, per subject, as each adds one to their sum.
CONCENTRATION_TOLERANCE = 1e-11
#: The absolute error of the quadrature for exceedance probabilities, far below the precision that is reported.
EXCEEDANCE_TOLERANCE = 1e-10
#: The probability in each tail that the quadrature omits, which is negligible beside `EXCEEDANCE_TOLERANCE`.
TAIL_PROBABILITY = 1e-14


def bms(log_evidence: Any) -> pd.DataFrame:
    """Estimate each model's frequency in a population whose subjects may follow different models.

    This is the random-effects Bayesian model selection of Stephan et al. (2009), NeuroImage, 46, 1004-1017, and Rigoux
    et al. (2014), NeuroImage, 84, 971-985, with a flat Dirichlet prior on the frequencies.

    Args:
        log_evidence: A frame or an array of shape (subjects, models). Higher is better: use `-bic / 2`, and not `bic`.

    Returns:
        For each model, its `expected_frequency`; its `exceedance`, the probability that it is the most frequent; and
        its `protected_exceedance`, which allows for `omnibus_risk`, the probability that all are equally frequent.
    """
    scores, model_names = _parse_log_evidence(log_evidence)
    scores = scores - scores.max(1, keepdims=True)
    concentrations = _fit_dirichlet_posterior(scores)
    omnibus_risk = _compute_omnibus_risk(scores, concentrations)
    exceedance = _compute_exceedance(concentrations)
    columns = {
        "expected_frequency": concentrations / concentrations.sum(),
        "exceedance": exceedance,
        "protected_exceedance": (1 - omnibus_risk) * exceedance + omnibus_risk / len(model_names),
        "omnibus_risk": omnibus_risk,
    }
    return pd.DataFrame(columns, model_names.rename("model"))


def _parse_log_evidence(log_evidence: Any) -> tuple[np.ndarray, pd.Index]:
    """Return the validated values, with shape (subjects, models), and the model names. Empty rows are dropped."""
    try:
        table = convert_to_pandas(log_evidence) if is_dataframe(log_evidence) else pd.DataFrame(log_evidence)
    except (TypeError, ValueError) as error:
        raise DataError(f"`log_evidence` must be a frame or an array of shape (subjects, models): {error}") from None
    table = table.dropna(how="all")
    if table.shape[1] < 2 or table.empty:
        raise DataError(
            f"`log_evidence` must have shape (subjects, models), with two or more models, not {table.shape}."
        )
    scores = table.apply(pd.to_numeric, errors="coerce").to_numpy(float, na_value=np.nan)
    is_invalid = np.isnan(scores) | np.isposinf(scores) | np.isneginf(scores).all(1, keepdims=True)
    if is_invalid.any():
        row, column = np.argwhere(is_invalid)[0].tolist()
        raise DataError(
            f"The log evidence of {table.columns[column]!r} is {table.iloc[row, column]!s} for {table.index[row]}. "
            "Drop that subject from every model, and move any column that identifies the subjects to the index."
        )
    return scores, table.columns


def _fit_dirichlet_posterior(log_evidence: np.ndarray) -> np.ndarray:
    """Return the variational posterior's concentrations, given `log_evidence` of shape (subjects, models)."""
    concentrations, max_change = np.ones(log_evidence.shape[1]), np.inf
    while max_change > CONCENTRATION_TOLERANCE * len(log_evidence):
        responsibilities = special.softmax(log_evidence + special.digamma(concentrations), axis=1)
        previous_concentrations, concentrations = concentrations, 1 + responsibilities.sum(0)
        max_change = np.abs(concentrations - previous_concentrations).max()
    return concentrations


def _compute_omnibus_risk(log_evidence: np.ndarray, concentrations: np.ndarray) -> float:
    """Return the posterior probability that all models are equally frequent (the Bayesian omnibus risk)."""
    model_count = len(concentrations)
    expected_log_frequencies = special.digamma(concentrations) - special.digamma(concentrations.sum())
    kl_divergence = -scipy.stats.dirichlet(concentrations).entropy() - special.gammaln(model_count)
    free_energy = special.logsumexp(log_evidence + expected_log_frequencies, axis=1).sum() - kl_divergence
    null_log_evidence = special.logsumexp(log_evidence, axis=1, b=1 / model_count).sum()
    return special.expit(null_log_evidence - free_energy)


def _compute_exceedance(concentrations: np.ndarray) -> np.ndarray:
    """Return the probability that each component of a Dirichlet variate is the largest.

    The variate is a normalized vector of independent gamma variates, so this is an integral over their maximum.
    """
    is_diagonal = np.eye(len(concentrations), dtype=bool)

    def compute_maximum_density(x: float) -> np.ndarray:
        """Return, for each gamma variate, the density that it equals `x` and that all others are smaller."""
        others_cdf = np.where(is_diagonal, 1, special.gammainc(concentrations, x)).prod(1)
        return scipy.stats.gamma.pdf(x, concentrations) * others_cdf

    dominant_gamma = scipy.stats.gamma(concentrations.max())  # the maximum lies within this variate's range
    limits = dominant_gamma.ppf(TAIL_PROBABILITY), dominant_gamma.isf(TAIL_PROBABILITY)
    return scipy.integrate.quad_vec(compute_maximum_density, *limits, epsabs=EXCEEDANCE_TOLERANCE)[0]
