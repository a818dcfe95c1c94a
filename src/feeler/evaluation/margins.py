"""How much more delay and gain a closed loop tolerates, measured by simulation."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from feeler.core.spaces import ContinuousActionSpace
from feeler.evaluation.instrumentation import MAX_EXTRA_DELAY, LoopChange
from feeler.evaluation.trials import Episodes, TrialRunner, Trials
from feeler.families.family import Family

DELAYS = (1, 2, 3, 4, 6, 8, 12, 16, 24, MAX_EXTRA_DELAY)
HIGH_GAINS = (1.25, 1.5, 2.0, 3.0, 4.0, 6.0)
LOW_GAINS = (0.75, 0.5, 0.25)
MAX_DELAY_FRACTION = 0.25
"""The longest delay that is tested, as a fraction of the horizon."""
TRIAL_FRACTION = 1 / 8
TRIAL_COUNT_BOUNDS_BY_STEP_COST = {"low": (8, 64), "high": (4, 16)}
MAX_FAILURE_RATE_INCREASE = 0.05
MAX_ERROR_FACTOR = 2.0
MAX_ADVANTAGE_LOSS = 0.2


@dataclass
class _Sweep:
    """The values of one margin, which are tested in order until one is not tolerated."""

    pending: list[float]
    tolerated: float
    exceeded: float | None = None

    def record_result(self, value: float, is_tolerated: bool) -> None:
        if self.exceeded is not None:
            return
        if is_tolerated:
            self.tolerated = value
        else:
            self.exceeded = value
            self.pending.clear()


def measure_margins(
    runner: TrialRunner, trials: Trials, nominal: Episodes, neutral: Episodes | None
) -> dict[str, Any] | None:
    """Repeat the first few trials with more delay, more gain and less gain, each until the loop does not tolerate it.

    Args:
        runner: Runs the policy.
        trials: The trials of the evaluation.
        nominal: Its episodes on `trials`.
        neutral: Those of the neutral action. A family with loops does not need them.

    Returns:
        The JSON object of the margins, or None if the policy has no performance to lose: if it fails in more than half
        of those trials or, in a family without loops, has no higher return than the neutral action.
    """
    family = runner.family
    indices = _select_trials(family, nominal)
    nominal = nominal.select_rows(indices)
    if not len(indices) or nominal.metrics.failed.mean() > 0.5:
        return None
    min_return = None
    if not family.loops:
        min_return = None if neutral is None else _compute_min_return(nominal, neutral.select_rows(indices))
        if min_return is None:
            return None

    sweeps = _create_sweeps(family)
    while tests := _take_tests(sweeps, max(1, runner.env.env_count // len(indices))):
        change = LoopChange(
            np.repeat([value if name == "delay_steps" else 0 for name, value in tests], len(indices)),
            np.repeat([1 if name == "delay_steps" else value for name, value in tests], len(indices)),
            np.tile(nominal.operating_points, (len(tests), 1)),
        )
        episodes = runner.run_trials(trials.select_rows(np.tile(indices, len(tests))), change)
        for rows, (name, value) in zip(np.arange(len(change.gains)).reshape(len(tests), -1), tests, strict=True):
            sweeps[name].record_result(value, _is_tolerated(episodes.select_rows(rows), nominal, min_return))
    margins = {name: {"tolerated": sweep.tolerated, "exceeded": sweep.exceeded} for name, sweep in sweeps.items()}
    return {"episodes": len(indices), **margins}


def _select_trials(family: Family, nominal: Episodes) -> np.ndarray:
    min_count, max_count = TRIAL_COUNT_BOUNDS_BY_STEP_COST[family.backend.step_cost]
    count = int(np.clip(TRIAL_FRACTION * len(nominal.results.returns), min_count, max_count))
    return np.flatnonzero(~nominal.results.diverged)[:count]


def _create_sweeps(family: Family) -> dict[str, _Sweep]:
    sweeps = {"delay_steps": _Sweep([delay for delay in DELAYS if delay <= MAX_DELAY_FRACTION * family.horizon], 0)}
    if isinstance(family.spaces.actions, ContinuousActionSpace):
        sweeps |= {"high_gain": _Sweep(list(HIGH_GAINS), 1.0), "low_gain": _Sweep(list(LOW_GAINS), 1.0)}
    return {name: sweep for name, sweep in sweeps.items() if sweep.pending}


def _take_tests(sweeps: dict[str, _Sweep], max_count: int) -> list[tuple[str, float]]:
    """Remove up to `max_count` pending values from the fronts of `sweeps`, in turn, and return them by sweep name."""
    tests: list[tuple[str, float]] = []
    while len(tests) < max_count and any(sweep.pending for sweep in sweeps.values()):
        for name, sweep in sweeps.items():
            if sweep.pending and len(tests) < max_count:
                tests.append((name, sweep.pending.pop(0)))
    return tests


def _compute_min_return(nominal: Episodes, neutral: Episodes) -> float | None:
    """Return the lowest mean return that is tolerated, or None if `nominal` has no advantage over `neutral`."""
    returns = nominal.results.returns
    advantages = (returns - neutral.results.returns)[~neutral.results.diverged]
    if not len(advantages) or advantages.mean() <= 0:
        return None
    min_return = returns.mean() - MAX_ADVANTAGE_LOSS * advantages.mean()
    # Doing nothing can be so bad that a part of the advantage over it would admit a limit cycle.
    return float(max(min_return, MAX_ERROR_FACTOR * returns.mean()) if (returns < 0).all() else min_return)


def _is_tolerated(changed: Episodes, nominal: Episodes, min_return: float | None) -> bool:
    failure_rate_increase = changed.metrics.failed.mean() - nominal.metrics.failed.mean()
    if changed.results.diverged.any() or failure_rate_increase > MAX_FAILURE_RATE_INCREASE:
        return False
    if min_return is not None:
        return bool(changed.results.returns.mean() >= min_return)
    max_errors = MAX_ERROR_FACTOR * nominal.metrics.absolute_error.mean(axis=0)
    return bool((changed.metrics.absolute_error.mean(axis=0) <= max_errors).all())
