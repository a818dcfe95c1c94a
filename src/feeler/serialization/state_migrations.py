"""Migration of training states. Format 1 had none, and format 2 stored values by position.

The tables give the format 3 key of each position. They describe files that exist, so they never change.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
from jaxtyping import PyTree

from feeler.serialization.tree_codec import Document, Record, find_user_type, get_item, list_storage_keys, to_document

_RECORD_KEYS = {
    "AdaptMemory": "history filter_state posterior cusum step_count is_restarted",
    "Anchors": "snapshot action last_change",
    "BeliefState": "ood_detector threshold_calibration trial_prefixes estimator_optimizer_state "
    "predictor_optimizer_state",
    "BetaState": "shapes trials return_quantiles iterations",
    "BoundState": "dataset scales iterations",
    "BoundsState": "bounds totals counts return_quantiles",
    "BudgetState": "inner visited iterations seed",
    "Buffer": "points last_visit bins trajectories transitions",
    "CalibrationState": "best_controller search tasks seeds regression_seeds",
    "Carry": "env_state trials",
    "Learner": "critic actor_optimizer_state critic_optimizer_state",
    "MixtureState": "trials means cholesky_factors progress iterations seed",
    "Openings": "sequences count",
    "PolicyState": "controller algorithm_state collector_state selector_state learning_rate_scale auxiliary_state",
    "Pool": "mean precision",
    "Predictors": "unconditioned_model conditioned_model input_normalizer change_normalizer "
    "unconditioned_optimizer_state conditioned_optimizer_state",
    "ProbeMemory": "observation trajectory embedding is_over is_restarted",
    "ProbeState": "controller behavior_controller algorithm_state predictors reward_normalizer buffer vine_snapshots "
    "selector_state points shared_seeds",
    "ProgressState": "centers moments scales candidates probabilities iterations seed",
    "RecurrentMemory": "observation action hidden_state",
    "RegressionState": "teacher optimizer_state",
    "Sequences": "histories posterior true_parameters trial_done weight",
    "Slots": "controller_state task privileged episode_return episode_count task_count steps_until_truncation",
    "State": "simulation_state tasks seeds step_count observation",
    "Trajectory": "observations actions step_count",
    "Transitions": "inputs change weight",
    "Watch": "cusum max_cusum max_cusum_history trial_count",
    "WeightsState": "base_controller tasks seeds searches",
    "Yardstick": "pending low_quantile high_quantile",
    "feeler.agents.window.Window": "observations actions step_count",
    "feeler.selectors.gp.Window": "points returns ages weights",
}
_MODULE_KEY_ORDER = (  # noqa: SIM905
    "estimator ood_detector probe encoder policy search_result normalizer normalizers actor network log_std "
    "observation_normalizer return_normalizer log_forgetting_rates posterior_head predictor interval_scale threshold "
    "input_projection recurrent_weights privileged_encoder head members log_weight_offset table hash_weights "
    "mean variance count std coefficients intercept tasks weights biases"
).split()
"""The fields of every module were stored in this relative order."""
_USER_DEFINED_KEYS = ("selector_state", "simulation_state")
"""Modules under these keys are the user's. Their fields were stored in the order of their declaration."""


@dataclass(frozen=True)
class PositionalRecord:
    """A named tuple in format 2."""

    values: tuple[Document, ...]
    module_name: str
    name: str


@dataclass(frozen=True)
class PositionalLeaves:
    """The leaves of a module in format 2."""

    values: list[Document]


def migrate_training_state(state: Document, stored_format: int | None, template: PyTree) -> Document:
    """Return `state` in the current format.

    Args:
        state: The stored document.
        stored_format: Its format. Format 2 did not state one.
        template: A new state of the same phase, which gives the number of layers and the user's field names.

    Raises:
        ValueError: If `state` does not fit `template`.
    """
    if stored_format is None:
        return _add_keys(state, to_document(template), is_user_defined=False)
    return state


