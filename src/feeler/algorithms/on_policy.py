"""What PPO and TRPO share: advantages, the critic and batch sizes. They differ only in the actor's update."""

import abc
import functools
import math
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from feeler.algorithms.base import MIN_ITERATION_COUNT, Algorithm, Trajectory, UpdateResult
from feeler.algorithms.batch import RolloutBatch, compute_masked_mean, gather_rows, sample_minibatch_indices
from feeler.algorithms.config import LearnerConfig
from feeler.algorithms.critic import Critic
from feeler.algorithms.gae import compute_gae
from feeler.algorithms.optimizer import OptimizerState, TrainState, init_optimizer_state, run_gradient_steps
from feeler.algorithms.reward_outliers import clip_contaminated, filter_rewards
from feeler.networks.actor import AbstractActor, Policy
from feeler.networks.mlp import MLP
from feeler.rollout.transition import Transition
from feeler.utils.errors import InputError
from feeler.utils.jit import jit_static
from feeler.utils.pytree import merge_leading_axes
from feeler.utils.threads import run_concurrently

MAX_ROLLOUT_SAMPLES = 2**23
MIN_DEFAULT_MINIBATCH = 64
MAX_EPOCH_ROLLOUTS = 4
"""The maximum number of samples in an epoch over a `Trajectory`, as a multiple of `learner.rollout_steps`."""

type MinibatchIndices = Int[Array | np.ndarray, "steps minibatch"]


class OnPolicyState(NamedTuple):
    """The state of an `OnPolicyAlgorithm`."""

    critic: Critic
    actor_optimizer_state: OptimizerState
    critic_optimizer_state: OptimizerState


class CriticBatch(NamedTuple):
    """The critic's regression problem, with one row for each step."""

    inputs: Array
    target: Array
    weight: Array


class PreparedBatch(NamedTuple):
    """A rollout with its advantages and targets.

    Attributes:
        policy: The policy, with the rollout merged into its normalizer.
        state: The state, likewise.
        actor_batch: The input of the actor's loss.
        critic_batch: The input of the critic's loss.
        is_normalized: False for the first rollout, whose inputs had no scale yet. It only sets the normalizers.
        learning_rate: The annealed step size.
    """

    policy: Policy
    state: OnPolicyState
    actor_batch: RolloutBatch
    critic_batch: CriticBatch
    is_normalized: Bool[Array, ""]
    learning_rate: Float[Array, ""]


