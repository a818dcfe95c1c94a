"""The loop that runs a method's phases, with step accounting, logs, checkpoints and progress."""

import contextlib
import math
import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax
import numpy as np

from feeler.agents.controller import Controller
from feeler.core.metric_names import rename_collisions
from feeler.core.parameter_space import ParameterSpace
from feeler.core.settings import Settings
from feeler.runs.progress import ProgressDisplay
from feeler.runs.run import METRICS_FILE, TASKS_FILE, Ledger, count_steps
from feeler.runs.signals import defer_signals
from feeler.runs.tensorboard_logger import preload_tensorboard
from feeler.runs.writer import RunWriter
from feeler.serialization.training_state import SavedTrainingState
from feeler.training.phase import IterationResult, Phase
from feeler.utils.errors import Interrupted, SimulationError
from feeler.utils.jit import clear_jit_cache_if_full

MAX_TASKS_LOGGED = 16
MIN_DIVERGENCE_COUNT = 16
EPISODE_COUNT_DECAY = 0.99
DIVERGENCE_MESSAGE = "Most episodes diverge"
"""The start of the error message of a run that stops because of divergence."""
_OPTIONAL_METRICS = ("return", "kl", "entropy", "value_loss")
"""Names that stay reserved in the rows of the metrics log that lack them."""


class ResumePoint(NamedTuple):
    """Where a resumed run continues.

    Attributes:
        config: The updated config. It is written once `saved` has been restored successfully.
        saved: The state of the first remaining phase, or None if the run has no checkpoint.
    """

    config: Mapping[str, object]
    saved: SavedTrainingState | None


def run_phases(
    writer: RunWriter,
    phases: Sequence[Phase],
    settings: Settings,
    controller: Controller | None,
    ledger: Ledger,
    show_progress: bool,
    resume_point: ResumePoint | None = None,
) -> None:
    """Train `phases` in order, and finish the run.

    Args:
        writer: The writer of the run.
        phases: The remaining phases.
        settings: The settings of the run.
        controller: The result of the phase before `phases`, if any.
        ledger: The steps spent so far. It is updated in place.
        show_progress: Whether to show progress on stderr.
        resume_point: Set if the run is being resumed.

    Raises:
        InputError: If the saved state does not match the first phase.
        SimulationError: If the simulator fails, training diverges, or a write fails.
        Interrupted: If a signal stops training.
    """
    clear_jit_cache_if_full()
    if not phases[0].defer_interrupts:
        preload_tensorboard()  # the import must not pause a real machine after its first iteration
    elapsed_seconds = resume_point.saved.progress["seconds"] if resume_point and resume_point.saved else 0
    with contextlib.ExitStack() as stack:
        stop_requested = stack.enter_context(defer_signals()) if phases[0].defer_interrupts else threading.Event()
        display = stack.enter_context(ProgressDisplay(show_progress))
        context = _RunContext(writer, settings, ledger, display, stop_requested, time.perf_counter() - elapsed_seconds)
        try:
            for phase in phases:
                display.start_phase(phase.name, phase.budget)
                with phase.resources:
                    runner = _PhaseRunner(context, phase, controller)
                    if resume_point is not None:
                        runner.restore_progress(resume_point)
                    controller = runner.run_iterations()
                resume_point = None
        except KeyboardInterrupt:
            raise Interrupted(
                f"Training stopped. Resume from its last checkpoint with: {writer.resume_command}"
            ) from None
        assert controller is not None
        writer.finish_run(controller, ledger)
    if stop_requested.is_set():
        raise Interrupted(f"Interrupted after {writer.path} had finished training.")


@dataclass(frozen=True)
class _RunContext:
    """What all phases of a run share. `start_time` is shifted back by the time spent in earlier processes."""

    writer: RunWriter
    settings: Settings
    ledger: Ledger
    display: ProgressDisplay
    stop_requested: threading.Event
    start_time: float


