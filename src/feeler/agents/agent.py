"""A trained agent that controls one system."""

import functools
from collections.abc import Mapping
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from feeler.agents.controller import Controller, Estimates
from feeler.agents.deployment import run_inference_step
from feeler.agents.estimates import check_has_estimator, format_estimates
from feeler.agents.flat_state import flatten_state, get_flat_state_size, unflatten_state
from feeler.agents.spec import AgentSpec
from feeler.core.parameter_space import ParameterSpace, check_finite_number
from feeler.core.spaces import MAX_ABS_OBSERVATION, ContinuousActionSpace
from feeler.utils.errors import InputError, UnknownNameError
from feeler.utils.jit import use_float32


class Environment(Protocol):
    """The part of Gymnasium's interface that `Agent.probe` needs."""

    def reset(self, *args: Any, **kwargs: Any) -> tuple[Any, Any]: ...
    def step(self, action: Any) -> tuple[Any, Any, Any, Any, Any]: ...


class Agent:
    """Maps raw observations to actions within the bounds. `feeler.load` creates one.

    Attributes:
        controller: Its networks.
        origin: The run that it was loaded from.
    """

    def __init__(
        self, controller: Controller, origin: str | None = None, task: Mapping[str, float] | None = None
    ) -> None:
        """Compile the step of `controller`, so that no call of `act` has to. Only an oracle takes a `task`."""
        spec = controller.spec
        self.controller = controller
        self.origin = origin
        self._spec = spec
        self._true_task = None if task is None else _encode_true_task(spec, task)
        self._has_probe = spec.probe is not None
        self._initial_state = np.zeros(get_flat_state_size(controller), np.float32)
        self.forget()
        self._is_started = not self._has_probe
        self._unused_observation = np.zeros(spec.input_size, np.float32)
        self._unused_action = spec.actions.get_zero_action(1)[0]
        with jax.default_device(get_cpu_device()), use_float32():  # one step is too little work to send to a GPU
            inputs = self._unused_observation, self._unused_action, np.zeros(4, bool)
            self._step = jax.jit(functools.partial(_run_flat_step, controller)).lower(self._state, *inputs).compile()
            # The first call with a NumPy state and the first with a JAX state are slow.
            warm_state, _, _ = self._step(self._state, *inputs)
            self._step(warm_state, *inputs)
            if spec.estimated_parameters is not None:
                get_estimates = jax.jit(functools.partial(_get_flat_estimates, controller))
                self._get_estimates = get_estimates.lower(self._state).compile()

    @property
    def probing(self) -> bool:
        """Whether the probe is unfinished. The call of `act` that finishes it is no longer a probe action."""
        return self._probing

    @property
    def wants_reset(self) -> bool:
        """Whether the probe has just ended: discard the last action, reset the system, and call `reset`."""
        return self._wants_reset

    @property
    def probe_aborted(self) -> bool:
        """Whether an observation past the probe's limits ended the probe of this system."""
        return self._aborted

    @property
    def period(self) -> float | None:
        """The seconds between two actions in training, if the family states that. Call `act` at this rate."""
        return self._spec.period

    def forget(self) -> None:
        """Start on a new system."""
        self._state: Any = self._initial_state
        self._probing = self._has_probe
        self._is_started = True
        self._aborted = False
        self._ends_probe = False
        self.reset()

    def reset(self) -> None:
        """Start another episode on the same system, and keep what is known of it. An unfinished probe continues."""
        self._episode_start = True
        self._wants_reset = False

    def probe(self, env: Environment, seed: int | None = None) -> Any:
        """Start on a new system: reset it, and run the probe if there is one.

        Args:
            env: The system, with Gymnasium's `reset` and `step`.
            seed: The seed of the first reset.

        Returns:
            The observation to pass to the first call of `act`.

        Raises:
            InputError: If an observation is invalid. If the probe has acted, `env` is first sent the neutral action.
        """
        self.forget()
        observation, _ = env.reset() if seed is None else env.reset(seed=seed)
        is_done = False
        while self._probing and not is_done:
            action = self._act_or_stop(env, observation)
            if self._probing:
                observation, _, terminated, truncated, _ = env.step(action)
                is_done = terminated or truncated
        if is_done:
            self.act(observation)
        if is_done or self._wants_reset:
            observation, _ = env.reset()
        self.reset()  # even without a reset of the system, since the last action above was never executed
        self._probing = False
        self._ends_probe = True  # as in training, an episode that ends during the probe ends the probe
        return observation

    def _act_or_stop(self, env: Environment, observation: Any) -> Any:
        """Return `act(observation)`. If that raises, first replace the probe action that `env` would hold."""
        has_acted = not self._episode_start
        try:
            return self.act(observation)
        except InputError:
            if has_acted:
                env.step(self._spec.actions.unflatten(np.asarray(self._last_action)))
            raise

    def act(self, observation: Any, applied: Any = None) -> Any:
        """Return the action for `observation`.

        Args:
            observation: The raw observation, in the system's units.
            applied: The last action as it was executed, if something overrode it.

        Raises:
            InputError: If `observation` is invalid. The step then counts as a gap, during which the last action
                (or `applied`) is taken to be held. Also if `applied` is invalid, or the call is out of sequence;
                the state is then unchanged.
        """
        if not self._is_started:
            raise InputError(
                "This agent probes a system before it acts. Call agent.probe(env) first, "
                "or agent.forget() to run the probe in your own loop."
            )
        if self._wants_reset:
            raise InputError("The probe is over. Reset the system, then call agent.reset().")
        if self._spec.true_parameters and self._true_task is None:
            raise InputError(
                "An oracle acts on the true task, so it is for evaluation only. "
                "Use feeler.eval, or tell it the task: feeler.load(run, task={...})."
            )
        applied = None if applied is None else self._flatten_applied(applied)
        try:
            flat = self._flatten_observation(observation)
        except InputError:
            self._run_step(None, applied)  # its action is the neutral one
            raise
        was_probing = self._probing
        action, flags = self._run_step(flat, applied)
        self._probing, self._wants_reset = np.asarray(flags).tolist()
        if was_probing and not self._probing and (probe := self._spec.probe):
            self._aborted = bool(probe.is_breached(flat[None]))
        return self._spec.actions.unflatten(np.asarray(action))

    def _flatten_observation(self, observation: Any) -> np.ndarray:
        flat = self._spec.observations.flatten(observation)
        if not np.abs(flat).max() < MAX_ABS_OBSERVATION:
            raise InputError(f"The observation {observation!r} is masked or not finite. Check the sensors.")
        return flat if self._true_task is None else np.concatenate([flat, self._true_task])

    def _flatten_applied(self, applied: Any) -> np.ndarray:
        space = self._spec.actions
        flat = space.flatten(applied)
        if isinstance(space, ContinuousActionSpace) and not space.is_executable(flat[None])[0]:
            raise InputError(
                f"applied = {applied!r} is outside the agent's action bounds, {list(space.low)} to "
                f"{list(space.high)}. Pass the executed action in the simulator's units."
            )
        return flat

    def _run_step(self, observation: np.ndarray | None, applied: np.ndarray | None) -> tuple[Array, Array]:
        flags = np.array([self._episode_start, observation is None, applied is not None, self._ends_probe])
        self._state, self._last_action, probe_flags = self._step(
            self._state,
            self._unused_observation if observation is None else observation,
            self._unused_action if applied is None else applied,
            flags,
        )
        self._episode_start = False
        return self._last_action, probe_flags

    def estimate(self) -> dict[str, Any]:
        """Estimate the system's parameters from all observations that `act` has received.

        Returns:
            `{"parameters": {name: {"value", "interval", "factor"}}, "unfamiliar": bool}`. Intervals are 90%.

        Raises:
            InputError: If the agent's method gives no estimates.
        """
        check_has_estimator(self._spec)
        return format_estimates(self._spec, self._get_estimates(self._state))