@dataclass(frozen=True)
class OnPolicyAlgorithm(Algorithm):
    """An actor-critic algorithm that learns from each rollout once."""

    @abc.abstractmethod
    def update_actor(
        self, batch: PreparedBatch, minibatches: MinibatchIndices, learning_rate_scale: Array
    ) -> TrainState:
        """Return the updated actor, its optimizer state and its metrics. It is traced; see `update` for arguments."""

    def resolve_batch_sizes(
        self, phase: str, budget: int, override_names: Collection[str], actor_count: int = 1
    ) -> dict[str, int]:
        env_count = self._resolve_env_count(budget, override_names, actor_count)
        sample_count = env_count * self.learner.rollout_steps
        description = f"learner.envs x learner.rollout_steps = {sample_count:,}"
        if sample_count > MAX_ROLLOUT_SAMPLES:
            raise InputError(f"{description} samples, over the limit of {MAX_ROLLOUT_SAMPLES:,}. Lower one of them.")
        if sample_count < 2:
            raise InputError(f"{description} sample, too few to learn from. Raise one of them.")
        if budget < MIN_ITERATION_COUNT * sample_count:
            raise InputError(
                f"The {phase} phase has {budget:,} steps and needs at least {MIN_ITERATION_COUNT * sample_count:,}: "
                f"two rollouts of {description}. Raise --steps."
            )
        minibatch = self.learner.minibatch
        if "learner.minibatch" not in override_names:
            # Keeps the number of gradient steps for each rollout, down to small minibatches.
            scaled = max(MIN_DEFAULT_MINIBATCH, minibatch * env_count // self.learner.envs)
            minibatch = min(minibatch, scaled, sample_count)
        elif minibatch > sample_count:
            raise InputError(
                f"learner.minibatch = {minibatch:,} is over {description}. Set it to {sample_count:,} or less."
            )
        return {"learner.envs": env_count, "learner.minibatch": minibatch}

    def _resolve_env_count(self, budget: int, override_names: Collection[str], actor_count: int) -> int:
        learner = self.learner
        if "learner.envs" in override_names:
            if learner.envs % actor_count:
                raise InputError(
                    f"learner.envs = {learner.envs} cannot be shared equally. Set it to a multiple of {actor_count}."
                )
            return learner.envs
        env_count = self.compute_env_count(budget)
        if "learner.minibatch" in override_names:
            env_count = min(learner.envs, max(env_count, -(-learner.minibatch // learner.rollout_steps)))
        return env_count + -env_count % actor_count

    def estimate_memory(self, transition_size: int) -> dict[str, int]:
        learner = self.learner
        row_count = learner.envs * learner.rollout_steps
        return {
            "learner.envs or learner.rollout_steps": 4 * row_count * (transition_size + max(learner.hidden)),
            "learner.epochs": 4 * row_count * learner.epochs,
            "learner.minibatch": 8 * min(row_count, learner.minibatch) * sum(learner.hidden),
        }

    def init_state(self, policy: Policy, critic_observation_size: int, rng: np.random.Generator) -> OnPolicyState:
        feature_count = len(policy.normalizer.mean)
        learner = self.learner
        critic = Critic.create(feature_count, critic_observation_size, learner.hidden, learner.activation, rng)
        return OnPolicyState(critic, init_optimizer_state(policy.actor), init_optimizer_state(critic.network))

    def sample_minibatches(
        self, actor: AbstractActor, step_count: int, env_count: int, rng: np.random.Generator
    ) -> MinibatchIndices:
        rows = np.arange(step_count * env_count, dtype=np.int32).reshape(step_count, env_count)
        return sample_minibatch_indices(self.learner, actor.get_minibatch_blocks(rows), rng)

    def prepare_batch(
        self, policy: Policy, state: OnPolicyState, transitions: Transition, progress: Float[Array | np.float32, ""]
    ) -> PreparedBatch:
        return _prepare_batch(self.learner, policy, state, transitions, progress)

    def update(
        self, batch: PreparedBatch, minibatches: MinibatchIndices, learning_rate_scale: float = 1.0
    ) -> UpdateResult:
        """Update the actor and the critic, on a core each."""
        # A call whose inputs are still pending would run on XLA's own threads.
        batch, minibatches = jax.block_until_ready((batch, jax.device_put(minibatches)))
        actor, critic = run_concurrently(
            lambda: _update_policy(self, batch, minibatches, np.float32(learning_rate_scale)),
            lambda: _update_critic(self.learner, batch, minibatches),
        )
        state = OnPolicyState(critic.model, actor.optimizer_state, critic.optimizer_state)
        return UpdateResult(actor.model, state, actor.metrics | {"value_loss": critic.metrics})

    def update_from_trajectory(
        self,
        policy: Policy,
        state: OnPolicyState,
        trajectory: Trajectory,
        progress: float,
        learning_rate_scale: float,
        rng: np.random.Generator,
    ) -> UpdateResult:
        def pad_rows(array: np.ndarray) -> np.ndarray:
            return np.pad(array, [(0, trajectory.max_step_count - len(array))] + [(0, 0)] * (array.ndim - 1))

        padded = self.replace_learner(rollout_steps=trajectory.max_step_count)
        transitions = jax.tree.map(pad_rows, trajectory.transitions)
        batch = padded.prepare_batch(policy, state, transitions, np.float32(progress))
        actor_weight = np.asarray(batch.actor_batch.weight) * pad_rows(trajectory.is_explored)
        batch = batch._replace(actor_batch=batch.actor_batch._replace(weight=jax.device_put(actor_weight)))
        if policy.actor.is_recurrent:
            minibatches = padded.sample_minibatches(policy.actor, trajectory.max_step_count, 1, rng)
        else:
            minibatches = self._sample_unpadded_rows(trajectory, rng)
        updated = padded.update(batch, minibatches, learning_rate_scale)
        if learning_rate_scale == 0:
            return updated._replace(state=updated.state._replace(actor_optimizer_state=state.actor_optimizer_state))
        return updated

    def _sample_unpadded_rows(self, trajectory: Trajectory, rng: np.random.Generator) -> MinibatchIndices:
        """Return minibatches of the actual steps of `trajectory`, in a shape that does not depend on their number."""
        learner = self.learner
        step_count = len(trajectory.is_explored)
        epoch_size = min(trajectory.max_step_count, MAX_EPOCH_ROLLOUTS * learner.rollout_steps)
        shape = learner.epochs * max(1, epoch_size // learner.minibatch), learner.minibatch
        permutations = [rng.permutation(step_count) for _ in range(math.ceil(math.prod(shape) / step_count))]
        return np.resize(np.concatenate(permutations, dtype=np.int32), shape)


@jit_static
def _update_policy(
    algorithm: OnPolicyAlgorithm, batch: PreparedBatch, minibatches: Array, learning_rate_scale: Array
) -> TrainState:
    updated = algorithm.update_actor(batch, minibatches, learning_rate_scale)
    return updated._replace(model=Policy(batch.policy.normalizer, algorithm.clip_action_std(updated.model)))


@jit_static
def _update_critic(learner: LearnerConfig, batch: PreparedBatch, minibatches: Array) -> TrainState:
    def compute_loss(network: MLP, index: Array) -> tuple[Array, Array]:
        inputs, target, weight = gather_rows(batch.critic_batch, minibatches[index])
        loss = 0.5 * compute_masked_mean((network(inputs)[:, 0] - target) ** 2, weight)
        return loss, loss

    critic = batch.state.critic
    start = TrainState(critic.network, batch.state.critic_optimizer_state)
    step_count = batch.is_normalized * len(minibatches)
    updated = run_gradient_steps(compute_loss, start, batch.learning_rate, step_count, learner.max_grad_norm)
    return updated._replace(model=replace(critic, network=updated.model))


@jit_static
def _prepare_batch(
    learner: LearnerConfig, policy: Policy, state: OnPolicyState, transitions: Transition, progress: Array
) -> PreparedBatch:
    last_discount = learner.discount if learner.last_discount is None else learner.last_discount
    discount = learner.discount + progress * (last_discount - learner.discount)
    critic = state.critic
    shape = transitions.reward.shape
    rows = jax.tree.map(merge_leading_axes, transitions)
    weight = rows.loss_mask.astype(float)
    features = policy.normalizer(rows.features)
    inputs = critic.build_inputs(features, rows.critic_observation)
    next_inputs = critic.build_inputs(policy.normalizer(rows.next_features), rows.next_critic_observation)
    value, next_value = (part.reshape(shape) for part in critic.compute_value_pairs(inputs, next_inputs, shape[1]))
    # The advantages of each group of steps are standardized separately. The critic learns from the first.
    group_weights = [weight]
    if transitions.skip_baseline is not None:
        value = jnp.where(transitions.skip_baseline, 0, value)
        next_value = jnp.where(transitions.skip_baseline, 0, next_value)
        group_weights = [weight * ~rows.skip_baseline, weight * rows.skip_baseline]

    feature_range = policy.normalizer.find_inlier_range(rows.features, weight)
    is_outlier = feature_range.is_outlier(rows.next_features).any(axis=1).reshape(shape)
    filtered = filter_rewards(transitions, is_outlier, critic.return_normalizer, discount * learner.gae_lambda)
    contaminated = filtered.contaminated.ravel()

    # A masked step, such as a divergence, propagates nothing: the step before it bootstraps.
    reward = jnp.where(transitions.loss_mask, filtered.reward, value)
    terminated = transitions.terminated | ~transitions.loss_mask
    done = transitions.done | ~transitions.loss_mask
    advantage = compute_gae(reward, value, next_value, terminated, done, discount, learner.gae_lambda).ravel()
    returns = advantage + value.ravel()
    critic = critic.update_return_statistics(returns, group_weights[0] * ~contaminated)
    target = clip_contaminated(critic.normalize_returns(returns), contaminated)
    standardized = (group * _standardize_values(advantage, group * ~contaminated) for group in group_weights)
    advantage = clip_contaminated(functools.reduce(jnp.add, standardized), contaminated)
    # A clipped reward does not depend on the action. The steps before it still carry the signal to avoid it.
    actor_weight = weight * ~filtered.outlier.ravel()

    is_normalized = critic.observation_normalizer.count > 0
    actor = policy.actor.zero_input_weights(policy.normalizer.is_constant & ~is_normalized)
    observation_normalizer = critic.observation_normalizer.update(rows.critic_observation, weight)
    return PreparedBatch(
        policy=Policy(policy.normalizer.update(rows.features, weight, inliers=feature_range), actor),
        state=state._replace(critic=replace(critic, observation_normalizer=observation_normalizer)),
        actor_batch=RolloutBatch(features, rows.policy_state, rows.sample, rows.log_prob, advantage, actor_weight),
        critic_batch=CriticBatch(inputs, target, group_weights[0]),
        is_normalized=is_normalized,
        learning_rate=learner.learning_rate * (1 - progress),
    )


def _standardize_values(values: Float[Array, " batch"], weight: Float[Array, " batch"]) -> Float[Array, " batch"]:
    centered = values - compute_masked_mean(values, weight)
    variance = compute_masked_mean(jnp.where(weight > 0, centered, 0) ** 2, weight)
    return centered / (jnp.sqrt(variance) + 1e-8)
