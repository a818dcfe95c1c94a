"""A custom selector and a custom encoder.

feeler train pendulum --selector examples/own_parts/parts.py:Hardest
feeler train pendulum --set encoder.network=examples/own_parts/parts.py:Pooling
"""

import equinox as eqx
import jax
import numpy as np


class Hardest:
    """Samples half of the tasks uniformly, and the others near the recent tasks with the lowest returns."""

    def start(self, dimensions, rng):
        return {"points": np.zeros((0, dimensions)), "returns": np.zeros(0)}

    def select(self, state, count, rng):
        points = rng.random((count, state["points"].shape[1]))
        if len(state["returns"]):
            hardest = state["points"][state["returns"] <= np.quantile(state["returns"], 0.25)]
            perturbed = hardest[rng.integers(len(hardest), size=count)] + rng.normal(0, 0.05, points.shape)
            points = np.where(rng.random((count, 1)) < 0.5, perturbed.clip(0, 1), points)
        return points

    def update(self, state, points, returns):
        return {
            "points": np.concatenate([state["points"], points])[-1000:],
            "returns": np.concatenate([state["returns"], returns])[-1000:],
        }


class Pooling(eqx.Module):
    """Applies one MLP to each transition, and max-pools its features over the steps."""

    each: eqx.nn.MLP
    last: eqx.nn.Linear

    def __init__(self, steps, width, outputs, key):
        mlp_key, head_key = jax.random.split(key)
        self.each = eqx.nn.MLP(width, 32, 32, depth=1, key=mlp_key)
        self.last = eqx.nn.Linear(32, outputs, key=head_key)

    def __call__(self, transitions):
        return self.last(jax.vmap(self.each)(transitions).max(axis=0))
