"""Fit many Poisson regressions from one formula, beside a loop over statsmodels."""

import numpy as np
import pandas as pd
import statsmodels.api as sm
import statsmodels.formula.api as smf
from formulaic import model_matrix
from harness import format_duration, format_number, print_header, print_row, time_call, time_call_with_repeats
from jax.scipy.stats import poisson

import jaxmle as mle

GROUP_COUNT, ROW_COUNT = 2000, 100
FORMULA = "x * site"
#: The groups that the formula interface of statsmodels fits. Its time is scaled to all groups.
FORMULA_GROUP_COUNT = 500

MODEL = mle.Model(lambda p, d: poisson.logpmf(d["y"], p["rate"]), {"rate": (0, None)}).regress(rate=FORMULA)


def simulate_counts(seed=0):
    """Simulate a table with the columns `group`, `x`, `site` and `y`, and other coefficients in each group."""
    rng, group = np.random.default_rng(seed), np.repeat(np.arange(GROUP_COUNT), ROW_COUNT)
    x, site = rng.normal(size=len(group)), rng.choice(["north", "south", "west"], len(group))
    intercept, slope, effect = rng.normal([[1.0], [0.3], [0.5]], 0.2, (3, GROUP_COUNT))[:, group]
    y = rng.poisson(np.exp(intercept + slope * x + effect * (site == "south")))
    return pd.DataFrame({"group": group, "x": x, "site": site, "y": y})


def fit_with_jaxmle(table):
    return mle.fit(MODEL, table, by="group", progress=False).table


def fit_with_formulas(table):
    """Return the estimates and standard errors of each group, from the formula interface of statsmodels."""
    results = (smf.poisson(f"y ~ {FORMULA}", rows).fit(disp=0) for _, rows in table.groupby("group"))
    return [(result.params, result.bse) for result in results]


def fit_with_arrays(table):
    """Return the same from the array interface, with one design matrix for the whole table, and the terms."""
    design = model_matrix(FORMULA, table)
    matrices, counts = (np.split(np.asarray(values), GROUP_COUNT) for values in (design, table["y"]))
    results = (sm.Poisson(y, matrix).fit(disp=0) for y, matrix in zip(counts, matrices, strict=True))
    return np.array([(result.params, result.bse) for result in results]), list(design.columns)


def compare_with_statsmodels():
    table = simulate_counts()
    fit_with_jaxmle(table)
    actual, seconds = time_call_with_repeats(fit_with_jaxmle, table)
    (expected, terms), array_seconds = time_call(fit_with_arrays, table)
    formula_seconds = time_call(fit_with_formulas, table[table["group"] < FORMULA_GROUP_COUNT])[1]
    print_header(f"{GROUP_COUNT:,} Poisson regressions of {ROW_COUNT} rows on `{FORMULA}`", "Time", "Relative time")
    for label, method_seconds in {
        "jaxmle, warm": seconds,
        "statsmodels, arrays": array_seconds,
        "statsmodels, formulas": formula_seconds * GROUP_COUNT / FORMULA_GROUP_COUNT,
    }.items():
        print_row(label, format_duration(method_seconds), format_number(method_seconds / seconds))
    estimates, errors = (actual[[f"rate[{term}]{suffix}" for term in terms]].to_numpy() for suffix in ("", "_se"))
    print(
        f"\nLargest differences: {np.max(np.abs(estimates - expected[:, 0]) / expected[:, 1]):.1e} standard errors "
        f"in an estimate, and a fraction {np.max(np.abs(errors / expected[:, 1] - 1)):.1e} of a standard error."
    )
