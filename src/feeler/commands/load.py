"""`feeler.load`: load a saved agent for deployment."""

import os
from collections.abc import Mapping
from pathlib import Path

from feeler.agents.agent import Agent
from feeler.agents.controller import Controller, EncoderFactory
from feeler.runs.run import CONFIG_FILE, Run
from feeler.serialization.agent import AGENT_SPEC_FILE, load_controller
from feeler.utils.file_io import PathLike
from feeler.utils.user_code import import_object


def load(
    run: PathLike, *, task: Mapping[str, float] | None = None, encoder: EncoderFactory | str | None = None
) -> Agent:
    """Load an agent. This needs no simulator, and runs no stored code.

    Args:
        run: A run, a checkpoint (`RUN@STEP`), or a directory that contains only an agent's two files.
        task: The true parameters, for an agent that takes them as input.
        encoder: The class, or `file.py:Class`, of an agent that was trained with `encoder.network`.

    Returns:
        The agent.

    Raises:
        InputError: If `run` has no valid agent that can act, or `task` or `encoder` is missing or invalid.
    """
    origin = None if _is_standalone_agent(run) else os.fspath(run)
    return Agent(load_agent_controller(run, encoder), origin=origin, task=task)


def load_agent_controller(run: PathLike, encoder: EncoderFactory | str | None) -> Controller:
    """Return the controller of the agent that `load` returns for `run` and `encoder`."""
    factory = import_object(encoder) if isinstance(encoder, str) else encoder
    return load_controller(Path(run), factory) if _is_standalone_agent(run) else Run.open(run).agent(factory)


def _is_standalone_agent(run: PathLike) -> bool:
    return (Path(run) / AGENT_SPEC_FILE).is_file() and not (Path(run) / CONFIG_FILE).exists()
