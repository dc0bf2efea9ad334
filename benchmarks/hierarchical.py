"""Hierarchical (empirical Bayes) fits: their time against NUTS, their scaling, and their accuracy in simulations.

Usage: python benchmarks/hierarchical.py shrinkage | speed | methods | null | scaling | nuts [ARGS]

ARGS are the positional arguments of the command's function in `COMMANDS`.
"""

import os
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from published import check_study_exists, read_table
from scipy.special import expit

import jaxmle as mle
from jaxmle import models
from jaxmle.problem import make_problem
from jaxmle.specification.link import apply_inverse_link

#: NUTS samples until every population mean and sd has this effective sample size.
TARGET_EFFECTIVE_SAMPLE_SIZE = 400


def load_two_step_study(parameter_count):
    """Return the two-step model with 4, 5 or 6 parameters, and the trials of the 197 included subjects."""
    if not check_study_exists(study_name := "twostep_kool2016_daw"):
        sys.exit()
    trials = read_table(study_name).query("included == 1")
    return models.two_step(stick=int(parameter_count) > 4, resp_stick=int(parameter_count) > 5), trials


def report_nuts_time(parameter_count=4, warmup_count=500, draws_per_block=100):
    """Sample two NUTS chains alternately on one thread, until `TARGET_EFFECTIVE_SAMPLE_SIZE` is reached."""
    os.environ["PJRT_NPROC"] = "1"  # A thread pool makes a scan slower.
    import numpyro
    from numpyro.diagnostics import effective_sample_size
    from numpyro.distributions import HalfNormal, Normal

    numpyro.enable_x64()
    model, trials = load_two_step_study(parameter_count)
    problem = make_problem(model, trials, "subject")
    (data,), names = problem.blocks, list(model.params)

    def loglik(x, *columns):
        return data.likelihood.compute_flat_terms(
            dict(zip(names, x, strict=True)), columns, [-1] * len(data.likelihood.index_sites)
        )

    def sample_population():
        mean = numpyro.sample("mean", Normal(0, 3).expand([len(names)]))
        sd = numpyro.sample("sd", HalfNormal(3).expand([len(names)]))
        z = numpyro.sample("z", Normal().expand(problem.lower.shape))
        x = apply_inverse_link(mean + sd * z, problem.lower, problem.upper)
        numpyro.factor("trials", jax.vmap(loglik)(x, *data.data).sum())

    @jax.jit
    def sample_block(state):
        def draw_sample(state, _):
            state = kernel.sample(state, (), {})
            return state, (jnp.concatenate([state.z["mean"], jnp.exp(state.z["sd"])]), state.num_steps)

        return jax.lax.scan(draw_sample, state, length=draws_per_block)

    start_time = time.process_time()
    kernel = numpyro.infer.NUTS(sample_population, init_strategy=numpyro.infer.init_to_median)
    states = [kernel.init(jax.random.key(chain_index), warmup_count, None, (), {}) for chain_index in range(2)]
    blocks, gradient_count, effective_sizes, seconds_for_means = [], 0, np.zeros(1), None
    while effective_sizes.min() < TARGET_EFFECTIVE_SAMPLE_SIZE:
        states, outputs = zip(*map(sample_block, states), strict=True)
        blocks.append(np.array([chain_draws for chain_draws, _ in outputs]))
        gradient_count += sum(int(step_counts.sum()) for _, step_counts in outputs)
        if (draws := np.concatenate(blocks, axis=1)[:, warmup_count:]).size:
            effective_sizes = effective_sample_size(draws)
            if seconds_for_means is None and effective_sizes[: len(names)].min() >= TARGET_EFFECTIVE_SAMPLE_SIZE:
                seconds_for_means = time.process_time() - start_time
    print(
        f"NUTS: {time.process_time() - start_time:.0f} s of CPU ({seconds_for_means:.0f} s for the means alone), "
        f"{gradient_count:,} gradients, 2 x {draws.shape[1]} draws"
    )
    index = pd.MultiIndex.from_product([["link_mean", "link_sd"], names])
    print(pd.DataFrame({"mean": draws.mean((0, 1)), "sd": draws.std((0, 1)), "ess": effective_sizes}, index).round(4))


def time_hierarchical_fit(model, trials, **options):
    """Return the `HierarchicalFit`, and its CPU and elapsed times as text."""
    wall_start, cpu_start = time.perf_counter(), time.process_time()
    fit = mle.fit_hierarchical(model, trials, "subject", progress=False, **options)
    return fit, f"{time.process_time() - cpu_start:.1f} s of CPU, {time.perf_counter() - wall_start:.1f} s elapsed"


