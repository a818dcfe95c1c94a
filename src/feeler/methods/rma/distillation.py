"""Training the student's encoder to predict the teacher's latent."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

import jax
import numpy as np
from jaxtyping import Array

from feeler.agents.controller import EncoderFactory
from feeler.agents.history_buffer import HistoryBuffer
from feeler.algorithms.batch import compute_masked_mean, gather_rows, sample_minibatch_indices
from feeler.algorithms.config import LearnerConfig
from feeler.algorithms.optimizer import OptimizerState, TrainState, init_optimizer_state, run_gradient_steps
from feeler.methods.rma.controller import LatentConditionedActor, StudentController, StudentSpec, TeacherController
from feeler.networks.actor import Policy
from feeler.networks.mlp import MLP
from feeler.networks.normalizer import RunningNormalizer
from feeler.rollout.transition import Rollout, RolloutRandomness, get_task_coordinates
from feeler.training.auxiliary import AuxiliaryOutput, AuxiliaryTrainer
from feeler.utils.pytree import merge_leading_axes


class DistillationState(NamedTuple):
    """The frozen teacher, and the optimizer state of the student's encoder."""

    teacher: Policy
    optimizer_state: OptimizerState


def _get_history(controller: StudentController, state: HistoryBuffer) -> HistoryBuffer:
    return state


def _get_actor(teacher: Policy) -> LatentConditionedActor:
    assert isinstance(teacher.actor, LatentConditionedActor)
    return teacher.actor


@dataclass(frozen=True)
class DistillationTrainer(AuxiliaryTrainer):
    """Least squares from the history to the teacher's latent, on rollouts that the student's own latent drives."""

    learner: LearnerConfig
    spec: StudentSpec
    encoder_factory: EncoderFactory | None
    rollout_options: ClassVar[Mapping[str, Any]] = {"trained_stages": (), "get_extras": _get_history}

    def init_state(
        self, controller: TeacherController, rng: np.random.Generator
    ) -> tuple[StudentController, DistillationState]:
        student = StudentController.create(self.spec, rng, encoder_factory=self.encoder_factory)
        teacher = controller.policy
        actor = _get_actor(teacher)
        columns = actor.input_layout.get_slice("observation")
        observation_normalizer = jax.tree.map(lambda leaf: leaf[columns] if leaf.ndim else leaf, teacher.normalizer)
        latent_normalizer = RunningNormalizer.create(self.spec.latent_size)
        policy = Policy(RunningNormalizer.concatenate([observation_normalizer, latent_normalizer]), actor.head)
        return replace(student, policy=policy), DistillationState(
            teacher, init_optimizer_state(student.encoder.network)
        )

    def prepare_rollout(
        self, task_pool: np.ndarray, randomness: RolloutRandomness, rng: np.random.Generator
    ) -> tuple[np.ndarray, RolloutRandomness, np.ndarray]:
        rows = np.arange(randomness.seeds.size, dtype=np.int32)[None]
        return task_pool, randomness, sample_minibatch_indices(self.learner, rows, rng)

    def update_models(
        self,
        controller: StudentController,
        state: DistillationState,
        minibatches: Array,
        initial_state: HistoryBuffer,
        rollout: Rollout,
        progress: Array,
    ) -> AuxiliaryOutput:
        rows = jax.tree.map(merge_leading_axes, rollout.transitions)
        actor = _get_actor(state.teacher)
        teacher_features = actor.input_layout.concatenate_parts(
            observation=controller.feature_layout.select_part(rows.features, "observation"),
            task=get_task_coordinates(rows, actor.input_layout.size - self.spec.observations.size),
        )
        encoder = controller.encoder.update_normalizers(rows.extras)
        target_latent = actor.compute_latent(state.teacher.normalizer(teacher_features))
        dataset = encoder.normalize_inputs(rows.extras), target_latent, 1.0 - rollout.info.diverged.ravel()

        def compute_loss(network: MLP, index: Array) -> tuple[Array, Array]:
            inputs, target, weight = gather_rows(dataset, minibatches[index])
            loss = compute_masked_mean(((network(inputs) - target) ** 2).sum(axis=1), weight)
            return loss, loss

        start = TrainState(encoder.network, state.optimizer_state)
        learning_rate = self.learner.learning_rate * (1 - progress)
        updated = run_gradient_steps(compute_loss, start, learning_rate, len(minibatches), self.learner.max_grad_norm)
        return AuxiliaryOutput(
            replace(controller, encoder=replace(encoder, network=updated.model)),
            state._replace(optimizer_state=updated.optimizer_state),
            rollout.transitions,
            {"code_error": updated.metrics},
        )
