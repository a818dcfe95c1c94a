"""The `feeler` command: its options, output and exit status."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import feeler

TRAIN_COMMAND = "train puck --method blind --config settings.toml --set learner.epochs=2 learner.activation=tanh"


@pytest.fixture(scope="module")
def help_process():
    command = [sys.executable, "-X", "importtime", "-m", "feeler", "--help"]
    return subprocess.run(command, capture_output=True, text=True, check=True)


@pytest.fixture
def train(cli):
    """A function that runs `TRAIN_COMMAND` with more arguments."""
    Path("settings.toml").write_text("steps = '5k'\n[learner]\nhidden = [8]\nepochs = 3\n")
    return lambda *arguments: cli(*TRAIN_COMMAND.split(), *arguments)


@pytest.fixture(scope="module")
def puck_run(tmp_path_factory):
    settings = {"learner.hidden": 8, "learner.epochs": 2, "learner.activation": "tanh"}
    directory = tmp_path_factory.mktemp("puck") / "run"
    return feeler.train("puck", method="blind", steps="5k", settings=settings, out=directory, progress=False)


def test_help_lists_commands(help_process):
    assert "train" in help_process.stdout


def test_help_imports_no_slow_library(help_process):
    imported = {line.split("|")[-1].strip() for line in help_process.stderr.splitlines()}
    assert imported & {"typer", "jax", "numpy", "pydantic"} == {"typer"}


def test_train_combines_options_with_config_file(train):
    _, stdout, _ = train("--task", "mass=1.1", "friction=0.2")
    config = feeler.Run.open(stdout.strip()).config
    learner = config["settings"]["learner"]
    assert (learner["hidden"], learner["epochs"], learner["activation"]) == ([8], 2, "tanh")
    assert config["settings"]["steps"] == 5000
    assert config["task"] == {"mass": 1.1, "friction": 0.2}


def test_train_prints_progress_to_stderr(train):
    status, stdout, stderr = train()
    assert (status, stdout) == (0, "runs/puck-blind-0\n")
    assert "policy" in stderr


def test_quiet_train_prints_only_unused_directory(train, puck_run):
    shutil.copytree(puck_run, "runs/puck-blind-0")
    assert train("--quiet") == (0, "runs/puck-blind-0-2\n", "")


def test_eval_json_has_every_split(cli, puck_run):
    splits = json.loads(cli("eval", puck_run, "--episodes", 20, "--json")[1])["splits"]
    assert list(splits) == ["slippery", "heavy", "test"]
    assert splits["test"]["episodes"] == 20
    assert splits["test"]["worst10"] <= splits["test"]["interval"][0] <= splits["test"]["mean"]


def test_eval_table_of_one_split_matches_full_result(cli, puck_run):
    score = feeler.eval(puck_run, episodes=20)["splits"]["heavy"]["score"]
    assert f"{score:.3f}" in cli("eval", puck_run, "--episodes", 20, "--split", "heavy")[1]


@pytest.mark.parametrize("group", ["families", "methods", "selectors"])
def test_list_prints_every_name(cli, group):
    stdout = cli("list")[1]
    assert [name for name in feeler.list()[group] if name not in stdout] == []


def test_list_prints_settings(cli):
    assert "learner.rollout_steps" in cli("list", "--settings")[1]


def test_every_setting_has_description(cli):
    settings = json.loads(cli("list", "--json")[1])["settings"]
    assert [name for name, setting in settings.items() if not setting["description"]] == []


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("pendulm", "Did you mean 'pendulum'"),
        ("missing.toml", "Cannot read missing.toml"),
        ("pendulum --method alepi", "Did you mean 'al-epi'"),
        ("pendulum --selector lcb", "Did you mean 'gp-lcb'"),
        ("pendulum --method blind --set probe.selector=gird", "Did you mean 'grid'"),
        ("pendulum --set learner.env=4", "Did you mean 'learner.envs'"),
        ("pendulum --set epochs=4", "Did you mean 'learner.epochs'"),
        ("pendulum --set learner.activation=tan", "Did you mean 'tanh'"),
        ("pendulum --set learner.envs=0", "greater than or equal to 1"),
        ("pendulum --set learner.envs=2.5", "learner.envs = '2.5'"),
        ("pendulum --set learner.hidden=64,0", "learner.hidden"),
        ("pendulum --set learner.discount=1.5", "less than or equal to 1"),
        ("pendulum --set learner.learning_rate=nan", "learner.learning_rate"),
        ("pendulum --set learner.minibatch=99999", "16,384 or less"),
        ("pendulum --set learner.envs=60000 learner.rollout_steps=9000", "over the limit"),
        ("pendulum --set learner.envs", "name=value"),
        ("pendulum --set probe.length=0", "probe.length"),
        ("puck --method al-epi --set probe.length=13", "12 or less"),
        ("pendulum --method al-epi --set probe.steps=20", "needs at least"),
        ("pendulum --method al-epi --steps 1M --set probe.steps=2M", "Raise --steps"),
        ("pendulum --method al-epi --steps 1M --set policy.steps=1M", "add up to"),
        ("pendulum --method blind --steps 0", "needs at least"),
        ("pendulum --steps -5", "steps = "),
        ("pendulum --steps lots", "2e6"),
        ("pendulum --steps 1e99", "steps = "),
        ("pendulum --seed -1", "seed = -1"),
        ("pendulum --task lenght=2", "Did you mean 'length'"),
        ("pendulum --task l=2", "Did you mean 'length'"),
        ("pendulum --task length=0", "above 0"),
        ("pendulum --task length=inf", "finite"),
        ("pendulum --task length=long", "not a number"),
        ("pendulum --config nowhere.toml", "Cannot read"),
        ("pendulum --from nowhere@5", "is not a run"),
    ],
)
def test_invalid_train_arguments_exit_with_status_2_before_writing(cli, arguments, message):
    status, stdout, stderr = cli("train", *arguments.split())
    assert (status, stdout) == (2, "")
    assert message in stderr
    assert len(stderr.splitlines()) == 1
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (" --split lng", "Did you mean 'long'"),
        (" --task mas=2", "Did you mean 'mass'"),
        (" --episodes 0", "episodes = 0"),
        (" --family cartpole", "cartpole"),
        ("@7", "no checkpoint at 7"),
        ("/elsewhere", "is not a run"),
    ],
)
def test_invalid_eval_arguments_exit_with_status_2(cli, pendulum_run, arguments, message):
    status, _, stderr = cli("eval", *f"{pendulum_run}{arguments}".split())
    assert status == 2
    assert message in stderr
