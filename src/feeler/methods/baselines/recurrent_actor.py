"""A recurrent actor (Peng et al. 2018)."""

from dataclasses import replace
from typing import ClassVar, Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from feeler.methods.baselines.lstm_cell import LSTMState, run_lstm_sequence, run_lstm_step
from feeler.networks.actor import AbstractActor, Actor, PolicyState
from feeler.networks.distributions import Distribution
from feeler.networks.mlp import MLP
from feeler.utils.pytree import merge_leading_axes


class RecurrentActor(AbstractActor):
    """An LSTM, then an actor on its output and the features. A policy state is a concatenated `LSTMState`."""

    is_recurrent: ClassVar[bool] = True
    input_projection: MLP
    recurrent_weights: Float[Array, "size gates"]
    head: Actor

    def __call__(self, features: Float[Array, "n features"], state: PolicyState = None) -> Distribution:
        assert state is not None
        hidden = self.update_hidden_state(features, state)[:, : len(self.recurrent_weights)]
        return self.head(jnp.concatenate([hidden, features], axis=1))

    def update_hidden_state(
        self, features: Float[Array, "n features"], state: Float[Array, "n state"]
    ) -> Float[Array, "n state"]:
        """Return the policy state after one step on the normalized `features`."""
        next_state = run_lstm_step(self.recurrent_weights, self.input_projection(features), _split_state(state))
        return jnp.concatenate(next_state, axis=1)

    def get_minibatch_blocks(self, rows: np.ndarray) -> np.ndarray:
        return rows

    def evaluate_minibatch(
        self, features: Float[Array, "batch features"], state: PolicyState, rollout_steps: int
    ) -> Distribution:
        """Unroll whole sequences from their first recorded state. A later recorded state of zeros marks a restart."""
        assert state is not None
        states = state.reshape(rollout_steps, -1, state.shape[1])
        keep_mask = states.any(axis=2, keepdims=True).astype(float)
        gates = self.input_projection(features).reshape(rollout_steps, states.shape[1], -1)
        hidden = run_lstm_sequence(self.recurrent_weights, gates, keep_mask, _split_state(states[0]))
        return self.head(jnp.concatenate([merge_leading_axes(hidden), features], axis=1))

    def zero_input_weights(self, mask: Bool[Array, " features"]) -> Self:
        head = self.head.zero_input_weights(jnp.pad(mask, (len(self.recurrent_weights), 0)))
        return replace(self, input_projection=self.input_projection.zero_input_weights(mask), head=head)


def _split_state(state: Array) -> LSTMState:
    return LSTMState(*jnp.split(state, 2, axis=1))
