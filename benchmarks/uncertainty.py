"""The cost of standard errors, profile likelihood intervals and simulated annealing."""

from unittest import mock

import jax.numpy as jnp
import minos
import numpy as np
import studies
from harness import CORE_IDS, time_call
from jax.scipy.stats import norm
from studies import BANDIT_KEYS, HYBRID_MODEL

import jaxmle as mle
from jaxmle.estimation import refinement
from jaxmle.runtime import Engine

#: Two endpoints count as equal if they differ by no more than this fraction of the reference interval's width.
ENDPOINT_TOLERANCE = 0.01
#: Starts for the reference intervals, against which both MINOS and the default are scored.
REFERENCE_START_COUNT = 48


def compare_with_minos(should_compare_endpoints):
    """Time `confint` against MINOS by the median of five warm calls, and optionally compare their endpoints."""
    trials = studies.load_bandit_trials()
    fit = mle.fit(HYBRID_MODEL, trials, by=BANDIT_KEYS, progress=False)
    group_arrays, estimates = studies.split_bandit_arrays(trials), fit.table[list(studies.HYBRID_BOUNDS)].to_numpy()

    def compute_intervals(**options):
        return mle.confint(fit, **options)[["lower", "upper"]].to_numpy().reshape(-1, 3, 2)

    jaxmle_intervals, cold_seconds = time_call(compute_intervals)
    minos_results, jaxmle_results = [], []
    for _ in range(5):
        minos_results.append(time_call(minos.compute_intervals, minos.run_migrad(group_arrays, estimates)))
        jaxmle_results.append(time_call(compute_intervals))
    minos_seconds = np.median([seconds for _, seconds in minos_results])
    warm_seconds = np.median([seconds for _, seconds in jaxmle_results])
    print(
        f"On {len(CORE_IDS)} of the cores: MINOS {minos_seconds:.2f} s;"
        f" jaxmle {warm_seconds:.2f} s ({minos_seconds / warm_seconds:.1f}x), cold {cold_seconds:.1f} s"
    )
    if should_compare_endpoints:
        minos_intervals, _ = minos_results[0]
        reference_intervals, reference_seconds = time_call(compute_intervals, starts=REFERENCE_START_COUNT)

        def count_narrower(intervals, other_intervals):
            """Count the endpoints of `intervals` that lie inward of those of `other_intervals`."""
            return ((other_intervals - intervals) * [-1, 1] > ENDPOINT_TOLERANCE * np.diff(reference_intervals)).sum()

        print(
            f"Of {jaxmle_intervals.size:,} endpoints, MINOS finds {np.isfinite(minos_intervals).sum():,}."
            f" jaxmle's interval is wider at {count_narrower(minos_intervals, jaxmle_intervals)}"
            f" and narrower at {count_narrower(jaxmle_intervals, minos_intervals)},"
            f" by over {ENDPOINT_TOLERANCE:.0%} of the width.\n"
            f"Against starts={REFERENCE_START_COUNT} ({reference_seconds:.0f} s),"
            f" MINOS is narrower at {count_narrower(minos_intervals, reference_intervals)}"
            f" and wider at {count_narrower(reference_intervals, minos_intervals)},"
            f" and the default is narrower at {count_narrower(jaxmle_intervals, reference_intervals)}."
        )


def report_standard_error_cost():
    """Time the standard errors within a warm fit, plus the last Hessian of the Newton refinement, which they reuse."""
    trials, timings = studies.load_bandit_trials(), []
    mle.fit(HYBRID_MODEL, trials, by=BANDIT_KEYS, progress=False)
    compute_uncertainty, confirm_maxima = refinement.compute_uncertainty, refinement.Refiner._confirm_maxima

    def time_uncertainty(*args):
        result, seconds = time_call(compute_uncertainty, *args)
        timings.append(seconds)
        return result

    def confirm_with_timed_hessian(self, instance_ids, best, is_halted):
        timings.append(time_call(Engine.evaluate_points, self.engine, instance_ids, best.x, hessian=True)[1])
        return confirm_maxima(self, instance_ids, best, is_halted)

    with (
        mock.patch.object(refinement, "compute_uncertainty", time_uncertainty),
        mock.patch.object(refinement.Refiner, "_confirm_maxima", confirm_with_timed_hessian),
    ):
        _, fit_seconds = time_call(mle.fit, HYBRID_MODEL, trials, by=BANDIT_KEYS, progress=False)
    seconds = sum(timings)
    print(f"Standard errors: {seconds:.3f} s of a warm fit's {fit_seconds:.2f} s ({seconds / fit_seconds:.1%})")


def compare_with_annealing():
    """Compare the default optimizer with simulated annealing on a piecewise constant likelihood."""

    def compute_change_point_loglik(p, d):
        return norm.logpdf(d["y"], jnp.sum(d["t"][:, None] > p["at"], axis=1), 0.3)

    model = mle.Model(compute_change_point_loglik, {"at": mle.Ordered(4, 0, 400)})
    rng, t = np.random.default_rng(0), np.tile(np.arange(400.0), (20, 1))
    true_change_points = np.sort(rng.uniform(0, 400, (20, 4)))
    y = (t[:, :, None] > true_change_points[:, None]).sum(2) + rng.normal(0, 0.3, t.shape)
    data = {"series": np.arange(t.size) // 400, "t": t.ravel(), "y": y.ravel()}
    true_logliks = mle.evaluate(model, {"at": true_change_points}, data, by="series")
    for name, optimizer in {"default": None, "annealing": mle.optimizers.annealing()}.items():
        results = [time_call(mle.fit, model, data, by="series", optimizer=optimizer, progress=False) for _ in range(2)]
        fit, warm_seconds = results[1]
        success_count = (fit.loglik >= true_logliks - 1e-6).sum()
        print(
            f"Change points, {name}: {success_count} of 20 reach the log-likelihood of the true parameters;"
            f" {warm_seconds:.1f} s"
        )
