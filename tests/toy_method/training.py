"""The definition of `correlation`."""

from feeler.methods.base import MethodDefinition
from feeler.training.builders import create_policy_phase, create_spec
from feeler.training.config import PolicyConfig
from toy_method.config import CorrelationConfig
from toy_method.controller import CorrelationController, CorrelationSpec


def _create_phases(family, settings):
    spec = create_spec(CorrelationSpec, family, settings, decay=settings.get_group(CorrelationConfig).decay)
    log_std = settings["learner.log_spread"]
    return [create_policy_phase(family, settings, lambda _, rng: CorrelationController.create(spec, rng, log_std))]


CORRELATION = MethodDefinition("A policy on a running correlation", _create_phases, (PolicyConfig, CorrelationConfig))
