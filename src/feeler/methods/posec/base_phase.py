"""Stage 1: a base policy for each of M1 tasks, all trained in one batch."""

from dataclasses import dataclass, replace
from functools import partial

import equinox as eqx
import jax
import numpy as np

from feeler.agents.controller import Controller
from feeler.agents.feedforward import FeedforwardController
from feeler.algorithms.config import KLTargetConfig
from feeler.algorithms.registry import create_algorithm
from feeler.core.parameter_space import ParameterSpace
from feeler.core.settings import Settings
from feeler.families.family import Family
from feeler.methods.posec.config import POSECConfig
from feeler.methods.posec.mixture import ActorEnsemble, MixtureActor, MixtureController, MixtureSpec, create_members
from feeler.methods.posec.scoring import sample_latin_hypercube
from feeler.networks.actor import Actor, Policy, clip_log_std
from feeler.networks.mlp import create_zeros
from feeler.training.builders import apply_training_horizon
from feeler.training.policy_phase import FineTuneSchedule, PolicyPhase

WARMUP_FRACTION = 0.05
INITIAL_LEARNING_RATE_SCALE = 0.05
MIN_LOG_STD_OFFSET = -1.0
"""A pretrained actor's `log_std` is raised to at least its initial value plus this."""
MAX_LOGIT_STD = 1.5
"""For discrete actions, its logits are scaled down to at most this mean standard deviation."""
LOGIT_SAMPLE_COUNT = 256


@dataclass(frozen=True)
class FixedTaskSelector:
    """Keeps each of `policy_count` equal blocks of `env_count` environments on one task."""

    parameter_space: ParameterSpace
    policy_count: int
    env_count: int

    def start(self, dimensions: int, rng: np.random.Generator) -> np.ndarray:
        """Return the state, which is the task of each environment in the unit cube."""
        points = sample_latin_hypercube(self.parameter_space, self.policy_count, rng)
        return points.repeat(self.env_count // self.policy_count, axis=0)

    def select(self, state: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
        """Return the tasks in `state`."""
        return state

    def update(self, state: np.ndarray, points: np.ndarray, returns: np.ndarray) -> np.ndarray:
        """Return `state` unchanged."""
        return state


def create_base_phase(family: Family, settings: Settings, spec: MixtureSpec) -> PolicyPhase:
    """Create the `base` phase.

    The policies share a normalizer and a critic. They start from the pretrained policy, if there is one.

    Args:
        family: The simulator.
        settings: The resolved settings.
        spec: The spec of the controller that the phase produces.
    """
    config = POSECConfig.from_settings(settings)
    assert config.base.steps is not None
    algorithm = create_algorithm(settings)
    schedule = None
    if config.pretrain.steps:
        target_kl = settings.get_group(KLTargetConfig).max_kl
        schedule = FineTuneSchedule(WARMUP_FRACTION, INITIAL_LEARNING_RATE_SCALE, target_kl)
    return PolicyPhase(
        name="base",
        budget=config.base.steps,
        family=apply_training_horizon(family, settings),
        parameter_space=family.parameter_space,
        algorithm=algorithm,
        selector=FixedTaskSelector(family.parameter_space, spec.policy_count, algorithm.learner.envs),
        build_controller=partial(_create_ensemble_controller, spec, algorithm.learner.initial_log_std),
        fine_tune_schedule=schedule,
        finalize_controller=partial(_convert_to_mixture, spec),
    )


def _create_ensemble_controller(
    spec: MixtureSpec, initial_log_std: float, pretrained: Controller | None, rng: np.random.Generator
) -> Controller:
    members = create_members(spec, rng, initial_log_std)
    if pretrained is None:
        controller: Controller = FeedforwardController.create(spec, rng)
    else:
        controller = pretrained
        assert isinstance(pretrained.policy.actor, Actor)
        actor = _restore_exploration(pretrained.policy.actor, initial_log_std, rng)
        members = jax.tree.map(lambda leaf: jax.device_put(np.stack([leaf] * spec.policy_count)), actor)
    return eqx.tree_at(lambda tree: tree.policy.actor, controller, ActorEnsemble(members))


def _restore_exploration(actor: Actor, initial_log_std: float, rng: np.random.Generator) -> Actor:
    """Raise the entropy of `actor` and keep its mode. Without exploration it could not specialize to one task."""
    if actor.log_std is not None:
        return clip_log_std(actor, minimum=initial_log_std + MIN_LOG_STD_OFFSET)
    feature_count = len(actor.network.weights[0])
    features = jax.device_put(rng.standard_normal((LOGIT_SAMPLE_COUNT, feature_count), np.float32))
    logit_std = float(np.asarray(actor.network(features)).std(axis=1).mean())
    factor = MAX_LOGIT_STD / max(MAX_LOGIT_STD, logit_std)
    return eqx.tree_at(
        lambda tree: (tree.network.weights[-1], tree.network.biases[-1]), actor, replace_fn=lambda leaf: factor * leaf
    )


def _convert_to_mixture(spec: MixtureSpec, controller: Controller) -> MixtureController:
    """Return the equally weighted mixture of the ensemble in `controller`."""
    ensemble = controller.policy.actor
    assert isinstance(ensemble, ActorEnsemble)
    policy = Policy(controller.policy.normalizer, MixtureActor(ensemble.members, create_zeros(spec.policy_count)))
    return replace(MixtureController.create(spec, np.random.default_rng(0)), policy=policy)
