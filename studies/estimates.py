"""Measure `adapt`'s estimates on motions that it was not trained with: python studies/estimates.py RUN [RUN ...]

Each agent observes new tasks through the deployment functions, for one horizon and for 20. The table has the share of
90% intervals that hold the truth at the end, their median width, and the share of runs that were ever flagged. On the
pendulum it also has changed lengths, and delays that the family lacks. Several runs of one family are pooled.
"""

import sys
from dataclasses import replace
from typing import NamedTuple

import jax
import numpy as np

import feeler
from feeler.agents.deployment import init_deployed_state, run_inference_step
from feeler.core.parameter_space import Parameter
from feeler.simulators.rng import sample_seeds
from feeler.utils.jit import jit
from feeler.utils.pytree import tree_where

TASK_COUNT = 200
LONG_RUN_HORIZONS = 20
CHANGE_STEPS = (20, 100)
RECOVERY_STEP_COUNT = 30
ROUNDED_MOTION = "3 decimals"
HANGING_STATE = np.array([np.pi, 0], np.float32)


class Record(NamedTuple):
    """The estimates at the end of each task's run; and by step and task, the flag and the observation."""

    value: np.ndarray
    low: np.ndarray
    high: np.ndarray
    unfamiliar: np.ndarray
    observation: np.ndarray


def is_pendulum(family):
    return family.config.model_dump().get("jax") == "pendulum"


