"""The methods, by name. A new one is a package and a line here. Its modules are imported when they are needed."""

import importlib
from typing import TYPE_CHECKING

from feeler.agents.controller import Controller
from feeler.utils.registry import load_entry

if TYPE_CHECKING:
    from feeler.methods.base import MethodDefinition

METHODS = {
    "adapt": "feeler.methods.adapt.training:ADAPT",
    "al-epi": "feeler.methods.epi.training:AL_EPI",
    "epi": "feeler.methods.epi.training:EPI",
    "posec": "feeler.methods.posec.training:POSEC",
    "history": "feeler.methods.baselines.training:HISTORY",
    "lstm": "feeler.methods.baselines.training:LSTM",
    "rma": "feeler.methods.rma.training:RMA",
    "osi": "feeler.methods.rma.training:OSI",
    "blind": "feeler.methods.baselines.training:BLIND",
    "nominal": "feeler.methods.baselines.training:NOMINAL",
    "oracle": "feeler.methods.baselines.training:ORACLE",
}
DEFAULT_METHOD = "adapt"


def get_method(name: str) -> MethodDefinition:
    """Return the method registered as `name`.

    Raises:
        InputError: If there is none.
    """
    return load_entry(METHODS, "method", name)


def get_controller_types() -> dict[str, type[Controller]]:
    """Return the controller types of all methods, by the `kind` of their spec. No training code is imported."""
    packages = dict.fromkeys(reference.rpartition(".")[0] for reference in METHODS.values())
    return {
        controller_type.spec_type.model_fields["kind"].default: controller_type
        for package in packages
        for controller_type in importlib.import_module(f"{package}.controller").CONTROLLER_TYPES
    }
