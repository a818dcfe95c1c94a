"""The stored format is independent of the code's names, field order and modules."""

import json
import re
from pathlib import Path
from typing import ClassVar, NamedTuple

import equinox as eqx
import numpy as np
import pytest
import safetensors
from hypothesis import given
from hypothesis import strategies as st

import feeler
from feeler.methods.registry import get_controller_types
from feeler.serialization.agent import load_controller, save_controller
from feeler.serialization.documents import FORMAT_VERSION
from feeler.serialization.training_state import SavedTrainingState, write_training_state
from feeler.serialization.tree_codec import flatten_by_key

CURRENT_RUNS = Path(__file__).parent / "saved" / f"format-{FORMAT_VERSION}"
AGENT_DIRECTORIES = sorted(path.parent for path in CURRENT_RUNS.rglob("agent.json"))


class Pair(NamedTuple):
    first: float
    second: float


class SwappedPair(NamedTuple):
    second: float
    first: float


class RenamedPair(NamedTuple):
    STORAGE_KEYS = {"head": "first"}
    head: float
    second: float


class Triple(NamedTuple):
    first: float
    second: float
    third: float


class Layer(eqx.Module):
    weight: np.ndarray
    bias: np.ndarray


class SwappedLayer(eqx.Module):
    STORAGE_KEYS: ClassVar = {"offset": "bias"}
    offset: np.ndarray
    weight: np.ndarray


def save_then_restore(directory, state, template):
    write_training_state(directory / "state.safetensors", {}, state)
    return SavedTrainingState(directory / "state.safetensors").restore(template)


def test_swapped_fields_keep_their_values(tmp_path):
    assert save_then_restore(tmp_path, Pair(1, 2), SwappedPair(0, 0))._asdict() == {"first": 1, "second": 2}


def test_renamed_field_keeps_its_storage_key(tmp_path):
    assert save_then_restore(tmp_path, Pair(1, 2), RenamedPair(0, 0)).head == 1


def test_module_fields_are_restored_by_key(tmp_path):
    restored = save_then_restore(tmp_path, Layer(np.ones(2), np.full(2, 5.0)), SwappedLayer(np.zeros(2), np.zeros(2)))
    assert restored.offset.tolist() == [5, 5]


def test_missing_key_is_refused(tmp_path):
    with pytest.raises(feeler.InputError, match="the key third is missing"):
        save_then_restore(tmp_path, Pair(1, 2), Triple(0, 0, 0))


def test_other_shape_is_refused(tmp_path):
    with pytest.raises(feeler.InputError, match=r"weight has shape \(2,\), expected \(3,\)"):
        save_then_restore(tmp_path, Layer(np.ones(2), np.ones(2)), Layer(np.ones(3), np.ones(2)))


def test_user_type_is_restored_without_a_template(tmp_path):
    assert type(save_then_restore(tmp_path, [Pair(1, 2)], [])[0]) is Pair


KEYS = st.sampled_from([1, "1", "a", "a.b", "b", (1, 2)])
VALUES = st.none() | st.integers() | st.text(max_size=3) | st.integers(0, 99).map(np.int32)
TREES = st.recursive(VALUES, lambda item: st.lists(item) | st.tuples(item, item) | st.dictionaries(KEYS, item))


@given(TREES)
def test_containers_round_trip(tmp_path_factory, tree):
    assert repr(save_then_restore(tmp_path_factory.getbasetemp(), tree, None)) == repr(tree)


@pytest.mark.parametrize("directory", AGENT_DIRECTORIES, ids=lambda path: str(path.relative_to(CURRENT_RUNS)))
def test_stored_agent_keys_are_unchanged(directory, tmp_path):
    """A renamed field fails here. Declare its storage key, or add a format and a migration."""
    controller = load_controller(directory)
    save_controller(controller, tmp_path)
    assert json.loads((tmp_path / "agent.json").read_text()) == json.loads((directory / "agent.json").read_text())
    with safetensors.safe_open(directory / "agent.safetensors", "numpy") as file:
        assert set(flatten_by_key(controller)) == set(file.keys())


def test_every_controller_kind_has_a_saved_agent():
    kinds = {json.loads((path / "agent.json").read_text())["blueprint"]["kind"] for path in AGENT_DIRECTORIES}
    assert kinds == set(get_controller_types())


@pytest.mark.parametrize("path", sorted(CURRENT_RUNS.glob("*/state.safetensors")), ids=lambda path: path.parent.name)
def test_training_state_names_no_class_or_module(path):
    with safetensors.safe_open(path, "numpy") as file:
        layout = json.dumps(json.loads(file.metadata()["layout"])["state"])
    assert not re.search(r"feeler|optax|\"[A-Z][a-z]+[A-Z]", layout)
