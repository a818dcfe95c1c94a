"""The LSTM recurrence.

Gate arrays concatenate the pre-activations of the input gate, the forget gate, the output gate and the candidate.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from feeler.utils.pytree import merge_leading_axes

FORGET_BIAS = 1.0

type RecurrentWeights = Float[Array, "size 4*size"]


class LSTMState(NamedTuple):
    """The output and the cell state of an LSTM."""

    hidden: Float[Array, "... size"]
    cell: Float[Array, "... size"]


class _Residuals(NamedTuple):
    """What the backward pass needs of the forward pass."""

    transposed_weights: Float[Array, "4*size size"]
    keep_mask: Float[Array, "time n 1"]
    previous_states: LSTMState
    gates: Float[Array, "time n 4*size"]


def run_lstm_step(weights: RecurrentWeights, input_gates: Float[Array, "n 4*size"], state: LSTMState) -> LSTMState:
    """Return the state after `state`, given the recurrent `weights` and the input's term of the gates."""
    return _apply_gates(input_gates + state.hidden @ weights, state.cell)


def _apply_gates(gates: Array, cell: Array) -> LSTMState:
    # sigmoid(x) = (1 + tanh(x / 2)) / 2, so one tanh computes all four parts.
    size = cell.shape[1]
    scale = np.repeat([0.5, 0.5, 0.5, 1], size)[None]
    bias = np.repeat([0, FORGET_BIAS, 0, 0], size)[None]
    input_gate, forget_gate, output_gate, candidate = jnp.split(jnp.tanh(scale * (gates + bias)), 4, axis=1)
    cell = 0.5 * ((1 + forget_gate) * cell + (1 + input_gate) * candidate)
    return LSTMState(0.5 * (1 + output_gate) * jnp.tanh(cell), cell)


@jax.custom_vjp
def run_lstm_sequence(
    weights: RecurrentWeights,
    input_gates: Float[Array, "time n 4*size"],
    keep_mask: Float[Array, "time n 1"],
    initial_state: LSTMState,
) -> Float[Array, "time n size"]:
    """Unroll the LSTM over whole sequences. Only `weights` and `input_gates` have a gradient.

    Automatic differentiation would accumulate the gradient of `weights` step by step. The custom backward pass
    computes it as one matrix product, which is faster: see `benchmarks/lstm_backward.py`.

    Args:
        weights: The recurrent weights.
        input_gates: The input's term of the gates at each step.
        keep_mask: 0 where the state is cleared before a step, and 1 elsewhere.
        initial_state: The state before the first step.

    Returns:
        The output of each step.
    """
    outputs, _ = _run_forward_pass(weights, input_gates, keep_mask, initial_state)
    return outputs


def _run_forward_pass(
    weights: RecurrentWeights, input_gates: Array, keep_mask: Array, initial_state: LSTMState
) -> tuple[Array, _Residuals]:
    def run_step(state: LSTMState, step: tuple[Array, Array]) -> tuple[LSTMState, tuple[Array, LSTMState, Array]]:
        step_input_gates, keep = step
        previous_state = LSTMState(keep * state.hidden, keep * state.cell)
        gates = step_input_gates + previous_state.hidden @ weights
        state = _apply_gates(gates, previous_state.cell)
        return state, (state.hidden, previous_state, gates)

    _, records = jax.lax.scan(run_step, initial_state, (input_gates, keep_mask))
    outputs, previous_states, gates = records
    return outputs, _Residuals(weights.T, keep_mask, previous_states, gates)


def _run_backward_pass(residuals: _Residuals, output_gradients: Array) -> tuple[Array, Array, None, None]:
    def run_step(state_gradient: LSTMState, step: tuple[Array, ...]) -> tuple[LSTMState, Array]:
        gates, previous_cell, output_gradient, keep = step
        _, compute_vjp = jax.vjp(_apply_gates, gates, previous_cell)
        total_gradient = LSTMState(state_gradient.hidden + output_gradient, state_gradient.cell)
        gate_gradient, cell_gradient = compute_vjp(total_gradient)
        hidden_gradient = gate_gradient @ residuals.transposed_weights
        return LSTMState(keep * hidden_gradient, keep * cell_gradient), gate_gradient

    zeros = jnp.zeros_like(output_gradients[0])
    steps = residuals.gates, residuals.previous_states.cell, output_gradients, residuals.keep_mask
    _, gate_gradients = jax.lax.scan(run_step, LSTMState(zeros, zeros), steps, reverse=True)
    weight_gradient = merge_leading_axes(residuals.previous_states.hidden).T @ merge_leading_axes(gate_gradients)
    return weight_gradient, gate_gradients, None, None


run_lstm_sequence.defvjp(_run_forward_pass, _run_backward_pass)
