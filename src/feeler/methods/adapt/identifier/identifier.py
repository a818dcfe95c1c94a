"""The deployed identifier: from observations and actions to quantiles of the task, and an alarm."""

from typing import NamedTuple, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from feeler.agents.controller import create_zero_state
from feeler.methods.adapt.identifier.latent_filter import LatentFilter, LatentFilterState
from feeler.methods.adapt.identifier.model import FIXED_OUTPUT_COUNT, Prediction, ResidualMLP, split_prediction
from feeler.methods.adapt.identifier.readout import Quantiles, Readout
from feeler.methods.adapt.identifier.regressors import RegressorBank, RegressorState
from feeler.methods.adapt.spec import AdaptSpec
from feeler.networks.mlp import create_zeros
from feeler.utils.pytree import tree_where

MAX_OUTPUT_SIZE = 32
MAX_ACTION_SIZE = 16
"""Larger observations and actions are reduced to this many principal components."""
MAX_STANDARDIZED_VALUE = 1e3
EXPLAINED_VARIANCES = (0.15, 0.6)
"""As the latent's total variance falls by these amounts, the estimate moves from the prior to the readout."""
CUSUM_DRIFT = 2.5
MAX_RESIDUAL = 8.0
"""Residuals are clipped to this, so that one outlier raises no alarm."""
ALARM_STEPS = 20
"""The flag stays up for this many steps after the filter restarts, so that repeated restarts keep it up."""


class Projection(eqx.Module):
    """An affine map to standardized components."""

    center: Float[Array, " inputs"]
    matrix: Float[Array, "inputs components"]

    def __call__(self, x: Float[Array, "n inputs"]) -> Float[Array, "n components"]:
        return ((x - self.center[None]) @ self.matrix).clip(-MAX_STANDARDIZED_VALUE, MAX_STANDARDIZED_VALUE)


class Evidence(NamedTuple):
    """What the transitions since the latest alarm say about the system.

    Attributes:
        latent: The posterior of the latent task.
        quantiles: The estimate that follows from it, before calibration.
        cusum: The CUSUM statistic (Page 1954) of each output's residual under that estimate.
        latent_distance: The largest standardized difference between `latent` and that of the estimated task. It shows
            a system outside the ranges, even if noise hides that in each transition.
    """

    latent: LatentFilterState
    quantiles: Quantiles
    cusum: Float[Array, "n outputs"]
    latent_distance: Float[Array, " n"]


class IdentifierState(NamedTuple):
    """The state of an `Identifier`. The flag is up while `alarm_steps`, which counts down, is above 0."""

    regressors: RegressorState
    evidence: Evidence
    alarm_steps: Float[Array, " n"]


