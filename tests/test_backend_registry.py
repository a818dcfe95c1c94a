"""The registry of simulator back ends, and the keys, paths and source files that each kind declares."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

import feeler
from feeler.families.checksums import find_changed_files, list_simulator_files
from feeler.families.loader import load_family
from feeler.families.schema import FamilyConfig

# The schema is composed at import, so the toy back end is registered in a new process.
TOY_SCRIPT = """
import json, sys
from feeler.simulators import registry

registry.BACKENDS["toy"] = "toy_backend:ToyDefinition"

import feeler
from feeler.families.loader import load_family

def get_error(function, argument):
    try:
        function(argument)
    except feeler.InputError as error:
        return str(error)

family = load_family(sys.argv[1])
imported = [name for name in ("mujoco", "gymnasium", "feeler.simulators.jax.backend") if name in sys.modules]
env = feeler.make(family, {"speed": 2})
env.reset(seed=0)
print(json.dumps({
    "imported": imported,
    "effect": feeler.check(family)["parameters"]["speed"]["effect"],
    "observation": env.step([0.5])[0].tolist(),
    "declaration": family.config.model_dump(mode="json", exclude_defaults=True),
    "files": list(family.simulator_checksums),
    "mapped_path": family.config.map_paths(str.upper).toy,
    "config_groups": [group.__name__ for group in registry.list_config_groups()],
    "own_setting_error": get_error(family.backend.select_training_backend, {"toy.threads": 2}),
    "other_setting_error": get_error(load_family("puck").backend.select_training_backend, {"toy.threads": 2}),
    "key_error": get_error(load_family, {"base": "puck", "offset": 1}),
}))
"""


@pytest.fixture(scope="module")
def toy_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("toy").resolve()
    (directory / "start.txt").write_text("3")
    (directory / "toy.toml").write_text('toy = "start.txt"\noffset = 0.5\nparameters.speed = { range = [1, 2] }')
    return directory


@pytest.fixture(scope="module")
def toy_results(toy_directory):
    command = [sys.executable, "-c", TOY_SCRIPT, toy_directory / "toy.toml"]
    return json.loads(subprocess.check_output(command, cwd=Path(__file__).parent))


def test_new_backend_passes_check(toy_results):
    assert toy_results["effect"] == "seen"


def test_new_backend_steps_with_its_keys(toy_results):
    assert toy_results["observation"] == [3 + 0.5 + 2 * 0.5]


def test_unused_simulators_are_not_imported(toy_results):
    assert toy_results["imported"] == []


def test_new_backend_keys_are_stored_flat(toy_results, toy_directory):
    expected = {"toy": "start.txt", "offset": 0.5, "folder": str(toy_directory)}
    assert toy_results["declaration"] == expected | {"parameters": {"speed": {"range": [1, 2]}}}


def test_new_backend_files_have_checksums(toy_results, toy_directory):
    assert toy_results["files"] == [str(toy_directory / "start.txt")]


def test_new_backend_paths_are_mapped(toy_results):
    assert toy_results["mapped_path"] == "START.TXT"


def test_new_backend_config_group_is_listed(toy_results):
    assert "ToyConfig" in toy_results["config_groups"]


def test_new_backend_accepts_its_setting(toy_results):
    assert toy_results["own_setting_error"] is None


def test_other_backend_rejects_new_setting(toy_results):
    assert "toy.threads does not apply" in toy_results["other_setting_error"]


def test_other_backend_rejects_new_key(toy_results):
    assert "offset does not apply to a jax simulator" in toy_results["key_error"]


def test_mjx_setting_is_rejected_without_mujoco_model():
    with pytest.raises(feeler.InputError, match=r"runs on MJX\. Remove mujoco\.backend"):
        load_family("puck").backend.select_training_backend({"mujoco.backend": "mjx"})


@pytest.mark.parametrize(
    ("keys", "changes"),
    [
        ({"mujoco": "a.xml", "objective": "b.py:Goal"}, {"mujoco": "/mirror/a.xml", "objective": "/mirror/b.py:Goal"}),
        ({"mujoco": "a.xml", "objective": "builtin:ant"}, {"mujoco": "/mirror/a.xml"}),
        ({"gymnasium": "plant:Valve-v0", "setter": "b.py:assign"}, {"setter": "/mirror/b.py:assign"}),
        ({"gymnasium": dict, "folder": "plants"}, {"folder": "/mirror/plants"}),
    ],
)
def test_map_paths_changes_only_paths(keys, changes):
    assert FamilyConfig(**keys).map_paths("/mirror/{}".format) == FamilyConfig(**keys | changes)


def test_unknown_builtin_objective_suggests_nearest_id():
    with pytest.raises(feeler.InputError, match="Did you mean 'builtin:hopper'"):
        load_family({"base": "hopper", "objective": "builtin:hoper"})


def test_simulator_files_include_package_mesh(tmp_path):
    model_path = tmp_path / "parts/urdf/arm.urdf"
    mesh_path = tmp_path / "parts/meshes/link.obj"
    for path in (model_path, mesh_path):
        path.parent.mkdir(parents=True)
    model_path.write_text('<robot><mesh filename="package://parts/meshes/link.obj"/></robot>')
    mesh_path.touch()
    assert list_simulator_files(FamilyConfig(mujoco=str(model_path))) == [model_path, mesh_path]


@pytest.mark.parametrize(("name", "attribute"), [("arm.toml", "file_checksums"), ("arm.xml", "simulator_checksums")])
def test_edit_after_loading_is_detected(tmp_path, name, attribute):
    (tmp_path / "arm.toml").write_text('mujoco = "arm.xml"\nobjective = "builtin:half-cheetah"')
    (tmp_path / "arm.xml").write_text(
        '<mujoco><worldbody><body><joint name="j"/><geom size="1"/></body></worldbody>'
        '<actuator><motor joint="j" ctrlrange="-1 1"/></actuator></mujoco>'
    )
    family = load_family(tmp_path / "arm.toml")
    path = (tmp_path / name).resolve()
    path.write_text(path.read_text() + "\n")
    assert find_changed_files(getattr(family, attribute)) == [str(path)]