def _add_keys(node: Document, template: Document, is_user_defined: bool) -> Document:
    match node:
        case PositionalLeaves():
            keys = list(template.fields) if isinstance(template, Record) else []
            if len(keys) != len(node.values):
                raise ValueError(f"a module has {len(node.values)} arrays, expected {len(keys)}")
            return Record(dict(zip(keys if is_user_defined else _sort_module_keys(keys), node.values, strict=True)))
        case PositionalRecord(name="ScaleByAdamState") if not is_user_defined:
            return _unflatten_moments(node, template)
        case PositionalRecord(name="State", values=(PositionalRecord(name="MjxState"), *_)):
            return None  # MJX's arrays differ between its releases, so new trials start
        case PositionalRecord(name="State", values=((PositionalRecord(name="MjxState"), _), *_)):
            return None
        case PositionalRecord():
            return _convert_record(node, template, is_user_defined)
        case dict():
            templates = template if isinstance(template, dict) else {}
            return {key: _add_keys(value, templates.get(key), is_user_defined) for key, value in node.items()}
        case list() | tuple():
            items = (_add_keys(item, get_item(template, index), is_user_defined) for index, item in enumerate(node))
            return type(node)(items)
    return node


def _convert_record(record: PositionalRecord, template: Document, is_user_defined: bool) -> Record:
    templates = template.fields if isinstance(template, Record) else {}
    is_builtin = record.module_name.startswith("feeler.")
    if is_builtin:
        keys = (_RECORD_KEYS.get(record.name) or _RECORD_KEYS[f"{record.module_name}.{record.name}"]).split()
    else:
        user_type = find_user_type(record.module_name, record.name)
        keys = list(templates) or (list_storage_keys(user_type) if user_type else [])
    if len(keys) != len(record.values):
        raise ValueError(f"{record.name} has {len(record.values)} fields, expected {len(keys)}")
    fields = {
        key: _add_keys(value, templates.get(key), is_user_defined or key in _USER_DEFINED_KEYS)
        for key, value in zip(keys, record.values, strict=True)
    }
    if not is_builtin:
        return Record(fields, (record.module_name, record.name))
    return Record(_group_probe_progress(record.name, fields))


def _group_probe_progress(record_name: str, fields: Mapping[str, Document]) -> dict[str, Document]:
    grouped = dict(fields)
    if record_name == "AdaptMemory":
        grouped["is_over"] = grouped["is_restarted"]  # in training, a reset follows the probe's end at once
        grouped["identifier"] = None
    elif record_name == "ProbeMemory":
        trajectory = grouped.pop("trajectory").fields
        grouped["probe_observations"] = trajectory["observations"]
        grouped["probe_actions"] = trajectory["actions"]
        grouped["step_count"] = trajectory["step_count"]
    else:
        return grouped
    progress = Record({key: grouped.pop(key) for key in ("step_count", "is_over", "is_restarted")})
    return grouped | {"probe_progress": progress}


def _sort_module_keys(keys: list[str]) -> list[str]:
    def get_ranks(key: str) -> Iterator[int]:
        for part in key.split("."):
            if not part.isdecimal() and part not in _MODULE_KEY_ORDER:
                return  # the rest is inside the user's encoder, and the sort is stable
            yield int(part) if part.isdecimal() else _MODULE_KEY_ORDER.index(part)

    return sorted(keys, key=lambda key: tuple(get_ranks(key)))


def _unflatten_moments(adam_state: PositionalRecord, template: Record) -> Record:
    """Split Adam's moments, which were each one vector of all the weights."""
    count, first_moment, second_moment = adam_state.values
    model = template.fields["first_moment"]
    moments = {"first_moment": _split_vector(first_moment, model), "second_moment": _split_vector(second_moment, model)}
    return Record({"count": count, **moments})


def _split_vector(vector: Document, model: Record | tuple[Record, ...]) -> Document:
    """Return `vector` with the keys and shapes of `model`, which is a module or a tuple of modules."""
    if isinstance(model, tuple):
        ends = np.cumsum([sum(leaf.size for leaf in module.fields.values()) for module in model])
        return tuple(map(_split_vector, np.split(np.asarray(vector), ends[:-1]), model, strict=True))
    shapes = {key: model.fields[key].shape for key in _sort_module_keys(list(model.fields))}
    ends = np.cumsum([math.prod(shape) for shape in shapes.values()])
    parts = np.split(np.asarray(vector), ends[:-1])
    return Record({key: part.reshape(shapes[key]) for key, part in zip(shapes, parts, strict=True)})
