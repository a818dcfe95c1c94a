"""The reliability of the estimate: the width of its intervals, and out-of-distribution detection."""

import math

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from feeler.agents.controller import COVERAGE
from feeler.agents.history_buffer import get_transition_layout
from feeler.core.feature_layout import FeatureLayout
from feeler.methods.adapt.spec import AdaptSpec
from feeler.networks.mlp import MLP

MIN_PREDICTION_SCALE = 0.01
"""The lower bound on the scale of a predicted change, in standard deviations of that change."""
CUSUM_DRIFT = 2.5
MAX_RESIDUAL = 6.0
MIN_THRESHOLD = 12.0
MAX_CUSUM_RATIO = 8.0
"""The statistic saturates at this many thresholds, so that it clears soon after the system is back in distribution."""


class OODDetector(eqx.Module):
    """Detects a system whose transitions the estimate does not explain.

    Attributes:
        predictor: Maps the last observation, the actions and the posterior to a Laplace distribution of the change.
        interval_scale: Half the width of each parameter's interval, in scales of the posterior.
        threshold: The CUSUM statistic above which a system is out of distribution.
        input_layout: The parts of the estimator's normalized inputs.
    """

    predictor: MLP
    interval_scale: Float[Array, " varying"]
    threshold: Float[Array, ""]
    input_layout: FeatureLayout = eqx.field(static=True)

    def __init__(self, spec: AdaptSpec, rng: np.random.Generator) -> None:
        observation_size = spec.observations.size
        input_size = observation_size + spec.history_length * spec.actions.size + 2 * spec.varying_count
        self.predictor = MLP([input_size, *spec.estimator_hidden, 2 * observation_size], "relu", rng, last_gain=0.1)
        self.interval_scale = jax.device_put(np.full(spec.varying_count, -math.log(1 - COVERAGE), np.float32))
        self.threshold = jax.device_put(np.float32(MIN_THRESHOLD))
        self.input_layout = get_transition_layout(spec)

    def compute_residuals(
        self, inputs: Float[Array, "n inputs"], posterior: Float[Array, "n posterior"]
    ) -> tuple[Float[Array, "n observation"], Float[Array, "n observation"]]:
        """Predict the newest change of each observation element.

        Earlier changes are not inputs: with them the predictor could extrapolate any system, in distribution or not.

        Args:
            inputs: The result of `Encoder.normalize_inputs`.
            posterior: The concatenated posterior from before the newest transition.

        Returns:
            The absolute errors divided by the predicted scales, and those scales.
        """
        observation = self.input_layout.select_part(inputs, "newest_observation")
        actions = self.input_layout.select_part(inputs, "actions")
        output = self.predictor(jnp.concatenate([observation, actions, posterior], axis=1))
        loc, log_scale = jnp.split(output, 2, axis=1)
        scale = MIN_PREDICTION_SCALE + jnp.exp(jnp.minimum(2 * log_scale, 3))
        change = self.input_layout.select_part(inputs, "newest_change")
        return jnp.abs(change - loc) / scale, scale

    def update_cusum(
        self, cusum: Float[Array, "n observation"], residuals: Float[Array, "n observation"]
    ) -> Float[Array, "n observation"]:
        """Return the CUSUM statistic (Page 1954) of each observation element, after one more step.

        `residuals` are clipped to `MAX_RESIDUAL` to limit the effect of one outlier, such as a contact.
        """
        return jnp.clip(cusum + jnp.minimum(residuals, MAX_RESIDUAL) - CUSUM_DRIFT, 0, MAX_CUSUM_RATIO * self.threshold)