def create_drivers(family, rng):
    """Return functions from the step and the observation to an action in [-1, 1], by name. None is the agent.

    The loops feed back the pendulum's speed; or else the first element of the observation, about its initial value.
    """
    horizon = family.horizon
    size = family.spaces.actions.size
    levels = rng.uniform(-1, 1, (4, TASK_COUNT, size))
    neutral = family.spaces.actions.encode(family.neutral_action.get_values(family.spaces.actions, 1))

    def compute_error(observation, first):
        return -observation[:, 2:3] if is_pendulum(family) else first[:, :1] + 3 - observation[:, :1]

    return {
        "own": None,
        "step": lambda step, *_: neutral if step < 10 else 0.3,
        "stairs": lambda step, *_: levels[4 * step // horizon % 4],
        "relay": lambda _, *observed: (-0.6 if is_pendulum(family) else 0.6) * np.sign(compute_error(*observed)),
        "chirp": lambda step, *_: 0.7 * np.sin(0.03 * step + 0.3 * (step % horizon) ** 2 / horizon),
        ROUNDED_MOTION: lambda step, *_: levels[3 - 4 * step // horizon % 4],
        "closed loop": lambda _, *observed: (0.7 if is_pendulum(family) else 0.1) * compute_error(*observed),
        "still": lambda *_: neutral,
    }


def record_run(run, space, tasks, step_count, driver=None, is_hanging=False, change=None, decimals=None):
    """Run one long episode on each of `tasks`, after the agent's probe if it drives. It ends at a termination.

    Args:
        run: The agent's run.
        space: The columns of `tasks`.
        tasks: One row of parameter values per environment.
        step_count: The length of the episode.
        driver: Supplies the actions in place of the agent.
        is_hanging: Whether a pendulum starts at rest.
        change: A step, and the tasks that replace `tasks` at it.
        decimals: If set, observations are rounded as in a log.
    """
    controller = run.agent()
    spec = controller.spec
    rng = np.random.default_rng(1)
    count = len(tasks)
    state = init_deployed_state(controller, count)
    action = spec.actions.get_zero_action(count)
    flags, observations = [], []
    with replace(run.family(), horizon=10**5).open_vector_env(space, count) as env:
        step_env = env.compile(type(env).step)
        for length in filter(None, (0 if driver else spec.probe_step_count, step_count)):
            env_state = env.start(tasks.astype(np.float32), sample_seeds(rng, count))
            if is_hanging:
                env_state = _hang_pendulums(env_state)
            is_active = np.ones(count, bool)
            first = np.asarray(env_state.observation)
            for step in range(length + 1):
                observation = np.asarray(env_state.observation)[:, : spec.observations.size]
                observation = observation if decimals is None else observation.round(decimals)
                state, action, estimates = _step_agent(controller, state, observation, action, step == 0, is_active)
                if driver:
                    sample = np.broadcast_to(driver(step, observation, first), (count, spec.actions.size))
                    action = spec.actions.decode(sample.astype(np.float32))
                if change and length == step_count and step == change[0]:
                    env_state = env_state._replace(tasks=change[1].astype(np.float32))
                env_state, result = step_env(env, env_state, np.asarray(action))
                is_active = is_active & ~np.asarray(result.terminated | result.truncated)
                flags.append(np.asarray(estimates.unfamiliar))
                observations.append(observation)
    return Record(*map(np.asarray, estimates[:3]), np.stack(flags), np.stack(observations))


def _hang_pendulums(env_state):
    simulation = env_state.simulation_state
    hanging = np.tile(HANGING_STATE, (len(env_state.tasks), 1))
    observation = np.tile(np.array([-1, 0, 0], np.float32), (len(hanging), 1))
    simulation = (hanging, simulation[1]) if isinstance(simulation, tuple) else hanging
    return env_state._replace(simulation_state=simulation, observation=observation)


@jit
def _step_agent(controller, state, observation, applied, is_first_step, is_active):
    episode_start = jax.numpy.full(len(observation), is_first_step)
    output = run_inference_step(controller, state, observation, applied, episode_start, episode_start & False)
    state = tree_where(is_active, output.state, state)
    return state, output.action, controller.get_estimates(state.controller_state)


def measure_motions(run, rng):
    """Return the coverage and the relative width of each parameter, and the flags, by motion and length."""
    family = run.family()
    space = family.parameter_space
    results = {}
    for name, driver in create_drivers(family, rng).items():
        for horizons in (1, LONG_RUN_HORIZONS):
            tasks = space.sample_tasks(rng, TASK_COUNT)
            is_hanging = name == "still" and is_pendulum(family)
            decimals = 3 if name == ROUNDED_MOTION else None
            record = record_run(run, space, tasks, horizons * family.horizon, driver, is_hanging, decimals=decimals)
            columns = space.varying_indices
            is_covered = (record.low <= tasks + 1e-6) & (tasks - 1e-6 <= record.high)
            widths = (record.high - record.low)[:, columns] / (space.high - space.low)[columns]
            errors = np.abs(record.value - tasks)[:, columns] / (space.high - space.low)[columns]
            results[f"{name} x{horizons}"] = is_covered[:, columns], widths, errors, record.unfamiliar.any(axis=0)
    return results


def measure_pendulum(run, rng):
    """Return, by name, one boolean for each task of the tests that need the pendulum."""
    space = run.family().parameter_space
    tasks, other_tasks = space.sample_tasks(rng, TASK_COUNT), space.sample_tasks(rng, TASK_COUNT)
    changes = np.abs(other_tasks - tasks)[:, 0]
    results = {}
    for step in CHANGE_STEPS:
        record = record_run(run, space, tasks, step + RECOVERY_STEP_COUNT, change=(step, other_tasks))
        is_followed = np.abs(record.value - other_tasks)[:, 0] < 0.25 * changes
        results[f"change at step {step} followed"] = is_followed[changes > 0.5]
    for length in (0.3, 8.0, 12.0):
        other_tasks[:, 0] = length
        results[f"{length:g} m flagged"] = record_run(run, space, other_tasks, 200).unfamiliar.any(axis=0)

    def count_upright_steps(record):
        return (record.observation[-50:, :, 0] > 0.9).sum(axis=0)

    is_balanced = count_upright_steps(record_run(run, space, tasks, 200)) == 50
    max_delay = max((item.high for item in space.parameters if item.name == "action.delay"), default=0)
    wider = space.replace_parameters([Parameter("action.delay", max_delay + 1, max_delay + 6, integer=True)])
    delayed = wider.sample_tasks(rng, TASK_COUNT)
    is_shared = np.array([name != "action.delay" for name in wider.names])
    delayed[:, is_shared] = tasks[:, is_shared[: len(space)]]
    record = record_run(run, wider, delayed, 200)
    is_dropped = is_balanced & (count_upright_steps(record) < 50)
    is_upright = record.observation[run.spec.probe_step_count + 1 :, :, 0] > 0.9
    has_fallen = np.logical_or.accumulate(is_upright, axis=0) & ~is_upright
    is_early = record.unfamiliar.cumsum(axis=0)[-len(has_fallen) :].astype(bool) & (has_fallen.cumsum(axis=0) == 0)
    results["dropped by a delay, flagged"] = record.unfamiliar.any(axis=0)[is_dropped]
    results["dropped by a delay, flagged before the first fall"] = is_early.any(axis=0)[is_dropped]
    return results


def print_results(runs):
    """Print the pooled measurements of `runs`."""
    rng = np.random.default_rng(0)
    space = runs[0].family().parameter_space
    print("columns:", ", ".join(space.names[index] for index in space.varying_indices))
    results = [measure_motions(run, rng) for run in runs]
    for name in results[0]:
        is_covered, widths, errors, flags = map(np.concatenate, zip(*(result[name] for result in results), strict=True))
        coverage = np.round(100 * is_covered.mean(axis=0)).astype(int)
        width, error = (np.round(100 * np.median(values, axis=0), 2) for values in (widths, errors))
        print(f"{name:<16} flagged {flags.mean():6.1%}  coverage % {coverage}  width % {width}  error % {error}")
    if is_pendulum(runs[0].family()):
        results = [measure_pendulum(run, rng) for run in runs]
        for name in results[0]:
            values = np.concatenate([result[name] for result in results])
            print(f"{name}: {values.sum()} of {len(values)}")


if __name__ == "__main__":
    np.set_printoptions(linewidth=200, suppress=True)
    print_results([feeler.Run.open(path) for path in sys.argv[1:]])
