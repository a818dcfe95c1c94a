"""`feeler.export`: convert an agent to ONNX, verify the model against the agent, and then write it."""

import importlib.util
import os
from pathlib import Path

import jax

from feeler.agents.agent import Agent, get_cpu_device
from feeler.agents.controller import Controller, EncoderFactory
from feeler.commands.load import load_agent_controller
from feeler.exporters.onnx import build_onnx_model
from feeler.exporters.verification import verify_onnx_model
from feeler.runs.outputs import check_replaceable, write_output
from feeler.utils.errors import InputError
from feeler.utils.jit import use_float32


def export(
    run: str | os.PathLike[str] | Agent, *, onnx: str | os.PathLike[str], encoder: EncoderFactory | str | None = None
) -> Path:
    """Export an agent, including its probe, as an ONNX model.

    Args:
        run: An `Agent`, or a path that `feeler.load` accepts.
        onnx: The output file.
        encoder: The agent's custom encoder, as a class or `file.py:Class`.

    Returns:
        The path of the model.

    Raises:
        InputError: The agent is an oracle, its encoder cannot be converted, the `onnx` extra is not installed, or
            `onnx` is a file that Feeler did not write or cannot write.
        SimulationError: The model's outputs differ from the agent's. Nothing is written.
    """
    controller = run.controller if isinstance(run, Agent) else load_agent_controller(run, encoder)
    if controller.spec.true_parameters:
        raise InputError(
            "This agent takes the true task as input, which a real system cannot provide. Export another method."
        )
    path = Path(onnx)
    if path.is_dir() or (path.exists() and path.suffix.lower() != ".onnx"):
        raise InputError(f"{path} exists and is not an ONNX file. Give a file name that ends in .onnx.")
    check_replaceable(path, "--onnx")
    if not all(map(importlib.util.find_spec, ("jax2onnx", "onnxruntime"))):
        raise InputError("Export needs the onnx extra. In Feeler's source directory, run: pip install '.[onnx]'")
    cpu = get_cpu_device()
    # A GPU multiplies matrices at TF32 precision, with errors above the verification's tolerance.
    with jax.default_device(cpu), use_float32():
        controller = jax.device_put(controller, cpu)
        content = _serialize_model(controller)
        verify_onnx_model(controller, content)
    write_output(path, content, "--onnx")
    return path


def _serialize_model(controller: Controller) -> bytes:
    try:
        return build_onnx_model(controller).SerializeToString()
    except Exception as error:
        if controller.spec.encoder is None:
            raise
        raise InputError(f"jax2onnx cannot convert the encoder ({error}). Build it from simpler operations.") from error