def report_fit_time(parameter_count=4, seed_count=2):
    """Time the fit of the model that `report_nuts_time` samples. The first seed's time includes compilation."""
    model, trials = load_two_step_study(parameter_count)
    for seed in range(int(seed_count)):
        fit, timing = time_hierarchical_fit(model, trials, seed=seed)
        print(f"{'Warm' if seed else 'Cold'}: {timing}\n{fit}\n{fit.population[['link_se', 'link_sd_se']]}\n")


def compare_quadrature_rules(parameter_count=4):
    """Compare the default rule with the Laplace approximation and with three-point Gauss-Hermite quadrature."""
    model, trials = load_two_step_study(parameter_count)
    for quadrature in ("auto", 1, 3):
        fit, timing = time_hierarchical_fit(model, trials, quadrature=quadrature)
        print(f"quadrature={quadrature}: {timing}\n{fit}\n")


def report_subject_scaling(*subject_counts):
    """Time warm fits of subjects simulated from the population distribution that was fitted to the real ones."""
    model, trials = load_two_step_study(4)
    population = time_hierarchical_fit(model, trials)[0].population
    for subject_count in map(int, subject_counts or (200, 1000, 5000)):
        rng = np.random.default_rng(subject_count)
        link_values = rng.normal(population.link_mean, population.link_sd, (subject_count, len(population)))
        params = dict(zip(population.index, (expit(link_values) * [20, 1, 1, 1]).T, strict=True))
        simulated_trials = mle.simulate(model, models.two_step_design(subject_count), params=params, by="subject")
        fit, timing = time_hierarchical_fit(model, simulated_trials)
        z_scores = (fit.population.link_mean - population.link_mean) / fit.population.link_se
        print(
            f"{subject_count:,} subjects: {timing}; {fit.status};"
            f" errors of the means, in standard errors: {z_scores.round(1).tolist()}"
        )


def simulate_null_studies(study_count):
    """Yield the model, trials and true parameters of studies with no group effect.

    In each, two groups of 30 subjects from one population perform 100 trials of a two-armed bandit task.
    """
    model, design = models.delta(models.bandit_task((0.7, 0.3))), models.design(60, 100)
    for seed in range(int(study_count)):
        link_values = np.random.default_rng(seed).normal([-0.8, -1.5], [0.8, 0.5], (60, 2))
        true_params = pd.DataFrame(
            {"alpha": expit(link_values[:, 0]), "beta": 20 * expit(link_values[:, 1])}, range(1, 61)
        )
        trials = mle.simulate(model, design, params=true_params, by="subject", seed=seed)
        yield model, trials.assign(patient=trials.subject > 30), true_params


def report_false_positive_rate(study_count=400, quadrature="auto"):
    """Print the type I error rate of the test of a group effect, at the 5% level."""
    options = {"covariates": {"alpha": "patient", "beta": "patient"}}
    options["quadrature"] = quadrature if quadrature == "auto" else int(quadrature)
    fits = [
        time_hierarchical_fit(model, trials, **options)[0] for model, trials, _ in simulate_null_studies(study_count)
    ]
    p_values = pd.DataFrame([fit.effects.p_value.droplevel(1) for fit in fits])
    print(pd.DataFrame({"rejected": (p_values < 0.05).mean(), "no p-value": p_values.isna().sum()}))
    print(pd.Series([fit.status for fit in fits]).value_counts())
    print(pd.concat([fit.population[["link_mean", "link_sd"]] for fit in fits]).groupby("param").mean())


def report_shrinkage_error(study_count=20):
    """Print the root mean square error of the subjects' separate and empirical Bayes estimates."""
    errors = {"separate": [], "hierarchical": []}
    for model, trials, true_params in simulate_null_studies(study_count):
        names = list(true_params)
        errors["separate"].append(mle.fit(model, trials, by="subject", progress=False).table[names] - true_params)
        errors["hierarchical"].append(time_hierarchical_fit(model, trials)[0].subjects[names] - true_params)
    rmse = pd.DataFrame({method: (pd.concat(tables) ** 2).mean() ** 0.5 for method, tables in errors.items()})
    print(rmse.assign(reduction=1 - rmse.hierarchical / rmse.separate))


COMMANDS = {
    "shrinkage": report_shrinkage_error,
    "speed": report_fit_time,
    "methods": compare_quadrature_rules,
    "null": report_false_positive_rate,
    "scaling": report_subject_scaling,
    "nuts": report_nuts_time,
}

if __name__ == "__main__":
    COMMANDS[sys.argv[1]](*sys.argv[2:])
