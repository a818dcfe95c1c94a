"""Tiny simulators that each isolate one thing, and controllers with random weights."""

from dataclasses import dataclass
from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from feeler.agents.feedforward import FeedforwardController
from feeler.agents.spec import ProbeSpec
from feeler.commands.training_job import create_training_job
from feeler.core.schema import validate_document
from feeler.core.spaces import ContinuousActionSpace, DiscreteActionSpace, ObservationSpace
from feeler.families.loader import build_family
from feeler.families.schema import FamilyConfig
from feeler.methods.baselines.controller import RecurrentController
from feeler.methods.epi.controller import EPIController
from feeler.methods.posec.controller import POSECController
from feeler.methods.rma.controller import StudentController
from feeler.methods.settings import create_default_settings, list_used_settings
from feeler.simulators.base import BatchedSimulation, SimulatorSpaces
from feeler.simulators.jax.backend import JaxBackend
from feeler.simulators.jax.dynamics import Dynamics


class ToyDynamics(Dynamics):
    nominal: ClassVar = {"x": 1.0}
    horizon = 5
    size = 1

    def get_spaces(self, highest):
        return SimulatorSpaces(ObservationSpace.create_vector(self.size), ContinuousActionSpace.from_bounds([-1], [1]))

    def start(self, random):
        return 0 * random.uniform(size=self.size)

    def observe(self, state, random):
        return state


class ConstantReward(ToyDynamics):
    """Reward 1 at every step, and a constant observation. Only the time limit ends it."""

    ends = False

    def observe(self, state, random):
        return 0 * state

    def step(self, state, action, values):
        return state + 1, jnp.ones(len(state)), (state[:, 0] >= 4) & self.ends


class TerminatingConstantReward(ConstantReward):
    ends = True


class Countdown(ToyDynamics):
    """Lasts x steps and pays x at each. It shows the step and a number that tells episodes apart."""

    horizon = 100
    size = 2

    def start(self, random):
        return random.uniform(size=2) * np.array([[0, 1]])

    def step(self, state, action, values):
        state = state + np.array([[1, 0]])
        return state, values["x"] * jnp.ones(len(state)), state[:, 0] >= values["x"] - 1e-3


class HiddenSign(ToyDynamics):
    """Go right. The actuator is wired backwards if x < 1, and one step does not say which."""

    horizon = 4

    def get_force(self, action):
        return action[:, 0]

    def start(self, random):
        return random.uniform(-5, 5)

    def step(self, state, action, values):
        move = jnp.sign(values["x"] - 1) * self.get_force(action)
        return state + move[:, None], move, jnp.zeros(len(state), bool)


class HiddenSwitch(HiddenSign):
    def get_spaces(self, highest):
        return SimulatorSpaces(ObservationSpace.create_vector(1), DiscreteActionSpace(count=2))

    def get_force(self, action):
        return 2.0 * action - 1


class Drifting(ToyDynamics):
    """Moves by x times the action, and should stay at 0. Nothing depends on `unused`."""

    nominal: ClassVar = {"x": 1.0, "unused": 1.0}
    horizon = 20

    def start(self, random):
        return random.uniform(-3, 3)

    def step(self, state, action, values):
        state = state + (values["x"] * action[:, 0])[:, None]
        return state, -jnp.abs(state[:, 0]), jnp.zeros(len(state), bool)


class DivergingDynamics(ToyDynamics):
    """Gives NaN at its third step if x > 1."""

    def step(self, state, action, values):
        state = jnp.where((state >= 2) & (values["x"] > 1)[:, None], jnp.nan, state + 1)
        return state, state[:, 0] - action[:, 0] ** 2, jnp.zeros(len(state), bool)


@dataclass(frozen=True)
class HostSimulation(BatchedSimulation):
    """A jittable simulation behind the host interface."""

    inner: BatchedSimulation
    is_jittable: ClassVar = False

    def reset(self, state, mask, tasks, random):
        return jax.tree.map(np.asarray, self.inner.reset(state, mask, tasks, random))

    def step(self, state, action, tasks, random):
        return jax.tree.map(np.asarray, self.inner.step(state, action, tasks, random))


