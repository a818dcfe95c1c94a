"""Training `adapt`'s estimator and detector on the policy's rollouts."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from feeler.agents.history_buffer import HistoryBuffer
from feeler.algorithms.optimizer import OptimizerState, TrainState, init_optimizer_state
from feeler.core.parameter_space import ParameterSpace
from feeler.methods.adapt.calibration import ThresholdCalibrationState, calibrate_detector
from feeler.methods.adapt.config import EstimatorConfig
from feeler.methods.adapt.controller import AdaptController, AdaptState
from feeler.methods.adapt.estimator import Estimator, FilterState
from feeler.methods.adapt.identifier.policy_steps import extract_experiments
from feeler.methods.adapt.losses import Minibatch, update_estimator_models
from feeler.methods.adapt.ood_detector import OODDetector
from feeler.methods.adapt.reward import compute_probe_rewards
from feeler.methods.adapt.sequences import Sequences, TrialPrefixBuffer
from feeler.rollout.transition import Rollout, RolloutRandomness, Transition, get_task_coordinates
from feeler.training.auxiliary import AuxiliaryOutput, AuxiliaryTrainer
from feeler.utils.pytree import merge_leading_axes

ENVS_PER_HOLDOUT_ENV = 16
MAX_SEQUENCE_LENGTH = 32
NORMALIZER_STRIDE = 8
"""The encoder's normalizers are updated on one step in this many."""


class EstimatorTrainerState(NamedTuple):
    """The state of an `EstimatorTrainer`. It holds the detector, so that rollouts do not run it."""

    ood_detector: OODDetector
    threshold_calibration: ThresholdCalibrationState
    trial_prefixes: TrialPrefixBuffer
    estimator_optimizer_state: OptimizerState
    predictor_optimizer_state: OptimizerState


class MinibatchIndices(NamedTuple):
    """The contents of each minibatch. Half of its sequences start a rollout, and half are trial prefixes.

    Attributes:
        env_indices: The environment of each rollout sequence.
        initial_state_indices: The environment whose filter state that sequence starts from.
        prefix_samples: Uniform samples from [0, 1), which select the prefixes.
    """

    env_indices: Int[Array | np.ndarray, "updates half"]
    initial_state_indices: Int[Array | np.ndarray, "updates half"]
    prefix_samples: Float[Array | np.ndarray, "updates half"]


def _get_history(controller: AdaptController, state: AdaptState) -> HistoryBuffer:
    return state.history


