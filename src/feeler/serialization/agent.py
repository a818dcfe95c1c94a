"""An agent on disk: agent.json holds its spec, and agent.safetensors its weights. Neither holds code."""

import contextlib
import hashlib
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors.numpy

from feeler.agents.controller import Controller, EncoderFactory
from feeler.agents.spec import AgentSpec
from feeler.core.schema import validate_document
from feeler.methods.registry import get_controller_types
from feeler.serialization.documents import FORMAT_VERSION, read_document
from feeler.serialization.migrations import has_spec_checksum, migrate_spec, migrate_tensors
from feeler.serialization.tree_codec import flatten_by_key, unflatten_by_key
from feeler.utils.errors import InputError
from feeler.utils.file_io import check_file_size, write_atomic, write_json

MAX_WEIGHT_BYTES = 2**31
AGENT_SPEC_FILE = "agent.json"
AGENT_WEIGHTS_FILE = "agent.safetensors"


def save_controller(controller: Controller, directory: Path) -> None:
    """Write `controller` to `directory`. The spec is written last, so it marks a complete agent."""
    directory.mkdir(parents=True, exist_ok=True)
    weights = safetensors.numpy.save(
        {key: np.array(leaf, order="C") for key, leaf in flatten_by_key(controller).items()}
    )
    write_atomic(directory / AGENT_WEIGHTS_FILE, weights)
    spec = controller.spec.model_dump()
    checksums = {"sha256": hashlib.sha256(weights).hexdigest(), "blueprint_sha256": _compute_spec_checksum(spec)}
    write_json(directory / AGENT_SPEC_FILE, {"format": FORMAT_VERSION, "blueprint": spec, **checksums})


def read_spec(directory: Path) -> AgentSpec:
    """Return the spec of the agent in `directory`.

    Raises:
        InputError: If it is damaged, or was written by a later version.
    """
    return _parse_spec(read_document(directory / AGENT_SPEC_FILE), directory)


def load_controller(directory: Path, encoder: EncoderFactory | None = None) -> Controller:
    """Return the agent in `directory`. `encoder` is the user's encoder class, if it was trained with one.

    Raises:
        InputError: If it is damaged, was written by a later version, or does not fit `encoder`.
    """
    document = read_document(directory / AGENT_SPEC_FILE)
    spec = _parse_spec(document, directory)
    with _report_damage(directory):
        weights = check_file_size(directory / AGENT_WEIGHTS_FILE, MAX_WEIGHT_BYTES).read_bytes()
        if hashlib.sha256(weights).hexdigest() != document["sha256"]:
            raise InputError(f"{AGENT_WEIGHTS_FILE} does not match its checksum")
        tensors = migrate_tensors(safetensors.numpy.load(weights), document["format"])
    if spec.encoder is not None and encoder is None:
        raise InputError(
            f"The agent in {directory} has its own encoder, {spec.encoder}, and loading runs no stored code. "
            "Pass that class: encoder= in Python, or --encoder file.py:Class."
        )
    if spec.encoder is None and encoder is not None:
        raise InputError(f"The agent in {directory} has no encoder of its own. Leave out the encoder.")
    template = get_controller_types()[spec.kind].create(spec, np.random.default_rng(0), encoder_factory=encoder)
    try:
        return unflatten_by_key(jax.device_put(tensors), template)
    except ValueError as error:
        if encoder is not None:
            raise InputError(
                f"The weights in {directory} do not fit this encoder ({error}). Pass {spec.encoder} as it was."
            ) from None
        raise _create_damage_error(directory, f"{AGENT_WEIGHTS_FILE} does not fit {AGENT_SPEC_FILE}: {error}") from None


def _parse_spec(document: Mapping[str, Any], directory: Path) -> AgentSpec:
    with _report_damage(directory):
        stored_spec = document["blueprint"]
        if has_spec_checksum(document) and _compute_spec_checksum(stored_spec) != document["blueprint_sha256"]:
            raise InputError(f"{AGENT_SPEC_FILE} does not match its checksum")
        spec = migrate_spec(stored_spec, document["format"])
        controller_type = get_controller_types().get(spec["kind"])
        if controller_type is not None:
            return validate_document(controller_type.spec_type, spec)
    raise InputError(f"The agent in {directory} has the kind {spec['kind']!r}, which is unknown. Upgrade Feeler.")


def _compute_spec_checksum(spec: object) -> str:
    return hashlib.sha256(json.dumps(spec, sort_keys=True).encode()).hexdigest()


@contextlib.contextmanager
def _report_damage(directory: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, KeyError, TypeError, InputError) as error:
        raise _create_damage_error(directory, str(error)) from None


def _create_damage_error(directory: Path, cause: str) -> InputError:
    return InputError(f"The agent in {directory} is damaged ({cause}). Restore it from a copy.")