TEST_BACKENDS = {
    toy.__name__: JaxBackend(toy())
    for toy in (
        ConstantReward,
        TerminatingConstantReward,
        Countdown,
        HiddenSign,
        HiddenSwitch,
        Drifting,
        DivergingDynamics,
    )
}


def create_toy_family(name, low=0.5, high=1.5):
    family_config = validate_document(FamilyConfig, {"jax": name, "parameters": {"x": {"range": [low, high]}}})
    return build_family(name, family_config, name)


def create_controller(controller_type, family, seed=0, **fields):
    """A controller with random weights, large enough that its actions depend on its inputs."""
    spec = controller_type.spec_type(
        observations=family.spaces.observations,
        actions=family.spaces.actions,
        neutral_action=family.neutral_action,
        hidden=(8,),
        activation="tanh",
        **fields,
    )
    rng = np.random.default_rng(seed)
    return perturb_weights(controller_type.create(spec, rng), rng)


def create_untrained_controller(family, probe=None, reset=True, seed=0):
    """A feedforward controller, or with the length of a `probe` an EPI controller."""
    if not probe:
        return create_controller(FeedforwardController, family, seed)
    sizes = {"probe_hidden": (8,), "encoder_hidden": (8,), "embedding_size": 3}
    probe_spec = ProbeSpec(length=probe, reset=reset)
    return create_controller(EPIController, family, seed, probe=probe_spec, random_probe=False, **sizes)


def perturb_weights(controller, rng):
    return jax.tree.map(lambda a: a + 0.3 * rng.standard_normal(a.shape, np.float32) if a.ndim >= 2 else a, controller)


def create_recurrent_controller(family, lasting=False):
    return create_controller(RecurrentController, family, lstm_size=4, keep_state_across_episodes=lasting)


def create_posec_controller(family, length=3, reset=True):
    controller = create_controller(
        POSECController,
        family,
        probe=ProbeSpec(length=length, reset=reset),
        embedding_size=3,
        regression_features=tuple(range(family.spaces.observations.size)),
        policy_count=3,
        task_count=2,
        parameters=family.parameter_space.parameters,
    )
    if not controller.probe.discrete:
        return controller
    alternating = np.eye(2, dtype=np.float32)[None, np.arange(length) % 2]
    return eqx.tree_at(lambda tree: tree.probe.actions, controller, alternating)


def create_method_controller(family, method, **settings):
    """The controller that `method` ends with, on random weights."""
    job = create_training_job(family, method, TINY_SETTINGS | {"steps": "200k"} | settings, {}, None)
    rng = np.random.default_rng(0)
    last_phase = job.phases[-1]
    if method == "posec":
        controller = POSECController.create(job.phases[-2].spec, rng)
    elif method in ("epi", "al-epi"):
        controller = job.phases[-2].build_controller(None, rng)
    elif method in ("rma", "osi"):
        controller = StudentController.create(last_phase.auxiliary_trainer.spec, rng)
    else:
        controller = last_phase.build_controller(None, rng)
    return perturb_weights(controller, rng)


def select_used_settings(method, settings):
    """The part of `settings` that `method` reads, since `feeler.train` rejects the rest."""
    used_names = list_used_settings(method, create_default_settings().apply_overrides(settings))
    return {name: value for name, value in settings.items() if name in used_names}


def are_trees_equal(a, b):
    return all(np.array_equal(x, y) for x, y in zip(jax.tree.leaves(a), jax.tree.leaves(b), strict=True))


SMALL_SETTINGS = {"predictor.hidden": "32,32", "learner.hidden": "32,32"}
TINY_SETTINGS = {"learner.hidden": 16, "predictor.hidden": 16, "probe.length": 2, "lstm.size": 8, "base.policies": 4}
TINY_SETTINGS |= {"learner.rollout_steps": 16, "search.evaluations": 40, "belief.hidden": 8, "student.hidden": 8}
TINY_SETTINGS |= {"belief.steps": 0}