@dataclass(frozen=True)
class EstimatorTrainer(AuxiliaryTrainer):
    """Trains the estimator and the detector, and computes the probe's rewards.

    The first environments are held out of the policy's training. Like a deployed agent they do not explore, and their
    tasks are uniform samples. The detector is calibrated on them; or on all, if there are too few to hold any out.

    Attributes:
        config: The estimator's settings.
        parameter_space: The training space.
        env_count: The number of environments in a rollout.
        rollout_steps: The number of steps in a rollout.
        task_weight: The weight of the task's reward in the probe's.
        records_steps: Whether each rollout is also returned as `Experiments`, for the identifier.
    """

    config: EstimatorConfig
    parameter_space: ParameterSpace
    env_count: int
    rollout_steps: int
    task_weight: float
    records_steps: bool = False
    rollout_options: ClassVar[Mapping[str, Any]] = {"trained_stages": ("probe", "task"), "get_extras": _get_history}

    @property
    def sequence_length(self) -> int:
        """The number of steps in a training sequence."""
        return max(1, min(MAX_SEQUENCE_LENGTH, self.rollout_steps // 2))

    @property
    def holdout_env_count(self) -> int:
        """The number of environments that the policy does not learn from."""
        return self.env_count // ENVS_PER_HOLDOUT_ENV

    @property
    def calibration_env_count(self) -> int:
        """The number of environments on which the detector is calibrated."""
        return self.holdout_env_count or self.env_count

    def init_state(
        self, controller: AdaptController, rng: np.random.Generator
    ) -> tuple[AdaptController, EstimatorTrainerState]:
        spec = controller.spec
        ood_detector = controller.ood_detector
        assert ood_detector is not None
        history = controller.init_state(1).history
        state = EstimatorTrainerState(
            ood_detector=ood_detector,
            threshold_calibration=ThresholdCalibrationState.create(self.calibration_env_count, spec.input_size),
            trial_prefixes=TrialPrefixBuffer.create(history, spec.varying_count, self.sequence_length),
            estimator_optimizer_state=init_optimizer_state(controller.estimator),
            predictor_optimizer_state=init_optimizer_state(ood_detector.predictor),
        )
        return replace(controller, ood_detector=None), state

    def prepare_rollout(
        self, task_pool: np.ndarray, randomness: RolloutRandomness, rng: np.random.Generator
    ) -> tuple[np.ndarray, RolloutRandomness, MinibatchIndices]:
        is_holdout = np.arange(len(task_pool)) % self.env_count < self.holdout_env_count
        task_pool[is_holdout] = self.parameter_space.sample_tasks(rng, int(is_holdout.sum()))
        randomness.noise[:, : self.holdout_env_count] = 0
        return task_pool, randomness, self._sample_minibatch_indices(rng)

    def _sample_minibatch_indices(self, rng: np.random.Generator) -> MinibatchIndices:
        shape = self.config.updates, max(1, self.config.minibatch // (2 * self.sequence_length))
        holdout_count = self.holdout_env_count
        training_envs = holdout_count + rng.permutation(self.env_count - holdout_count)
        selected_envs = np.resize(np.concatenate([np.arange(holdout_count), training_envs]), shape)
        env_indices = rng.permutation(selected_envs.ravel()).reshape(shape).astype(np.int32)
        # Starting from another environment's filter state simulates a parameter change, on any simulator.
        other_envs = rng.integers(self.env_count, size=shape, dtype=np.int32)
        is_swapped = rng.random(shape) < self.config.state_swap_probability
        initial_state_indices = np.where(is_swapped, other_envs, env_indices)
        return MinibatchIndices(env_indices, initial_state_indices, rng.random(shape, np.float32))

    def update_models(
        self,
        controller: AdaptController,
        state: EstimatorTrainerState,
        minibatches: MinibatchIndices,
        initial_state: AdaptState,
        rollout: Rollout,
        progress: Array,
    ) -> AuxiliaryOutput:
        transitions = rollout.transitions
        sequences = _extract_sequences(controller, transitions)
        encoder = controller.estimator.encoder
        calibration_envs = slice(self.calibration_env_count)
        ood_detector, threshold_calibration, coverage = calibrate_detector(
            state.ood_detector,
            state.threshold_calibration,
            encoder,
            sequences.select_steps(slice(None), calibration_envs),
            controller.get_posterior(transitions.next_features[:, calibration_envs]),
        )
        state = state._replace(
            ood_detector=ood_detector,
            threshold_calibration=threshold_calibration,
            trial_prefixes=state.trial_prefixes.add_sequences(sequences),
        )
        histories = jax.tree.map(lambda array: merge_leading_axes(array[::NORMALIZER_STRIDE]), sequences.histories)
        estimator = eqx.tree_at(lambda tree: tree.encoder, controller.estimator, encoder.update_normalizers(histories))
        estimator, state, losses = self._train_models(
            estimator, state, sequences, initial_state.filter_state, minibatches, progress
        )

        is_training_env = np.arange(self.env_count) >= self.holdout_env_count
        transitions = transitions._replace(loss_mask=transitions.loss_mask & is_training_env[None])
        if controller.spec.probe:
            transitions = compute_probe_rewards(
                controller, transitions, rollout.info.probing, sequences.true_parameters, self.task_weight
            )
        metrics = losses | {"coverage": coverage}
        records = extract_experiments(controller.spec, rollout) if self.records_steps else None
        return AuxiliaryOutput(replace(controller, estimator=estimator), state, transitions, metrics, records)

    def _train_models(
        self,
        estimator: Estimator,
        state: EstimatorTrainerState,
        sequences: Sequences,
        filter_state: FilterState,
        minibatches: MinibatchIndices,
        progress: Array,
    ) -> tuple[Estimator, EstimatorTrainerState, dict[str, Array]]:
        """Return the estimator and the state after one gradient step on each minibatch, and the mean losses."""

        def take_step(
            models: tuple[TrainState, ...], indices: MinibatchIndices
        ) -> tuple[tuple[TrainState, ...], list[Array]]:
            # Each minibatch is gathered inside the loop, so that it stays in the processor's cache.
            minibatch = self._gather_minibatch(sequences, state.trial_prefixes, filter_state, indices)
            learning_rate = self.config.learning_rate * (1 - progress)
            updated = update_estimator_models(models[0], models[1], state.ood_detector, minibatch, learning_rate)
            return tuple(model._replace(metrics=None) for model in updated), [model.metrics for model in updated]

        initial_models: tuple[TrainState, ...] = (
            TrainState(estimator, state.estimator_optimizer_state),
            TrainState(state.ood_detector.predictor, state.predictor_optimizer_state),
        )
        models, losses = jax.lax.scan(take_step, initial_models, minibatches)
        trained_estimator, trained_predictor = models
        trained_state = state._replace(
            ood_detector=eqx.tree_at(lambda tree: tree.predictor, state.ood_detector, trained_predictor.model),
            estimator_optimizer_state=trained_estimator.optimizer_state,
            predictor_optimizer_state=trained_predictor.optimizer_state,
        )
        metrics = {"estimator_loss": losses[0].mean(), "predictor_loss": losses[1].mean()}
        return trained_estimator.model, trained_state, metrics

    def _gather_minibatch(
        self, sequences: Sequences, prefixes: TrialPrefixBuffer, filter_state: FilterState, indices: MinibatchIndices
    ) -> Minibatch:
        env_indices, initial_state_indices, prefix_samples = map(jnp.asarray, indices)
        rollout_sequences = sequences.select_steps(slice(self.sequence_length), env_indices)
        prefix_sequences = prefixes.sample_sequences(prefix_samples)
        return Minibatch(
            sequences=jax.tree.map(
                lambda *halves: jnp.concatenate(halves, axis=1), rollout_sequences, prefix_sequences
            ),
            # A prefix starts from the prior.
            initial_state=jax.tree.map(lambda array: _append_zero_rows(array[initial_state_indices]), filter_state),
            is_swapped=_append_zero_rows(initial_state_indices != env_indices),
        )

    def finalize_controller(self, controller: AdaptController, state: EstimatorTrainerState) -> AdaptController:
        threshold = jax.device_put(state.threshold_calibration.compute_threshold())
        return replace(controller, ood_detector=eqx.tree_at(lambda tree: tree.threshold, state.ood_detector, threshold))


def _extract_sequences(controller: AdaptController, transitions: Transition) -> Sequences:
    return Sequences(
        histories=controller.get_estimator_history(transitions.extras),
        posterior=controller.feature_layout.select_part(transitions.features, "posterior"),
        true_parameters=2 * get_task_coordinates(transitions, controller.spec.varying_count) - 1,
        trial_done=transitions.trial_done,
        weight=transitions.loss_mask.astype(float),
    )


def _append_zero_rows(array: Array) -> Array:
    return jnp.concatenate([array, jnp.zeros_like(array)])
