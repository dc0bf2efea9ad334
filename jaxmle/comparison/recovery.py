"""Parameter recovery and model recovery: the `recover` function."""

import warnings
from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
import pandas as pd

from jaxmle.comparison.compare import Comparison
from jaxmle.comparison.joint_fit import fit_jointly
from jaxmle.comparison.parameter_mapping import get_parameter_names
from jaxmle.comparison.population_recovery import recover_population
from jaxmle.comparison.recovery_results import ModelRecovery, Recovery, make_recovery_table
from jaxmle.comparison.refits import nest_checkpoint
from jaxmle.comparison.true_parameters import TrueParams, sample_from_population, sample_from_priors, sample_from_ranges
from jaxmle.data.grouping import resolve_grouping
from jaxmle.data.groups import KeyNames
from jaxmle.data.weights import expand_weights
from jaxmle.errors import ModelError, format_list, require_count, require_seed, suggest_alternatives
from jaxmle.estimation.full_search import make_progress_bar
from jaxmle.inference import confint
from jaxmle.inference.fit_access import compute_critical_value, get_estimates
from jaxmle.inference.replicates import REPLICATE_KEY, Replicates
from jaxmle.problem import bind_groups, bind_table
from jaxmle.results import Fit
from jaxmle.results.population import HierarchicalFit
from jaxmle.results.shared import reject_shared_fit
from jaxmle.specification import Model
from jaxmle.status import decode_statuses


def recover(
    source: Fit | HierarchicalFit | Comparison | Model | Mapping[str, Model],
    design: Any = None,
    *,
    by: KeyNames = None,
    batch_ndim: int | None = None,
    n: int = 200,
    params: Literal["estimates", "priors"] | Mapping[str, Any] = "estimates",
    intervals: Literal["profile", "wald"] | None = "profile",
    level: float = 0.95,
    criterion: str | None = None,
    seed: int = 0,
    progress: bool | Literal["auto"] = "auto",
    **fit_options: Any,
) -> Any:
    """Run parameter or model recovery: simulate subjects with known parameters, fit them, and summarize the errors.

    Args:
        source: A fit, a hierarchical fit or a comparison. To plan a study, a model or a dict of them, with a `design`.
        design: For models, a table of the trials to run. A fit has its own. Subjects cycle through its groups.
        by: The key column, or a list of the key columns, whose values identify the design's groups.
        batch_ndim: In place of `by`, the number of leading axes that index the groups in `design`, a dict of arrays.
        n: The number of subjects to simulate from each model.
        params: The true parameters. "estimates" gives each subject the estimate of the group whose design it has.
            "priors" samples from the priors, which are flat between finite bounds. A dict gives parameters a range
            `(low, high)` or a value, and any others keep their estimates. For a hierarchical fit, "estimates" samples
            new subjects from the fitted population.
        intervals: The kind of confidence interval whose coverage is measured, or None to skip intervals.
        level: The intervals' nominal coverage.
        criterion: The model selection criterion: "bic", "aic", "aicc" or "log_evidence". The default is as in
            `compare`.
        seed: The random seed of the subjects, their data and the starts.
        progress: Whether to show a progress bar. "auto" shows one after a few seconds.
        fit_options: As for `fit`.

    Returns:
        A `Recovery` for one model, and a `ModelRecovery` for several.
    """
    subject_count, seed = require_count(n, "n"), require_seed(seed)
    compute_critical_value(level)  # validates `level`
    if intervals not in ("profile", "wald", None):
        raise ModelError(f'`intervals` must be "profile", "wald" or None, not {intervals!r}.')
    is_model_recovery = isinstance(source, Comparison | Mapping)
    sources: Any = source.fits if isinstance(source, Comparison) else source if is_model_recovery else {"": source}
    if not sources:
        raise ModelError("`source` is an empty dict. Expected one or more models by name.")
    weights = fit_options.pop("weights", None)
    samplers = {name: SubjectSampler(each, design, by, batch_ndim, weights) for name, each in sources.items()}
    models = {name: sampler.model for name, sampler in samplers.items()}
    valid_names = get_parameter_names(*models.values())
    if isinstance(params, Mapping) and (unknown_names := [name for name in params if name not in valid_names]):
        suggestion = suggest_alternatives(unknown_names[0], sorted(valid_names))
        raise ModelError(f"No model has a parameter {unknown_names[0]!r}. {suggestion}")

    samples = {
        name: sampler.sample_subjects(subject_count, params, seed + model_index)
        for model_index, (name, sampler) in enumerate(samplers.items())
    }
    if isinstance(source, HierarchicalFit):
        return recover_population(source, *samples[""], level, seed, **fit_options)
    recoveries, log_evidence = {}, {}
    max_coordinate_count = max(model.layout.coordinate_count for model in models.values())
    with make_progress_bar(progress, " subjects", subject_count * len(models)) as bar:
        for model_index, (name, (subjects, true_params)) in enumerate(samples.items()):
            chunk_tables, chunk_evidence, offset = [], [], 0
            for chunk in subjects.split_into_chunks(max_coordinate_count):
                subject_ids = offset + np.arange(len(chunk.group_ids))
                chunk_params = {param_name: values[subject_ids] for param_name, values in true_params.items()}
                data = chunk.simulate_table(models[name], chunk_params, seed + model_index)
                chunk_options = nest_checkpoint(fit_options, f"part-{model_index}-{offset}")
                comparison = Comparison(fit_jointly(models, data, [REPLICATE_KEY], seed=seed, **chunk_options))
                criterion = criterion or comparison.criterion
                scores = comparison.evidence(criterion).iloc[chunk.new_group_ids]
                chunk_evidence.append(scores.set_axis(pd.Index(subject_ids, name="draw")))
                chunk_tables.append(
                    _tabulate_fit(
                        comparison.fits[name], chunk.new_group_ids, subject_ids, chunk_params, intervals, level
                    )
                )
                offset += len(subject_ids)
                bar.update(len(subject_ids))
            recoveries[name] = Recovery(pd.concat(chunk_tables, ignore_index=True), level)
            log_evidence[name] = pd.concat(chunk_evidence)
    if not is_model_recovery:
        return recoveries[""]
    return ModelRecovery(pd.concat(log_evidence, names=["simulated"]), str(criterion), recoveries)


