"""The definitions of `rma` and `osi`: a teacher that is given the task, then a student that infers it."""

from collections.abc import Collection
from dataclasses import replace
from functools import partial

import numpy as np

from feeler.agents.controller import Controller
from feeler.agents.spec import AgentSpec
from feeler.algorithms.registry import create_algorithm
from feeler.core.settings import Settings
from feeler.families.family import Family
from feeler.methods.base import MethodDefinition, PhaseSpec, resolve_policy_batch_sizes
from feeler.methods.rma.config import StudentConfig
from feeler.methods.rma.controller import StudentSpec, TeacherController, TeacherSpec
from feeler.methods.rma.distillation import DistillationTrainer
from feeler.training.budgets import PhaseBudget
from feeler.training.builders import attach_custom_encoder, create_policy_phase, create_spec, get_history_delay
from feeler.training.config import CustomEncoderConfig, EmbeddingConfig, PolicyConfig
from feeler.training.memory_limits import check_network_size, get_step_size
from feeler.training.phase import Phase
from feeler.utils.errors import InputError

PRIVILEGED_ENCODER_HIDDEN = (32,)


def _create_phases(learns_latent: bool, family: Family, settings: Settings) -> list[Phase]:
    config = settings.get_group(StudentConfig)
    assert config.steps is not None
    varying_count = len(family.parameter_space.varying_indices)
    if not varying_count:
        raise InputError("No parameter varies, so there is nothing to regress. Use --method blind.")
    latent_size = settings.get_group(EmbeddingConfig).size if learns_latent else varying_count
    teacher_spec = create_spec(
        TeacherSpec,
        family,
        settings,
        true_parameters=family.parameter_space.parameters,
        latent_size=latent_size,
        privileged_encoder_hidden=PRIVILEGED_ENCODER_HIDDEN if learns_latent else None,
    )
    length = config.window + get_history_delay(family)
    spec = create_spec(
        StudentSpec, family, settings, history_length=length, latent_size=latent_size, encoder_hidden=config.hidden
    )
    check_network_size("student.hidden", [get_step_size(spec) * length, *config.hidden, latent_size])
    spec, encoder_factory = attach_custom_encoder(spec, settings, length)

    log_std = settings["learner.log_spread"]
    teacher_phase = create_policy_phase(
        family, settings, lambda _, rng: TeacherController.create(teacher_spec, rng, log_std)
    )
    algorithm = teacher_phase.algorithm.replace_learner(
        envs=teacher_phase.algorithm.compute_env_count(config.steps),
        learning_rate=config.learning_rate,
        minibatch=config.minibatch,
    )
    student_phase = replace(
        teacher_phase,
        name="student",
        budget=config.steps,
        algorithm=algorithm,
        build_controller=_get_teacher,
        auxiliary_trainer=DistillationTrainer(algorithm.learner, spec, encoder_factory),
    )
    return [teacher_phase, student_phase]


def _get_teacher(previous: Controller | None, rng: np.random.Generator) -> Controller:
    assert previous is not None
    return previous


def _resolve_settings(
    settings: Settings, override_names: Collection[str], family: Family, phases: Collection[str]
) -> Settings:
    # The student phase derives its own sizes, so this call only rejects too small a budget.
    create_algorithm(settings).resolve_batch_sizes("student", settings["student.steps"], ())
    return resolve_policy_batch_sizes(settings, override_names, family, phases) if "policy" in phases else settings


def _is_teacher(learns_latent: bool, spec: AgentSpec) -> bool:
    return isinstance(spec, TeacherSpec) and bool(spec.privileged_encoder_hidden) == learns_latent


def _define_method(description: str, learns_latent: bool) -> MethodDefinition:
    fixed_settings = "policy.steps", "learner.hidden", "learner.activation", "encoder.size"
    return MethodDefinition(
        description=description,
        create_phases=partial(_create_phases, learns_latent),
        config_groups=(PolicyConfig, StudentConfig, CustomEncoderConfig, *([EmbeddingConfig] if learns_latent else [])),
        reusable_phases={"policy": PhaseSpec(PhaseBudget(0.9), fixed_settings, partial(_is_teacher, learns_latent))},
        final_phase="student",
        resolve_settings=_resolve_settings,
    )


RMA = _define_method("A policy on a learned code for the true task, then a regressor from history to that code", True)
OSI = _define_method("An oracle policy, fed by a regressor from history to the true task", False)
