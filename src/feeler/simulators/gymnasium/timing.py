"""The horizon and control period of a wrapped environment, in steps of its outermost wrapper."""

import collections
import math
from collections.abc import Iterator
from fractions import Fraction
from typing import Any, NamedTuple

import gymnasium
from gymnasium.wrappers import OrderEnforcing, PassiveEnvChecker, TimeLimit

SAMPLE_STEP_COUNT = 16
_SINGLE_STEP_WRAPPERS = (TimeLimit, OrderEnforcing, PassiveEnvChecker)


class Timing(NamedTuple):
    """The steps in an episode and the seconds in a step, or None where unknown."""

    horizon: int | None
    period: float | None


def disable_time_limits(env: gymnasium.Env) -> None:
    """Stop each `TimeLimit` in `env` from truncating. `measure_timing` still reads its limit."""
    for wrapper in _list_time_limits(env):
        wrapper.original_limit = getattr(wrapper, "original_limit", wrapper._max_episode_steps)
        wrapper._max_episode_steps = math.inf


def measure_timing(env: gymnasium.Env) -> Timing:
    """Measure how long an episode and a step of `env` are, with frame-skip wrappers taken into account.

    Args:
        env: An environment that went through `disable_time_limits`. It may be reset and stepped.

    Returns:
        The horizon in steps and the period in seconds. Each is None if the environment does not state it.
    """
    unwrapped = env.unwrapped
    time_limits = _list_time_limits(env)
    repeats = _measure_repeats(env, [unwrapped, *time_limits])
    horizons = (math.ceil(wrapper.original_limit / repeats[id(wrapper)]) for wrapper in time_limits)
    time_step = getattr(unwrapped, "dt", getattr(unwrapped, "tau", None))
    is_builtin = type(unwrapped).__module__.startswith("gymnasium.")  # elsewhere `dt` may be a substep
    period = float(time_step * repeats[id(unwrapped)]) if is_builtin and isinstance(time_step, float) else None
    return Timing(min(horizons, default=None), period)


def _list_wrappers(env: gymnasium.Env) -> Iterator[gymnasium.Wrapper]:
    while isinstance(env, gymnasium.Wrapper):
        yield env
        env = env.env


def _list_time_limits(env: gymnasium.Env) -> list[Any]:
    return [wrapper for wrapper in _list_wrappers(env) if isinstance(wrapper, TimeLimit)]


def _measure_repeats(env: gymnasium.Env, layers: list[gymnasium.Env]) -> dict[int, Fraction]:
    """Return the mean number of `step` calls on each of `layers` in one step of `env`, by the layer's `id`."""
    if all(type(wrapper) in _SINGLE_STEP_WRAPPERS for wrapper in _list_wrappers(env)):
        return dict.fromkeys(map(id, layers), Fraction(1))
    calls: list[int] = []
    for layer in layers:
        _record_steps(layer, calls)
    complete_steps: list[list[int]] = []
    final_steps: list[list[int]] = []  # the end of an episode truncates the repetition
    env.action_space.seed(0)
    env.reset(seed=0)
    for seed in range(1, SAMPLE_STEP_COUNT + 1):
        calls.clear()
        has_ended = any(env.step(env.action_space.sample())[2:4])
        (final_steps if has_ended else complete_steps).append(calls.copy())
        if has_ended:
            env.reset(seed=seed)
    steps = complete_steps or final_steps
    counts = collections.Counter(layer_id for step in steps for layer_id in step)
    return {id(layer): Fraction(counts[id(layer)], len(steps)) or Fraction(1) for layer in layers}


def _record_steps(layer: gymnasium.Env, calls: list[int]) -> None:
    """Make each call of `layer.step` append `id(layer)` to `calls`."""
    step = layer.step

    def record_step(*arguments: Any, **keywords: Any) -> Any:
        calls.append(id(layer))
        return step(*arguments, **keywords)

    vars(layer)["step"] = record_step
