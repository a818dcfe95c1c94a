"""Random pushes on bodies, on MuJoCo or MJX."""

import math
from collections.abc import Sequence

import numpy as np

from feeler.core.parameter_space import Parameter
from feeler.simulators.mujoco.objective import BatchArray, Objective
from feeler.simulators.mujoco.parameter_index import ParameterIndex
from feeler.simulators.rng import BatchRNG

DEFAULT_INTERVAL = 2.0
"""The mean time between the pushes on a body, in seconds."""
_RANDOM_STREAM = 2


class Pushes:
    """The `body.NAME.push` parameters among `parameters`, which are the columns of a task.

    A push accelerates a body and its descendants equally for one action, so a free robot gains exactly the task's
    velocity. It depends only on the seed and the step count, so there is no state to store.
    """

    def __init__(self, parameter_index: ParameterIndex, parameters: Sequence[Parameter], objective: Objective) -> None:
        model = parameter_index.model
        columns = {
            target.id: column
            for column, parameter in enumerate(parameters)
            for target in parameter_index.find_targets(parameter.name, parameter.relative).values()
            if target.property == "push"
        }
        self._bodies = np.array(list(columns), int)
        self._columns = np.array(list(columns.values()), int)
        self._period = model.opt.timestep * objective.frame_skip
        default_interval = min(DEFAULT_INTERVAL, (objective.horizon or math.inf) * self._period / 2)
        self._probability = self._period / (objective.push_interval or default_interval)
        self._is_in_subtree = self._bodies[:, None] == np.arange(model.nbody)
        for body in range(1, model.nbody):  # a parent precedes its children
            self._is_in_subtree[:, body] |= self._is_in_subtree[:, model.body_parentid[body]]

    def __len__(self) -> int:
        return len(self._bodies)

    def sample_forces(self, tasks: BatchArray, masses: BatchArray, random: BatchRNG) -> BatchArray:
        """Return what to add to `xfrc_applied` during one action.

        Args:
            tasks: The parameter values, one row per simulation.
            masses: `body_mass`, with one row per simulation or one for all.
            random: The step's random numbers.
        """
        xp = tasks.__array_namespace__()
        # The samples are indexed by body, so that pushing another body does not change them.
        samples = random.fork_stream(_RANDOM_STREAM).uniform(size=2 * (int(self._bodies.max()) + 1))
        is_pushed = samples[:, 2 * self._bodies] < self._probability
        angles = 2 * math.pi * samples[:, 2 * self._bodies + 1]
        accelerations = xp.where(is_pushed, tasks[:, self._columns], 0) / self._period
        components = accelerations[..., None] * xp.stack([xp.cos(angles), xp.sin(angles)], axis=-1)
        forces = masses[..., None] * (components[:, :, None] * self._is_in_subtree[None, :, :, None]).sum(axis=1)
        return xp.concat([forces, xp.zeros((*forces.shape[:2], 4), forces.dtype)], axis=-1)
