"""Property-based tests. Shapes are fixed, so that each program compiles once."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import NORMAL, REAL, compute_normal_loglik
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

import jaxmle as mle
from jaxmle.data import Groups, Table
from jaxmle.problem.start_sampling import StartSampler
from jaxmle.specification import transforms
from jaxmle.specification.bounds import move_inside
from jaxmle.specification.link import apply_inverse_link, apply_link, compute_log_link_jacobian

SEEDS = st.integers(0, 2**32)


@pytest.fixture(autouse=True, scope="module")
def enable_double_precision():
    with jax.enable_x64(True):
        yield


LOWER, UPPER, LOG = np.array(
    [
        (0, 1, 0),
        (-3, 20, 0),
        (2, np.inf, 0),
        (-np.inf, -1, 0),
        (*REAL, 0),
        (-1e6, 1e6, 0),
        (0, np.inf, 1),
        (1e-3, 50, 1),
    ]
).T
LOG = tuple(LOG.astype(bool).tolist())


def interpolate_bounds(fraction):
    low, high = np.where(np.isfinite(LOWER), LOWER, -100), np.where(np.isfinite(UPPER), UPPER, 100)
    return low + fraction * (high - low)


@given(st.floats(1e-9, 1 - 1e-9))
def test_search_coordinates_round_trip(fraction):
    x, box = interpolate_bounds(fraction), (jnp.asarray(LOWER), jnp.asarray(UPPER), LOG)
    u = transforms.map_to_search_space(x, *box)
    restored, derivative = transforms.map_from_search_space(u, *box)
    assert np.asarray(restored) == approx(x, rel=1e-9, abs=1e-13)
    step = 1e-11 * np.maximum(np.abs(u), 1)
    above, below = (transforms.map_from_search_space(u + side * step, *box)[0] for side in (1, -1))
    assert np.asarray(derivative) == approx(np.asarray((above - below) / (2 * step)), rel=1e-2)


def test_search_bounds_map_exactly_to_parameter_bounds():
    for u, bound in zip(transforms.compute_search_bounds(LOWER, UPPER, LOG), (LOWER, UPPER), strict=True):
        assert transforms.map_from_search_space(u, LOWER, UPPER, LOG)[0].tolist() == bound.tolist()


@given(st.floats(1e-9, 1 - 1e-9))
def test_link_round_trips(fraction):
    x = interpolate_bounds(fraction)
    assert apply_inverse_link(apply_link(x, LOWER, UPPER), LOWER, UPPER) == approx(x, rel=1e-9, abs=1e-9)


@given(st.floats(-500, 500))
def test_inverse_link_stays_within_bounds(u):
    x = apply_inverse_link(np.full(len(LOWER), u), LOWER, UPPER)
    assert np.clip(x, LOWER, UPPER).tolist() == x.tolist()


@given(st.floats(-5, 5))
def test_link_is_increasing_and_equal_in_numpy_and_jax(value):
    lower, upper = np.array([-np.inf, 1, -np.inf, -2]), np.array([np.inf, np.inf, 3, 2])
    u = np.full(4, value)
    with jax.enable_x64():
        x, derivative = map(np.asarray, jax.jvp(lambda u: apply_inverse_link(u, lower, upper), (u,), (np.ones(4),)))
    assert apply_inverse_link(u, lower, upper) == approx(x)
    assert np.exp(compute_log_link_jacobian(x, lower, upper)) == approx(derivative)


@given(st.floats(-1e9, 1e9))
def test_move_inside_changes_only_points_on_or_beyond_a_bound(x):
    moved, is_inside = move_inside(x, LOWER, UPPER), np.less(LOWER, x) & np.less(x, UPPER)
    assert (moved[is_inside] == x).all()
    assert (np.less(LOWER, moved) & np.less(moved, UPPER))[np.less(LOWER, UPPER)].all()


def make_start_sampler(seed, keys="abc"):
    params = {f"p{k}": mle.Param(LOWER[k], UPPER[k], log=LOG[k]) for k in range(len(LOG))}
    params |= {"given": mle.Param(0, start=3.0), "ranged": mle.Param(start=(4, 5))}
    layout = mle.Model(compute_normal_loglik, params).layout
    y = np.array([ord(key) + row**2 for key in keys for row in range(4)], float)
    groups = Groups(Table({"key": np.repeat(list(keys), 4), "y": y}), "key")
    lower, upper = (np.tile(layout.make_coordinate_vector(lambda p, k=k: p.limits[k]), (len(keys), 1)) for k in (0, 1))
    return StartSampler(layout, lower, upper, groups, [y], seed)


@given(SEEDS)
def test_starts_are_strictly_within_bounds(seed):
    sampler, group_ids, start_indices = make_start_sampler(seed), np.arange(3), np.arange(64)
    random_starts = sampler.sample_random_starts(group_ids, start_indices)
    for x in (
        random_starts,
        sampler.sample_perturbed_starts(group_ids, start_indices, random_starts[:, 5]),
        sampler.sample_transferred_starts(group_ids, start_indices, random_starts[:, 5], group_ids),
    ):
        assert ((sampler.lower[:, None] < x) & (x < sampler.upper[:, None])).all()
    assert (random_starts[:, 0, -2] == 3).all()
    assert ((random_starts[..., -1] >= 4) & (random_starts[..., -1] <= 5)).all()


@given(SEEDS, st.lists(st.integers(0, 63), min_size=1))
def test_starts_do_not_depend_on_chunking_or_on_other_groups(seed, start_indices):
    all_starts = make_start_sampler(seed).sample_random_starts(np.arange(3), np.arange(64))
    chunk = make_start_sampler(seed, "zc").sample_random_starts(np.array([0]), np.array(start_indices))
    assert chunk[0].tolist() == all_starts[2, start_indices].tolist()


def test_starts_differ_by_seed_and_by_group():
    first_coordinates = [
        make_start_sampler(seed).sample_random_starts(np.arange(3), np.arange(8))[..., 0] for seed in (0, 1)
    ]
    assert len(np.unique(first_coordinates)) == 2 * 3 * 8


@given(SEEDS, st.integers(-10, 10), st.sampled_from([0, -3, 1000]))
def test_normal_estimates_are_location_and_scale_equivariant(seed, exponent, shift):
    y = (np.random.default_rng(seed).normal(size=9) + shift) * 10.0**exponent
    with jax.enable_x64(False):
        fit = mle.fit(NORMAL, {"y": y})
    assert fit.status == "converged"
    standardized = np.array([fit.params["mu"] - y.mean(), fit.params["sd"], fit.se["mu"]]) / y.std()
    assert standardized == approx([0, 1, 1 / 3], abs=1e-6)
