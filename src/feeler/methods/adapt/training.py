"""The definition of `adapt`, which has one phase."""

from dataclasses import replace

from feeler.agents.spec import ProbeSpec
from feeler.core.settings import Settings
from feeler.families.family import Family
from feeler.methods.adapt.config import GPU_MINIMUMS, HIGH_STEP_COST_DEFAULTS, EstimatorConfig
from feeler.methods.adapt.controller import AdaptController
from feeler.methods.adapt.defaults import (
    NOISY_CHANGE_COUNT,
    create_identifier_spec,
    get_max_identifier_steps,
    is_noisy,
    resolve_adapt_settings,
)
from feeler.methods.adapt.estimator_trainer import EstimatorTrainer
from feeler.methods.adapt.identifier.experiments import ExperimentSizes
from feeler.methods.adapt.identifier.phase import IdentificationPhase
from feeler.methods.adapt.identifier.training import FULL_TRAINING_STEPS
from feeler.methods.adapt.spec import AdaptSpec
from feeler.methods.base import MethodDefinition
from feeler.training.actuators import create_actuator_fields
from feeler.training.builders import (
    apply_training_horizon,
    attach_custom_encoder,
    create_policy_phase,
    create_probe_spec,
    create_spec,
    get_history_delay,
)
from feeler.training.config import ActuatorConfig, CustomEncoderConfig, PolicyConfig, ProbeConfig, ProbeRewardConfig
from feeler.training.memory_limits import check_buffer_size, check_network_size, get_step_size
from feeler.training.phase import Phase
from feeler.utils.errors import InputError

MIN_FILTER_SIZE = 12
MAX_FILTER_SIZE = 256


def _create_phases(family: Family, settings: Settings) -> list[Phase]:
    config = settings.get_group(EstimatorConfig)
    spec = _create_adapt_spec(family, settings, config)
    encoder_input_size = get_step_size(spec) * spec.history_length
    check_network_size("belief.hidden", [encoder_input_size, *config.hidden, 2 * spec.filter_size])
    check_buffer_size("belief.updates or belief.minibatch", 8 * config.updates * config.minibatch * encoder_input_size)
    spec, encoder_factory = attach_custom_encoder(spec, settings, spec.history_length)
    log_std = settings["learner.log_spread"]
    phase = create_policy_phase(
        family, settings, lambda _, rng: AdaptController.create(spec, rng, log_std, encoder_factory)
    )
    learner = phase.algorithm.learner
    task_weight = settings.get_group(ProbeRewardConfig).task_weight
    trainer = EstimatorTrainer(config, family.parameter_space, learner.envs, learner.rollout_steps, task_weight)
    if not config.steps:
        return [replace(phase, auxiliary_trainer=trainer)]
    sizes = ExperimentSizes.create(config.steps, family.horizon, learner.envs)
    target_steps = min(FULL_TRAINING_STEPS, get_max_identifier_steps(family))
    trainer = replace(trainer, records_steps=config.steps < target_steps)
    phase = replace(phase, auxiliary_trainer=trainer, budget=phase.budget - sizes.total_steps)
    final_spec = spec.model_copy(update={"identifier": create_identifier_spec(family)})
    return [IdentificationPhase(phase, family, final_spec, sizes, target_steps)]


def _create_adapt_spec(family: Family, settings: Settings, config: EstimatorConfig) -> AdaptSpec:
    parameters = family.parameter_space.parameters
    varying_count = len(family.parameter_space.varying_indices)
    delay = get_history_delay(family)
    change_count = config.history
    if change_count is None:
        change_count = NOISY_CHANGE_COUNT if is_noisy(family) else min(delay, 1)
    action_count = config.actions or max(change_count, 1)
    history_length = max(config.window, change_count, action_count) + delay
    return create_spec(
        AdaptSpec,
        family,
        settings,
        parameters=parameters,
        probe=_create_probe(family, settings),
        history_length=history_length,
        filter_size=config.size or min(max(MIN_FILTER_SIZE, 2 * varying_count), MAX_FILTER_SIZE),
        estimator_hidden=config.hidden,
        action_count=action_count + delay,
        change_count=change_count,
        **create_actuator_fields(family, settings, history_length),
    )


def _create_probe(family: Family, settings: Settings) -> ProbeSpec | None:
    probe = settings.get_group(ProbeConfig)
    if not probe.reset:
        return None
    if family.loops:
        raise InputError("An agent with [track] has no probe. Remove probe.reset = true, or [track].")
    length = min(probe.length, apply_training_horizon(family, settings).horizon)
    return create_probe_spec(family, settings.apply_overrides({"probe.length": length}))


def _explain_unused_setting(name: str, settings: Settings) -> str | None:
    if not settings["probe.reset"] and name.startswith("probe.") and name != "probe.reset":
        return "with probe.reset=false, adapt has no probe. Remove one of the two settings."
    return None


ADAPT = MethodDefinition(
    description="Probes, then keeps estimating the system at every step, with its uncertainty",
    create_phases=_create_phases,
    resolve_settings=resolve_adapt_settings,
    config_groups=(PolicyConfig, ActuatorConfig, EstimatorConfig, ProbeConfig, ProbeRewardConfig, CustomEncoderConfig),
    high_step_cost_defaults=HIGH_STEP_COST_DEFAULTS,
    gpu_minimums=GPU_MINIMUMS,
    explain_unused_setting=_explain_unused_setting,
)
