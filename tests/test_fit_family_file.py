"""The family file that `feeler fit` writes, from given estimates."""

import math
import shutil
import tomllib
from pathlib import Path

import pytest
from gymnasium.envs.classic_control import PendulumEnv
from hypothesis import given
from hypothesis import strategies as st

import feeler
from feeler.core.parameter_space import Parameter
from feeler.families.loader import load_family
from feeler.identification.fitting.family_file import FamilyFileEditor, narrow_parameter
from feeler.identification.fitting.result import ParameterFit
from feeler.utils.dicts import flatten_dict

EXAMPLES = Path(__file__).parents[1] / "examples"
WILDCARD_RANGES = {"observation.bias.0": (0.1, 0.2), "observation.bias.1": (0.3, 0.4), "observation.bias.2": (2, 3)}
LAYOUTS = {
    "inline": """
[parameters]  # note-1
# note-2
length = { range = [1, 2] }  # note-3
"observation.bias.*" = { range = [0, 1] }  # note-4
mass = { range = [3, 3] }

# note-5
[splits.long]
length = { range = [2, 3] }
[splits.heavy]
mass = { range = [4, 5] }
""",
    "subtables": """
[parameters.length]  # note-1
range = [
    1,  # note-2
    2,
]
[splits.long.length]  # note-3
range = [2, 3]
[parameters.observation.bias."*"]  # note-4
range = [0, 1]
[splits.heavy]
mass.range = [4, 5]
# note-5
[parameters.mass]
range = [3, 3]""",
    "dotted": """
[parameters]  # note-1
length.range = [1, 2]  # note-2
observation.bias."*".range = [0, 1]  # note-3
mass = { range = [3, 3] }
observation.bias."*".check = true
length.check = true
[splits]  # note-4
long.length.range = [2, 3]  # note-5
heavy = { mass = { range = [4, 5] } }
""",
    "top-level-dotted": """
parameters.length.range = [1, 2]  # note-1 note-2
splits.long.length.range = [2, 3]  # note-3
parameters."observation.bias.*" = { range = [0, 1] }  # note-4
parameters.mass = { range = [3, 3] }
splits.heavy.mass.range = [4, 5]
horizon = 50  # note-5
""",
    "top-level-inline": """
# note-1 note-2 note-3
parameters = { length = { range = [1, 2] }, "observation.bias.*" = { range = [0, 1] }, mass.range = [3, 3] }  # note-4
splits = { long = { length = { range = [2, 3] } }, heavy = { mass = { range = [4, 5] } } }  # note-5
""",
}


def create_estimate(declared, training_range, is_identifiable=True):
    return ParameterFit(declared, sum(training_range) / 2, training_range, training_range, is_identifiable)


def write_fitted(source, output_path, ranges, header_lines=()):
    """Write and load the file for `ranges`. A varying parameter that `ranges` omits is not identifiable."""
    family = load_family(source)
    estimates = [
        create_estimate(item, ranges.get(item.name, (item.low, item.high)), item.name in ranges)
        for item in family.parameter_space.parameters
        if item.high > item.low
    ]
    content = FamilyFileEditor.create(family, output_path).render_file(estimates, header_lines)
    output_path.parent.mkdir(parents=True, exist_ok=True)
    output_path.write_bytes(content)
    return load_family(output_path)


def get_ranges(family):
    return {item.name: (item.low, item.high) for item in family.parameter_space.parameters}


@pytest.mark.parametrize("simulator", ['jax = "pendulum"', 'base = "pendulum-wide"'])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_ranges_are_replaced_and_comments_are_kept_in_every_layout(layout, simulator, tmp_path):
    source_path = tmp_path / "source.toml"
    source_path.write_text(simulator + LAYOUTS[layout].replace("\n", "\r\n"), "utf-8-sig")
    fitted = write_fitted(source_path, tmp_path / "fitted.toml", {"length": (7.99, 8.01)} | WILDCARD_RANGES)
    assert get_ranges(fitted) == {"length": (7.99, 8.01), "mass": (3, 3)} | WILDCARD_RANGES
    assert list(fitted.splits) == ["heavy"]
    assert fitted.unchecked_names >= {"length"}
    assert "observation.bias.2" not in fitted.unchecked_names
    text = (tmp_path / "fitted.toml").read_text()
    assert [number for number in range(1, 6) if f"note-{number}" not in text] == []


def test_builtin_family_keeps_only_splits_that_apply(tmp_path):
    fitted = write_fitted("pendulum", tmp_path / "fitted.toml", {"length": (2.4, 3.8)})
    assert list(fitted.splits) == ["medium"]
    fitted = write_fitted("puck", tmp_path / "puck.toml", {"mass": (1.0, 1.1)})
    assert list(fitted.splits) == ["slippery"]
    assert get_ranges(fitted) == {"mass": (1.0, 1.1), "friction": (0.15, 0.45)}


