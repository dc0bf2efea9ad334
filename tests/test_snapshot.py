"""A fit uses the current value of whatever its functions read, and a finished fit keeps the values that made it."""

import functools
import types

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from jax.nn import relu
from jax.scipy.stats import norm
from pytest import approx

import jaxmle as mle

DATA = {"y": [3.0, 4.0, 5.0]}
SETTINGS = {"scale": 1.0}
WEIGHTS = np.ones(2)
FRAME = pd.DataFrame({"scale": [1.0]})
NAMESPACE = types.SimpleNamespace(scale=1.0)
MODULE = types.ModuleType("user_settings")
MODULE.scale = 1.0
NAMESPACE.module = MODULE
RECORDS = [{"scale": 1.0} for _ in range(2000)]
KERNELS = {1.0: lambda x: x, 2.0: lambda x: 2 * x}
ALL_KERNELS, KERNEL = list(KERNELS.values()), KERNELS[1.0]


class Scaler:
    __slots__ = ("scale",)
    factor = 1.0

    def __init__(self):
        self.scale = 1.0

    def apply(self, x):
        return x * self.scale * self.factor


SCALER = Scaler()


def apply_setting(x):
    return x * SETTINGS["scale"]


def scan_setting(state, _):
    return apply_setting(state), None


apply_jitted = jax.jit(apply_setting)
apply_custom = jax.custom_jvp(apply_setting)
apply_custom.defjvp(lambda primals, tangents: (apply_setting(*primals), apply_setting(*tangents)))

#: Access path: (function that reads a scale by that path and applies it, function that sets the scale).
ACCESS_PATHS = {
    "scan body": (
        lambda x: jax.lax.scan(scan_setting, x, length=1)[0],
        functools.partial(SETTINGS.__setitem__, "scale"),
    ),
    "jitted helper": (apply_jitted, functools.partial(SETTINGS.__setitem__, "scale")),
    "custom rule": (apply_custom, functools.partial(SETTINGS.__setitem__, "scale")),
    "array": (lambda x: (x * WEIGHTS).mean(), WEIGHTS.fill),
    "frame": (lambda x: x * FRAME["scale"].item(), functools.partial(FRAME.__setitem__, "scale")),
    "namespace": (lambda x: x * NAMESPACE.scale, functools.partial(setattr, NAMESPACE, "scale")),
    "module": (lambda x: x * MODULE.scale, functools.partial(setattr, MODULE, "scale")),
    "slot": (SCALER.apply, functools.partial(setattr, SCALER, "scale")),
    "alias": (lambda x: 0 * ALL_KERNELS[1](x) + KERNEL(x), lambda scale: globals().update(KERNEL=KERNELS[scale])),
    "nested module": (lambda x: x * NAMESPACE.module.scale, functools.partial(setattr, MODULE, "scale")),
    "long list": (
        lambda x: relu(x + 99) * RECORDS[7]["scale"] - 99 * RECORDS[7]["scale"],
        lambda scale: RECORDS[7].update(scale=scale),
    ),
}


def make_model(apply_scale):
    return mle.Model(
        lambda p, d: norm.logpdf(d["y"], apply_scale(p["mu"])),
        {"mu": (-50, 50)},
        simulate=lambda key, p, d: {"y": jnp.full_like(d["y"], apply_scale(p["mu"]))},
    )


@pytest.mark.parametrize("access_path", ACCESS_PATHS)
def test_new_fit_uses_changed_value_and_earlier_fit_keeps_snapshot(access_path):
    apply_scale, set_scale = ACCESS_PATHS[access_path]
    model = make_model(apply_scale)
    earlier_fit = mle.fit(model, DATA, starts=2)
    set_scale(2.0)
    try:
        for same_model in (model, make_model(apply_scale), earlier_fit.model):
            assert mle.fit(same_model, DATA, starts=2).params["mu"] == approx(2)
        assert mle.confint(earlier_fit).upper.item() == approx(4 + 1.959964 / np.sqrt(3), abs=1e-3)
        assert mle.simulate(earlier_fit).y.to_numpy() == approx(4)
        assert mle.score(earlier_fit, {"y": [4.0] * 5}).loglik.item() == approx(5 * norm.logpdf(0.0))
    finally:
        set_scale(1.0)
    assert mle.evaluate(model, {"mu": 4.0}, DATA) == approx(earlier_fit.loglik)


def test_earlier_fit_raises_on_retrace_if_uncopied_value_changed(monkeypatch):
    model = make_model(SCALER.apply)
    earlier_fit = mle.fit(model, DATA, starts=2)
    monkeypatch.setattr(Scaler, "factor", 2.0)
    assert mle.fit(model, DATA, starts=2).params["mu"] == approx(2)
    assert mle.confint(earlier_fit).upper.item() == approx(4 + 1.959964 / np.sqrt(3), abs=1e-3)
    with pytest.raises(mle.ModelError, match="changed since this fit"):
        mle.simulate(earlier_fit)


def test_new_fit_uses_changed_closures_of_prior_and_bound():
    center, upper_bound = 0.0, 50.0
    mu = mle.Param(-50, lambda d: upper_bound, prior=lambda mu: -((mu - center) ** 2) / 2)
    model = mle.Model(lambda p, d: norm.logpdf(d["y"], p["mu"]), {"mu": mu})
    earlier_fit = mle.fit(model, DATA)
    center, upper_bound = 8.0, 3.5
    assert (earlier_fit.params["mu"], mle.fit(model, DATA).params["mu"]) == approx((3, 3.5))
    assert mle.confint(earlier_fit).upper.item() == approx(3 + 1.959964 / 2, abs=1e-3)


def test_padding_preserves_branch_on_row_count():
    def compute_loglik(p, d):
        return -((d["y"] - p["m"] * (2 if len(d["y"]) == 11 else 1)) ** 2)

    lengths = [5, 11, 15, 30]
    data = {"group": np.repeat(range(4), lengths), "y": np.full(sum(lengths), 4.0)}
    assert mle.fit(mle.Model(compute_loglik, {"m": (0, 9)}), data, by="group").params["m"] == approx([4, 2, 4, 4])
