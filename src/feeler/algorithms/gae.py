"""Generalized advantage estimation (Schulman et al. 2016)."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float


def compute_gae(
    reward: Float[Array, "time ..."],
    value: Float[Array, "time ..."],
    next_value: Float[Array, "time ..."],
    terminated: Bool[Array, "time ..."],
    done: Bool[Array, "time ..."],
    discount: float | Float[Array, ""],
    gae_lambda: float,
) -> Float[Array, "time ..."]:
    """Compute A_t = delta_t + discount * gae_lambda * A_{t+1} within each episode.

    Args:
        reward: The reward of each step.
        value: The value before each step.
        next_value: The value after it, before any reset. delta_t = reward_t + discount * next_value_t - value_t.
        terminated: Where an episode reached a terminal state, whose value is 0.
        done: Where an episode ended. A timeout is `done` but not `terminated`, and is bootstrapped.
        discount: The discount per step.
        gae_lambda: The decay of later errors.

    Returns:
        The advantage of each step.
    """
    deltas = reward + discount * jnp.where(terminated, 0, next_value) - value
    decays = jnp.where(done, 0, discount * gae_lambda)

    def accumulate_advantage(next_advantage: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
        delta, decay = step
        advantage = delta + decay * next_advantage
        return advantage, advantage

    _, advantages = jax.lax.scan(accumulate_advantage, jnp.zeros_like(deltas[0]), (deltas, decays), reverse=True)
    return advantages