class _PhaseRunner:
    """Runs the iterations of `phase`, starting from the controller `previous`."""

    def __init__(self, context: _RunContext, phase: Phase, previous: Controller | None) -> None:
        self._context = context
        self._phase = phase
        self._iteration_end_time = self._checkpoint_time = time.perf_counter()
        self._iteration = self._checkpoint_iteration = 0
        self._steps_at_last_doubling = 0
        self._return_note = ""
        self._divergence_monitor = _DivergenceMonitor(phase.parameter_space)
        self._state = phase.init_state(previous, self._create_rng(0))
        self._step_counts = context.ledger.setdefault(phase.name, {})

    def restore_progress(self, resume_point: ResumePoint) -> None:
        """Restore the saved state, discard what the run wrote after it, and write the updated config."""
        saved = resume_point.saved
        if saved is not None:
            self._iteration = self._checkpoint_iteration = saved.progress["iteration"]
            self._steps_at_last_doubling = saved.progress["doubled_at"]
            monitor = self._divergence_monitor
            monitor.diverged_count, monitor.completed_count = saved.progress["endings"]
            restored = saved.restore(self._phase.to_checkpoint(self._state))
            self._state = self._phase.from_checkpoint(restored, self._create_rng(self._iteration, 1))
        self._context.writer.rewind(count_steps(self._context.ledger), saved.progress["lengths"] if saved else {})
        self._context.writer.write_config(resume_point.config)

    def run_iterations(self) -> Controller:
        """Train until the budget allows no further iteration, and return the resulting controller."""
        while self._has_budget():
            start_time = self._iteration_end_time
            result = self._run_iteration()
            self._log_iteration(result)
            self._divergence_monitor.check_iteration(result)
            self._show_progress(result)
            is_stopping = self._context.stop_requested.is_set()
            # Checkpoints at doubling step counts give a study of sample efficiency its data points.
            has_doubled = self._spent_steps >= 2 * self._steps_at_last_doubling
            if has_doubled:
                self._steps_at_last_doubling = self._spent_steps
            if has_doubled or is_stopping or not self._has_budget() or self._is_checkpoint_due(start_time):
                self._write_checkpoint()
            if is_stopping:
                raise KeyboardInterrupt
        return self._phase.get_controller(self._state)

    @property
    def _spent_steps(self) -> int:
        return sum(self._step_counts.values())

    @property
    def _timing(self) -> dict[str, float]:
        return {"iteration": self._iteration, "seconds": round(self._iteration_end_time - self._context.start_time, 3)}

    def _create_rng(self, iteration: int, *stream_ids: int) -> np.random.Generator:
        """Return an independent generator for `iteration`, so that no other random draw can affect it."""
        seed = self._context.settings["seed"]
        return np.random.default_rng([seed, iteration, *self._phase.name.encode(), *stream_ids])

    def _has_budget(self) -> bool:
        return self._spent_steps + self._phase.get_max_iteration_steps(self._state) <= self._phase.budget

    def _is_checkpoint_due(self, iteration_start_time: float) -> bool:
        """Return whether two more iterations of the same duration would exceed `checkpoint_seconds`."""
        checkpoint_age = self._iteration_end_time - self._checkpoint_time
        duration = self._iteration_end_time - iteration_start_time
        return checkpoint_age + 2 * duration > self._context.settings["checkpoint_seconds"]

    def _run_iteration(self) -> IterationResult:
        rng = self._create_rng(self._iteration + 1)
        try:
            self._state, result = self._phase.run_iteration(self._state, self._spent_steps, rng)
        except SimulationError, KeyboardInterrupt:
            if not self._phase.defer_interrupts:
                self._phase.abort_iteration()
                if self._iteration > self._checkpoint_iteration:
                    self._write_checkpoint()
            raise
        self._iteration += 1
        self._iteration_end_time = time.perf_counter()
        for category, step_count in result.steps.items():
            self._step_counts[category] = self._step_counts.get(category, 0) + step_count
        return result

    def _log_iteration(self, result: IterationResult) -> None:
        writer = self._context.writer
        position = {"step": count_steps(self._context.ledger), "phase": self._phase.name}
        metrics_row = _create_metrics_row({**position, **self._timing}, result)
        writer.append_rows(METRICS_FILE, [metrics_row])
        writer.log_to_tensorboard(metrics_row)
        writer.append_rows(TASKS_FILE, _create_task_rows(position, result, self._phase.parameter_space))

    def _show_progress(self, result: IterationResult) -> None:
        if len(result.returns):
            self._return_note = f", return {result.returns.mean():.4g}"
        diverged_note = f", {len(result.diverged)} diverged" if len(result.diverged) else ""
        note = f"{self._spent_steps:,} steps{self._return_note}{diverged_note}"
        self._context.display.update_phase(self._spent_steps, note, is_last=not self._has_budget())

    def _write_checkpoint(self) -> None:
        phase = self._phase
        controller = phase.get_controller(self._state)
        if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(controller)):
            raise SimulationError(
                f"The weights stopped being finite in the {phase.name} phase. Lower the learning rate."
            )
        progress = {
            "phase": phase.name,
            "ledger": self._context.ledger,
            "doubled_at": self._steps_at_last_doubling,
            "cost": phase.get_max_iteration_steps(self._state),
            **self._timing,
            "endings": [self._divergence_monitor.diverged_count, self._divergence_monitor.completed_count],
        }
        diagnostics = phase.get_selector_diagnostics(self._state)
        self._context.writer.write_checkpoint(controller, progress, phase.to_checkpoint(self._state), diagnostics)
        self._checkpoint_iteration = self._iteration
        self._checkpoint_time = self._iteration_end_time


