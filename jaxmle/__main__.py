"""Count how often a multi-start fit leaves a model fitting worse than a model nested in it.

The study is the ABCD bandit task. Its hybrid model and the nested decay model are fitted from increasing numbers of
uniform random starts, and from jaxmle's default starts.
"""

import argparse
import time
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal

import numpy as np
import pandas as pd

from jaxmle import DataError, Fit, Model, ModelError, compare, fit, models, simulate

#: The numbers of uniform starts per data set. Each is one row of the table.
UNIFORM_START_COUNTS = (1, 3, 10, 50, 100)
#: The smallest difference in log-likelihood that is counted, in nats. It is well above the optimizer's tolerance.
LOGLIK_TOLERANCE = 1e-3
#: The size of the simulated study: enough for a failure rate of a few percent to show, yet fitted in seconds.
DEFAULT_SUBJECT_COUNT = 200
#: The columns that the ABCD models read.
TRIAL_COLUMNS = ("train", "option1", "option2", "choice", "reward")
#: The label of the table's row for `fit` with its default starts.
DEFAULT_FIT_LABEL = "default, fit()"

INTRODUCTION = """\
The hybrid learning model reduces to the decay model at w = 0, so at its global
maximum it fits at least as well. A search that stops at a local maximum can
leave it fitting worse, which invalidates the comparison of the two models.
"""
LEGEND = f"""\
worse than nested  The hybrid's log-likelihood is below the decay model's.
maximum missed     It is below the highest that any fit in this table reached.
not converged      The fit of either model has a status other than "converged".
Differences in log-likelihood of up to {LOGLIK_TOLERANCE} are not counted.
"""

#: The fits of the models "hybrid" and "decay", by name.
ModelFits = Mapping[str, Fit]


def simulate_study(subjects: int, seed: int = 0) -> pd.DataFrame:
    """Simulate the hybrid model on the ABCD task, with 200 trials per subject.

    As in real studies, many subjects have a low learning rate `alpha` or a low choice sensitivity `c`.
    """
    rng = np.random.default_rng(seed)
    true_params = {
        "c": rng.gamma(1.2, 0.7, subjects).clip(1e-4, 4.9999),
        "alpha": rng.beta(0.5, 1.8, subjects).clip(1e-4, 0.9999),
        "w": rng.uniform(-0.3, 1.6, subjects).clip(0, 1),
    }
    design = models.abcd_design(subjects, seed=seed)
    return simulate(models.abcd_models()["hybrid"], design, params=true_params, by="subject", seed=seed)


def read_trials(path: Path) -> pd.DataFrame:
    """Read the CSV file at `path`, and raise `DataError` if it cannot be opened or parsed."""
    try:
        return pd.read_csv(path, low_memory=False)
    except (OSError, EOFError, ValueError) as error:
        reason = getattr(error, "strerror", None) or str(error).strip()
        raise DataError(f"Cannot read --data {str(path)!r} as a CSV file: {reason}") from error


def require_columns(trials: pd.DataFrame, key_columns: Sequence[str]) -> None:
    """Raise `DataError` unless `trials` has `key_columns` and the columns that the models read."""
    for columns, purpose in [(key_columns, "named by --by"), (TRIAL_COLUMNS, "required by the ABCD task")]:
        if missing_columns := [column for column in columns if column not in trials]:
            raise DataError(
                f"The data lack the columns {missing_columns}, {purpose}. Their columns are {list(trials.columns)}."
            )


def draw_uniform_starts(model: Model, keys: pd.Index, seed: int) -> dict[int, pd.DataFrame]:
    """Draw starts uniformly within the bounds of `model`, independently for each data set in `keys`.

    Returns:
        For each of `UNIFORM_START_COUNTS`, a frame with that many rows per key. It includes every smaller frame's rows.
    """
    max_count = max(UNIFORM_START_COUNTS)
    (rng,) = np.random.default_rng(seed).spawn(1)  # a stream independent of the simulation's
    index = keys.repeat(max_count)
    starts = pd.DataFrame(
        {name: rng.uniform(param.lower, param.upper, len(index)) for name, param in model.params.items()}, index
    )
    start_indices = np.arange(len(index)) % max_count
    return {count: starts[start_indices < count] for count in UNIFORM_START_COUNTS}