class SubjectSampler:
    """Samples the designs and the true parameters of one model's simulated subjects.

    Attributes:
        fit: The fit that supplies the model, the design and the estimates, or None if `source` is a model.
        model: The model, bound to the design.
        groups: The design's groups.
    """

    def __init__(self, source: Any, design: Any, by: KeyNames, batch_ndim: int | None, weights: Any = None) -> None:
        """`source` is a fit, a hierarchical fit or a model. The other arguments are those of `recover`."""
        self.fit = source if isinstance(source, Fit | HierarchicalFit) else None
        if isinstance(source, Fit):
            reject_shared_fit(source, "`recover`")
        if self.fit is not None:
            if design is not None or by is not None or batch_ndim is not None or weights is not None:
                raise ModelError("A fit has its own design. To use another, pass `fit.model` and give `params`.")
            source, design, by = self.fit.model.restore_snapshot(), self.fit.data, list(self.fit.by)
            weights = source.weights
        elif not isinstance(source, Model) or design is None:
            raise ModelError("`recover` takes a fit or a comparison, or else a model or a dict of them with a design.")
        if not source.can_simulate:
            raise ModelError("Recovery needs models that simulate. Use Model(..., simulate=), or a TrialModel.")
        design, by = resolve_grouping(design, by, batch_ndim)
        if self.fit is not None and weights is not None:  # so that rows of weight zero are not read
            model, groups = bind_groups(source, design, by)
        else:
            model, groups = bind_table(source.refresh_cache(), design, by, self.fit is not None)
        self.model, self.groups = model.bind_weights(None), expand_weights(groups, weights)

    def sample_subjects(self, subject_count: int, params: Any, seed: int) -> tuple[Replicates, TrueParams]:
        """Return the subjects, as replicates of the groups, and their true parameters. `params` is as for `recover`."""
        group_ids = self._find_eligible_groups()
        shuffled_group_ids = group_ids[np.argsort(pd.util.hash_array(self.groups.hashes[group_ids] + np.uint64(seed)))]
        replicate_indices, positions = np.divmod(np.arange(subject_count), len(group_ids))
        subjects = Replicates(self.groups, shuffled_group_ids[positions], replicate_indices)
        return subjects, self._sample_params(subjects, params, seed)

    def _find_eligible_groups(self) -> np.ndarray:
        """Return the groups that neither failed nor diverged. If every fitted group diverged, return those."""
        if self.fit is None:
            return np.flatnonzero(self.groups.lengths)
        if isinstance(self.fit, HierarchicalFit):
            return np.flatnonzero(self.fit.subjects["log_marginal"].notna())
        is_fitted = ~self.fit.arrays.is_failed
        is_finite = is_fitted & ~self.fit.arrays.is_unbounded
        return np.flatnonzero(is_finite if is_finite.any() else is_fitted)

    def _sample_params(self, subjects: Replicates, params: Any, seed: int) -> TrueParams:
        model, layout, subject_count = self.model, self.model.layout, len(subjects.group_ids)
        if isinstance(params, str) and params == "priors":
            return sample_from_priors(model, subject_count, seed)
        if not isinstance(params, Mapping) and not (isinstance(params, str) and params == "estimates"):
            raise ModelError(f'`params` must be "estimates", "priors" or a dict of ranges, not {params!r}.')
        true_params = {
            name: np.broadcast_to(spec.limits[0], (subject_count, *spec.dims))
            for name, spec in layout.params.items()
            if spec.is_fixed
        }
        if isinstance(self.fit, HierarchicalFit):
            true_params |= sample_from_population(self.fit, subjects, seed)
        elif self.fit is not None:
            true_params |= layout.unstack_elements(get_estimates(self.fit)[subjects.group_ids])
        if isinstance(params, Mapping):
            ranges = {
                name: entry
                for name, entry in params.items()
                if name in model.varied or (name in model.params and not model.params[name].is_fixed)
            }
            samples = sample_from_ranges(model, ranges, subject_count, np.random.default_rng(seed))
            true_params |= {name: values for name, values in samples.items() if name not in layout.fixed_values}
        if missing_names := [name for name in model.params if name not in true_params]:
            raise ModelError(
                f'With no fit, `params` must be "priors", or give a range for {format_list(missing_names)}.'
            )
        return true_params


def _tabulate_fit(
    fit: Fit, group_ids: np.ndarray, subject_ids: np.ndarray, true_params: TrueParams, intervals: Any, level: float
) -> pd.DataFrame:
    """Return the rows of `Recovery.table` for the subjects `subject_ids`, which are the groups `group_ids` of `fit`."""
    layout = fit.model.layout
    endpoints = np.full((len(group_ids), len(layout.element_labels), 2), np.nan)
    if intervals is not None:
        # Profiling warns if it finds a higher maximum. That is part of the fit's error, which recovery measures.
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            interval_table = confint(fit, level, intervals)
        shape = (len(group_ids), len(layout.free_labels), 2)
        endpoints[:, layout.is_free_element] = interval_table[["lower", "upper"]].to_numpy().reshape(shape)[group_ids]
    fitted_values = layout.stack_elements(fit.arrays.params)[group_ids]
    statuses = decode_statuses(fit.arrays.status[group_ids])
    return make_recovery_table(layout, subject_ids, true_params, fitted_values, endpoints, statuses)
