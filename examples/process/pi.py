"""A PI controller for the nominal exchanger: feeler eval runs/process --baseline examples/process/pi.py:PI"""

import numpy as np


def tune_simc(gain, time_constant, dead_time, detuning):
    """Return the gain and the integral time of Skogestad's SIMC rule, for a closed-loop time of `detuning` delays."""
    response_time = (1 + detuning) * (dead_time + 0.5)  # sampling adds half a step
    return time_constant / (gain * response_time), min(time_constant, 4 * response_time)


class PI:
    """In velocity form, so that the valve's limits stop the integration. That detuning suits the family best."""

    def __init__(self, gain=0.8, time_constant=24.0, dead_time=5, detuning=1.5):
        self.proportional_gain, self.integral_time = tune_simc(gain, time_constant, dead_time, detuning)
        self.valve = 50.0
        self.error = 0.0

    def __call__(self, observation):
        error = observation[1] - observation[0]
        change = self.proportional_gain * (error - self.error + error / self.integral_time)
        self.valve = float(np.clip(self.valve + change, 0, 100))
        self.error = error
        return [self.valve]
