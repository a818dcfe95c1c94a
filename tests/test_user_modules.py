"""Isolation of the user's modules between directories and versions."""

import hashlib
import importlib
import sys

import gymnasium_test_envs
import pytest

from feeler.families.loader import load_family
from feeler.methods.settings import create_default_settings
from feeler.runs.provenance import compute_file_checksums

SOURCE = """
import os, time
import gymnasium, numpy as np
{top_import}

class Plant(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Box(-1, 1, (2,))

    def reset(self, *, seed=None, options=None):
        return np.zeros(2), {{}}

    def step(self, action):
        {step_import}
        time.sleep(0.001)
        return np.array([GAIN, os.getpid()]), 0.0, False, False, {{}}
"""


@pytest.fixture(autouse=True)
def restore_import_state(monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    yield
    for name in ("units", "plant_module"):
        sys.modules.pop(name, None)


def write_family(directory, gain, reference="plant_module.py:Plant", is_lazy=False):
    directory.mkdir(exist_ok=True)
    statement = "from units import GAIN"
    source = SOURCE.format(top_import="" if is_lazy else statement, step_import=statement if is_lazy else "")
    (directory / "plant_module.py").write_text(source)
    (directory / "units.py").write_text(f"GAIN = {gain}")
    (directory / "family.toml").write_text(f'gymnasium = "{reference}"\nhorizon = 5')
    return directory / "family.toml"


def step_once(family, env_count=1):
    return gymnasium_test_envs.step_batch(family, tasks=[[]] * env_count).observation


@pytest.mark.parametrize("is_lazy", [False, True])
@pytest.mark.parametrize("reference", ["plant_module.py:Plant", "plant_module:Plant"])
def test_each_directory_imports_its_own_module(tmp_path, reference, is_lazy):
    families = [load_family(write_family(tmp_path / str(gain), gain, reference, is_lazy)) for gain in (1, 2)]
    assert [step_once(family)[0, 0] for family in families * 2] == [1, 2, 1, 2]


@pytest.mark.parametrize("reference", ["plant_module.py:Plant", "plant_module:Plant"])
def test_edited_module_is_reloaded_for_new_family(tmp_path, reference):
    gains = [step_once(load_family(write_family(tmp_path, gain, reference)))[0, 0] for gain in (1, 2)]
    assert gains == [1, 2]


def test_module_of_calling_script_does_not_shadow_module_of_simulator(tmp_path):
    write_family(tmp_path / "script", 1)
    sys.path.insert(0, str(tmp_path / "script"))
    script_units = importlib.import_module("units")
    assert step_once(load_family(write_family(tmp_path / "simulator", 2)))[0, 0] == 2
    assert sys.modules["units"] is script_units


def test_module_imported_by_calling_script_is_not_executed_again(tmp_path):
    path = write_family(tmp_path, 1)
    sys.path.insert(0, str(tmp_path))
    importlib.import_module("units").GAIN = 7
    assert step_once(load_family(path))[0, 0] == 7


@pytest.mark.parametrize("passes_class", [False, True])
def test_edit_after_loading_reaches_no_process(tmp_path, monkeypatch, passes_class):
    monkeypatch.setenv("FEELER_THREADS", "2")
    family_config = write_family(tmp_path, 1, is_lazy=not passes_class)
    if passes_class:
        sys.path.insert(0, str(tmp_path))
        family_config = {"gymnasium": importlib.import_module("plant_module").Plant, "horizon": 5}
    family = load_family(family_config)
    (tmp_path / "units.py").write_text("GAIN = 22")
    (tmp_path / "plant_module.py").write_text((tmp_path / "plant_module.py").read_text().replace("[GAIN", "[-GAIN"))
    gains, process_ids = step_once(family, 2).T
    assert gains.tolist() == [1, 1]
    assert len(set(process_ids)) == 2


def test_recorded_checksum_is_of_loaded_code(tmp_path):
    family = load_family(write_family(tmp_path, 1))
    (tmp_path / "units.py").write_text("GAIN = 2")
    recorded = compute_file_checksums(family, create_default_settings())["simulator"]
    assert recorded[str(tmp_path / "units.py")] == hashlib.sha256(b"GAIN = 1").hexdigest()
