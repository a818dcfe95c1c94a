"""Verification of an exported model against the agent."""

import jax
import numpy as np

from feeler.agents.controller import Controller
from feeler.core.spaces import DiscreteActionSpace
from feeler.exporters.inference_step import create_inference_step, get_input_specs, get_output_names
from feeler.utils.errors import SimulationError

BATCH_SIZE = 3
STEPS_AFTER_PROBE = 24
TOLERANCE = 1e-4
"""Both the absolute and the relative tolerance of each output element."""
MAX_MISMATCH_FRACTION = 0.01
MAX_DISCRETE_MISMATCH_FRACTION = 0.03
"""Higher, because rounding can break a tie between two discrete actions either way."""


def verify_onnx_model(controller: Controller, content: bytes) -> None:
    """Run a model and the agent through a probe and two episodes, on observations like those of training.

    Args:
        controller: The agent.
        content: The serialized ONNX model.

    Raises:
        SimulationError: An output differs in more than the permitted fraction of the steps.
    """
    is_discrete = isinstance(controller.spec.actions, DiscreteActionSpace)
    max_fraction = MAX_DISCRETE_MISMATCH_FRACTION if is_discrete else MAX_MISMATCH_FRACTION
    fractions = _measure_mismatch_fractions(controller, content)
    if fractions.max() > max_fraction:
        name = get_output_names(controller.spec)[fractions.argmax()]
        raise SimulationError(
            f"The ONNX model's {name} differs from the agent's in {fractions.max():.0%} of the steps, so nothing was "
            "written. Install the versions of jax2onnx and onnxruntime that are in constraints.txt."
        )


def _measure_mismatch_fractions(controller: Controller, content: bytes) -> np.ndarray:
    """Return, for each output, the fraction of the steps at which the model differs from the agent."""
    import onnxruntime

    session = onnxruntime.InferenceSession(content)
    run_step = jax.jit(create_inference_step(controller))
    output_names = get_output_names(controller.spec)
    probe_length = controller.spec.probe.length if controller.spec.probe else 0
    step_count = probe_length + STEPS_AFTER_PROBE
    episode_starts = (0, probe_length + 1, probe_length + STEPS_AFTER_PROBE // 2)
    rng = np.random.default_rng(0)
    inputs = {
        name: np.zeros((BATCH_SIZE, *spec.shape), spec.dtype) for name, spec in get_input_specs(controller).items()
    }
    mismatch_counts = np.zeros(len(output_names))
    for step in range(step_count):
        inputs["observation"] = _sample_observations(controller, rng)
        inputs["episode_start"] = np.full(BATCH_SIZE, step in episode_starts)
        expected = [np.asarray(output) for output in run_step(*inputs.values())]
        actual = session.run(output_names, inputs)
        mismatch_counts += list(map(_count_mismatches, expected, actual, strict=True))
        inputs["applied"], inputs["memory"] = expected[:2]
    return mismatch_counts / (step_count * BATCH_SIZE)


def _count_mismatches(expected: np.ndarray, actual: np.ndarray) -> int:
    """Return the number of batch rows in which `actual` is not close to `expected`."""
    if expected.shape != actual.shape:
        return BATCH_SIZE
    expected = expected.reshape(BATCH_SIZE, -1).astype(float)
    actual = actual.reshape(BATCH_SIZE, -1).astype(float)
    is_close = np.abs(expected - actual) <= TOLERANCE * (1 + np.abs(expected))
    return int((~is_close.all(axis=1)).sum())


def _sample_observations(controller: Controller, rng: np.random.Generator) -> np.ndarray:
    """Sample raw observations with the mean and standard deviation that the policy's normalizer has recorded."""
    space = controller.spec.observations
    normalizer = controller.policy.normalizer
    columns = controller.feature_layout.get_slice("observation")
    mean = np.asarray(normalizer.mean)[columns][: space.size]
    std = np.asarray(normalizer.std)[columns][: space.size]
    encoded = mean + std * rng.standard_normal((BATCH_SIZE, space.size))
    parts = np.split(encoded, np.cumsum([field.size for field in space.fields])[:-1], axis=1)
    raw_parts = [
        field.first + part.argmax(axis=1, keepdims=True) if field.categories else part
        for field, part in zip(space.fields, parts, strict=True)
    ]
    return np.hstack(raw_parts).astype(np.float32)
