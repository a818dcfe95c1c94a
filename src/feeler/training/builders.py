"""Functions with which the methods build their specs and phases."""

from dataclasses import replace

import numpy as np

from feeler.agents.controller import EncoderFactory
from feeler.agents.encoder import Encoder
from feeler.agents.feedforward import FeedforwardController, FeedforwardSpec
from feeler.agents.spec import AgentSpec, ProbeSpec
from feeler.algorithms.registry import create_algorithm
from feeler.core.parameter_space import Parameter, ParameterSpace
from feeler.core.schema import get_reference_name
from feeler.core.settings import Settings
from feeler.families.family import Family
from feeler.selectors.base import Selector
from feeler.selectors.registry import create_selector
from feeler.selectors.task_budget import TaskBudgetSelector
from feeler.simulators.wrappers.channels import count_memory_steps
from feeler.training.config import PolicyConfig, ProbeConfig, TaskSelectionConfig
from feeler.training.memory_limits import check_memory_limits
from feeler.training.phase import Phase
from feeler.training.policy_phase import ControllerBuilder, PolicyPhase
from feeler.training.probe_limits import create_probe_limits
from feeler.utils.errors import InputError, prefix_input_errors
from feeler.utils.user_code import import_object, wrap_user_errors

MAX_HISTORY_DELAY = 64


def create_spec[Spec: AgentSpec](spec_type: type[Spec], family: Family, settings: Settings, **fields: object) -> Spec:
    """Create a `spec_type` from `fields`, the spaces of `family`, and the network sizes in `settings`.

    Raises:
        InputError: If training such an agent would exceed a memory limit.
    """
    algorithm = create_algorithm(settings)
    common_fields = {
        "observations": family.spaces.observations,
        "actions": family.spaces.actions,
        "neutral_action": family.neutral_action,
        "period": family.period,
        "hidden": algorithm.learner.hidden,
        "activation": algorithm.learner.activation,
    }
    spec = spec_type.model_validate(common_fields | fields)
    check_memory_limits(spec, family, algorithm)
    return spec


def attach_custom_encoder[Spec: AgentSpec](
    spec: Spec, settings: Settings, step_count: int
) -> tuple[Spec, EncoderFactory | None]:
    """Import the user's `encoder.network`, and try it on `step_count` transitions before anything is written.

    Returns:
        `spec` with the class's name, and the class; or `spec` and None, if the setting is not given.

    Raises:
        InputError: If the class cannot be imported, or fails.
    """
    reference = settings["encoder.network"]
    if reference is None:
        return spec, None
    with prefix_input_errors("encoder.network"):
        factory = import_object(reference) if isinstance(reference, str) else reference
        with wrap_user_errors("The encoder"):
            Encoder.create(spec, step_count, (), 2, np.random.default_rng(0), factory)
    return spec.model_copy(update={"encoder": get_reference_name(reference).rpartition(":")[2]}), factory


def create_probe_spec(family: Family, settings: Settings) -> ProbeSpec:
    """Return the probe that `settings` describe for `family`.

    Raises:
        InputError: If it does not fit in an episode, or its limits are invalid.
    """
    probe = settings.get_group(ProbeConfig)
    max_length = apply_training_horizon(family, settings).horizon - (not probe.reset)
    if probe.length > max_length:
        raise InputError(f"probe.length = {probe.length} does not fit in an episode. Set it to {max_length} or less.")
    return ProbeSpec(length=probe.length, reset=probe.reset, limits=create_probe_limits(probe, family.spaces))


def get_history_delay(family: Family) -> int:
    """Return how many more steps a history needs, to hold the actions whose effect is not yet observed."""
    return min(count_memory_steps(family.parameter_space, family.period), MAX_HISTORY_DELAY)


def create_feedforward_builder(
    family: Family, settings: Settings, true_parameters: tuple[Parameter, ...] = ()
) -> ControllerBuilder:
    """Return a builder of feedforward controllers for `family`, which are given the `true_parameters`."""
    spec = create_spec(FeedforwardSpec, family, settings, true_parameters=true_parameters)
    return lambda previous, rng: FeedforwardController.create(spec, rng, settings["learner.log_spread"])


def create_policy_selector(family: Family, settings: Settings) -> Selector:
    """Return the selector of a policy's tasks in `family`, with the per-task budget in `settings`."""
    config = settings.get_group(TaskSelectionConfig)
    selector = create_selector(config.selector, settings, family)
    return selector if config.task_budget is None else TaskBudgetSelector(selector, config.task_budget)


def apply_training_horizon(family: Family, settings: Settings) -> Family:
    """Return `family` with `policy.horizon`. A timeout is bootstrapped, so the policy still optimizes beyond it."""
    return replace(family, horizon=min(family.horizon, settings["policy.horizon"] or family.horizon))


def create_policy_phase(
    family: Family,
    settings: Settings,
    build_controller: ControllerBuilder,
    parameter_space: ParameterSpace | None = None,
) -> PolicyPhase:
    """Return the `policy` phase, on `parameter_space` or by default on that of `family`."""
    policy = settings.get_group(PolicyConfig)
    assert policy.steps is not None
    return PolicyPhase(
        name="policy",
        budget=policy.steps,
        family=apply_training_horizon(family, settings),
        parameter_space=family.parameter_space if parameter_space is None else parameter_space,
        algorithm=create_algorithm(settings),
        selector=create_policy_selector(family, settings),
        build_controller=build_controller,
        episodes=policy.episodes,
    )


def create_pretraining_phases(family: Family, settings: Settings, selector: Selector) -> list[Phase]:
    """Return the `pretrain` phase of a feedforward policy on the tasks of `selector`; or none, if its budget is 0."""
    budget = settings["pretrain.steps"]
    if not budget:
        return []
    algorithm = create_algorithm(settings)
    phase = PolicyPhase(
        name="pretrain",
        budget=budget,
        family=apply_training_horizon(family, settings),
        parameter_space=family.parameter_space,
        algorithm=algorithm.replace_learner(envs=algorithm.compute_env_count(budget)),
        selector=selector,
        build_controller=create_feedforward_builder(family, settings),
    )
    return [phase]
