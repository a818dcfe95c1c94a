"""The examples, study files and config files in the repository."""

import copy
import runpy
import tomllib
from pathlib import Path
from unittest import mock

import gymnasium
import jax_test_envs
import numpy as np
import pytest

import feeler
from feeler.commands.training_job import create_training_job
from feeler.studies.config import read_study
from feeler.studies.planning import StudyPlan
from feeler.utils.dicts import flatten_dict

ROOT = Path(__file__).parents[1]
SMALL_SETTINGS = jax_test_envs.SMALL_SETTINGS | {"predictor.updates": 100, "predictor.hidden": 16}


def compute_mean_return(agent, family=None):
    return feeler.eval(agent, family=family, split="test", episodes=32, baseline=False, margins=False)["splits"][
        "test"
    ]["mean"]


@pytest.mark.parametrize(("name", "method"), [("acrobot", "blind"), ("heater", "al-epi"), ("reacher", "epi")])
@pytest.mark.slow("reacher-epi", "heater-al-epi")
def test_example_family_is_learned(name, method, tmp_path, monkeypatch):
    family = ROOT / f"examples/{name}/{name}.toml"
    settings = jax_test_envs.select_used_settings(method, SMALL_SETTINGS)
    run = feeler.train(family, method=method, steps="150k", settings=settings, out=tmp_path / "run", progress=False)
    monkeypatch.chdir(tmp_path)  # A run finds its simulator from any working directory.
    initial_return = compute_mean_return(f"{run}@{run.checkpoints[0]}", family)
    assert compute_mean_return(run) > 0.7 * initial_return  # Returns are negative.

    agent = feeler.load(run)
    env = feeler.make(family)
    assert env.action_space.contains(agent.act(agent.probe(env, seed=0)))


class RecordedPendulum(gymnasium.Wrapper):
    """Records the initial state and the return of the latest episode."""

    def reset(self, **options):
        result = super().reset(**options)
        self.initial_state = self.unwrapped.state.copy()
        self.episode_return = 0.0
        return result

    def step(self, action):
        result = super().step(action)
        self.episode_return += result[1]
        return result

    def compute_zero_torque_return(self):
        pendulum = copy.deepcopy(self.unwrapped)
        pendulum.state = self.initial_state
        return sum(pendulum.step(np.zeros(1))[1] for _ in range(200))


@pytest.fixture(scope="module")
def driven_pendulums(adapt_run):
    """The environments of drive_pendulum.py after it has run, shortest first."""
    envs = [RecordedPendulum(gymnasium.make("Pendulum-v1")) for _ in range(3)]
    script = str(ROOT / "examples/drive_pendulum.py")
    with mock.patch("gymnasium.make", side_effect=envs), mock.patch("sys.argv", [script, str(adapt_run)]):
        runpy.run_path(script)
    return envs


def test_pendulum_script_balances_short_pendulum(driven_pendulums):
    angle, speed = driven_pendulums[0].unwrapped.state
    assert np.cos(angle) > 0.98
    assert abs(speed) < 0.5


@pytest.mark.parametrize(("index", "max_cost_fraction"), [(0, 0.3), (1, 0.9), (2, 0.95)])
def test_pendulum_script_outperforms_zero_torque(driven_pendulums, index, max_cost_fraction):
    env = driven_pendulums[index]
    assert env.episode_return > max_cost_fraction * env.compute_zero_torque_return()


@pytest.mark.parametrize("path", sorted((ROOT / "studies").glob("*.toml")), ids=lambda path: path.stem)
def test_study_file_is_valid(path, tmp_path):
    study = read_study(path)
    arms = {label: arm.model_copy(update={"seeds": [0]}) for label, arm in study.arms.items()}
    assert StudyPlan(study.model_copy(update={"arms": arms}), path.parent, tmp_path).planned_runs


@pytest.mark.parametrize(
    "path", sorted([*ROOT.glob("studies/*.py"), *ROOT.glob("benchmarks/*.py")]), ids=lambda path: path.stem
)
def test_script_imports(path, monkeypatch):
    monkeypatch.syspath_prepend(path.parent)
    runpy.run_path(str(path))


@pytest.fixture(scope="module")
def posec_paper_budgets():
    settings = tomllib.loads((ROOT / "configs/posec-paper.toml").read_text("utf-8"))
    job = create_training_job("pusher", "posec", flatten_dict(settings), {}, None)
    return {phase.name: phase.budget for phase in job.phases}


def test_posec_paper_config_trains_base_policies_from_scratch(posec_paper_budgets):
    assert "pretrain" not in posec_paper_budgets
    assert posec_paper_budgets["base"] == 100 * 2_500_000


@pytest.mark.parametrize(("phase", "steps_per_candidate"), [("weights", 20 * 100), ("calibration", 20 * (105 + 2 * 5))])
def test_posec_paper_config_evaluates_250_candidates(posec_paper_budgets, phase, steps_per_candidate):
    assert posec_paper_budgets[phase] // steps_per_candidate == 250
