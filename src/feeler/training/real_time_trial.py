"""Runs one trial at a time on an environment that may be a real machine."""

import jax
import numpy as np

from feeler.agents.controller import Controller
from feeler.families.target_env import TargetEnvironment
from feeler.rollout.collector import (
    PendingStep,
    RolloutConfig,
    TrialState,
    create_trials,
    has_episode_ended,
    record_step_result,
    select_actions,
)
from feeler.rollout.packing import PackedTree
from feeler.rollout.transition import RolloutRandomness
from feeler.simulators.base import StepResult
from feeler.utils.jit import jit_static

_NO_PARAMETERS = np.zeros((1, 0), np.float32)


def create_trial_state(controller: Controller, observation: np.ndarray, max_steps: int) -> TrialState:
    """Return the state of a trial that starts at `observation` and is truncated after `max_steps` steps."""
    return create_trials(controller, observation, _NO_PARAMETERS, np.array([max_steps], np.int32))


def run_trial(
    environment: TargetEnvironment,
    rollout_config: RolloutConfig,
    controller: Controller,
    noise: np.ndarray,
    records: list[PackedTree],
) -> None:
    """Reset `environment` and run one trial. The environment is not reset afterwards.

    The last step of an episode applies the neutral action if it is known to be the last. The learner treats that
    replacement and clipping as part of the dynamics, and the controller's state records the applied action.

    Args:
        environment: The environment to step.
        rollout_config: The number of episodes in the trial, and what to record.
        controller: Chooses the actions.
        noise: One row of exploration noise for each step. The trial is truncated when the rows run out.
        records: Receives a packed `Rollout` after each step, so that it is valid after an exception.

    Raises:
        SimulationError: If the environment raises or returns invalid values.
    """
    weights, structure = jax.tree.flatten(controller)
    constants = rollout_config, structure
    trial_state = create_trial_state(controller, environment.reset(), len(noise))
    for index, noise_row in enumerate(noise):
        randomness = RolloutRandomness(noise_row[None], None, np.zeros(1, bool), environment.get_neutral_action())
        pending = _select_actions(constants, weights, trial_state, randomness)
        command = jax.device_get(pending.command)
        action = environment.clip_action(command.action)
        if index == len(noise) - 1 or (environment.is_final_step() and not command.probing[0]):
            action = environment.get_neutral_action()
        if not np.array_equal(action, command.action):
            randomness = randomness._replace(overridden=np.ones(1, bool), override=action)
            pending = _select_actions(constants, weights, trial_state, randomness)
            command = jax.device_get(pending.command)

        result = environment.step(action)
        episode_ended = has_episode_ended(controller.spec.probe, command, result)[0]
        trial_ended = episode_ended and np.asarray(pending.is_last_episode)[0]
        observation = environment.reset() if episode_ended and not trial_ended else result.observation
        trial_state, record = _record_step_result(constants, weights, pending, result, observation)
        records.append(record)
        if trial_ended:
            return


type _Constants = tuple[RolloutConfig, jax.tree_util.PyTreeDef]


@jit_static
def _select_actions(
    constants: _Constants, weights: list[jax.Array], trial_state: TrialState, randomness: RolloutRandomness
) -> PendingStep:
    rollout_config, structure = constants
    return select_actions(
        rollout_config, structure.unflatten(weights), trial_state, jax.numpy.asarray(_NO_PARAMETERS), randomness
    )


@jit_static
def _record_step_result(
    constants: _Constants, weights: list[jax.Array], pending: PendingStep, result: StepResult, observation: jax.Array
) -> tuple[TrialState, PackedTree]:
    rollout_config, structure = constants
    trial_state, record = record_step_result(rollout_config, structure.unflatten(weights), pending, result, observation)
    return trial_state, PackedTree.pack(record)
