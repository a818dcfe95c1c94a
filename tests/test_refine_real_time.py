"""`refine(env=)` and `resume(env=)` on an environment that simulates a real machine."""

import itertools
import shutil
import signal

import gymnasium
import jax
import jax_test_envs
import numpy as np
import pytest

import feeler
from feeler.commands.training_job import create_training_job
from feeler.core.neutral_action import NeutralAction
from feeler.core.parameter_space import ParameterSpace
from feeler.core.spaces import ContinuousActionSpace, ObservationSpace
from feeler.families.target_env import TargetEnvironment
from feeler.rollout.collector import RolloutConfig
from feeler.runs.writer import RunWriter, open_run_writer
from feeler.simulators.base import SimulatorSpaces
from feeler.training.real_time_trial import run_trial

HORIZON = 20
STEPS = 410
QUIET = {"progress": False, "report": False}


class Machine:
    """Observes a slow sine wave regardless of the action, rewards large actions, and records its calls."""

    def __init__(self, fault=None, fault_step=None, time_limit=None):
        self.fault = fault
        self.fault_step = fault_step
        self.time_limit = time_limit
        self.events = []
        self.episodes = []

    @property
    def actions(self):
        return list(itertools.chain(*self.episodes))

    def get_observation(self):
        return np.array([np.sin(0.3 * len(self.episodes[-1]))], np.float32)

    def reset(self):
        self.events.append("reset")
        self.episodes.append([])
        return self.get_observation(), {}

    def step(self, action):
        self.events.append("step")
        self.episodes[-1].append(np.asarray(action).item())
        if len(self.actions) == self.fault_step:
            return self.fault()
        return self.get_observation(), np.sum(action), None, len(self.episodes[-1]) == self.time_limit, {}


def save_agent(directory, family_name):
    family = jax_test_envs.create_toy_family(family_name)
    config = create_training_job(family, "blind", {}, {}, None).config | {"chosen": [], "files": {}}
    with open_run_writer(directory) as writer:
        writer.create_run(config, overwrite=False, start=None)
        writer.finish_run(jax_test_envs.create_untrained_controller(family), {})
    return directory


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return save_agent(tmp_path_factory.mktemp("real_time") / "source", "HiddenSign")


def refine_on_machine(machine, source, output_directory):
    options = {"steps": STEPS, "horizon": HORIZON, "settings": {"learner.discount": 0.1}, **QUIET}
    return feeler.refine(source, env=machine, out=output_directory, **options)


@pytest.fixture(scope="module")
def machine(source):
    """A machine after a refinement, with compilations and log writes among its events."""
    machine = Machine()
    append_rows = RunWriter.append_rows

    def log_compilation(event, duration, **details):
        machine.events.append("compile")

    def log_write(*arguments):
        machine.events.append("write")
        append_rows(*arguments)

    jax.monitoring.register_event_duration_secs_listener(log_compilation)
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(RunWriter, "append_rows", log_write)
            machine.run = refine_on_machine(machine, source, source.with_name("refined"))
    finally:
        jax.monitoring.unregister_event_duration_listener(log_compilation)
    return machine


def test_nothing_compiles_after_first_reset(machine):
    assert "compile" not in machine.events[machine.events.index("reset") :]


def test_reset_follows_every_pause(machine):
    assert ("write", "step") not in itertools.pairwise(machine.events)


def test_every_episode_ends_with_neutral_action(machine):
    assert {episode[-1] for episode in machine.episodes} == {0.0}


def test_terminated_none_is_false(machine):
    assert [len(episode) for episode in machine.episodes] == [HORIZON] * 20 + [10]


def test_ledger_counts_every_step(machine):
    assert machine.run.steps == len(machine.actions)


def test_refinement_moves_actor_toward_reward(machine, source):
    features = np.linspace(-1.4, 1.4, 15, dtype=np.float32)[:, None]
    actors = [feeler.Run.open(run).controller().policy.actor for run in (source, machine.run)]
    before, after = (actor(features).mean.mean() for actor in actors)
    assert after > before


def compute_rate_ratio(machine, source):
    """Return the mean action change during the refinement, relative to that of the deployed agent."""
    agent = feeler.load(source)
    deployed = [agent.act(np.array([np.sin(0.3 * step)])) for step in range(HORIZON - 1)]
    explored = np.array(machine.episodes[:-1])[:, :-1]
    return np.abs(np.diff(explored)).mean() / np.abs(np.diff(np.ravel(deployed))).mean()


def test_continuous_exploration_at_most_doubles_action_rate(machine, source):
    assert 1 < compute_rate_ratio(machine, source) < 2