def _create_metrics_row(columns: Mapping[str, object], result: IterationResult) -> dict[str, object]:
    row = {**columns, "episodes": len(result.returns), "diverged": len(result.diverged)}
    row |= _select_finite_values(result.metrics)
    if len(result.returns):
        row["return"] = float(result.returns.mean())
    measures = rename_collisions(result.measures, {*row, *result.metrics, *_OPTIONAL_METRICS})
    return row | _select_finite_values(measures)


def _select_finite_values(scalars: Mapping[str, jax.Array | float]) -> dict[str, float]:
    values = {name: float(scalar) for name, scalar in scalars.items()}
    return {name: value for name, value in values.items() if math.isfinite(value)}


def _create_task_rows(
    columns: Mapping[str, object], result: IterationResult, parameter_space: ParameterSpace
) -> list[dict[str, object]]:
    """Return rows for up to `MAX_TASKS_LOGGED` completed trials, and for every episode that diverged."""

    def create_row(task: np.ndarray) -> dict[str, object]:
        return {**columns, "task": dict(zip(parameter_space.names, map(_round_to_float32, task), strict=True))}

    stride = max(1, math.ceil(len(result.tasks) / MAX_TASKS_LOGGED))
    trials = zip(result.tasks[::stride], result.returns[::stride], strict=True)
    rows = [create_row(task) | {"return": _round_to_float32(trial_return)} for task, trial_return in trials]
    return rows + [create_row(task) | {"diverged": True} for task in result.diverged]


def _round_to_float32(value: float) -> float:
    return float(f"{value:.7g}")


@dataclass
class _DivergenceMonitor:
    """Stops a run in which most recent episodes diverge. The counts decay with each iteration."""

    parameter_space: ParameterSpace
    diverged_count: float = 0.0
    completed_count: float = 0.0

    def check_iteration(self, result: IterationResult) -> None:
        self.diverged_count = EPISODE_COUNT_DECAY * self.diverged_count + len(result.diverged)
        self.completed_count = EPISODE_COUNT_DECAY * self.completed_count + result.completed_episode_count
        if len(result.diverged) and self.diverged_count >= max(MIN_DIVERGENCE_COUNT, self.completed_count):
            raise SimulationError(
                f"{DIVERGENCE_MESSAGE}, the latest at {self.parameter_space.format_task(result.diverged[-1])}: the "
                "simulator gave values that are not finite. Narrow the ranges or shorten its time step; "
                f"{TASKS_FILE} lists the tasks."
            )
