"""Train one controller for a family of simulators; it probes the real system, infers it, and acts."""

import importlib
from collections.abc import Iterable
from typing import TYPE_CHECKING

from feeler.utils.errors import ChangedFileWarning, InputError, Interrupted, SimulationError, StudyError

if TYPE_CHECKING:
    from feeler.agents.agent import Agent
    from feeler.agents.encoder import EncoderNetwork
    from feeler.commands.catalog import get_catalog as list
    from feeler.commands.check import check
    from feeler.commands.estimate import estimate
    from feeler.commands.evaluate import evaluate as eval
    from feeler.commands.export import export
    from feeler.commands.fit import fit
    from feeler.commands.load import load
    from feeler.commands.refine import refine
    from feeler.commands.render import render
    from feeler.commands.report import report
    from feeler.commands.resume import resume
    from feeler.commands.train import train
    from feeler.families.gymnasium_adapter import make
    from feeler.runs.run import Run
    from feeler.selectors.base import Selector
    from feeler.simulators.mujoco.objective import Objective, World
    from feeler.studies.compare import compare

__all__ = [
    "Agent",
    "ChangedFileWarning",
    "EncoderNetwork",
    "InputError",
    "Interrupted",
    "Objective",
    "Run",
    "Selector",
    "SimulationError",
    "StudyError",
    "World",
    "check",
    "compare",
    "estimate",
    "eval",
    "export",
    "fit",
    "list",
    "load",
    "make",
    "refine",
    "render",
    "report",
    "resume",
    "train",
]

# Imported on first use: JAX takes a second to load, and `feeler --help` should not wait for it.
_LAZY_EXPORTS = {
    "Agent": "agents.agent:Agent",
    "EncoderNetwork": "agents.encoder:EncoderNetwork",
    "Objective": "simulators.mujoco.objective:Objective",
    "Run": "runs.run:Run",
    "Selector": "selectors.base:Selector",
    "World": "simulators.mujoco.objective:World",
    "check": "commands.check:check",
    "compare": "studies.compare:compare",
    "estimate": "commands.estimate:estimate",
    "eval": "commands.evaluate:evaluate",
    "export": "commands.export:export",
    "fit": "commands.fit:fit",
    "list": "commands.catalog:get_catalog",
    "load": "commands.load:load",
    "make": "families.gymnasium_adapter:make",
    "refine": "commands.refine:refine",
    "render": "commands.render:render",
    "report": "commands.report:report",
    "resume": "commands.resume:resume",
    "train": "commands.train:train",
}


def __getattr__(name: str) -> object:
    if name not in _LAZY_EXPORTS:
        raise AttributeError(f"module 'feeler' has no attribute {name!r}")
    module, attribute = _LAZY_EXPORTS[name].split(":")
    return getattr(importlib.import_module(f"feeler.{module}"), attribute)


def __dir__() -> Iterable[str]:
    return __all__
