"""Conversion of an agent's inference step to ONNX."""

import json
from importlib.metadata import version
from typing import TYPE_CHECKING

import jax

from feeler.agents.controller import Controller
from feeler.agents.spec import AgentSpec
from feeler.core.column_names import get_column_names
from feeler.exporters.inference_step import create_inference_step, get_input_specs, get_output_names

if TYPE_CHECKING:
    from onnx import ModelProto

# onnxruntime supports these versions from release 1.17.
OPSET_VERSION = 20
IR_VERSION = 9
BATCH_DIMENSION = "batch"


def build_onnx_model(controller: Controller) -> ModelProto:
    """Trace the inference step of `controller` to an ONNX model, with the metadata that a control loop needs."""
    from jax2onnx import to_onnx

    input_specs = get_input_specs(controller)
    inputs = [jax.ShapeDtypeStruct((BATCH_DIMENSION, *spec.shape), spec.dtype) for spec in input_specs.values()]
    with jax.numpy_rank_promotion("allow"):
        model = to_onnx(
            create_inference_step(controller),
            inputs,
            model_name="feeler",
            opset=OPSET_VERSION,
            input_names=list(input_specs),
            output_names=get_output_names(controller.spec),
        )
    model.ir_version = IR_VERSION
    for key, value in _build_metadata(controller.spec).items():
        model.metadata_props.add(key=key, value=json.dumps(value))
    return model


def _build_metadata(spec: AgentSpec) -> dict[str, object]:
    observation_names, _ = get_column_names(spec.observations, spec.actions)
    return {
        "feeler": version("feeler"),
        "period": spec.period,
        "observation": observation_names,
        "action": spec.actions.model_dump(),
        "parameters": [parameter.name for parameter in spec.estimated_parameters or ()],
    }
