"""The public interface of `Agent`, and loading one from its files."""

import json
import shutil
import subprocess
import sys
from dataclasses import dataclass, field
from functools import partial

import gymnasium
import jax_test_envs
import numpy as np
import pytest

import feeler
from feeler.agents.agent import Agent
from feeler.evaluation.trials import Trials, evaluate_controller
from feeler.families.loader import load_family
from feeler.rollout.episodes import PROBE_SEED_MASK
from feeler.serialization.agent import save_controller

PENDULUM = load_family("pendulum")
OBSERVATION = np.float32([1, 0, 0.3])


@dataclass
class Episode:
    actions: list = field(default_factory=list)
    total_reward: float = 0.0


class EpisodeRecorder(gymnasium.Wrapper):
    """Resets with the next of `seeds`, and records each episode."""

    def __init__(self, env, seeds):
        super().__init__(env)
        self.seeds = iter(seeds)
        self.episodes = []

    def reset(self, **_):
        self.episodes.append(Episode())
        return self.env.reset(seed=next(self.seeds))

    def step(self, action):
        result = self.env.step(action)
        self.episodes[-1].actions.append(action)
        self.episodes[-1].total_reward += result[1]
        return result


def run_episode(agent, env, observation):
    """Act from `observation` until the episode ends, and return its total reward."""
    while True:
        observation, _, terminated, truncated, _ = env.step(agent.act(observation))
        if terminated or truncated:
            return env.episodes[-1].total_reward


def run_manual_probe(agent, env):
    """Run the probe without `Agent.probe`, and return the action of the call that ends it."""
    agent.forget()
    observation, _ = env.reset()
    while True:
        action = agent.act(observation)
        if not agent.probing:
            return action
        observation, *_ = env.step(action)


def create_recorded_pendulum():
    return EpisodeRecorder(feeler.make(PENDULUM, {"length": 3}), [0, 1])


@pytest.fixture(scope="module")
def trained_agent(pendulum_run):
    """An AL-EPI agent, whose probe of 10 steps is followed by a reset."""
    return feeler.load(pendulum_run)


@pytest.fixture(scope="module")
def no_reset_agent():
    """An agent whose probe of 2 steps is not followed by a reset."""
    return Agent(jax_test_envs.create_untrained_controller(PENDULUM, probe=2, reset=False))


@pytest.fixture(scope="module")
def oracle_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("oracle")
    save_controller(jax_test_envs.create_method_controller(PENDULUM, "oracle"), directory)
    return directory


@pytest.fixture
def agent_directory(pendulum_run, tmp_path):
    for name in ("agent.json", "agent.safetensors"):
        shutil.copy(pendulum_run.path / name, tmp_path)
    return tmp_path


