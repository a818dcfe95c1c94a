"""Sampling the tasks and the reset seeds of an evaluation."""

import numpy as np

from feeler.core.parameter_space import ParameterSpace
from feeler.evaluation.trials import Trials
from feeler.families.family import TEST_SPLIT, Family
from feeler.simulators.rng import sample_seeds


def sample_trials(family: Family, split: str, parameter_space: ParameterSpace, trial_count: int, seed: int) -> Trials:
    """Sample trials from a random stream that training never uses.

    Args:
        family: The family to evaluate on.
        split: The name of the split. Each name has a separate stream.
        parameter_space: The space to sample tasks from.
        trial_count: The number of trials.
        seed: Determines the trials.

    Returns:
        Uniformly sampled tasks. If the family's solver for the optimum limits the number of tasks, a named split with
        one varying parameter gets that many evenly spaced tasks instead, so that it has a normalized score.
    """
    task_rng, reset_rng = np.random.default_rng([seed, *b"evaluation", *split.encode()]).spawn(2)
    solver = family.backend.optimum
    if solver and solver.max_task_count and split != TEST_SPLIT and len(parameter_space.varying_indices) == 1:
        coordinates = np.resize(np.linspace(0, 1, solver.max_task_count), trial_count)
        tasks = parameter_space.from_unit_cube(coordinates[:, None])
    else:
        tasks = parameter_space.sample_tasks(task_rng, trial_count)
    return Trials(parameter_space, tasks, sample_seeds(reset_rng, trial_count))
