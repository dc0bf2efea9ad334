"""Compare `fit` with its peers at equal quality, on one core.

Each method doubles its number of starts until it misses no more maxima than jaxmle's default multi-start search.
"""

from dataclasses import dataclass, replace

import jax
import numpy as np
from cases import CASES
from harness import (
    CORE_IDS,
    MISS_TOLERANCE,
    call_in_subprocess,
    format_duration,
    format_gigabytes,
    format_number,
    get_peak_memory,
    print_header,
    print_row,
    select_cases,
    time_call_with_repeats,
)

import jaxmle as mle

#: The peers fit at most this many groups, and their time is extrapolated to the rest.
MAX_PEER_GROUP_COUNT = 500
#: Each case with peers runs at its default size and at this multiple of it.
LARGE_SIZE_FACTOR = 10
#: A method stops once it has used this fraction of its time budget, because its next round would double its time.
BUDGET_STOP_FRACTION = 0.7
TABLE_NOTES = """
A miss is a log-likelihood more than 0.001 below the best of any method. A ratio is the best peer's time divided by
jaxmle's warm time, so the peer is faster below 1. ≥ marks a method that was stopped while it missed more maxima than
jaxmle's default. † marks a time extrapolated from fewer groups. At ten times the groups, both methods keep their
numbers of starts, and misses are counted only against jaxmle's other fits."""


@dataclass
class MultistartResult:
    """One method's result from a given number of starts."""

    start_count: int
    #: The best log-likelihood of each group that the method fitted. Those are the first groups of the data.
    logliks: np.ndarray
    #: The time for all groups.
    seconds: float
    is_extrapolated: bool = False
    miss_count: int | None = None
    #: Whether it misses no more maxima than jaxmle's default.
    meets_target: bool = True

    def format_time(self):
        return "≥ " * (not self.meets_target) + format_duration(self.seconds) + " †" * self.is_extrapolated

    def format_misses(self):
        return "" if self.miss_count is None else f"{self.miss_count:,} of {len(self.logliks):,}"

    def __str__(self):
        return f"{self.format_time()} from {self.start_count}, {self.miss_count} missed"


@dataclass
class CaseMeasurement:
    """One row of the table. The first five fields describe jaxmle's default search."""

    cold_seconds: float
    warm_seconds: float
    peak_bytes: int
    mean_start_count: int
    miss_count: int
    #: jaxmle's result from the fewest starts that meet the target.
    fewest_starts_result: MultistartResult | None
    #: The same for each peer, by name.
    peer_results: dict[str, MultistartResult]


class MissCounter:
    """Counts misses against each group's best log-likelihood so far. The target is the count of `default_logliks`."""

    def __init__(self, default_logliks):
        self.default_logliks, self.best_logliks = default_logliks, default_logliks.copy()

    def update_best(self, logliks):
        """Include the finite `logliks` of the first `len(logliks)` groups in the best values."""
        best_logliks = self.best_logliks[: len(logliks)]
        np.fmax(best_logliks, np.where(np.isfinite(logliks), logliks, np.nan), out=best_logliks)

    def count_misses(self, logliks):
        """Update the best values with `logliks`, and count its entries that are non-finite or miss them."""
        self.update_best(logliks)
        return int(np.sum(~(np.abs(self.best_logliks[: len(logliks)] - logliks) <= MISS_TOLERANCE)))

    def score_result(self, result):
        """Return a copy of `result` with `miss_count` and `meets_target` set."""
        miss_count = self.count_misses(result.logliks)
        default_miss_count = self.count_misses(self.default_logliks[: len(result.logliks)])
        return replace(result, miss_count=miss_count, meets_target=miss_count <= default_miss_count)

    def collect_until_target(self, results, budget_seconds, cutoff_seconds=np.inf):
        """Consume the iterator `results` up to the first that meets the target or exceeds a time limit.

        Args:
            results: `MultistartResult`s with increasing numbers of starts.
            budget_seconds: The limit on the time spent, on the groups that the method fitted.
            cutoff_seconds: The limit on the time for all groups, such as that of a faster method.
        """
        collected_results = []
        for result in results:
            collected_results.append(result)
            spent_seconds = result.seconds * len(result.logliks) / len(self.best_logliks)
            if (
                self.score_result(result).meets_target
                or spent_seconds > BUDGET_STOP_FRACTION * budget_seconds
                or result.seconds > cutoff_seconds
            ):
                break
        return collected_results

    def select_fewest_starts(self, results):
        """Return the first of `results` that meets the target, or else the last, scored."""
        passing_results = (result for result in map(self.score_result, results) if result.meets_target)
        return next(passing_results, self.score_result(results[-1]))


