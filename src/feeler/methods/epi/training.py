"""The definitions of `epi` and `al-epi`."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from feeler.agents.controller import Controller
from feeler.agents.feedforward import FeedforwardSpec
from feeler.algorithms.base import MIN_ITERATION_COUNT, TARGET_ITERATION_COUNT, Algorithm
from feeler.algorithms.config import LearnerConfig
from feeler.algorithms.registry import create_algorithm
from feeler.core.settings import Settings
from feeler.families.family import Family
from feeler.methods.base import MethodDefinition, PhaseSpec, resolve_policy_batch_sizes
from feeler.methods.epi.config import CONFIG_GROUPS, EPIConfig
from feeler.methods.epi.controller import EPIController, EPISpec
from feeler.methods.epi.probe_phase import ProbePhase
from feeler.methods.epi.sizes import compute_probe_phase_steps
from feeler.selectors.registry import create_selector
from feeler.selectors.uniform import UniformSelector
from feeler.training.budgets import PhaseBudget
from feeler.training.builders import (
    attach_custom_encoder,
    create_feedforward_builder,
    create_policy_phase,
    create_pretraining_phases,
    create_probe_spec,
    create_spec,
)
from feeler.training.config import PolicyConfig
from feeler.training.memory_limits import check_network_size, get_step_size
from feeler.training.phase import Phase
from feeler.utils.errors import InputError

PROBE_BUDGET_FRACTION = 0.03
PROBE_MINIBATCH = 256
MAX_TASK_BUFFER_BYTES = 4 * 2**30
_MIN_PROBE_SIZES = {"predictor.transitions": 5, "probe.trials": 2, "probe.tasks": 1}
_REUSABLE_PHASES = {
    "pretrain": PhaseSpec(
        PhaseBudget(0.03, is_optional=True), ("pretrain.steps",), lambda spec: isinstance(spec, FeedforwardSpec)
    ),
    "probe": PhaseSpec(
        PhaseBudget(PROBE_BUDGET_FRACTION),
        ("pretrain.", "probe.", "encoder.", "predictor."),
        lambda spec: isinstance(spec, EPISpec),
        has_policy=False,
    ),
}


def _create_phases(family: Family, settings: Settings) -> list[Phase]:
    config = EPIConfig.from_settings(settings)
    spec = create_spec(
        EPISpec,
        family,
        settings,
        probe=create_probe_spec(family, settings),
        embedding_size=config.encoder.size,
        random_probe=config.probe.random,
        probe_hidden=config.probe.hidden,
        encoder_hidden=config.encoder.hidden,
    )
    _check_memory_limits(spec, config)
    spec, encoder_factory = attach_custom_encoder(spec, settings, config.probe.length)

    def build_untrained(previous: Controller | None, rng: np.random.Generator) -> EPIController:
        return EPIController.create(spec, rng, settings["learner.log_spread"], encoder_factory)

    def build_with_trained_probe(previous: Controller | None, rng: np.random.Generator) -> EPIController:
        assert isinstance(previous, EPIController)
        return replace(build_untrained(None, rng), probe=previous.probe, encoder=previous.encoder)

    assert config.probe.steps is not None
    return [
        *create_pretraining_phases(family, settings, UniformSelector()),
        ProbePhase(
            budget=config.probe.steps,
            family=family,
            config=config,
            algorithm=_create_probe_algorithm(settings, config),
            selector=create_selector(config.probe.selector, settings, family),
            build_controller=build_untrained,
            build_behavior_controller=create_feedforward_builder(family, settings),
        ),
        create_policy_phase(family, settings, build_with_trained_probe),
    ]


def _create_probe_algorithm(settings: Settings, config: EPIConfig) -> Algorithm:
    """Return the policy's algorithm with default settings, except for its KL limit and its cap on exploration."""
    algorithm = create_algorithm(settings)
    algorithm_config = algorithm.config if algorithm.limits_kl else algorithm.config_type()
    return replace(algorithm, learner=LearnerConfig(), config=algorithm_config).replace_learner(
        algorithm=algorithm.learner.algorithm,
        max_std=algorithm.learner.max_std,
        minibatch=PROBE_MINIBATCH,
        learning_rate=config.probe.learning_rate,
        discount=1.0,
        gae_lambda=1.0,
        activation="tanh",
    )


def _check_memory_limits(spec: EPISpec, config: EPIConfig) -> None:
    step_size = get_step_size(spec)
    for group in (config.probe, config.encoder, config.predictor):
        check_network_size(f"{group.prefix}.hidden", [step_size * config.probe.length, *group.hidden, step_size])
    steps_per_task = config.predictor.transitions + config.probe.trials * config.probe.length
    byte_count = 4 * config.buffer_row_count * steps_per_task * step_size
    if byte_count > MAX_TASK_BUFFER_BYTES:
        raise InputError(
            f"The replay buffer would take {byte_count / 2**30:,.1f} GB, over the limit of "
            f"{MAX_TASK_BUFFER_BYTES // 2**30} GB. Lower predictor.buffer or predictor.transitions."
        )


def _resolve_settings(
    settings: Settings, override_names: Collection[str], family: Family, phases: Collection[str]
) -> Settings:
    if "probe" in phases:
        if settings["probe.transitions"] == "vine" and not family.backend.supports_snapshots:
            if "probe.transitions" in override_names:
                raise InputError("Vine needs snapshots, which this simulator lacks. Set probe.transitions=online.")
            settings = settings.apply_overrides({"probe.transitions": "online"})
        settings = _resolve_probe_sizes(settings, override_names, family.horizon)
    return resolve_policy_batch_sizes(settings, override_names, family, phases)


def _resolve_probe_sizes(settings: Settings, override_names: Collection[str], horizon: int) -> Settings:
    budget = settings["probe.steps"]
    minimums = {name: minimum for name, minimum in _MIN_PROBE_SIZES.items() if name not in override_names}
    while compute_probe_phase_steps(settings, horizon, TARGET_ITERATION_COUNT // 2) > budget:
        halved = {name: max(minimum, settings[name] // 2) for name, minimum in minimums.items()}
        if all(settings[name] == value for name, value in halved.items()):
            break
        settings = settings.apply_overrides(halved)
    min_steps = compute_probe_phase_steps(settings, horizon, MIN_ITERATION_COUNT)
    if min_steps > budget:
        raise InputError(
            f"The probe has {budget:,} steps and needs at least {min_steps:,}. "
            f"Raise probe.steps, or --steps, of which it is {PROBE_BUDGET_FRACTION:.0%} by default."
        )
    if "predictor.updates" in override_names:
        return settings
    # More updates would only overfit so little data.
    return settings.apply_overrides({"predictor.updates": min(settings["predictor.updates"], max(16, budget // 16))})


AL_EPI = MethodDefinition(
    description="EPI on continuous tasks, chosen one at a time by a Gaussian process",
    create_phases=_create_phases,
    config_groups=(PolicyConfig, *CONFIG_GROUPS),
    reusable_phases=_REUSABLE_PHASES,
    resolve_settings=_resolve_settings,
    selector_setting="probe.selector",
)
EPI = replace(
    AL_EPI,
    description="A learned probe and its embedding, trained on a grid of tasks",
    defaults={"probe.selector": "grid", "probe.transitions": "vine", "probe.tasks": 32, "probe.trials": 16},
)
