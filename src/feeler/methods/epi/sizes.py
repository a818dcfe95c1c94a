"""The numbers of simulator steps that the probe phase takes."""

import math
from typing import NamedTuple

from feeler.core.settings import Settings
from feeler.methods.epi.config import EPIConfig

MAX_ONLINE_ENV_COUNT = 8
MAX_VINE_ENV_COUNT = 16
MIN_TRANSITIONS_PER_ENV = 16
MAX_STRIDE = 8


class TransitionLayout(NamedTuple):
    """The rollout that gives one task's online transitions, or Vine's snapshots.

    Attributes:
        env_count: The number of parallel environments.
        transitions_per_env: The number of transitions kept from each.
        stride: The number of steps for each transition that is kept.
    """

    env_count: int
    transitions_per_env: int
    stride: int

    @property
    def step_count(self) -> int:
        """The total number of simulator steps."""
        return self.env_count * self.transitions_per_env * self.stride


def compute_transition_layout(config: EPIConfig, horizon: int) -> TransitionLayout:
    """Return the layout that collects the transitions in `config` from episodes of `horizon` steps."""
    transition_count = config.predictor.transitions
    max_env_count = MAX_VINE_ENV_COUNT if config.uses_vine else MAX_ONLINE_ENV_COUNT
    env_count = max(1, min(max_env_count, transition_count // MIN_TRANSITIONS_PER_ENV))
    transitions_per_env = math.ceil(transition_count / env_count)
    stride = min(MAX_STRIDE, math.ceil(horizon / transitions_per_env)) if config.uses_vine else 1
    return TransitionLayout(env_count, transitions_per_env, stride)


def compute_probe_phase_steps(settings: Settings, horizon: int, iteration_count: int) -> int:
    """Return the maximum number of steps in `iteration_count` iterations, given `settings` and the `horizon`."""
    config = EPIConfig.from_settings(settings)
    collection_steps = compute_transition_layout(config, horizon).step_count
    visit_count = iteration_count * config.probe.tasks
    probing_steps = visit_count * config.probe.trials * config.probe.length
    if not config.uses_vine:
        return probing_steps + visit_count * collection_steps
    # Vine replays its snapshots only on a task that is not in the buffer.
    new_task_count = visit_count
    if config.probe.selector == "grid" and settings["grid.points"] <= config.predictor.buffer:
        new_task_count = min(visit_count, settings["grid.points"])
    return probing_steps + collection_steps + new_task_count * config.predictor.transitions
