"""A new algorithm or method needs only its own modules and one registry entry."""

import jax_test_envs
import numpy as np
import pytest
from toy_method.controller import CorrelationController
from toy_method.training import CORRELATION

import feeler
from feeler.algorithms.registry import ALGORITHMS
from feeler.methods.registry import METHODS
from feeler.runs.writer import RunWriter

FIXED_SIGN_FAMILY = jax_test_envs.create_toy_family("HiddenSign", 1.5, 1.5)
"""The best return is 4, and that of an untrained policy is 0."""
HIDDEN_SIGN_FAMILY = jax_test_envs.create_toy_family("HiddenSign")
"""The best expected return is 3, and that of any policy without memory is 0."""
SIZES = {"learner.hidden": 8, "learner.envs": 32, "learner.rollout_steps": 16}
REINFORCE_SETTINGS = {"learner.algorithm": "reinforce", "learner.learning_rate": 0.05, "learner.baseline_decay": 0.5}
ALGORITHM_OPTIONS = {"family": FIXED_SIGN_FAMILY, "method": "blind", "settings": SIZES | REINFORCE_SETTINGS}
CORRELATION_SETTINGS = {"correlation.decay": 0.75, "learner.minibatch": 64, "learner.learning_rate": 0.01}
METHOD_OPTIONS = {"family": HIDDEN_SIGN_FAMILY, "method": "correlation", "settings": SIZES | CORRELATION_SETTINGS}


@pytest.fixture(autouse=True, scope="module")
def register_extensions():
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(ALGORITHMS, "reinforce", "toy_algorithm:Reinforce")
        patch.setitem(METHODS, "correlation", "toy_method.training:CORRELATION")
        yield


@pytest.fixture(scope="module")
def algorithm_run(tmp_path_factory):
    return train_run(ALGORITHM_OPTIONS, tmp_path_factory.mktemp("algorithm"))


@pytest.fixture(scope="module")
def method_run(tmp_path_factory):
    return train_run(METHOD_OPTIONS, tmp_path_factory.mktemp("method"))


def train_run(options, directory):
    return feeler.train(**options, steps="20k", out=directory / "run", progress=False)


def train_with_interruption(options, directory):
    """Interrupt a run in its fifth iteration, and return it after resuming."""

    def interrupt_training(writer, row):
        if row["iteration"] == 5:
            raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(RunWriter, "log_to_tensorboard", interrupt_training)
        with pytest.raises(feeler.Interrupted):
            train_run(options, directory)
    assert feeler.Run(directory / "run").checkpoints
    return feeler.resume(directory / "run", progress=False)


def evaluate_mean_return(run):
    return feeler.eval(run, split="test", episodes=128, baseline=False, margins=False)["splits"]["test"]["mean"]


def test_new_algorithm_learns(algorithm_run):
    assert evaluate_mean_return(algorithm_run) > 3.5


def test_new_algorithm_reads_its_setting(tmp_path):
    settings = ALGORITHM_OPTIONS["settings"] | {"learner.baseline_decay": 1}
    run = train_run(ALGORITHM_OPTIONS | {"settings": settings}, tmp_path)
    assert {row["baseline"] for row in run.metrics()} == {0}


def test_new_algorithm_logs_its_metric(algorithm_run):
    assert algorithm_run.metrics()[-1]["baseline"] > 1


def test_new_algorithm_resumes_exactly(algorithm_run, tmp_path):
    resumed = train_with_interruption(ALGORITHM_OPTIONS, tmp_path)
    assert jax_test_envs.are_trees_equal(resumed.controller(), algorithm_run.controller())


def test_setting_of_new_algorithm_is_rejected_under_ppo(tmp_path):
    with pytest.raises(feeler.InputError, match=r"baseline_decay has no effect.*learner\.algorithm=reinforce"):
        train_run(ALGORITHM_OPTIONS | {"settings": {"learner.baseline_decay": 0.5}}, tmp_path)


def test_new_method_is_listed():
    assert feeler.list()["methods"]["correlation"] == CORRELATION.description


def test_setting_of_new_method_is_listed():
    assert feeler.list()["settings"]["correlation.decay"]["default"] == 0.9


def test_new_method_learns(method_run):
    assert evaluate_mean_return(method_run) > 2


def test_new_method_loads_with_its_spec(method_run):
    controller = feeler.load(method_run).controller
    assert isinstance(controller, CorrelationController)
    assert controller.spec.decay == 0.75


@pytest.mark.parametrize("x", [0.5, 1.5])
def test_loaded_agent_of_new_method_adapts(method_run, x):
    agent = feeler.load(method_run)
    env = feeler.make(HIDDEN_SIGN_FAMILY, {"x": x})
    observation = agent.probe(env, seed=0)
    for _ in range(3):
        observation, *_ = env.step(agent.act(observation))
    assert np.sign(agent.act(observation)[0]) == np.sign(x - 1)


def test_new_method_resumes_exactly(method_run, tmp_path):
    resumed = train_with_interruption(METHOD_OPTIONS, tmp_path)
    assert jax_test_envs.are_trees_equal(resumed.controller(), method_run.controller())


def test_setting_of_new_method_is_rejected_by_other_method(tmp_path):
    with pytest.raises(feeler.InputError, match=r"correlation\.decay has no effect.*--method correlation"):
        train_run(METHOD_OPTIONS | {"method": "blind"}, tmp_path)
