"""Open-loop reference policies, which depend on the family but not on the agent that is being scored."""

import contextlib
from functools import partial

import numpy as np

from feeler.agents.feedforward import FeedforwardController, FeedforwardSpec
from feeler.core.spaces import ActionSpace, ContinuousActionSpace
from feeler.evaluation.trials import Trials, evaluate_controller, open_runner
from feeler.families.family import Family
from feeler.rollout.episodes import ActionOverride, TrialResults
from feeler.utils.errors import SimulationError

MIN_REFERENCE_TRIAL_COUNT = 32


def evaluate_neutral_action(family: Family, trials: Trials) -> TrialResults:
    """Return the results of applying `family.neutral_action` at every step of `trials`."""
    with open_runner(family.neutral_action, family, trials) as runner:
        return runner.run_trials(trials).results


def evaluate_exploratory_actions(family: Family, trials: Trials) -> TrialResults:
    """Return the results of `trials` under random, constant and extreme actions, which are the same at each call."""
    return _evaluate_open_loop(family, trials, partial(_create_exploratory_actions, family.spaces.actions))


def compute_diverged_return(family: Family, trials: Trials, min_reward: float = 0.0) -> float:
    """Compute the return that an episode is assigned if it diverges: the lowest reward at every step of the horizon.

    The rewards before a divergence say nothing about the steps that it removed, and an agent's other episodes may all
    be good ones. So the lowest reward is also taken over the reference policies, which are the same for every agent.

    Args:
        family: The family that is being evaluated on.
        trials: The tasks and seeds of the evaluation.
        min_reward: The lowest reward of a single step that the agent received.

    Returns:
        A value of at most 0, and at most the return of any episode of the agent or of the reference policies.
    """
    indices = np.arange(max(len(trials.tasks), MIN_REFERENCE_TRIAL_COUNT)) % len(trials.tasks)
    repeated_trials = trials.select_rows(indices)
    for evaluate_reference in (evaluate_neutral_action, evaluate_exploratory_actions):
        with contextlib.suppress(SimulationError):  # A simulator may raise on actions that the agent never takes.
            min_reward = min(min_reward, float(evaluate_reference(family, repeated_trials).min_rewards.min()))
    return family.horizon * min(min_reward, 0.0)


def _create_exploratory_actions(space: ActionSpace, observation: np.ndarray, step_count: int) -> np.ndarray:
    """Of every 8 environments, 2 act at random, 4 hold a random action, and 2 hold a bound of a continuous space."""
    actions = space.sample_actions(np.random.default_rng(0), step_count, len(observation))
    group = np.arange(len(observation)) % 8
    actions[:, group >= 2] = actions[:1, group >= 2]
    if isinstance(space, ContinuousActionSpace):
        actions[:, group == 2] = space.low
        actions[:, group == 3] = space.high
    return actions


def _evaluate_open_loop(family: Family, trials: Trials, override: ActionOverride) -> TrialResults:
    """The collector requires a controller, so a minimal one is created whose actions `override` replaces."""
    spec = FeedforwardSpec(
        observations=family.spaces.observations,
        actions=family.spaces.actions,
        neutral_action=family.neutral_action,
        hidden=(1,),
        activation="relu",
    )
    controller = FeedforwardController.create(spec, np.random.default_rng(0))
    return evaluate_controller(controller, family, trials, override=override)
