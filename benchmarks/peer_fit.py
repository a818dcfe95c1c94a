"""Fit fit_arm.xml with mujoco.sysid, and print the estimates as `feeler fit --json` does. fit.py runs this script.

python benchmarks/peer_fit.py LOG.csv [SEGMENT_ROWS]

The search starts at the center of each range, with the default optimizer. The first segment gets the true initial
state, and each later one starts from its first logged row.
"""

import contextlib
import io
import json
import sys
from pathlib import Path

import mujoco
import numpy as np

MODEL_PATH = Path(__file__).with_name("fit_arm.xml")
JOINTS = ("shoulder", "elbow", "wrist")
RANGES = (
    {"body.payload.mass": (0.1, 2.0)}
    | {f"joint.{joint}.damping": (0.05, 1.0) for joint in JOINTS}
    | {f"joint.{joint}.armature": (0.005, 0.1) for joint in JOINTS}
)


def set_parameter(spec, name, value):
    """Set the parameter that Feeler calls `name` in the `MjSpec`."""
    kind, element, attribute = name.split(".")
    if kind == "body":
        spec.geom(element).mass = value
    elif attribute == "damping":
        spec.joint(element).damping[0] = value
    else:
        spec.joint(element).armature = value


def fit_log(log_path, segment_rows=None):
    """Return the value and the 90% interval of each parameter."""
    from mujoco import sysid

    log = np.loadtxt(log_path, delimiter=",", skiprows=1)
    spec = mujoco.MjSpec.from_file(str(MODEL_PATH))
    model = spec.compile()
    initial_states, controls, sensors = [], [], []
    for index, segment in enumerate(np.split(log, len(log) // (segment_rows or len(log)))):
        observations, actions = segment[:, 1:7], segment[:, 7:]
        times = np.arange(len(segment)) * model.opt.timestep
        state = observations[0] if index else np.zeros(6)
        initial_states.append(sysid.create_initial_state(model, state[:3], state[3:], np.zeros(0)))
        controls.append(sysid.TimeSeries(times, actions))
        # A rollout stamps the sensors that a step computes at its start with the time at its end.
        sensors.append(sysid.TimeSeries.from_names(times[1:], observations[:-1], model))
    parameters = sysid.ParameterDict()
    for name, (low, high) in RANGES.items():

        def modify_spec(spec, parameter):
            set_parameter(spec, parameter.name, parameter.value[0])

        parameters.add(sysid.Parameter(name, (low + high) / 2, low, high, modifier=modify_spec))
    segment_names = [str(index) for index in range(len(controls))]
    sequences = sysid.ModelSequences("arm", spec, segment_names, initial_states, controls, sensors)
    compute_residuals = sysid.build_residual_fn(models_sequences=[sequences])
    with contextlib.redirect_stdout(io.StringIO()):  # the optimizer prints each iteration
        fitted, solution = sysid.optimize(parameters, compute_residuals, verbose=False)
    _, half_widths = sysid.calculate_intervals(compute_residuals(solution.x, fitted)[0], solution.jac, alpha=0.1)
    return {
        name: {"value": value, "interval": [value - half_width, value + half_width]}
        for name, value, half_width in zip(RANGES, solution.x.tolist(), half_widths.tolist(), strict=True)
    }


if __name__ == "__main__":
    print(json.dumps({"parameters": fit_log(sys.argv[1], *map(int, sys.argv[2:]))}))
