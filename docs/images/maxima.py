"""Draw the README's figure from one simulated subject: `python docs/images/maxima.py`."""

from pathlib import Path

import matplotlib.pyplot as plt

import jaxmle as mle
from jaxmle import models

model = models.abcd_models()["hybrid"]
trials = mle.simulate(model, models.abcd_design(1), params={"alpha": 0.05, "w": 0.5, "c": 0.4}, seed=14)
fit = mle.fit(model, trials)

figure, (surface_axes, waterfall_axes) = plt.subplots(
    1, 2, figsize=(10, 4.2), width_ratios=(3, 2), layout="constrained"
)
starts = {"alpha": [0.02, 0.12, 0.6], "c": [0.3, 1.3, 0.25], "w": [0.2, 0.8, 1]}
mle.plot.surface(fit, "alpha", "c", starts=starts, log="alpha", xlim=(0.01, 1), ylim=(0.1, 1.4), ax=surface_axes)
mle.plot.waterfall(fit, ax=waterfall_axes)
surface_axes.set_title("One subject: three starts, three local maxima")
waterfall_axes.set_title("Final log-likelihoods of 100 runs")
figure.get_layout_engine().set(wspace=0.06)
figure.savefig(Path(__file__).with_suffix(".png"), dpi=100)
