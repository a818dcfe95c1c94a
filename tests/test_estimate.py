"""`feeler estimate` on a trained agent."""

import json

import pytest

import feeler

LENGTH = 2.0


def record_log(agent, length, path, max_steps):
    """Run `agent` for its probe and two episodes on a pendulum of `length`, and write the log to `path`."""
    env = feeler.make("pendulum", {"length": length})
    rows = ["episode,obs_0,obs_1,obs_2,action"]
    agent.forget()
    for episode in range(3):
        observation, _ = env.reset(seed=episode)
        agent.reset()
        for _ in range(max_steps):
            action = agent.act(observation)
            rows.append(",".join(map(str, [episode, *observation, *action])))
            if agent.wants_reset:
                break
            observation, *_ = env.step(action)
    path.write_text("\n".join(rows))


@pytest.fixture(scope="module")
def agent(adapt_run):
    return feeler.load(adapt_run)


@pytest.fixture(scope="module")
def recording(agent, tmp_path_factory):
    """The path of a log that is longer than one replay chunk, and the agent's online estimate at its end."""
    path = tmp_path_factory.mktemp("logs") / "log.csv"
    record_log(agent, LENGTH, path, max_steps=600)
    return path, agent.estimate()["parameters"]["length"]


def test_estimate_from_log_matches_online_estimate(agent, recording):
    path, expected = recording
    actual = feeler.estimate(agent, log=path)["parameters"]["length"]
    assert actual["value"] == pytest.approx(expected["value"], abs=1e-3)
    assert actual["interval"] == pytest.approx(expected["interval"], abs=1e-3)


def test_cli_prints_estimate_as_json(adapt_run, recording, cli):
    status, stdout, _ = cli("estimate", adapt_run, "--log", recording[0], "--json")
    assert status == 0
    result = json.loads(stdout)
    assert result["steps"] == 1211
    assert result["episodes"] == 3
    assert result["parameters"]["length"]["value"] == pytest.approx(LENGTH, abs=0.5)


def test_out_of_range_length_is_reported_as_unfamiliar(adapt_run, agent, tmp_path, cli):
    record_log(agent, 12, tmp_path / "log.csv", max_steps=100)
    assert "UNFAMILIAR" in cli("estimate", adapt_run, "--log", "log.csv")[1]


def test_missing_log_exits_with_status_2(adapt_run, cli):
    assert cli("estimate", adapt_run, "--log", "absent.csv")[0] == 2