def generate_start_counts(max_start_count):
    """Generate the powers of two from 1 to at most `max_start_count`."""
    return (2**exponent for exponent in range(max_start_count.bit_length()))


def generate_peer_results(run_multistart, problem, group_count, max_start_count):
    """Yield a peer's cumulative result after each doubling of its starts, with the time for `group_count` groups.

    All peers use the same starts: the case's `first_start`, and then standard logistic draws, which are uniform
    between two finite bounds.
    """
    sample_size, parameter_count = problem.bounds.shape[:2]
    starts = np.random.default_rng(0).logistic(size=(sample_size, max_start_count, parameter_count))
    starts[:, 0], logliks, seconds = problem.case.first_start, np.nan, 0
    for start_count in generate_start_counts(max_start_count):
        round_logliks, round_seconds = run_multistart(starts[:, start_count // 2 : start_count])
        logliks, seconds = np.fmax(logliks, round_logliks), seconds + round_seconds * group_count / sample_size
        yield MultistartResult(start_count, logliks, seconds, is_extrapolated=sample_size < group_count)


def run_peers(case, data, fit, counter, options):
    """Return each peer's list of `MultistartResult`s, after checking that its likelihood agrees with `fit`."""
    import peers  # Imported late, so that these libraries do not count toward jaxmle's peak memory.

    problem, group_count = peers.PeerProblem(case, data, MAX_PEER_GROUP_COUNT), len(counter.best_logliks)
    estimate = np.hstack([np.reshape(fit.params[name], (group_count, -1))[0] for name in case.bounds])
    np.testing.assert_allclose(
        problem.compute_loglik(0, estimate),
        counter.default_logliks[0],
        atol=MISS_TOLERANCE / 10,
        err_msg=f"losses.{case.loss_name} and the JAX likelihood differ at the first group's estimate.",
    )
    results_by_peer, fastest_seconds = {}, np.inf
    for name, make_peer in peers.get_peer_factories(case).items():
        results = generate_peer_results(make_peer(problem), problem, group_count, options.cap)
        results_by_peer[name] = counter.collect_until_target(results, options.budget, fastest_seconds)
        if (result := counter.select_fewest_starts(results_by_peer[name])).meets_target:
            fastest_seconds = min(fastest_seconds, result.seconds)
    return results_by_peer


def measure_case(case_name, data, options, smaller_measurement=None):
    """Return the `CaseMeasurement` of one case on `data`.

    Args:
        case_name: A key of `CASES`.
        data: The table to fit.
        options: The command-line options.
        smaller_measurement: The measurement on `LARGE_SIZE_FACTOR` times fewer groups. If it is given, its numbers of
            starts are reused and its peers' times are extrapolated.
    """
    case = CASES[case_name]
    model = case.make_model()

    def time_fit(**fit_options):
        return time_call_with_repeats(mle.fit, model, data, by=case.by, progress=False, **fit_options)

    def run_multistart(start_count):
        fit, seconds = time_fit(starts=start_count)
        return MultistartResult(start_count, np.ravel(fit.loglik), seconds)

    (cold_fit, cold_seconds), (fit, warm_seconds) = time_fit(seed=1), time_fit(seed=0)
    peak_bytes, mean_start_count = get_peak_memory(), round(fit.table.n_starts.mean())
    counter, fewest_starts_result, peer_results = MissCounter(np.ravel(fit.loglik)), None, {}
    counter.update_best(np.ravel(cold_fit.loglik))
    if smaller_measurement:
        peer_results = {
            name: replace(result, seconds=LARGE_SIZE_FACTOR * result.seconds, is_extrapolated=True, miss_count=None)
            for name, result in smaller_measurement.peer_results.items()
        }
        start_count = smaller_measurement.fewest_starts_result.start_count
        if start_count <= mean_start_count / 2:
            fewest_starts_result = replace(counter.score_result(run_multistart(start_count)), meets_target=True)
    elif case.loss_name:
        if not case.is_logistic_regression:  # A concave likelihood needs no longer reference search.
            reference_fit, _ = time_fit(starts=["auto", 2 * mean_start_count], seed=2)
            counter.update_best(np.ravel(reference_fit.loglik))
        jaxmle_results = counter.collect_until_target(
            map(run_multistart, generate_start_counts(4 * options.cap)),
            budget_seconds=np.inf,
            cutoff_seconds=max(warm_seconds, 1) + cold_seconds,
        )
        with jax.enable_x64(True):
            results_by_peer = run_peers(case, data, fit, counter, options)
        fewest_starts_result = counter.select_fewest_starts(jaxmle_results)
        peer_results = {name: counter.select_fewest_starts(results) for name, results in results_by_peer.items()}
    if fewest_starts_result:  # Time it again, because its first timing may have included compilation.
        seconds = run_multistart(fewest_starts_result.start_count).seconds
        fewest_starts_result = replace(fewest_starts_result, seconds=seconds)
    miss_count = counter.count_misses(counter.default_logliks)
    return CaseMeasurement(
        cold_seconds, warm_seconds, peak_bytes, mean_start_count, miss_count, fewest_starts_result, peer_results
    )


def print_measurement(title, size_label, measurement):
    fewest_starts_result = measurement.fewest_starts_result
    cells = [
        title,
        size_label,
        format_duration(measurement.cold_seconds),
        format_duration(measurement.warm_seconds),
        format_gigabytes(measurement.peak_bytes),
        measurement.mean_start_count,
        measurement.miss_count,
        fewest_starts_result or "",
    ]
    if not measurement.peer_results:
        print_row(*cells, *[""] * 5)
        return
    peer_name, peer_result = min(measurement.peer_results.items(), key=lambda item: item[1].seconds)
    fewest_starts_seconds = fewest_starts_result and fewest_starts_result.meets_target and fewest_starts_result.seconds
    ratios = [
        "≥ " * (not peer_result.meets_target) + format_number(peer_result.seconds / seconds) if seconds else ""
        for seconds in (measurement.warm_seconds, fewest_starts_seconds)
    ]
    peer_label = f"{peer_name} from {peer_result.start_count}"
    print_row(*cells, peer_label, peer_result.format_time(), peer_result.format_misses(), *ratios)


def run_section(options):
    """Print a table of jaxmle against the fastest peer on each case, and then a table of all peers."""
    print_header(
        "Case",
        "Size",
        "Cold",
        "Warm",
        "Memory",
        "Mean starts",
        "Misses",
        "Fewest starts",
        "Best peer",
        "Peer time",
        "Peer misses",
        "Ratio, default",
        "Ratio, fewest",
    )
    peer_rows = []
    for case_name in select_cases(CASES, options):
        case, measurement = CASES[case_name], None
        base_size = max(round(case.size * options.scale), 2)
        for size in (base_size, LARGE_SIZE_FACTOR * base_size) if case.loss_name else (base_size,):
            smaller_measurement = measurement if case.by else None
            data, size_label = case.simulate_data(size), f"{size:,} {case.size_unit}"
            measurement = call_in_subprocess(
                "fits.measure_case", case_name, data, options, smaller_measurement, core_ids=CORE_IDS[:1]
            )
            print_measurement(case.title, size_label, measurement)
            if measurement.peer_results and not smaller_measurement:
                peer_rows.append((case.title, size_label, measurement.peer_results))
    print(TABLE_NOTES)
    if not peer_rows:
        return
    peer_names = list(dict.fromkeys(name for *_, peer_results in peer_rows for name in peer_results))
    print_header("Case", "Size", *peer_names)
    for title, size_label, peer_results in peer_rows:
        print_row(title, size_label, *(peer_results.get(name, "") for name in peer_names))
