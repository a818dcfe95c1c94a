"""`feeler fit`: its options, its output, and the files that it creates."""

import json
import runpy
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import feeler
from feeler.cli.key_value_options import expand_repeated_options
from feeler.commands import fit as fit_command
from feeler.families.loader import load_family
from feeler.runs.new_files import create_files

ROOT = Path(__file__).parents[1]
SIMULATOR = """
import gymnasium
import numpy as np


class Oven(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (1,))
    action_space = gymnasium.spaces.Box(0, 1, (1,))

    def __init__(self):
        self.gain, self.ambient = 40.0, 20.0
        print("constructed")

    def reset(self, *, seed=None, options=None):
        self.rise = 0.0
        return np.float32([self.ambient]), {}

    def step(self, action):
        self.rise += 0.2 * (self.gain * float(action[0]) - self.rise)
        return np.float32([self.ambient + self.rise]), -abs(self.rise - 10), False, False, {}
"""
FAMILY = """gymnasium = "oven.py:Oven"
horizon = 40
period = 1.0

[parameters]
gain = { range = [20, 60] }  # degrees at full power
ambient = { range = [15, 25], per_log = true }
"""
TRUE_GAIN = 47.0
AMBIENTS = {"a.csv": 18.0, "b.csv": 22.0, "c.csv": 24.0}
COLUMNS = {"observation": "temperature", "action": "power"}
COLUMN_OPTIONS = ["--column", "observation=temperature", "action=power"]


@pytest.fixture(scope="module")
def source_directory(tmp_path_factory):
    """The oven's family, and three logs that are computed by convolution instead of its simulator."""
    directory = tmp_path_factory.mktemp("oven")
    (directory / "oven.py").write_text(SIMULATOR)
    (directory / "oven.toml").write_text(FAMILY)
    rng = np.random.default_rng(0)
    for name, ambient in AMBIENTS.items():
        power = rng.uniform(0, 1, 12).repeat(5)
        rise = np.convolve(power, np.append(0, 0.2 * TRUE_GAIN * 0.8 ** np.arange(60)))[:60]
        rows = np.column_stack([np.arange(60), ambient + rise + rng.normal(0, 0.05, 60), power])
        np.savetxt(directory / name, rows, "%.4f", ",", header="time (s),temperature,power", comments="")
    return directory