def test_base_is_inlined_under_the_users_settings(tmp_path):
    source_path = tmp_path / "source.toml"
    source_path.write_text('base = "hopper"\n[settings.learner]\nenvs = 8\n')
    source = load_family(source_path)
    fitted = write_fitted(source_path, tmp_path / "new/fitted.toml", {"body.torso.mass": (1.1, 1.3)})
    assert get_ranges(fitted) == get_ranges(source) | {"body.torso.mass": (1.1, 1.3)}
    assert (list(source.splits), list(fitted.splits)) == (["heavy"], [])
    settings = flatten_dict(fitted.config.settings)
    assert settings == source.config.settings
    assert (settings["learner.envs"], settings["learner.epochs"]) == (8, 5)


def test_options_are_kept(tmp_path):
    parameters = {
        "length": {"scale": [0.5, 2], "log": True},
        "gravity": {"range": [1, 20], "log": True},
        "mass": {"range": [1, 9], "whole": True},
        "action.delay": {"range": [0, 4]},
        "observation.bias.*": {"range": [0, 1], "tied": True},
    }
    ranges = {"length": (3, 4), "gravity": (0, 2), "mass": (2, 3), "action.delay": (6, 6), "observation.bias.*": (1, 2)}
    fitted = write_fitted({"jax": "pendulum", "parameters": parameters}, tmp_path / "fitted.toml", ranges)
    assert fitted.parameter_space.parameters == (
        Parameter("length", 3, 4, relative=True, log=True),
        Parameter("gravity", 0, 2),
        Parameter("mass", 2, 3, integer=True),
        Parameter("action.delay", 6, 6, integer=True),
        Parameter("observation.bias.*", 1, 2),
    )


@pytest.mark.parametrize("output_name", ["project/model/fitted.toml", "project/results/new/fitted.toml"])
def test_relative_paths_follow_the_output_directory(output_name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source_path = shutil.copytree(EXAMPLES / "reacher", Path("project/model")) / "reacher.toml"
    source_path.write_text(source_path.read_text() + 'selector = "parts/custom.py:Custom"\n')
    write_fitted(source_path, Path(output_name), {"joint.elbow.damping": (1.5, 2.5)})
    Path("project").rename("moved")
    fitted = load_family(output_name.replace("project", "moved"))
    assert fitted.config.base_directory == tmp_path / "moved/model"
    assert fitted.config.settings["selector"] == str(tmp_path / "moved/model/parts/custom.py:Custom")
    assert get_ranges(fitted)["joint.elbow.damping"] == (1.5, 2.5)
    assert get_ranges(fitted)["joint.shoulder.damping"] == (0.3, 3.0)
    assert list(fitted.splits) == ["overloaded"]


def test_header_text_stays_a_comment(tmp_path):
    write_fitted("pendulum", tmp_path / "fitted.toml", {}, ["log\nhorizon = 1\r\x00\x7f\udc80.csv"])
    assert "horizon" not in tomllib.loads((tmp_path / "fitted.toml").read_text())


def test_class_is_written_by_name_if_it_can_be_imported(tmp_path):
    class LocalPendulum(PendulumEnv):
        pass

    family = {"horizon": 20, "arguments": {"g": 9.0}, "parameters": {"m": {"range": [0.5, 2.0]}}}
    fitted = write_fitted(family | {"gymnasium": PendulumEnv}, tmp_path / "fitted.toml", {"m": (1, 1.5)})
    assert (fitted.config.arguments, get_ranges(fitted)) == ({"g": 9.0}, {"m": (1, 1.5)})
    with pytest.raises(feeler.InputError, match="would not load"):
        write_fitted(family | {"gymnasium": LocalPendulum}, tmp_path / "new/local.toml", {})
    assert [path.name for path in tmp_path.iterdir()] == ["fitted.toml"]


@given(low=st.floats(-1e12, 1e12, allow_subnormal=False), width=st.floats(1e-12, 1e12))
def test_rounded_range_contains_the_range_and_keeps_its_signs(low, width):
    high = low + width
    narrowed = narrow_parameter(create_estimate(Parameter("a", 0.5, 2), (low, high)))
    tolerance = 0.01 * (high - low) + 2 * math.ulp(abs(low) + abs(high))
    assert low - tolerance <= narrowed.low <= low
    assert high <= narrowed.high <= high + tolerance
    assert (narrowed.low > 0, narrowed.high < 0) == (low > 0, high < 0)