@pytest.mark.parametrize(
    ("family_name", "create_controller"),
    [
        pytest.param("puck", jax_test_envs.create_untrained_controller, id="feedforward"),
        pytest.param("puck", partial(jax_test_envs.create_untrained_controller, probe=4), id="epi"),
        pytest.param("puck", partial(jax_test_envs.create_untrained_controller, probe=12), id="epi_long_probe"),
        pytest.param(
            "HiddenSign", partial(jax_test_envs.create_untrained_controller, probe=2, reset=False), id="epi_no_reset"
        ),
        pytest.param("HiddenSwitch", partial(jax_test_envs.create_untrained_controller, probe=2), id="epi_discrete"),
        pytest.param("HiddenSign", jax_test_envs.create_recurrent_controller, id="lstm"),
        pytest.param(
            "puck", lambda family: jax_test_envs.create_recurrent_controller(family, True), id="lstm_persistent"
        ),
        pytest.param("puck", jax_test_envs.create_posec_controller, id="posec"),
        pytest.param("HiddenSwitch", partial(jax_test_envs.create_posec_controller, reset=False), id="posec_discrete"),
        pytest.param("HiddenSign", partial(jax_test_envs.create_method_controller, method="history"), id="history"),
        pytest.param("HiddenSwitch", partial(jax_test_envs.create_method_controller, method="rma"), id="rma"),
    ],
)
def test_deployed_returns_match_evaluation(family_name, create_controller):
    family = load_family("puck") if family_name == "puck" else jax_test_envs.create_toy_family(family_name)
    space = family.parameter_space
    controller = create_controller(family)
    agent = Agent(controller)
    has_probe_reset = controller.spec.probe_step_count > 0
    (task,) = space.sample_tasks(np.random.default_rng(1), 1)
    trials = Trials(space, np.tile(task, (3, 1)), np.arange(3, dtype=np.uint32))
    task_env = feeler.make(family, dict(zip(space.names, task, strict=True)))

    returns = []
    for seed in range(3):
        first_seed = int(seed ^ PROBE_SEED_MASK) if has_probe_reset else seed
        env = EpisodeRecorder(task_env, [first_seed, seed, seed])
        first_return = run_episode(agent, env, agent.probe(env))
        assert len(env.episodes) == (2 if has_probe_reset else 1)
        agent.reset()
        returns.append([first_return, run_episode(agent, env, env.reset()[0])])
    expected = [evaluate_controller(controller, family, trials, episode=episode).returns for episode in (1, 2)]
    np.testing.assert_allclose(np.transpose(returns), expected, rtol=0, atol=1e-4)


def test_reset_directly_after_probe_keeps_its_result(no_reset_agent):
    env = feeler.make(PENDULUM)
    observation = no_reset_agent.probe(env, seed=0)
    expected = no_reset_agent.act(observation)
    no_reset_agent.probe(env, seed=0)
    no_reset_agent.reset()
    assert no_reset_agent.act(observation) == expected


def test_applied_action_reaches_encoder(no_reset_agent):
    def act_after_probe(offset):
        no_reset_agent.forget()
        first_action = no_reset_agent.act(OBSERVATION)
        no_reset_agent.act(OBSERVATION, applied=None if offset is None else first_action + offset)
        return no_reset_agent.act(OBSERVATION)

    assert act_after_probe(None) == act_after_probe(0)
    assert act_after_probe(None) != act_after_probe(0.5)


@pytest.fixture(scope="module", params=[False, True], ids=["episodic", "persistent"])
def recurrent_agent(request):
    return Agent(jax_test_envs.create_recurrent_controller(PENDULUM, request.param))


def test_reset_keeps_recurrent_state_only_if_spec_does(recurrent_agent):
    recurrent_agent.forget()
    actions = [recurrent_agent.act(OBSERVATION) for _ in range(3)]
    assert actions[0] != actions[1]
    recurrent_agent.reset()
    has_kept_state = recurrent_agent.act(OBSERVATION) != actions[0]
    assert has_kept_state == recurrent_agent.controller.spec.keep_state_across_episodes


def test_forget_clears_recurrent_state(recurrent_agent):
    recurrent_agent.forget()
    actions = [recurrent_agent.act(OBSERVATION) for _ in range(3)]
    recurrent_agent.forget()
    assert recurrent_agent.act(OBSERVATION) == actions[0]


def test_episode_end_terminates_probe():
    family = jax_test_envs.create_toy_family("Countdown", 2, 9)
    agent = Agent(jax_test_envs.create_untrained_controller(family, probe=6))
    env = EpisodeRecorder(feeler.make(family, {"x": 3}), [0, 1])
    observation = agent.probe(env)
    assert observation[0] == 0
    assert not agent.probing
    assert [len(episode.actions) for episode in env.episodes] == [3, 0]
    agent.act(observation)
    assert not agent.probing
    assert not agent.wants_reset


def test_act_before_probe_raises(trained_agent):
    with pytest.raises(feeler.InputError, match=r"agent\.probe\(env\)"):
        Agent(trained_agent.controller).act(OBSERVATION)


