"""The LSTM's custom backward pass against automatic differentiation: python benchmarks/lstm_backward.py

Reports the median CPU time of one gradient of the recurrence, on a minibatch of the default size.
"""

import time

import jax
import numpy as np

from feeler.algorithms.config import LearnerConfig
from feeler.methods.baselines.config import LSTMConfig
from feeler.methods.baselines.lstm_cell import LSTMState, run_lstm_sequence, run_lstm_step
from feeler.utils.jit import jit

ROUND_COUNT = 15
CALLS_PER_ROUND = 20


def run_autodiff_sequence(weights, input_gates, keep_mask, initial_state):
    """Compute `run_lstm_sequence` with a plain scan, which JAX differentiates itself."""

    def run_step(state, step):
        gates, keep = step
        state = run_lstm_step(weights, gates, LSTMState(keep * state.hidden, keep * state.cell))
        return state, state.hidden

    return jax.lax.scan(run_step, initial_state, (input_gates, keep_mask))[1]


def compile_gradient(run_sequence):
    """Return the gradient of the squared outputs of `run_sequence`, for the weights and the input gates."""
    return jit(jax.grad(lambda *arguments: (run_sequence(*arguments) ** 2).sum(), argnums=(0, 1)))


def sample_arguments(rng):
    """Return random arguments of `run_lstm_sequence`, of the default sizes."""
    learner = LearnerConfig()
    size = LSTMConfig().size
    shape = learner.rollout_steps, learner.minibatch // learner.rollout_steps
    weights = rng.standard_normal((size, 4 * size), np.float32) / size**0.5
    input_gates = rng.standard_normal((*shape, 4 * size), np.float32)
    keep_mask = (rng.random((*shape, 1)) > 0.01).astype(np.float32)
    initial_state = LSTMState(*rng.standard_normal((2, shape[1], size), np.float32))
    return jax.device_put((weights, input_gates, keep_mask, initial_state))


def measure_milliseconds(function, arguments):
    """Return the mean CPU time of `function(*arguments)`."""
    start = time.process_time()
    for _ in range(CALLS_PER_ROUND):
        jax.block_until_ready(function(*arguments))
    return 1000 * (time.process_time() - start) / CALLS_PER_ROUND


def main():
    arguments = sample_arguments(np.random.default_rng(0))
    functions = compile_gradient(run_lstm_sequence), compile_gradient(run_autodiff_sequence)
    for custom, automatic in zip(*(function(*arguments) for function in functions), strict=True):
        np.testing.assert_allclose(custom, automatic, atol=1e-3)
    # The two alternate, so that a change in the machine's load affects both.
    rounds = [[measure_milliseconds(function, arguments) for function in functions] for _ in range(ROUND_COUNT)]
    custom_time, autodiff_time = np.median(rounds, axis=0)
    print(f"custom {custom_time:.2f} ms, autodiff {autodiff_time:.2f} ms: {1 - custom_time / autodiff_time:.0%} less")


if __name__ == "__main__":
    main()
