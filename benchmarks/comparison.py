"""The overhead of trial models, model comparison and refits over plain fits, and the size of the boundary test."""

import numpy as np
import pandas as pd
import studies
from harness import time_call
from studies import BANDIT_KEYS

import jaxmle as mle
from jaxmle import models
from jaxmle.backends.native import cpu


def time_warm_call(function, *args, **options):
    """Call `function` twice. Return the second call's seconds and the count of LLVM modules that the first compiled."""
    module_count = cpu.compile_module.cache_info().misses
    function(*args, **options)
    module_count = cpu.compile_module.cache_info().misses - module_count
    return time_call(function, *args, **options)[1], module_count


def time_fit(model, trials, by=BANDIT_KEYS, **options):
    """Return the seconds that one `fit` takes."""
    return time_call(mle.fit, model, trials, by=by, progress=False, **options)[1]


def report_trial_model_overhead():
    """Compare each `TrialModel` with the same likelihood as a plain `lax.scan`, by the fastest of four warm fits."""
    bandit_trials = studies.load_bandit_trials().query("subject <= 200")
    cases = {"hybrid": (models.abcd_models()["hybrid"], studies.HYBRID_MODEL, bandit_trials, BANDIT_KEYS)}
    if studies.GAMBLING_DIRECTORY.exists():
        gambling_trials = pd.read_csv(studies.GAMBLING_DIRECTORY / "trials.csv.gz").query("subject <= 40")
        cases["VPP"] = (models.vpp(), studies.VPP_MODEL, gambling_trials, "subject")
    for name, (trial_model, scan_model, trials, by) in cases.items():
        timings = [[time_fit(model, trials, by, starts=48) for model in (trial_model, scan_model)] for _ in range(5)]
        trial_seconds, scan_seconds = np.min(timings[1:], axis=0)
        print(
            f"{name}: TrialModel {trial_seconds:.2f} s, plain scan {scan_seconds:.2f} s"
            f" ({trial_seconds / scan_seconds:.2f}x)"
        )


def report_compare_overhead():
    trials, candidate_models = studies.load_bandit_trials(), models.abcd_models()
    seconds, _ = time_warm_call(mle.compare, candidate_models, trials, by=BANDIT_KEYS, progress=False)
    separate_seconds = sum(time_fit(model, trials) for model in candidate_models.values())
    print(f"compare: {seconds:.1f} s, three fits {separate_seconds:.1f} s ({seconds / separate_seconds:.2f}x)")


def report_refit_overhead():
    """Compare `recover` and `cross_validate` with plain fits of as many similar data sets, in equally large calls."""
    trials, candidate_models = studies.load_bandit_trials().query("subject <= 100"), models.abcd_models()
    comparison = mle.compare(candidate_models, trials, by=BANDIT_KEYS, progress=False)
    seconds, module_count = time_warm_call(mle.recover, comparison, n=200, progress=False)
    simulated_tables = [mle.simulate(fit) for fit in comparison.fits.values()]
    plain_seconds = sum(time_fit(model, table) for table in simulated_tables for model in candidate_models.values())
    print(
        f"recover: {seconds:.1f} s, 1,800 fits {plain_seconds:.1f} s ({seconds / plain_seconds:.2f}x);"
        f" {module_count} LLVM modules compiled"
    )

    hybrid_model = candidate_models["hybrid"]
    seconds, module_count = time_warm_call(mle.cross_validate, hybrid_model, trials, by=BANDIT_KEYS, progress=False)
    repeated_trials = pd.concat([trials.assign(copy=copy_index) for copy_index in range(5)])
    plain_seconds = time_fit(hybrid_model, repeated_trials, [*BANDIT_KEYS, "copy"])
    print(
        f"cross_validate: {seconds:.1f} s, 1,000 fits {plain_seconds:.1f} s ({seconds / plain_seconds:.2f}x);"
        f" {module_count} LLVM modules compiled"
    )


def report_boundary_test_size():
    """Print the type I error rate of the likelihood-ratio test when the null value is on a bound."""
    hybrid_model = models.hybrid(models.abcd_task(), learn="train", initial=0.5)
    null_model = hybrid_model.fix(w=1)
    data = mle.simulate(null_model, models.abcd_design(2000), params={"alpha": 0.25, "beta": 4}, by="subject")
    comparison = mle.compare({"delta": null_model, "hybrid": hybrid_model}, data, by="subject", progress=False)
    rejection_rate = (comparison.lr_test("delta", "hybrid").p_value < 0.05).mean()
    print(f"The boundary test rejects a true w = 1 in {rejection_rate:.1%} of 2,000 simulated subjects")