def test_discrete_exploration_at_most_doubles_switch_rate(tmp_path):
    source = save_agent(tmp_path / "source", "HiddenSwitch")
    machine = Machine()
    refine_on_machine(machine, source, tmp_path / "run")
    assert 1 < compute_rate_ratio(machine, source) < 2


def raise_os_error():
    raise OSError("bus timeout")


FAULTS = {
    "nan_observation": (lambda: ([np.nan], 0.0, False, False, {}), feeler.SimulationError),
    "masked_observation": (lambda: (np.ma.masked_all(1), 0.0, False, False, {}), feeler.SimulationError),
    "observation_shape": (lambda: ([0.0, 0.0], 0.0, False, False, {}), feeler.SimulationError),
    "infinite_reward": (lambda: ([0.0], np.inf, False, False, {}), feeler.SimulationError),
    "masked_reward": (lambda: ([0.0], np.ma.masked, False, False, {}), feeler.SimulationError),
    "no_result": (lambda: None, feeler.SimulationError),
    "exception": (raise_os_error, feeler.SimulationError),
    "sigint": (lambda: signal.default_int_handler(signal.SIGINT, None), KeyboardInterrupt),
    "sigterm": (lambda: signal.getsignal(signal.SIGTERM)(signal.SIGTERM, None), KeyboardInterrupt),
}


@pytest.fixture(scope="module", params=FAULTS)
def failed_machine(request, source):
    fault, expected_error = FAULTS[request.param]
    machine = Machine(fault, fault_step=7)
    machine.run = source.with_name(request.param)
    with pytest.raises(expected_error):
        refine_on_machine(machine, source, machine.run)
    return machine


def test_fault_sends_one_neutral_action(failed_machine):
    assert failed_machine.actions[7:] == [0.0]


def test_fault_checkpoints_every_step(failed_machine):
    assert feeler.Run.open(failed_machine.run).checkpoints == [8]


def test_resume_after_fault_stays_within_budget(source, tmp_path):
    machine = Machine(raise_os_error, fault_step=250)
    with pytest.raises(feeler.SimulationError, match="bus timeout"):
        refine_on_machine(machine, source, tmp_path / "run")
    feeler.resume(tmp_path / "run", env=machine, **QUIET)
    assert len(machine.actions) == STEPS


def test_resume_without_env_is_rejected(machine):
    with pytest.raises(feeler.InputError, match="env="):
        feeler.resume(machine.run, steps=2 * STEPS)


def test_resume_extends_finished_refinement(machine, tmp_path):
    directory = shutil.copytree(machine.run.path, tmp_path / "run")
    new_machine = Machine()
    assert feeler.resume(directory, steps=STEPS + 100, env=new_machine, **QUIET).steps == STEPS + 100
    assert len(new_machine.actions) == 100


def test_invalid_first_observation_sends_only_neutral_action(source, tmp_path):
    machine = Machine()
    machine.get_observation = lambda: np.array([np.nan])
    with pytest.raises(feeler.SimulationError, match="reset"):
        refine_on_machine(machine, source, tmp_path / "run")
    assert machine.actions == [0.0]


def test_repeated_truncation_ends_with_neutral_action(source, tmp_path):
    machine = Machine(time_limit=15)
    refine_on_machine(machine, source, tmp_path / "run")
    assert {episode[-1] for episode in machine.episodes[1:]} == {0.0}


def create_environment(machine, neutral):
    spaces = SimulatorSpaces(ObservationSpace.create_vector(1), ContinuousActionSpace.from_bounds([-1], [1]))
    return TargetEnvironment(machine, spaces, neutral, HORIZON, None)


def test_stop_holds_position_servo():
    machine = Machine()
    environment = create_environment(machine, NeutralAction(values=(0.0,), hold=(True,)))
    environment.reset()
    environment.step(np.array([[0.75]], np.float32))
    environment.stop()
    assert machine.actions == [0.75, 0.75]


def test_agent_records_action_clipped_to_narrower_bounds(source):
    machine = Machine()
    machine.action_space = gymnasium.spaces.Box(0.25, 0.5, (1,))
    environment = create_environment(machine, NeutralAction.create_constant(np.zeros(1)))
    controller = feeler.Run.open(source).controller()
    records = []
    rollout_config = RolloutConfig(ParameterSpace(()), critic_sees_policy_state=True)
    run_trial(environment, rollout_config, controller, np.zeros((5, 1), np.float32), records)
    assert [record.unpack_to_numpy().info.action.item() for record in records] == machine.actions