class Identifier(eqx.Module):
    """Infers the task from the likelihood of a learned one-step model, which does not depend on who chose the actions.

    Attributes:
        bank: Computes the model's inputs.
        observation_projection: Standardizes an observation.
        action_projection: Standardizes an action in the networks' units.
        change_scale: The standard deviation of the change of each standardized observation element.
        model: Maps the regressors to a `Prediction`.
        max_error_scale: The largest error scale of each output that occurred in training.
        latent_filter: Accumulates the evidence.
        readout: Maps it to the task.
        margin_offset: The calibration's term on `Quantiles.log_margins`.
        cusum_threshold: The statistic of each output above which the system has changed, or fits no task.
        max_latent_distance: The `Evidence.latent_distance` above which it fits no task.
    """

    bank: RegressorBank = eqx.field(static=True)
    observation_projection: Projection
    action_projection: Projection
    change_scale: Float[Array, " outputs"]
    model: ResidualMLP
    max_error_scale: Float[Array, " outputs"]
    latent_filter: LatentFilter
    readout: Readout
    margin_offset: Float[Array, " 2*varying"]
    cusum_threshold: Float[Array, " outputs"]
    max_latent_distance: Float[Array, ""]

    @classmethod
    def create(cls, spec: AdaptSpec, rng: np.random.Generator) -> Self:
        """Create an untrained identifier for the agent of `spec`."""
        assert spec.identifier is not None
        output_size = min(spec.observations.size, MAX_OUTPUT_SIZE)
        action_size = min(spec.actions.size, MAX_ACTION_SIZE)
        bank = RegressorBank(output_size, action_size, spec.identifier.action_lag_count)
        latent_size = spec.identifier.latent_size
        hidden = spec.estimator_hidden
        return cls(
            bank=bank,
            observation_projection=_create_projection(spec.observations.size, output_size),
            action_projection=_create_projection(spec.actions.size, action_size),
            change_scale=create_zeros(output_size),
            model=ResidualMLP.create([bank.size, *hidden, output_size * (FIXED_OUTPUT_COUNT + latent_size)], rng),
            max_error_scale=create_zeros(output_size),
            latent_filter=LatentFilter.create(output_size),
            readout=Readout.create(latent_size, output_size, spec.varying_count, hidden, rng),
            margin_offset=create_zeros(2 * spec.varying_count),
            cusum_threshold=create_zeros(output_size),
            max_latent_distance=create_zeros(),
        )

    @property
    def latent_size(self) -> int:
        """The length of the latent task."""
        return self.model.network.output_size // self.bank.output_size - FIXED_OUTPUT_COUNT

    @property
    def is_fitted(self) -> bool:
        """Whether the weights are the result of training, rather than the initial ones."""
        return bool(np.any(self.change_scale))

    def init_state(self, batch_size: int) -> IdentifierState:
        """Return the state of `batch_size` new systems."""
        output_size = self.bank.output_size
        margin_count = len(self.margin_offset)
        evidence = Evidence(
            latent=LatentFilterState.create(batch_size, self.latent_size, output_size),
            quantiles=Quantiles(*(create_zero_state(batch_size, size) for size in (margin_count // 2, margin_count))),
            cusum=create_zero_state(batch_size, output_size),
            latent_distance=create_zero_state(batch_size),
        )
        return IdentifierState(self.bank.init_state(batch_size), evidence, create_zero_state(batch_size))

    def record_action(self, state: IdentifierState, action: Float[Array, "n action"]) -> IdentifierState:
        """Return the state after `action`, which is in the networks' units."""
        return state._replace(regressors=self.bank.push_action(state.regressors, self.action_projection(action)))

    def record_observation(
        self, state: IdentifierState, observation: Float[Array, "n observation"], is_restart: Bool[Array, " n"]
    ) -> IdentifierState:
        """Return the state after `observation`. Where `is_restart` is set, it ends no transition.

        An alarm discards the evidence, so that a changed system is identified anew.
        """
        standardized = self.observation_projection(observation)
        change = (standardized - self.bank.get_observation(state.regressors)) / self.change_scale[None]
        evidence = self.update_evidence(state.evidence, self.bank.compute_regressors(state.regressors), change)
        evidence = tree_where(is_restart, state.evidence, evidence)
        has_alarm = (evidence.cusum > self.cusum_threshold[None]).any(axis=1)
        has_alarm |= evidence.latent_distance > self.max_latent_distance
        return IdentifierState(
            regressors=self.bank.push_observation(state.regressors, standardized, is_restart | has_alarm),
            evidence=tree_where(has_alarm, self.init_state(1).evidence, evidence),
            alarm_steps=jnp.where(has_alarm, ALARM_STEPS, jnp.maximum(state.alarm_steps - 1, 0)),
        )

    def update_evidence(
        self, evidence: Evidence, regressors: Float[Array, "n regressors"], change: Float[Array, "n outputs"]
    ) -> Evidence:
        """Return `evidence` after the transition from `regressors` to the standardized `change`."""
        prediction = self.predict_change(regressors)
        loc, scale = self.readout.predict_latent(evidence.quantiles)
        residuals = self._compute_residuals(evidence, loc, scale, prediction, change)
        size = self.latent_size
        variances = evidence.latent.compute_variances() + scale[:, :size] ** 2
        distance = (jnp.abs(evidence.latent.mean - loc[:, :size]) / jnp.sqrt(variances)).max(axis=1)
        latent = self.latent_filter.update_state(evidence.latent, prediction, change)
        cusum = jnp.maximum(evidence.cusum + jnp.minimum(residuals, MAX_RESIDUAL) - CUSUM_DRIFT, 0)
        # Few experiments are at rest, so the readout is not trusted to return the prior where nothing was learned.
        explained = (1 - latent.compute_variances()).sum(axis=1, keepdims=True)
        weight = jnp.clip(
            (explained - EXPLAINED_VARIANCES[0]) / (EXPLAINED_VARIANCES[1] - EXPLAINED_VARIANCES[0]), 0, 1
        )
        quantiles = self.readout.compute_quantiles(latent.compute_statistics())
        return Evidence(latent, quantiles.blend_with_prior(weight), cusum, distance)

    def _compute_residuals(
        self, evidence: Evidence, loc: Array, scale: Array, prediction: Prediction, change: Array
    ) -> Array:
        """Return the larger of two standardized errors of the prediction of `change`.

        That of the filter's latent shows a change, or dynamics of another form. That of the tasks within the estimated
        intervals also shows a latent that no task of the family has. `loc` and `scale` are from `predict_latent`.
        """
        size = self.latent_size
        # Networks extrapolate, so the tolerance is limited to that which some task of the family needs.
        level = jnp.exp(jnp.minimum(loc[:, size:] + scale[:, size:], self.latent_filter.max_log_level[None]))
        error_variance = jnp.minimum(level * prediction.tail_scale, self.max_error_scale[None]) ** 2

        def standardize_error(latent: Array, factor: Array) -> Array:
            return jnp.abs(change - prediction.compute_mean(latent)) / jnp.sqrt(
                error_variance + (factor**2).sum(axis=2)
            )

        return jnp.maximum(
            standardize_error(evidence.latent.mean, prediction.sensitivity @ evidence.latent.covariance_root),
            standardize_error(loc[:, :size], prediction.sensitivity * scale[:, None, :size]),
        )

    def predict_change(self, regressors: Float[Array, "n regressors"]) -> Prediction:
        """Return the model's prediction for `regressors`."""
        return split_prediction(self.model(regressors), self.bank.output_size)

    def get_quantiles(self, state: IdentifierState) -> Quantiles:
        """Return the calibrated quantiles in `state`."""
        return state.evidence.quantiles.widen_margins(self.margin_offset)


def _create_projection(input_size: int, component_count: int) -> Projection:
    return Projection(create_zeros(input_size), create_zeros(input_size, component_count))