def get_cpu_device() -> Any:
    """Return JAX's CPU device, or None if JAX_PLATFORMS excludes it."""
    try:
        return jax.devices("cpu")[0]
    except RuntimeError:
        return None


def _encode_true_task(spec: AgentSpec, task: Mapping[str, float]) -> np.ndarray:
    space = ParameterSpace(spec.true_parameters)
    if not len(space):
        raise InputError("Only an oracle is told its task; this agent infers what it needs. Leave out task=.")
    for name, value in task.items():
        if name not in space.names:
            raise UnknownNameError("parameter", name, space.names)
        check_finite_number(name, value)
    if missing := [space.names[index] for index in space.varying_indices if space.names[index] not in task]:
        raise InputError(f"The oracle must be told {', '.join(missing)}. Add that to task=.")
    values = [task.get(parameter.name, parameter.low) for parameter in space.parameters]
    return space.to_unit_cube(np.array(values, np.float32))


def _get_flat_estimates(controller: Controller, flat_state: Array) -> Estimates | None:
    return controller.get_estimates(unflatten_state(controller, flat_state[None]).controller_state)


def _run_flat_step(
    controller: Controller, flat_state: Array, observation: Array, applied: Array, flags: Array
) -> tuple[Array, Array, Array]:
    """Run `run_inference_step` for one system."""
    episode_start, missing, has_applied, ends_probe = flags[:, None]
    state = unflatten_state(controller, flat_state[None])
    state = state._replace(probe_steps=jnp.where(ends_probe, np.inf, state.probe_steps))
    output = run_inference_step(
        controller, state, observation[None], applied[None], episode_start, missing, has_applied
    )
    return flatten_state(output.state)[0], output.action[0], jnp.concatenate([output.probing, output.wants_reset])
