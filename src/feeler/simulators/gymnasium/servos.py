"""Position servos in a Gymnasium environment that is built on a MuJoCo model."""

from typing import Any

import gymnasium
import mujoco
import numpy as np

from feeler.core.spaces import ContinuousActionSpace, ObservationSpace
from feeler.simulators.mujoco.servos import Servos
from feeler.simulators.pose_readouts import PoseSamples

_SAMPLE_COUNT = 32
_IDENTIFICATION_STEPS = 6
_ACTION_NOISE = 0.15
"""As a fraction of the action range. It separates a pose from an observation element that repeats the action."""


def collect_pose_samples(
    env: gymnasium.Env, servos: Servos, observation_space: ObservationSpace, action_space: ContinuousActionSpace
) -> list[PoseSamples]:
    """Sample observations together with the actions that hold the servos at their poses.

    Args:
        env: An environment with one action for each MuJoCo control. It is reset and stepped.
        servos: The position servos of its model.
        observation_space: All its observation fields.
        action_space: Its action space.

    Returns:
        The samples for `SimulatorBackend.sample_servo_poses`; none if no servo's control is affine in its action.
    """
    unwrapped: Any = env.unwrapped
    if not (hasattr(unwrapped, "model") and isinstance(getattr(unwrapped, "data", None), mujoco.MjData)):
        return []
    rng = np.random.default_rng(0)
    slope, intercept = _identify_action_map(env, action_space, rng)
    actuators = servos.controls[np.isfinite(slope[servos.controls])]
    if not actuators.size:
        return []

    def compute_holding_action() -> np.ndarray:
        mujoco.mj_forward(unwrapped.model, unwrapped.data)
        controls = servos.compute_controls(unwrapped.data.actuator_length[None], unwrapped.data.ctrl[None])
        return np.nan_to_num((controls[0] - intercept) / slope).astype(np.float32)

    def sample_poses(max_angle: float | None) -> PoseSamples:
        """Sample the start poses if `max_angle` is None, else random poses. Only `step` observes through wrappers."""
        observations = []
        actions = []
        for seed in range(_SAMPLE_COUNT):
            observation, _ = env.reset(seed=seed)
            if max_angle is not None:
                unwrapped.data.qpos[:] = servos.sample_qpos(unwrapped.data.qpos[None], rng, max_angle)[0]
                noise = _ACTION_NOISE * (action_space.sample_actions(rng, 1) - action_space.sample_actions(rng, 1))
                observation, *_ = env.step(action_space.unflatten(action_space.clip(compute_holding_action() + noise)))
            observations.append(observation_space.flatten(observation))
            actions.append(compute_holding_action()[actuators])
        return PoseSamples(actuators, np.array(observations), np.array(actions))

    return [sample_poses(max_angle) for max_angle in (None, np.inf, np.pi)]


def _identify_action_map(
    env: gymnasium.Env, action_space: ContinuousActionSpace, rng: np.random.Generator
) -> np.ndarray:
    """Return the slopes and the intercepts of `ctrl` against the action. They are NaN where it is not affine."""
    unwrapped: Any = env.unwrapped
    low, high = np.array([action_space.low, action_space.high])
    actions = ((action_space.sample_actions(rng, _IDENTIFICATION_STEPS) + (low + high) / 2) / 2).astype(np.float32)
    controls = []
    for step, action in enumerate(actions):
        # Two steps per episode expose actions that are increments of the control.
        if step % 2 == 0:
            env.reset(seed=step)
        _, _, terminated, truncated, _ = env.step(action_space.unflatten(action))
        controls.append(unwrapped.data.ctrl.copy())
        if terminated or truncated:
            env.reset(seed=step)
    coefficients = np.full((2, action_space.size), np.nan)
    for index, control in enumerate(np.transpose(controls)):
        action = actions[:, index]
        if np.ptp(action) > 0 and np.ptp(control) > 0:
            fit = np.polyfit(action.astype(float), control, 1)
            residuals = np.polyval(fit, action) - control
            if np.abs(residuals).max() < 1e-4 * np.ptp(control):
                coefficients[:, index] = fit
    return coefficients