def fit_by_each_method(trials: pd.DataFrame, key_columns: list[str], seed: int) -> dict[str, ModelFits]:
    """Fit both models by each search method, and return the fits by the label of the method's row."""
    hybrid = models.abcd_models()["hybrid"]
    candidate_models = {"hybrid": hybrid, "decay": hybrid.fix(w=0)}

    def fit_independently(starts: pd.DataFrame | Literal["auto"]) -> ModelFits:
        return {
            name: fit(model, trials, by=key_columns, starts=starts, seed=seed, progress=False)
            for name, model in candidate_models.items()
        }

    with warnings.catch_warnings():
        # Some fits from few starts are expected not to converge. The table counts them, for every method.
        warnings.filterwarnings("ignore", ".*did not converge", UserWarning)
        default_fits = fit_independently("auto")
        uniform_starts = draw_uniform_starts(hybrid, default_fits["hybrid"].table.index, seed)
        return {
            **{f"{count} uniform": fit_independently(starts) for count, starts in uniform_starts.items()},
            DEFAULT_FIT_LABEL: default_fits,
            "default, compare()": compare(candidate_models, trials, by=key_columns, seed=seed, progress=False).fits,
        }


def count_failures(fits_by_method: Mapping[str, ModelFits]) -> pd.DataFrame:
    """Count the data sets with each kind of failure in `LEGEND`, in a frame with one row per method.

    The best known maximum is taken over all methods and both models, since the hybrid can attain any of those values.
    A failed fit has a log-likelihood of NaN, and counts only as not converged.
    """
    max_loglik = np.fmax.reduce([result.loglik for fits in fits_by_method.values() for result in fits.values()])
    rows = {}
    for method, fits in fits_by_method.items():
        hybrid_fit, decay_fit = fits["hybrid"], fits["decay"]
        rows[method] = {
            "worse than nested": np.sum(hybrid_fit.loglik < decay_fit.loglik - LOGLIK_TOLERANCE),
            "maximum missed": np.sum(hybrid_fit.loglik < max_loglik - LOGLIK_TOLERANCE),
            "not converged": np.sum((hybrid_fit.status != "converged") | (decay_fit.status != "converged")),
        }
    return pd.DataFrame.from_dict(rows, orient="index").rename_axis(columns="starts")


def run_demo(data_path: Path | None, subject_count: int, key_columns: list[str], seed: int) -> None:
    """Print the demonstration for the trials at `data_path`, or else for `subject_count` simulated subjects."""
    trials = simulate_study(subject_count, seed) if data_path is None else read_trials(data_path)
    require_columns(trials, key_columns)
    source = f"simulated with seed {seed}" if data_path is None else f"from {data_path.name}"
    print(f"ABCD bandit task: {len(trials):,} trials, {source}.\n\n{INTRODUCTION}", flush=True)

    start_time = time.perf_counter()
    fits_by_method = fit_by_each_method(trials, key_columns, seed)
    elapsed_seconds = time.perf_counter() - start_time

    default_fit = fits_by_method[DEFAULT_FIT_LABEL]["hybrid"]
    data_set_name = "subjects" if key_columns == ["subject"] else f"data sets (by {', '.join(key_columns)})"
    print(f"Number of {data_set_name}, out of {len(default_fit.table):,}:\n")
    print(f"{count_failures(fits_by_method).to_string()}\n\n{LEGEND}")
    print(f"By default, fit() chose a median of {default_fit.table['n_starts'].median():.0f} starts for the hybrid.")
    print(f"All fits took {elapsed_seconds:.1f} s on the {default_fit.backend} back end, including compilation.")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m jaxmle", description=__doc__)
    parser.add_argument(
        "--subjects", type=int, default=DEFAULT_SUBJECT_COUNT, help="the number to simulate (default: %(default)s)"
    )
    parser.add_argument("--seed", type=int, default=0, help="seeds the simulation and the starts (default: 0)")
    parser.add_argument(
        "--data",
        type=Path,
        metavar="FILE",
        help=f"a CSV file of ABCD trials to fit instead, with the columns {', '.join(TRIAL_COLUMNS)}",
    )
    parser.add_argument(
        "--by",
        nargs="+",
        default=["subject"],
        metavar="COLUMN",
        help="the columns that identify a data set (default: subject)",
    )
    args = parser.parse_args(argv)
    if args.subjects < 1:
        parser.error(f"--subjects must be positive, not {args.subjects}")
    if args.seed < 0:
        parser.error(f"--seed must be nonnegative, not {args.seed}")
    try:
        run_demo(args.data, args.subjects, args.by, args.seed)
    except (DataError, ModelError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