@pytest.fixture(autouse=True)
def working_directory(source_directory, tmp_path, monkeypatch):
    shutil.copytree(source_directory, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FEELER_THREADS", "1")


def read_files():
    """Return the content of each file under the working directory, and None for each directory."""
    paths = [path for path in Path().rglob("*") if "__pycache__" not in path.parts]
    return {path: path.read_bytes() if path.is_file() else None for path in paths}


def test_json_has_the_estimates_and_the_file_has_their_ranges(cli):
    options = ["--log", "a.csv", "b.csv", "--holdout", "c.csv", "--out", "new/fitted.toml", "--json"]
    status, stdout, stderr = cli("fit", "oven.toml", *COLUMN_OPTIONS, *options)
    assert status == 0, stderr
    result = json.loads(stdout, parse_constant=pytest.fail)
    gain, ambient = result["parameters"].values()
    assert gain["value"] == pytest.approx(TRUE_GAIN, rel=0.01)
    assert gain["identifiable"] is True
    assert gain["interval"][0] < gain["value"] < gain["interval"][1]
    assert ambient["per_log"] == pytest.approx(AMBIENTS, abs=0.2)
    assert {name: log["holdout"] for name, log in result["logs"].items()} == {"a.csv": 0, "b.csv": 0, "c.csv": 1}
    assert result["explains_data"] is True
    assert 0 < result["holdout_error"] < 0.03
    assert "100%" in stderr
    assert "constructed" in stderr

    assert sorted(map(str, Path("new").iterdir())) == [result["page"], result["out"]]
    checked = feeler.check("new/fitted.toml")["parameters"]
    assert checked["gain"]["range"] == gain["training_range"]
    assert 45 < checked["gain"]["range"][0] < TRUE_GAIN < checked["gain"]["range"][1] < 49
    assert checked["ambient"]["range"][0] < 18.1 < 21.9 < checked["ambient"]["range"][1]
    assert load_family("new/fitted.toml").config.parameters["ambient"].per_log


def test_table_has_the_estimates_and_the_verdict(cli):
    status, stdout, stderr = cli("fit", "--log", "a.csv", "oven.toml", "--out", "x.toml", "--quiet", *COLUMN_OPTIONS)
    assert status == 0, stderr
    name, value, *_ = stdout.splitlines()[1].split()
    assert (name, float(value)) == ("gain", pytest.approx(TRUE_GAIN, rel=0.01))
    assert "The model explains the data" in stdout
    assert "x.html" in stdout
    assert set(stderr.split()) <= {"constructed"}


def test_python_call_without_out_writes_nothing():
    files = read_files()
    result = feeler.fit("oven.toml", log=Path("a.csv"), columns=COLUMNS, progress=False)
    assert (result["out"], result["page"], result["holdout_error"]) == (None, None, None)
    assert read_files() == files


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ("--log a.csv typo.csv --out new/x.toml", "typo.csv: "),
        ("--log a.csv --holdout b.csv typo.csv --out new/x.toml", "typo.csv: "),
        ("--log a.csv missing.csv --out x.toml", "missing.csv: Cannot read the file"),
        ("--log a.csv --holdout copy.csv --out x.toml", "copy.csv has the same rows as a.csv"),
        ("--log a.csv a.csv --out x.toml", "a.csv has the same rows as a.csv"),
        ("--log a.csv --out oven.toml", "oven.toml exists"),
        ("--log a.csv --out notes.toml", "notes.html exists"),
        ("--log a.csv --out link.toml", "link.toml exists"),
        ("--log a.csv --out a.csv/x.toml", "Cannot write a.csv/x.toml"),
        ("--log a.csv --out x.html", "ends in .toml"),
    ],
)
def test_invalid_input_is_rejected_before_the_search(cli, options, expected_message):
    shutil.copy("a.csv", "copy.csv")
    Path("typo.csv").write_text(Path("b.csv").read_text().replace("\n7.0000,", "\n7.0000,l"))
    Path("notes.html").touch()
    Path("link.toml").symlink_to("absent.toml")
    files = read_files()
    with mock.patch.object(fit_command, "fit_family") as fit_family:
        status, stdout, stderr = cli("fit", "oven.toml", *options.split(), *COLUMN_OPTIONS)
    assert (status, stdout, fit_family.called) == (2, "", False)
    assert expected_message in stderr
    assert read_files() == files


def test_empty_list_of_logs_is_rejected():
    with pytest.raises(feeler.InputError, match="log is empty"):
        feeler.fit("oven.toml", log=[])


def test_interrupted_search_leaves_no_file():
    files = read_files()
    with mock.patch.object(fit_command, "fit_family", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        feeler.fit("oven.toml", log="a.csv", columns=COLUMNS, out="new/nested/x.toml")
    assert read_files() == files


def test_no_file_is_created_if_one_has_appeared():
    files = read_files()
    with pytest.raises(feeler.InputError, match=r"b\.csv exists"):
        create_files({Path("new/x.toml"): b"first", Path("b.csv"): b"second"}, "--out")
    assert read_files() == files


@pytest.mark.parametrize(
    ("line", "expected_line"),
    [
        ("fit f --log a b=1 --holdout c d --out e", "fit f --log a --log b=1 --holdout c --holdout d --out e"),
        ("fit f --log=a b --column x=1 y=2 --log c", "fit f --log=a --log b --column x=1 --column y=2 --log c"),
        ("estimate --log a.csv runs/demo", "estimate --log a.csv runs/demo"),
    ],
)
def test_only_fit_takes_several_logs_after_one_flag(line, expected_line):
    assert expand_repeated_options(line.split()) == expected_line.split()


@pytest.mark.slow
def test_rod_outside_the_family_is_fitted_and_controlled():
    runpy.run_path(str(ROOT / "examples/record_rod.py"), run_name="__main__")
    result = feeler.fit("pendulum", log="rod.csv", holdout="rod-test.csv", out="rod.toml", progress=False)
    assert result["parameters"]["length"]["value"] == pytest.approx(8, rel=0.005)
    run = feeler.train("rod.toml", out="run", progress=False, report=False)
    assert feeler.eval(run, task={"length": 8})["splits"]["task"]["score"] > 0.93
