"""Fit the ready-made models with the default settings, and compare the maxima with the published or best known ones."""

import itertools

import pandas as pd
from harness import MISS_TOLERANCE, time_call
from studies import DATA_DIRECTORY

import jaxmle as mle
from jaxmle import models


def read_table(study_name, file_name="trials.csv.gz"):
    return pd.read_csv(DATA_DIRECTORY / study_name / file_name)


def time_fit(model, trials, keys):
    """Return `Fit.table` and the elapsed seconds, including compilation."""
    fit, seconds = time_call(mle.fit, model, trials, by=keys, progress=False)
    return fit.table, seconds


def format_status_counts(table):
    return ", ".join(f"{count:,} {status}" for status, count in table.status.value_counts().items() if count)


def print_agreement(label, actual, expected, seconds):
    """Print how many maxima in `actual` match, exceed and miss those in `expected`, and list the misses.

    Both are Series indexed by group key. A group that `actual` lacks counts as a miss.
    """
    differences = actual.reindex(expected.index) - expected
    is_match, is_higher = differences.abs() <= MISS_TOLERANCE, differences > MISS_TOLERANCE
    misses = differences[~is_match & ~is_higher]
    print(f"{label:<50}{len(expected):>7,}{is_match.sum():>9,}{is_higher.sum():>8,}{len(misses):>8,}{seconds:>9.1f}")
    for key, difference in misses.items():
        print(f"    missed {key} by {-difference:.4f}")


def compare_bandit_fits(study_name):
    keys = ["subject", "condition"]
    published = read_table(study_name, "published_fits.csv").query("reproduced == 1").set_index(keys)
    best_known = read_table(study_name, "best_known.csv").set_index(keys)
    for name, model in models.abcd_models().items():
        table, seconds = time_fit(model, read_table(study_name), keys)
        label = f"{study_name} {name}"
        print_agreement(label, table.loglik, -published.nll[published.model == name], seconds)
        print_agreement(f"{label}, best known", table.loglik, best_known.loglik[best_known.model == name], seconds)


def compare_gambling_fits(study_name):
    best_known, trials = read_table(study_name, "best_known.csv").set_index("subject"), read_table(study_name)
    for name, model in {"pvl_delta": models.pvl_delta(), "vpp": models.vpp()}.items():
        table, seconds = time_fit(model, trials[trials.subject.isin(best_known.index)], "subject")
        expected = best_known.loglik[best_known.model == name]
        print_agreement(f"{study_name} {name}, best known", table.loglik, expected, seconds)


def compare_two_step_fits(study_name):
    published = read_table(study_name, "published_fits.csv").set_index("subject")
    trials = read_table(study_name).query("included == 1")
    for resp_stick, stick in itertools.product([False, True], repeat=2):
        hybrid = models.two_step(stick=stick, resp_stick=resp_stick, priors=True)
        for variant, model in {"hybrid": hybrid, "mb": hybrid.fix(w=1), "mf": hybrid.fix(w=0)}.items():
            name = variant + "_stick" * stick + "_resp" * resp_stick
            table, seconds = time_fit(model, trials, "subject")
            print_agreement(f"{study_name} {name}", table.logpost, published.logpost[published.model == name], seconds)


def compare_diffusion_fits(study_name):
    keys = ["subject", "instruction"]
    trials = read_table(study_name).query("outlier == 0")
    table, seconds = time_fit(models.wiener().vary("v", by="strength_bin"), trials, keys)
    published = read_table(study_name, "published_fits.csv").set_index(keys)
    print_agreement(f"{study_name} wiener", table.loglik, published.loglik, seconds)


#: Studies with published or best known fits, each with the function that compares against them.
STUDIES_WITH_REFERENCE = {
    "worthy_abcd_hu": compare_bandit_fits,
    "igt_manylabs": compare_gambling_fits,
    "twostep_kool2016_daw": compare_two_step_fits,
    "rt_rr98": compare_diffusion_fits,
}
#: Studies with no reference fits, each with a model and its key columns.
STUDIES_WITHOUT_REFERENCE = [
    ("reversal_reiter2017", models.delta(models.reversal_task()), "subject"),
    ("worthy_abcd_don2019", models.decay(models.abcd_task(sd=None), learn="train"), "subject"),
    ("discounting_kinley", models.hyperbolic_discounting(), "subject"),
    ("discounting_kinley", models.exponential_discounting(), "subject"),
    ("risky_sokolhessner2009", models.prospect_theory(), ["subject", "condition"]),
]


def check_study_exists(study_name):
    """Return whether the study's directory exists, and print a notice if it does not."""
    exists = (DATA_DIRECTORY / study_name).is_dir()
    if not exists:
        print(f"Skipping {study_name}, which is not in {DATA_DIRECTORY}. Set JAXMLE_DATA to use another directory.")
    return exists


def run_section():
    print(f"{'Data and model':<50}{'Fits':>7}{'Matched':>9}{'Higher':>8}{'Missed':>8}{'Seconds':>9}")
    for study_name, compare_fits in STUDIES_WITH_REFERENCE.items():
        if check_study_exists(study_name):
            compare_fits(study_name)
    print()
    for study_name, model, keys in STUDIES_WITHOUT_REFERENCE:
        if check_study_exists(study_name):
            table, seconds = time_fit(model, read_table(study_name), keys)
            print(f"{study_name}, {model.name}: {format_status_counts(table)}, in {seconds:.1f} s")
