"""Collecting one rollout in a test."""

import dataclasses

import jax
import jax_test_envs
import numpy as np

from feeler.rollout.collector import RolloutCollector, RolloutConfig
from feeler.simulators.rng import sample_seeds


def run_collector(family, controller, task_pool, env_count, step_count, on_host=False, seeds=None, **config):
    """Run `controller` from the first `env_count` tasks of `task_pool`, with the `RolloutConfig` fields in `config`.

    Returns:
        The collector's final state, and the rollout as NumPy arrays.
    """
    rng = np.random.default_rng(0)
    seeds = sample_seeds(rng, env_count) if seeds is None else seeds
    with family.open_vector_env(family.parameter_space, env_count) as env:
        if on_host:
            env = dataclasses.replace(env, simulation=jax_test_envs.HostSimulation(env.simulation))
        collector = RolloutCollector(env, RolloutConfig(family.parameter_space, **config))
        state = collector.start_trials(controller, task_pool[:env_count], seeds)
        randomness = collector.sample_randomness(rng, step_count)
        state, rollout = collector.collect_rollout(controller, state, task_pool.astype(np.float32), randomness)
    return state, jax.tree.map(np.asarray, rollout)


def collect_rollout(family, controller, task_pool, env_count, step_count, **options):
    """Return only the rollout of `run_collector`."""
    return run_collector(family, controller, task_pool, env_count, step_count, **options)[1]
