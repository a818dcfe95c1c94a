"""A deployed agent's state as one vector, since each array that enters or leaves compiled code costs time."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from feeler.agents.controller import Controller
from feeler.agents.deployment import DeployedState, init_deployed_state


def get_flat_state_size(controller: Controller) -> int:
    """Return the number of floats in the deployed state of `controller`, for one system."""
    return sum(leaf.size for leaf in jax.tree.leaves(init_deployed_state(controller, 1)))


def flatten_state(state: DeployedState) -> Float[Array, "n size"]:
    """Concatenate the arrays of `state`."""
    return jnp.concatenate([leaf if leaf.ndim == 2 else leaf[:, None] for leaf in jax.tree.leaves(state)], axis=1)


def unflatten_state(controller: Controller, flat_state: Float[Array, "n size"]) -> DeployedState:
    """Invert `flatten_state` for a state of `controller`."""
    templates, structure = jax.tree.flatten(init_deployed_state(controller, 1))
    leaves = []
    start = 0
    for template in templates:
        columns = flat_state[:, start : start + template.size]
        leaves.append(columns if template.ndim == 2 else columns[:, 0])
        start += template.size
    return jax.tree.unflatten(structure, leaves)
