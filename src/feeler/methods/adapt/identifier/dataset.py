"""Converting experiments to the identifier's regressors and targets."""

from dataclasses import replace
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Bool, Float

from feeler.methods.adapt.identifier.experiments import Experiments
from feeler.methods.adapt.identifier.identifier import Identifier, Projection
from feeler.methods.adapt.identifier.regressors import RegressorState
from feeler.utils.jit import jit
from feeler.utils.pytree import merge_leading_axes

MAX_SAMPLE_ROWS = 50_000
SCALE_QUANTILE = 0.999
"""Values beyond this quantile are clipped before their spread is measured, so that outliers do not set a scale."""
MIN_COMPONENT_VARIANCE = 1e-4
"""A principal component below this is dropped, since standardizing it would amplify rounding errors."""
ROUNDING_NOISE = 2.5e-4
"""Added to the standardized observations, so that a log with three or four digits counts as an exact one."""
EXTRA_RESTARTS_PER_TRIAL = 1.0
"""A log can start in the middle of a motion, and so does the past after a gap. Training includes such starts."""


class Dataset(NamedTuple):
    """Transitions, with leading axes of time and environment.

    Attributes:
        regressors: The model's inputs.
        change: Its targets.
        task: The task, scaled to [-1, 1].
        is_valid: False where the simulator failed.
        trial_start: Where the task changes.
        filter_start: Where the filter starts from the prior: at each trial's start, and at some other steps.
    """

    regressors: Float[np.ndarray, "time n regressors"]
    change: Float[np.ndarray, "time n outputs"]
    task: Float[np.ndarray, "time n varying"]
    is_valid: Bool[np.ndarray, "time n"]
    trial_start: Bool[np.ndarray, "time n"]
    filter_start: Bool[np.ndarray, "time n"]


def subsample_rows(rows: np.ndarray) -> np.ndarray:
    """Return at most about `MAX_SAMPLE_ROWS` of `rows`. The stride is odd, so it visits every environment."""
    return rows[:: len(rows) // MAX_SAMPLE_ROWS | 1]


def create_dataset(
    identifier: Identifier, experiments: Experiments, rng: np.random.Generator
) -> tuple[Identifier, Dataset]:
    """Return `identifier` with the projections and the scale of `experiments`, and their transitions in those units."""
    bank = identifier.bank
    identifier = replace(
        identifier,
        observation_projection=_fit_projection(experiments.observation, bank.output_size),
        action_projection=_fit_projection(experiments.action, bank.action_size),
    )
    is_extra = rng.random(experiments.diverged.shape) < EXTRA_RESTARTS_PER_TRIAL * experiments.trial_start.mean()
    step_count, env_count = is_extra.shape
    noise = ROUNDING_NOISE * rng.standard_normal((step_count + 1, env_count, bank.output_size), np.float32)
    is_varying = np.any(identifier.observation_projection.matrix, axis=0)
    steps = experiments.observation, experiments.action, experiments.next_observation, is_varying * noise
    regressors, change = jax.device_get(_compute_transitions(identifier, *steps, experiments.episode_start | is_extra))
    _, change_std = _measure_moments(subsample_rows(merge_leading_axes(change)))
    change_scale = np.where(change_std > 0, change_std, 1).astype(np.float32)
    dataset = Dataset(
        regressors=regressors,
        change=change / change_scale,
        task=2 * experiments.task - 1,
        is_valid=~experiments.diverged,
        trial_start=experiments.trial_start,
        filter_start=experiments.trial_start | (is_extra & (rng.random(is_extra.shape) < 0.5)),
    )
    return replace(identifier, change_scale=change_scale), dataset


def _measure_moments(sample: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean and the standard deviation of each column. The latter is 0 for a constant one."""
    clipped = sample.astype(float).clip(*np.quantile(sample, [1 - SCALE_QUANTILE, SCALE_QUANTILE], axis=0))
    mean = clipped.mean(axis=0)
    std = clipped.std(axis=0)
    return mean, np.where(std > 1e-6 * np.abs(mean) + 1e-10, std, 0)


def _fit_projection(values: Float[np.ndarray, "time n size"], component_count: int) -> Projection:
    """Standardize each element, or keep the principal components if there are more than `component_count`."""
    sample = subsample_rows(merge_leading_axes(values))
    center, std = _measure_moments(sample)
    inverse_std = np.divide(1, std, out=np.zeros_like(std), where=std > 0)
    matrix = np.diag(inverse_std)
    if component_count < len(std):
        standardized = ((sample - center) * inverse_std).clip(-10, 10)
        variances, axes = np.linalg.eigh(standardized.T @ standardized / len(sample))
        matrix = inverse_std[:, None] * axes[:, -component_count:] / np.sqrt(variances[-component_count:] + 1e-6)
        matrix *= variances[-component_count:] > MIN_COMPONENT_VARIANCE
    return Projection(center.astype(np.float32), matrix.astype(np.float32))


@jit
def _compute_transitions(
    identifier: Identifier, observations: Array, actions: Array, next_observations: Array, noise: Array, restarts: Array
) -> tuple[Array, Array]:
    bank = identifier.bank

    def record_step(state: RegressorState, step: tuple[Array, ...]) -> tuple[RegressorState, tuple[Array, Array]]:
        observation, action, next_observation, observation_noise, next_noise, is_restart = step
        standardized = identifier.observation_projection(observation) + observation_noise
        state = bank.push_observation(state, standardized, is_restart)
        state = bank.push_action(state, identifier.action_projection(action))
        change = identifier.observation_projection(next_observation) + next_noise - standardized
        return state, (bank.compute_regressors(state), change)

    steps = observations, actions, next_observations, noise[:-1], noise[1:], restarts
    return jax.lax.scan(record_step, bank.init_state(observations.shape[1]), steps)[1]
