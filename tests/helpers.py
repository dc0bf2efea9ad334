"""Models and tables that the tests share. Each new model, set of columns or row count costs a compilation."""

import numpy as np
import pandas as pd
from jax.scipy.stats import norm

import jaxmle as mle

REAL = (-np.inf, np.inf)
POSITIVE = (0, np.inf)

Y = np.array([1.5, 2.25, 0.5, 4.0, 3.25, 2.75, 6.5, 1.0, 3.5])
SUBJECT_ROW_COUNTS = {"ann": 4, "bo": 11, "cy": 7, "dee": 9, "ed": 5, "flo": 11}


def compute_normal_loglik(p, d):
    return norm.logpdf(d["y"], p["mu"], p["sd"])


NORMAL = mle.Model(compute_normal_loglik, {"mu": REAL, "sd": POSITIVE}, name="normal")


def make_ragged_table():
    """Return a table of six subjects with unequal row counts and interleaved rows."""
    rng = np.random.default_rng(3)
    subject = rng.permutation(np.repeat(list(SUBJECT_ROW_COUNTS), list(SUBJECT_ROW_COUNTS.values())))
    return pd.DataFrame({"subject": subject, "y": rng.normal(5, 2, len(subject)).round(3)})


def apply_per_subject(table, function):
    """Apply `function` to each subject's `y`, in sorted key order."""
    return np.array([function(y.to_numpy()) for _, y in table.groupby("subject").y])


def get_row_label(table, subject, position):
    """Return the index label of the row at zero-based `position` among the rows of `subject`."""
    return table.index[table.subject == subject][position]
