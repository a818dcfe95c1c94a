"""Pure functions that bring the documents of earlier formats to the current one. Files are never rewritten.

Each applies the steps from the document's own format onward. state_migrations.py does so for training states.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

type Table = dict[str, Any]

_FORMAT_2_KINDS = {
    "reactive": "feedforward",
    "adapting": "adapt",
    "probing": "epi",
    "blending": "mixture",
    "calibrating": "posec",
    "coding teacher": "teacher",
}
_FORMAT_2_SPEC_KEYS = {
    "feedforward": {},
    "history": {},
    "recurrent": {"memory.size": "lstm_size", "memory.lasting": "keep_state_across_episodes"},
    "teacher": {"code.size": "latent_size", "code.coder_hidden": "privileged_encoder_hidden"},
    "student": {"code.size": "latent_size", "code.hidden": "encoder_hidden"},
    "adapt": {
        "belief.parameters": "parameters",
        "belief.size": "filter_size",
        "belief.hidden": "estimator_hidden",
        "belief.actions": "action_count",
        "belief.changes": "change_count",
    },
    "epi": {
        "probe.embedding": "embedding_size",
        "probe.random": "random_probe",
        "probe.hidden": "probe_hidden",
        "probe.encoder_hidden": "encoder_hidden",
    },
    "mixture": {"blend.policies": "policy_count", "blend.solved": "task_count", "blend.parameters": "parameters"},
    "posec": {
        "blend.policies": "policy_count",
        "blend.solved": "task_count",
        "blend.parameters": "parameters",
        "probe.embedding": "embedding_size",
        "probe.features": "regression_features",
    },
}
_FORMAT_2_TENSOR_KEYS = {
    "arrays": "parameters",
    "coder": "privileged_encoder",
    "forgetting": "log_forgetting_rates",
    "from_features": "input_projection",
    "from_output": "recurrent_weights",
    "log_spread": "log_std",
    "mixer": "hash_weights",
    "monitor": "ood_detector",
    "normaliser": "normalizer",
    "normalisers": "normalizers",
    "reach": "interval_scale",
    "reader": "posterior_head",
    "slopes": "coefficients",
    "solved": "search_result",
    "spread": "std",
    "tilt": "log_weight_offset",
}
_FORMAT_2_OBJECTIVES = {
    "feeler.families.mujoco.locomotion:Ant": "builtin:ant",
    "feeler.families.mujoco.locomotion:HalfCheetah": "builtin:half-cheetah",
    "feeler.families.mujoco.locomotion:Hopper": "builtin:hopper",
    "feeler.families.mujoco.locomotion:Walker2d": "builtin:walker2d",
    "feeler.families.mujoco.arms:Pusher": "builtin:pusher",
    "feeler.families.mujoco.arms:Striker": "builtin:striker",
    "feeler.families.mujoco.arms:StrikerEPI": "builtin:striker-epi",
    "feeler.families.mujoco.arms:Thrower": "builtin:thrower",
}
_FORMAT_2_PARAMETER_KEYS = ("name", "low", "high", "relative", "log", "integer")


def has_spec_checksum(document: Mapping[str, Any]) -> bool:
    """Return whether the content of an agent.json must have a checksum of its spec. It was optional in format 1."""
    return document["format"] >= 2 or "blueprint_sha256" in document


def migrate_spec(spec: Mapping[str, Any], stored_format: int) -> Table:
    """Return the `spec` of an agent.json of `stored_format` in the current format."""
    migrated = dict(spec)
    if stored_format < 2:
        migrated = {"period": None, "window": 0, "encoder": None} | migrated
    if stored_format < 3:
        migrated = _migrate_format_2_spec(migrated)
    return migrated


def migrate_tensors(tensors: Mapping[str, np.ndarray], stored_format: int) -> dict[str, np.ndarray]:
    """Return the `tensors` of an agent of `stored_format` in the current format."""
    migrated = dict(tensors)
    if stored_format < 3:
        migrated = {_rename_format_2_tensor(key): tensor for key, tensor in migrated.items()}
        migrated |= _mark_features_as_varying(migrated)
    return migrated


def migrate_run_config(config: Mapping[str, Any]) -> Table:
    """Return the content of a config.json in the current format. Settings that it lacks have their defaults."""
    migrated = dict(config)
    if config["format"] < 2:
        migrated = {"files": {}} | migrated
    if config["format"] < 3:
        declaration = dict(migrated["family"]["declaration"])
        if declaration.get("objective") in _FORMAT_2_OBJECTIVES:
            declaration["objective"] = _FORMAT_2_OBJECTIVES[declaration["objective"]]
        migrated |= {"family": migrated["family"] | {"declaration": declaration}, "format": 3}
    return migrated


def migrate_report_data(description: Any, arrays: Mapping[str, np.ndarray]) -> tuple[Table, dict[str, np.ndarray]]:
    """Return the description and the arrays of a survey.safetensors in the current format.

    Before format 3, the description was a list of positional parameters, and diverged trials had no returns.
    """
    if isinstance(description, dict):
        return description, dict(arrays)
    parameters = [dict(zip(_FORMAT_2_PARAMETER_KEYS, values, strict=True)) for values in description]
    return {"format": 3, "parameters": parameters}, {**arrays, "diverged_returns": np.zeros(0)}


def _migrate_format_2_spec(spec: Mapping[str, Any]) -> Table:
    kind = _FORMAT_2_KINDS.get(spec["kind"], spec["kind"])
    migrated = {key: spec[key] for key in ("observations", "actions", "hidden", "activation", "period", "encoder")}
    migrated |= {"kind": kind, "history_length": spec["window"], "true_parameters": spec["true_parameters"]}
    migrated["neutral_action"] = _get_format_2_neutral_action(spec["actions"])
    if spec["probe"] is not None:
        migrated["probe"] = {key: value for key, value in spec["probe"].items() if key in ("length", "reset", "limits")}
    for old_key, new_key in _FORMAT_2_SPEC_KEYS[kind].items():
        group, _, key = old_key.partition(".")
        migrated[new_key] = spec[group][key]
    for key in migrated.keys() & {"parameters", "true_parameters"}:
        migrated[key] = [
            {"integer" if name == "whole" else name: value for name, value in parameter.items()}
            for parameter in migrated[key]
        ]
    return migrated


def _get_format_2_neutral_action(actions: Mapping[str, Any]) -> Table:
    """These agents were trained with the action nearest to zero, or the first discrete one, as the neutral action."""
    values = [0.0] if "count" in actions else np.clip(0.0, actions["low"], actions["high"]).tolist()
    return {"values": values, "hold": [False] * len(values)}


def _rename_format_2_tensor(key: str) -> str:
    parts = key.split(".")
    # What follows "arrays" is named by the user's encoder.
    own_count = parts.index("arrays") + 1 if "arrays" in parts else len(parts)
    return ".".join([*(_FORMAT_2_TENSOR_KEYS.get(part, part) for part in parts[:own_count]), *parts[own_count:]])


def _mark_features_as_varying(tensors: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Return variances just over the threshold at which format 3 ignores a feature, so that agents act as they did."""
    variances = {}
    for key, variance in tensors.items():
        if key.endswith(".variance") and ".parameters." not in key:
            threshold = 2e-7 * np.abs(tensors[key.removesuffix("variance") + "mean"]) + 1e-10
            variances[key] = np.maximum(variance, (1.01 * threshold) ** 2)
    return variances
