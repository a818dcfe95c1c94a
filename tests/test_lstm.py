"""The LSTM cell, against a float64 implementation of the standard equations."""

import jax
import numpy as np
import pytest
from scipy.special import expit

from feeler.methods.baselines.lstm_cell import LSTMState, run_lstm_sequence, run_lstm_step

RNG = np.random.default_rng(0)
WEIGHTS = RNG.standard_normal((3, 12), np.float32)
INPUT_GATES = RNG.standard_normal((6, 2, 12), np.float32)
INITIAL_STATE = LSTMState(*RNG.standard_normal((2, 2, 3), np.float32))
OUTPUT_COSTS = RNG.standard_normal((6, 2, 3), np.float32)
KEEP_MASK = np.ones((6, 2, 1), np.float32)
KEEP_MASK[3, 0] = 0


def run_reference_lstm(weights, input_gates, keep_mask=KEEP_MASK):
    hidden, cell = np.array(INITIAL_STATE, float)
    outputs = []
    for gates, keep in zip(input_gates, keep_mask, strict=True):
        input_gate, forget_gate, output_gate, candidate = np.split(gates + keep * hidden @ weights, 4, axis=1)
        cell = expit(forget_gate + 1) * keep * cell + expit(input_gate) * np.tanh(candidate)
        hidden = expit(output_gate) * np.tanh(cell)
        outputs.append(hidden)
    return np.array(outputs)


def compute_finite_differences(argument_index, step_size=1e-6):
    outputs = run_reference_lstm(WEIGHTS.astype(float), INPUT_GATES.astype(float))
    gradient = np.zeros((WEIGHTS, INPUT_GATES)[argument_index].shape)
    for index in np.ndindex(gradient.shape):
        arguments = [WEIGHTS.astype(float), INPUT_GATES.astype(float)]
        arguments[argument_index][index] += step_size
        gradient[index] = (OUTPUT_COSTS * (run_reference_lstm(*arguments) - outputs)).sum() / step_size
    return gradient


@pytest.fixture(scope="module")
def gradients():
    def compute_loss(weights, input_gates):
        return (OUTPUT_COSTS * run_lstm_sequence(weights, input_gates, KEEP_MASK, INITIAL_STATE)).sum()

    return jax.jit(jax.grad(compute_loss, argnums=(0, 1)))(WEIGHTS, INPUT_GATES)


def test_step_matches_reference():
    state = jax.jit(run_lstm_step)(WEIGHTS, INPUT_GATES[0], INITIAL_STATE)
    np.testing.assert_allclose(state.hidden, run_reference_lstm(WEIGHTS, INPUT_GATES)[0], atol=1e-5)


def test_sequence_with_reset_matches_reference():
    expected = run_reference_lstm(WEIGHTS, INPUT_GATES)
    without_reset = run_reference_lstm(WEIGHTS, INPUT_GATES, np.ones_like(KEEP_MASK))
    assert np.abs(without_reset - expected).max() > 0.01
    outputs = jax.jit(run_lstm_sequence)(WEIGHTS, INPUT_GATES, KEEP_MASK, INITIAL_STATE)
    np.testing.assert_allclose(outputs, expected, atol=1e-5)


@pytest.mark.parametrize("argument_index", [0, 1], ids=["weights", "input_gates"])
def test_gradient_matches_finite_differences(gradients, argument_index):
    np.testing.assert_allclose(gradients[argument_index], compute_finite_differences(argument_index), atol=1e-3)
