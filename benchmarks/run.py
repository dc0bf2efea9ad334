"""Reproduce the measurements in the manual. Requires Linux, the `bench` extra and an otherwise idle machine."""

import argparse
from typing import NamedTuple

from harness import CORE_IDS, call_in_subprocess, select_cases


class Call(NamedTuple):
    """The arguments of one `call_in_subprocess`."""

    qualified_name: str
    #: None selects JAX's default device.
    core_ids: list[int] | None = None
    args: tuple = ()


#: Sections that select their own cases and print their own tables. Each function takes the command-line options.
TABLE_SECTIONS = {
    "fits": Call("fits.run_section", CORE_IDS[:1]),
    "functions": Call("functions.run_section", CORE_IDS),
    "device": Call("device.run_section"),
    "peer": Call("measurements.compare_with_scipy"),
    "small": Call("measurements.report_small_jobs"),
    "cores": Call("measurements.report_core_scaling"),
    "optima": Call("measurements.report_missed_maxima"),
    "large": Call("measurements.report_large_jobs"),
}
#: The other sections, with the calls that make up each case.
CASE_SECTIONS = {
    "uncertainty": {
        "beside_minos": [
            Call("uncertainty.compare_with_minos", CORE_IDS[:1], (False,)),
            Call("uncertainty.compare_with_minos", CORE_IDS[:2], (True,)),
        ],
        "standard_errors": [Call("uncertainty.report_standard_error_cost")],
        "annealing": [Call("uncertainty.compare_with_annealing")],
    },
    "arrays": {
        "throughput": [Call("arrays.compare_with_optimistix", CORE_IDS[:1])],
        "memory_map": [Call("arrays.report_memory_map", CORE_IDS)],
        "host_work": [Call("arrays.report_host_work", CORE_IDS[:1])],
    },
    "regression": {"poisson": [Call("regression.compare_with_statsmodels", CORE_IDS)]},
    "large_models": {
        "network": [Call("large_models.compare_with_optax")],
        "logistic": [Call("large_models.compare_with_statsmodels")],
    },
    "published": {"main": [Call("published.run_section")]},
    "comparison": {
        "trial_models": [Call("comparison.report_trial_model_overhead")],
        "compare": [Call("comparison.report_compare_overhead")],
        "refits": [Call("comparison.report_refit_overhead")],
        "boundary_test": [Call("comparison.report_boundary_test_size")],
    },
    "scale": {
        "starts": [Call("scale.report_misses_by_start_count", CORE_IDS)],
        "peer": [Call("scale.compare_with_curve_fit", CORE_IDS)],
        "memory": [Call("scale.report_peak_memory", CORE_IDS)],
        "dask": [Call("scale.compare_dask_with_threads", CORE_IDS)],
    },
    "shared": {"groups": [Call("shared.report_group_scaling", CORE_IDS)]},
    "hierarchical": {
        "shrinkage": [Call("hierarchical.report_shrinkage_error")],
        "speed": [Call("hierarchical.report_fit_time")],
        "methods": [Call("hierarchical.compare_quadrature_rules")],
        "null": [Call("hierarchical.report_false_positive_rate")],
        "scaling": [Call("hierarchical.report_subject_scaling")],
        "nuts": [Call("hierarchical.report_nuts_time")],
    },
}
SECTION_NAMES = [*TABLE_SECTIONS, *CASE_SECTIONS]
SLOW_CASES = ["unpadded", "null", "scaling", "nuts"]

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=SECTION_NAMES, default=SECTION_NAMES, help="sections to run")
    parser.add_argument("--cases", nargs="+", help="run only the cases with these names, such as bandit or bootstrap")
    parser.add_argument("--skip", nargs="*", default=SLOW_CASES, help="cases to skip, unless --cases names them")
    parser.add_argument("--scale", type=float, default=1, help="multiplier of the sizes in fits, functions and device")
    parser.add_argument("--budget", type=float, default=10, help="approximate seconds allowed for each peer and case")
    parser.add_argument("--cap", type=int, default=256, help="maximum number of starts for a peer")
    parser.add_argument("--seeds", type=int, default=5, help="number of seeds on which to count missed maxima")
    options = parser.parse_args()
    call_in_subprocess("measurements.print_environment")
    for section_name in options.only:
        print(f"\n## {section_name}", flush=True)
        if section_name in TABLE_SECTIONS:
            call = TABLE_SECTIONS[section_name]
            call_in_subprocess(call.qualified_name, options, core_ids=call.core_ids)
            continue
        for case_name in select_cases(CASE_SECTIONS[section_name], options):
            for call in CASE_SECTIONS[section_name][case_name]:
                call_in_subprocess(call.qualified_name, *call.args, core_ids=call.core_ids)
