"""A control loop that needs only onnxruntime and NumPy: python examples/onnx_loop.py AGENT.onnx

Replace `SimulatedPendulum` with your sensors and actuators.
"""

import json
import sys

import numpy as np
import onnxruntime


class SimulatedPendulum:
    def __init__(self, length, period):
        self.length = length
        self.period = period
        self.rng = np.random.default_rng(0)

    def reset(self):
        self.angle, self.speed = self.rng.uniform([-np.pi, -1], [np.pi, 1])

    def read_observation(self):
        return [np.cos(self.angle), np.sin(self.angle), self.speed]

    def apply_action(self, action):
        """Hold `action` for one period, and return the action that was actually applied."""
        acceleration = 15 / self.length * np.sin(self.angle) + 3 / self.length**2 * action[0]
        self.speed = np.clip(self.speed + acceleration * self.period, -8, 8)
        self.angle += self.speed * self.period
        return action


options = onnxruntime.SessionOptions()
options.intra_op_num_threads = 1
options.add_free_dimension_override_by_name("batch", 1)
session = onnxruntime.InferenceSession(sys.argv[1], options)
metadata = {key: json.loads(value) for key, value in session.get_modelmeta().custom_metadata_map.items()}
input_shapes = {port.name: port.shape[1:] for port in session.get_inputs()}
output_names = [port.name for port in session.get_outputs()]

system = SimulatedPendulum(length=2.0, period=metadata["period"])
system.reset()
inputs = {name: np.zeros((1, *input_shapes[name]), np.float32) for name in ("applied", "memory")}  # a new system
inputs["episode_start"] = np.array([True])
for _ in range(200):
    inputs["observation"] = np.array([system.read_observation()], np.float32)
    outputs = dict(zip(output_names, session.run(output_names, inputs), strict=True))
    if outputs["fault"][0]:
        sys.exit("The observation is not finite.")
    inputs["memory"] = outputs["next_memory"]
    inputs["episode_start"] = outputs["wants_reset"]
    if outputs["wants_reset"][0]:
        system.reset()
    else:
        inputs["applied"] = np.array([system.apply_action(outputs["action"][0])], np.float32)

print(f"The pendulum ends {np.degrees(np.arccos(np.cos(system.angle))):.0f} degrees from upright.")
suffix = ", unfamiliar" if outputs["unfamiliar"][0] else ""
for index, name in enumerate(metadata["parameters"]):
    value, low, high = (outputs[key][0, index] for key in ("estimate", "estimate_low", "estimate_high"))
    print(f"{name}: {value:.2f} ({low:.2f} to {high:.2f}){suffix}")
