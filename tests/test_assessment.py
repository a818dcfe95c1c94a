"""What `eval` says of a controller beside its baseline: failures, tracking, travel and margins."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest

import feeler
from feeler.evaluation.assessment import Assessor
from feeler.evaluation.callables import CallablePolicy
from feeler.evaluation.episode_metrics import is_goal_termination, measure_step_response
from feeler.evaluation.example_episodes import collect_example_episodes
from feeler.evaluation.sampling import sample_trials
from feeler.evaluation.statistics import compute_rate_difference_interval, compute_rate_interval
from feeler.families.loader import load_family

HORIZON = 80
PLANT_SOURCE = """
import gymnasium
import numpy as np

class Integrator(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (2,))
    action_space = gymnasium.spaces.Box(-1000.0, 1000.0, (1,))
    limit = 100.0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.output = 0.0
        return np.array([0, 1], np.float32), {}

    def step(self, action):
        self.output += float(action[0])
        observation = np.array([self.output, 1], np.float32)
        return observation, -((1 - self.output) ** 2), abs(self.output) > self.limit, False, {}

def proportional(observation):
    return [0.4 * (observation[1] - observation[0])]

class PI:
    def __init__(self):
        self.integral = 0.0

    def __call__(self, observation):
        error = observation[1] - observation[0]
        self.integral += 0.05 * error
        return [0.4 * error + self.integral]

class ResettablePI(PI):
    def reset(self):
        self.integral = 0.0

def broken(observation):
    return observation[7]
"""


@pytest.fixture(scope="module")
def plant_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("integrator") / "integrator_plant.py"
    path.write_text(PLANT_SOURCE)
    path.with_suffix(".toml").write_text(
        f'gymnasium = "{path.name}:Integrator"\nhorizon = {HORIZON}\nperiod = 0.5\n'
        '[parameters]\nlimit = { range = [50, 150], check = false }\n[track]\n"observation.0" = "observation.1"\n'
    )
    return path


@pytest.fixture(scope="module")
def plant():
    namespace = {}
    exec(PLANT_SOURCE, namespace)
    return namespace


def evaluate(agent, plant_path, **options):
    options = {"episodes": 4, "margins": False} | options
    (metrics,) = feeler.eval(agent, family=plant_path.with_suffix(".toml"), **options)["splits"].values()
    return metrics


def simulate_errors(controller, delay=0, gain=1.0, operating_point=0.0):
    """Return the errors and the actions of the plant's episode, computed without Feeler."""
    output, errors, actions = 0.0, [], [operating_point] * delay
    for step in range(HORIZON):
        errors.append(1 - output)
        actions.append(controller([output, 1])[0])
        output += operating_point + gain * (actions[step] - operating_point)
    return np.array(errors), np.array(actions[delay:])


@pytest.fixture(scope="module")
def metrics(plant, plant_path):
    return evaluate(plant["proportional"], plant_path, baseline=f"{plant_path}:PI", margins=True)


def test_loop_metrics_match_geometric_decay(metrics):
    expected = {"absolute_error": 2.5 / HORIZON, "overshoot": 0, "settling_steps": 6, "settled_rate": 1, "offset": 0}
    assert metrics["loops"]["observation.0"] == pytest.approx(expected, abs=1e-5)  # 0.6^6 < 0.05 < 0.6^5
    assert metrics["travel"] == pytest.approx(0.4 / (HORIZON - 1), rel=1e-4)


def test_baseline_and_difference_match_independent_simulation(metrics, plant):
    errors, actions = simulate_errors(plant["PI"]())
    loop = metrics["baseline"]["loops"]["observation.0"]
    assert loop["overshoot"] == pytest.approx(-errors.min(), rel=1e-4)
    assert metrics["baseline"]["travel"] == pytest.approx(np.abs(np.diff(actions)).mean(), rel=1e-4)
    difference = metrics["difference"]["loops"]["observation.0"]["absolute_error"]
    assert difference["value"] == pytest.approx(2.5 / HORIZON - np.abs(errors).mean(), rel=1e-4)


@pytest.mark.parametrize(("name", "argument"), [("delay_steps", "delay"), ("high_gain", "gain"), ("low_gain", "gain")])
def test_margin_brackets_doubled_error(metrics, plant, name, argument):
    nominal_errors, actions = simulate_errors(plant["proportional"])
    margin = metrics["margins"][name]
    ratios = [
        np.abs(simulate_errors(plant["proportional"], operating_point=actions.mean(), **{argument: value})[0]).mean()
        / np.abs(nominal_errors).mean()
        for value in (margin["tolerated"], margin["exceeded"])
    ]
    assert ratios[0] <= 2 < ratios[1]


@pytest.mark.parametrize("episode", [1, 2])
@pytest.mark.parametrize("form", ["class", "instance", "method", "instance with reset"])
def test_stateful_controller_starts_each_episode_fresh(plant, plant_path, form, episode):
    class Windup(plant["PI"]):
        def __call__(self, observation):
            self.integral += 0.1  # It is not 0 at the end of an episode.
            return [0.4 * (observation[1] - observation[0]) + 0.01 * self.integral]

    class ResettableWindup(Windup, plant["ResettablePI"]):
        pass

    agents = {"class": Windup, "instance": Windup(), "method": Windup().__call__}
    agent = agents.get(form, ResettableWindup())
    expected = np.abs(simulate_errors(Windup())[0]).mean()
    actual = evaluate(agent, plant_path, episode=episode, baseline=False)["loops"]["observation.0"]["absolute_error"]
    assert actual == pytest.approx(expected, rel=1e-4)