def test_manual_probe_matches_probe_method(trained_agent):
    expected_env = create_recorded_pendulum()
    expected_action = trained_agent.act(trained_agent.probe(expected_env))
    env = create_recorded_pendulum()
    run_manual_probe(trained_agent, env)
    trained_agent.reset()
    assert trained_agent.act(env.reset()[0]) == expected_action
    assert len(env.episodes[0].actions) == 10
    assert env.episodes == expected_env.episodes


def test_manual_probe_ends_with_neutral_action(trained_agent):
    assert run_manual_probe(trained_agent, create_recorded_pendulum()) == 0


def test_act_raises_until_requested_reset(trained_agent):
    run_manual_probe(trained_agent, create_recorded_pendulum())
    assert trained_agent.wants_reset
    with pytest.raises(feeler.InputError, match=r"agent\.reset\(\)"):
        trained_agent.act(OBSERVATION)


def probe_gymnasium_pendulum(agent, length):
    """Probe Gymnasium's own pendulum of `length`, run 50 steps, and return the action for a fixed observation."""
    env = gymnasium.make("Pendulum-v1")
    env.unwrapped.l = length
    observation = agent.probe(env, seed=0)
    for _ in range(50):
        action = agent.act(observation)
        assert env.action_space.contains(action)
        observation, *_ = env.step(action)
    return agent.act([1, 0, 0.05])


def test_action_depends_only_on_latest_probed_system(trained_agent):
    actions = [probe_gymnasium_pendulum(trained_agent, length) for length in (0.6, 5.0, 0.6)]
    assert actions[0] == actions[2] != actions[1]


def test_reset_keeps_embedding(trained_agent):
    expected = probe_gymnasium_pendulum(trained_agent, 0.6)
    trained_agent.reset()
    assert trained_agent.act([1, 0, 0.05]) == expected
    assert not trained_agent.probing


def test_oracle_without_task_raises(oracle_directory):
    with pytest.raises(feeler.InputError, match="evaluation only"):
        feeler.load(oracle_directory).act(OBSERVATION)


def test_oracle_action_depends_on_task(oracle_directory):
    actions = [feeler.load(oracle_directory, task={"length": length}).act(OBSERVATION) for length in (1, 5)]
    assert actions[0] != actions[1]


def test_task_is_rejected_unless_agent_is_oracle(pendulum_run):
    with pytest.raises(feeler.InputError, match="Only an oracle"):
        feeler.load(pendulum_run, task={"length": 1})


def test_agent_files_load_without_simulator_imports(trained_agent, agent_directory):
    script = (
        f"import feeler, sys; agent = feeler.load({str(agent_directory)!r}); agent.forget();"
        "print(agent.act([1, 0, 0.5])[0], 'gymnasium' in sys.modules or 'mujoco' in sys.modules)"
    )
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    trained_agent.forget()
    assert output.split() == [str(trained_agent.act([1, 0, 0.5])[0]), "False"]


@pytest.mark.parametrize("name", ["agent.json", "agent.safetensors"])
def test_truncated_agent_file_is_rejected(agent_directory, name):
    path = agent_directory / name
    path.write_bytes(path.read_bytes()[:-4])
    with pytest.raises(feeler.InputError, match="damaged"):
        feeler.load(agent_directory)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (("blueprint", "hidden", 0), "damaged"),
        (("blueprint", "actions", "high", 0), "damaged"),
        (("format",), "Upgrade"),
    ],
    ids=["layer_size", "action_bound", "format"],
)
def test_incremented_value_in_agent_json_is_rejected(agent_directory, keys, message):
    path = agent_directory / "agent.json"
    document = json.loads(path.read_text())
    parent = document
    for key in keys[:-1]:
        parent = parent[key]
    parent[keys[-1]] += 1
    path.write_text(json.dumps(document))
    with pytest.raises(feeler.InputError, match=message):
        feeler.load(agent_directory)
