"""`feeler.estimate`: estimate a system's parameters from its log."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array

from feeler.agents.agent import Agent
from feeler.agents.controller import Controller, EncoderFactory, Estimates
from feeler.agents.deployment import DeployedState, init_deployed_state, update_deployed_state
from feeler.agents.estimates import check_has_estimator, format_estimates
from feeler.commands.load import load_agent_controller
from feeler.identification.trajectory_csv import Trajectory, read_trajectory
from feeler.utils.errors import prefix_input_errors
from feeler.utils.file_io import PathLike
from feeler.utils.jit import jit
from feeler.utils.pytree import tree_where

CHUNK_SIZE = 1024


class _Chunk(NamedTuple):
    """`CHUNK_SIZE` steps of inputs to `update_deployed_state`, for a batch of one."""

    observation: Array | np.ndarray
    applied_action: Array | np.ndarray
    episode_start: Array | np.ndarray
    is_missing: Array | np.ndarray
    is_padding: Array | np.ndarray


def estimate(
    run: PathLike | Agent,
    *,
    log: PathLike,
    columns: Mapping[str, str] | None = None,
    encoder: str | EncoderFactory | None = None,
) -> dict[str, Any]:
    """Return what `agent.estimate()` would after the observations and actions in a CSV file.

    Args:
        run: A run directory, or a loaded agent, whose state is not changed.
        log: The path of the CSV file.
        columns: The heading or column number for any of Feeler's column names.
        encoder: As for `load`.

    Returns:
        `parameters`, as from `agent.estimate()`; `unfamiliar`, true if the flag was set at any step; the counts
        `unfamiliar_steps`, `steps` and `episodes`; `period`, the seconds per step or None; and `notes`, sentences that
        state how the log was interpreted and corrected.

    Raises:
        InputError: If the agent has no estimator, or the log is invalid or ambiguous.
    """
    controller = run.controller if isinstance(run, Agent) else load_agent_controller(run, encoder)
    spec = controller.spec
    check_has_estimator(spec)
    with prefix_input_errors(os.fspath(log)):
        trajectory = read_trajectory(Path(log), spec.observations, spec.actions, spec.period, columns or {})
    state = init_deployed_state(controller, 1)
    unfamiliar_step_count = 0
    for chunk in _iterate_chunks(trajectory, max_gap_length=max(spec.history_length, 1)):
        state, estimates, flags = _replay_chunk(controller, state, chunk)
        unfamiliar_step_count += int(np.asarray(flags).sum())
    return format_estimates(spec, estimates) | {
        "unfamiliar": unfamiliar_step_count > 0,
        "unfamiliar_steps": unfamiliar_step_count,
        "steps": len(trajectory.actions),
        "episodes": int(trajectory.episode_start.sum()),
        "period": trajectory.period,
        "notes": trajectory.notes,
    }


def _iterate_chunks(trajectory: Trajectory, max_gap_length: int) -> Iterator[_Chunk]:
    """Yield the steps of `trajectory`, with up to `max_gap_length` missing steps for each gap."""
    repeats = np.minimum(trajectory.gap_lengths, max_gap_length) + 1
    rows = np.repeat(np.arange(len(repeats)), repeats)
    is_missing = np.append(rows[1:] == rows[:-1], False)
    for start in range(0, len(rows), CHUNK_SIZE):
        steps = start + np.arange(CHUNK_SIZE)[:, None]
        is_padding = steps >= len(rows)
        steps = steps.clip(max=len(rows) - 1)
        yield _Chunk(
            observation=trajectory.observations[rows[steps]],
            applied_action=trajectory.actions[rows[steps] - 1],
            episode_start=trajectory.episode_start[rows[steps]],
            is_missing=is_missing[steps],
            is_padding=is_padding,
        )


@jit
def _replay_chunk(
    controller: Controller, state: DeployedState, chunk: _Chunk
) -> tuple[DeployedState, Estimates | None, Array]:
    """Return the state and the estimates after `chunk`, and the `unfamiliar` flag of each observed step."""

    def replay_step(state: DeployedState, step: _Chunk) -> tuple[DeployedState, Array]:
        updated = update_deployed_state(
            controller, state, step.observation, step.applied_action, step.episode_start, step.is_missing
        )
        state = tree_where(step.is_padding, state, updated)
        estimates = controller.get_estimates(state.controller_state)
        assert estimates is not None
        return state, estimates.unfamiliar & ~step.is_missing & ~step.is_padding

    state, flags = jax.lax.scan(replay_step, state, chunk)
    return state, controller.get_estimates(state.controller_state), flags