def test_default_baseline_does_nothing(plant, plant_path):
    baseline = evaluate(plant["proportional"], plant_path)["baseline"]
    assert (baseline["name"], baseline["mean"], baseline["travel"]) == ("doing nothing", -HORIZON, 0)
    assert baseline["loops"]["observation.0"]["settling_steps"] is None


def test_failure_rate_counts_early_terminations(plant_path):
    metrics = evaluate(lambda _: [1.25], plant_path, episodes=32)  # The output reaches 100, the middle of the limits.
    assert metrics["failure_rate"] == pytest.approx(0.5, abs=0.2)
    assert metrics["difference"]["failure_rate"]["interval"][0] > 0 == metrics["baseline"]["failure_rate"]


def test_controller_that_fails_has_no_margins(plant_path):
    assert evaluate(lambda _: [50], plant_path, margins=True)["margins"] is None


@pytest.mark.parametrize("keep_traces", [True, False])
def test_worst_example_is_a_failure_and_ends_with_it(plant_path, keep_traces):
    family = load_family(plant_path.with_suffix(".toml"))
    trials = sample_trials(family, "test", family.parameter_space, 8, seed=0)
    policy = CallablePolicy.create(lambda _: [1.25])
    assessment = Assessor(family, trials, has_margins=False, keep_traces=keep_traces).assess_policy(policy)
    examples, description = collect_example_episodes(family, trials, [(policy, assessment)])
    limit = description["episodes"][1]["task"]["limit"]
    assert limit == trials.tasks[trials.tasks < 1.25 * (HORIZON - 1)].max()  # Those that never fail return less.
    outputs = 1.25 * np.arange(HORIZON)
    expected = np.where(outputs <= limit, np.broadcast_arrays(outputs, 1, 1.25), np.nan)
    np.testing.assert_array_equal(examples[1, 0], expected)


def test_cli_prints_baseline_beside_agent(cli, plant_path):
    arguments = "eval", f"{plant_path}:PI", "--family", plant_path.with_suffix(".toml"), "--episodes", 2
    stdout = cli(*arguments, "--baseline", f"{plant_path}:proportional")[1]
    assert "3 s (100% settle)" in next(line for line in stdout.splitlines() if "settling time  " in line)
    assert "absolute error at most doubles" in stdout
    assert "margins" not in json.loads(cli(*arguments, "--no-margins", "--json")[1])["splits"]["test"]


@pytest.mark.parametrize(
    ("suffix", "message"), [(":broken", "IndexError"), (":Missing", "Missing"), ("", ".py:Name"), ("c", "not a run")]
)
def test_invalid_baseline_exits_with_status_2(cli, plant_path, suffix, message):
    family = plant_path.with_suffix(".toml")
    status, _, stderr = cli("eval", f"{plant_path}:PI", "--family", family, "--baseline", f"{plant_path}{suffix}")
    assert status == 2
    assert message in stderr


@pytest.mark.parametrize(
    ("rewards", "expected"),
    [
        ([1, 1, 1], False),
        ([-0.1, -0.2, -100], False),
        ([-1, -2, -3], False),
        ([0, 0, 0], False),
        ([-1, -1, -1], True),
        ([-3, -2, -0.1], True),
        ([0.5, -0.1, 100], True),
    ],
)
def test_goal_is_told_from_failure(rewards, expected):
    assert is_goal_termination(np.array(rewards, np.float32)) == expected


@given(st.floats(0.2, 0.6), st.sampled_from([-30, 4]), st.sampled_from([0, 0.003]), st.integers(0, 2**32))
def test_overshoot_matches_second_order_formula(damping, step, noise, seed):
    times = np.arange(300) / 6
    frequency = np.sqrt(1 - damping**2)
    decay = np.exp(-damping * times) * np.sin(frequency * times + np.arccos(damping)) / frequency
    noises = noise * step * np.random.default_rng(seed).normal(size=(2, 350))
    set_points = 20 + step * (np.arange(350) >= 50) + noises[0] / 10
    response = measure_step_response(step * np.pad(decay, (50, 0)) + noises[1], set_points)
    assert response.overshoot == pytest.approx(np.exp(-np.pi * damping / frequency), abs=0.015)
    assert response.settling_steps <= 6 * -np.log(0.04 * frequency) / damping
    assert response.offset < 0.003 * abs(step)


@pytest.mark.parametrize("period", [2, 5, 20])
def test_limit_cycle_is_not_taken_for_noise(period):
    errors = np.exp(-np.arange(200) / 5) + 0.1 * np.cos(2 * np.pi * np.arange(200) / period)
    assert measure_step_response(errors, np.ones(200)).settling_steps == np.inf


def test_noise_without_step_has_offset_and_no_overshoot():
    response = measure_step_response(np.random.default_rng(0).normal(0.5, 0.2, 400), np.ones(400))
    assert np.isnan(response.overshoot)
    assert response.offset == pytest.approx(0.5, abs=0.06)


@pytest.mark.parametrize("failure_count", [0, 3, 20])
def test_rate_interval_matches_scipy(failure_count):
    expected = binomtest(failure_count, 20).proportion_ci(method="wilson")
    assert compute_rate_interval(np.arange(20) < failure_count) == pytest.approx(list(expected), abs=1e-6)


def test_rate_difference_interval_coverage_is_95_percent():
    draws = np.random.default_rng(0).random((2000, 200))
    intervals = [compute_rate_difference_interval(row < 0.3, (row > 0.1) & (row < 0.35)) for row in draws]
    assert np.mean([low < 0.05 < high for low, high in intervals]) == pytest.approx(0.95, abs=0.02)
