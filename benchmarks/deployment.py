"""Measure the latency of one deployed step: python benchmarks/deployment.py [RUN]

Without RUN, a briefly trained agent with the default sizes for the pendulum is used.
"""

import sys
import tempfile
import time

import numpy as np
import onnxruntime

import feeler


def measure_microseconds(function, repeat_count=5000):
    """Return the median duration of `repeat_count` calls of `function`."""
    durations = []
    for _ in range(repeat_count):
        start_time = time.perf_counter()
        function()
        durations.append(time.perf_counter() - start_time)
    return 1e6 * np.median(durations)


def create_onnx_session(agent):
    """Export `agent`, and load it with one thread and a batch size of 1."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.add_free_dimension_override_by_name("batch", 1)
    with tempfile.TemporaryDirectory() as directory:
        return onnxruntime.InferenceSession(feeler.export(agent, onnx=f"{directory}/agent.onnx"), options)


def main():
    with tempfile.TemporaryDirectory() as directory:
        if sys.argv[1:]:
            run = feeler.Run.open(sys.argv[1])
        else:
            run = feeler.train("pendulum", steps="100k", out=directory, report=False)
        agent = feeler.load(run)
        env = feeler.make(run.family())
    observation, _ = env.reset(seed=0)
    agent.forget()
    print(f"first agent.act: {measure_microseconds(lambda: agent.act(observation), 1):.0f} us")
    agent.probe(env)
    print(f"agent.act: {measure_microseconds(lambda: agent.act(observation)):.0f} us")

    session = create_onnx_session(agent)
    inputs = {port.name: np.zeros((1, *port.shape[1:]), np.float32) for port in session.get_inputs()}
    inputs |= {"observation": np.float32([observation]), "episode_start": np.array([False])}
    print(f"onnxruntime: {measure_microseconds(lambda: session.run(None, inputs)):.0f} us")


if __name__ == "__main__":
    main()
