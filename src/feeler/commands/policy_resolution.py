"""Resolving what the user gives as an agent or as a baseline."""

import os
from pathlib import Path

from feeler.agents.agent import Agent
from feeler.agents.controller import Controller, EncoderFactory
from feeler.evaluation.assessment import Baseline
from feeler.evaluation.callables import CallablePolicy, PolicyFunction
from feeler.runs.run import Run
from feeler.utils.errors import InputError, prefix_input_errors
from feeler.utils.file_io import PathLike
from feeler.utils.user_code import import_object, is_file_reference

type PolicyLike = PathLike | Agent | PolicyFunction
"""A run, a loaded agent, a callable, or a reference to one as `file.py:Name`."""


def resolve_policy(
    agent: PolicyLike, encoder: str | EncoderFactory | None = None
) -> tuple[Controller | CallablePolicy, Run | None]:
    """Return the policy of `agent`, and its run if it has one. `encoder` replaces the run's custom encoder.

    Raises:
        InputError: If `agent` is of no such kind, or cannot be loaded.
    """
    if isinstance(agent, str | os.PathLike):
        reference = os.fspath(agent)
        if is_file_reference(reference) and not Path(reference).exists():
            return CallablePolicy.create(import_object(reference), subject=reference), None
        if reference.endswith(".py") and not Path(reference).is_dir():
            raise InputError(f"{reference} does not name a class or function. Write it as {reference}:Name.")
        run = Run.open(agent)
        return run.agent(run.encoder(encoder)), run
    if isinstance(agent, Agent):
        return agent.controller, Run.open(agent.origin) if agent.origin else None
    if not callable(agent):
        raise InputError(
            f"Cannot evaluate {agent!r}. Pass a run, an agent, a function of the observation, or file.py:Controller."
        )
    return CallablePolicy.create(agent), None


def resolve_baseline(baseline: PolicyLike) -> Baseline:
    """Return the policy and the name of `baseline`. Raises `InputError` as `resolve_policy` does."""
    with prefix_input_errors("baseline"):
        policy, run = resolve_policy(baseline)
    if isinstance(baseline, str | os.PathLike):
        return Baseline(os.fspath(baseline), policy)
    return Baseline(str(run) if run else getattr(baseline, "__name__", type(baseline).__name__), policy)
