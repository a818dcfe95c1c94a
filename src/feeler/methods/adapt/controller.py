"""`adapt`'s controller: one policy that probes and then does the task, on a posterior that every step updates."""

from dataclasses import replace
from typing import ClassVar, NamedTuple, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from feeler.agents.controller import COVERAGE, Controller, EncoderFactory, Estimates, create_zero_state
from feeler.agents.gaps import Gap
from feeler.agents.history_buffer import HistoryBuffer
from feeler.agents.probe_progress import ProbeProgress
from feeler.agents.spec import AgentSpec
from feeler.agents.tracking import create_tracking_policy, get_tracking_features, get_tracking_layout
from feeler.core.feature_layout import FeatureLayout
from feeler.core.parameter_space import ParameterSpace
from feeler.methods.adapt.estimator import Estimator, FilterState, LaplacePosterior
from feeler.methods.adapt.identifier.identifier import Identifier, IdentifierState
from feeler.methods.adapt.ood_detector import OODDetector
from feeler.methods.adapt.spec import AdaptSpec
from feeler.networks.actor import Policy
from feeler.utils.pytree import tree_where

MIN_LOC_STD = 0.6
MIN_LOG_SCALE_REDUCTION_STD = 3.0


class AdaptState(NamedTuple):
    """The state of an `AdaptController`.

    Attributes:
        history: The latest transitions.
        filter_state: The evidence so far.
        posterior: A concatenated `LaplacePosterior`, with `loc` clipped to the training space.
        cusum: The out-of-distribution statistic of each observation element.
        probe_progress: How far the probe has come.
        identifier: The state of the controller's identifier, if it has one.
    """

    history: HistoryBuffer
    filter_state: FilterState
    posterior: Float[Array, "n posterior"]
    cusum: Float[Array, "n observation"]
    probe_progress: ProbeProgress
    identifier: IdentifierState | None = None


class AdaptController(Controller):
    """The controller of `adapt`.

    Attributes:
        estimator: Gives the policy its posterior. It follows a change quickly, and is tuned to the policy's own motion.
        ood_detector: Calibrates that posterior for `get_estimates`, in a checkpoint that has no identifier yet. It is
            None during training, whose rollouts do not use it.
        identifier: Gives the estimates of a finished agent, on any motion.
    """

    spec_type: ClassVar[type[AgentSpec]] = AdaptSpec
    spec: AdaptSpec = eqx.field(static=True)
    estimator: Estimator
    ood_detector: OODDetector | None
    policy: Policy
    identifier: Identifier | None = None

    @classmethod
    def create(
        cls,
        spec: AdaptSpec,
        rng: np.random.Generator,
        log_std: float = 0.0,
        encoder_factory: EncoderFactory | None = None,
    ) -> Self:
        estimator = Estimator(spec, rng, encoder_factory)
        ood_detector = None if spec.identifier else OODDetector(spec, rng)
        layout = _get_feature_layout(spec)
        if spec.tracking:
            policy = create_tracking_policy(spec, layout, log_std, rng)
        else:
            policy = Policy.create(layout.size, spec.actions, spec.hidden, spec.activation, log_std, rng)
        # The posterior of an unidentifiable parameter hardly varies, and must not be amplified into noise.
        min_std = np.zeros(layout.size)
        min_std[layout.get_slice("posterior")] = np.repeat(
            [MIN_LOC_STD, MIN_LOG_SCALE_REDUCTION_STD], spec.varying_count
        )
        normalizer = replace(policy.normalizer, min_std=tuple(min_std.tolist()))
        policy = replace(policy, normalizer=normalizer)
        identifier = Identifier.create(spec, rng) if spec.identifier else None
        return cls(spec=spec, estimator=estimator, ood_detector=ood_detector, policy=policy, identifier=identifier)

    @property
    def feature_layout(self) -> FeatureLayout:
        return _get_feature_layout(self.spec)

    def init_state(self, batch_size: int) -> AdaptState:
        filter_shape = batch_size, self.spec.filter_size
        return AdaptState(
            history=HistoryBuffer.create(self.spec, batch_size),
            filter_state=FilterState(create_zero_state(*filter_shape), create_zero_state(*filter_shape)),
            posterior=create_zero_state(batch_size, 2 * self.spec.varying_count),
            cusum=create_zero_state(batch_size, self.spec.input_size),
            probe_progress=ProbeProgress.create(batch_size),
            identifier=self.identifier.init_state(batch_size) if self.identifier else None,
        )

    def record_observation(self, state: AdaptState, observation: Array, episode_start: Array) -> AdaptState:
        history = state.history.push_observation(self.spec, observation, episode_start)
        progress = state.probe_progress.record_observation(self.spec.probe, observation, episode_start)
        state = self._identify_observation(state, observation, episode_start)
        # An episode's first observation ends no transition, so it is not evidence.
        return self._update_estimate(state._replace(history=history, probe_progress=progress), episode_start)

    def record_action(self, state: AdaptState, action: Array) -> AdaptState:
        history = state.history.push_action(self.spec, action)
        state = self._identify_action(state, action)
        return state._replace(history=history, probe_progress=state.probe_progress.record_action(self.spec.probe))

    def update_deployed_state(
        self, state: AdaptState, observation: Array, applied: Array, episode_start: Array, gap: Gap
    ) -> AdaptState:
        history = state.history.fill_gap(observation, gap).push_action(self.spec, applied)
        history = history.push_observation(self.spec, observation, episode_start, applied)
        # Only an action that the agent chose at the previous step counts toward the probe.
        is_counted = ~episode_start & (gap.missed_steps == 0)
        progress = tree_where(is_counted, state.probe_progress.record_action(self.spec.probe), state.probe_progress)
        progress = progress.record_observation(self.spec.probe, observation, episode_start & ~gap.continues_probe)
        state = state._replace(history=history, probe_progress=progress)
        is_restart = episode_start | gap.is_missing | (gap.missed_steps > 0)
        state = self._identify_observation(self._identify_action(state, applied), observation, is_restart)
        return self._update_estimate(state, episode_start | gap.is_imputed)

    def _identify_action(self, state: AdaptState, action: Array) -> AdaptState:
        if self.identifier is None or state.identifier is None:
            return state
        return state._replace(
            identifier=self.identifier.record_action(state.identifier, self.spec.actions.encode(action))
        )

    def _identify_observation(self, state: AdaptState, observation: Array, is_restart: Array) -> AdaptState:
        if self.identifier is None or state.identifier is None:
            return state
        return state._replace(identifier=self.identifier.record_observation(state.identifier, observation, is_restart))

    def _update_estimate(self, state: AdaptState, is_skipped: Bool[Array, " n"]) -> AdaptState:
        inputs = self.estimator.encoder.normalize_inputs(self.get_estimator_history(state.history))
        filter_state = self.estimator.update_filter(state.filter_state, self.estimator.compute_evidence(inputs))
        posterior = self.estimator.decode_posterior(filter_state, self.spec.varying_count)
        cusum = state.cusum
        if self.ood_detector is not None:
            residuals, _ = self.ood_detector.compute_residuals(inputs, state.posterior)
            cusum = self.ood_detector.update_cusum(cusum, residuals)
        concatenated = jnp.concatenate(posterior._replace(loc=posterior.loc.clip(-1, 1)), axis=1)
        previous = state.filter_state, state.posterior, state.cusum
        filter_state, concatenated, cusum = tree_where(is_skipped, previous, (filter_state, concatenated, cusum))
        return state._replace(filter_state=filter_state, posterior=concatenated, cusum=cusum)

    def get_estimator_history(self, history: HistoryBuffer) -> HistoryBuffer:
        """Return `history` as the estimator reads it. For tracking, no load or operating point may bias the gains."""
        return history.subtract_oldest(self.spec) if self.spec.tracking else history

    def get_last_action(self, state: AdaptState) -> Array:
        return self.spec.actions.decode(state.history.get_actions(self.spec, 1))

    def get_features(self, state: AdaptState) -> Array:
        if self.spec.tracking:
            parts = get_tracking_features(self.spec, state.history)
            return self.feature_layout.concatenate_parts(posterior=state.posterior, **parts)
        countdown = 2 * self.spec.probe_step_count - state.probe_progress.step_count
        return self.feature_layout.concatenate_parts(
            posterior=state.posterior,
            probe_countdown=jnp.where(self.is_probing(state), countdown, 0)[:, None],
            observation=state.history.get_observation(self.spec),
            actions=state.history.get_actions(self.spec, self.spec.action_count),
            changes=state.history.get_changes(self.spec, self.spec.change_count),
        )

    def get_posterior(self, features: Float[Array, "... features"]) -> LaplacePosterior:
        """Return the posterior that `features` contain."""
        return _split_posterior(self.feature_layout.select_part(features, "posterior"))

    def get_probe_step(self, features: Float[Array, "... features"]) -> Float[Array, "..."]:
        """Return the number of probe actions taken, for `features` from within the probe."""
        return 2 * self.spec.probe_step_count - self.feature_layout.select_part(features, "probe_countdown")[..., 0]

    def is_probing(self, state: AdaptState) -> Array:
        return state.probe_progress.is_probing(self.spec.probe)

    def wants_reset(self, state: AdaptState) -> Array:
        return state.probe_progress.wants_reset(self.spec.probe)

    def get_estimates(self, state: AdaptState) -> Estimates:
        if self.identifier is not None and state.identifier is not None:
            quantiles = self.identifier.get_quantiles(state.identifier)
            points = quantiles.median, *quantiles.compute_bounds()
            unfamiliar = state.identifier.alarm_steps > 0
        else:
            assert self.ood_detector is not None
            posterior = _split_posterior(state.posterior)
            has_evidence = state.filter_state.precision[:, :1] > 0
            # Before any evidence, the interval is the middle of the training space.
            margin = jnp.where(has_evidence, self.ood_detector.interval_scale[None] * posterior.scale, COVERAGE)
            points = posterior.loc, posterior.loc - margin, posterior.loc + margin
            unfamiliar = state.cusum.max(axis=1) > self.ood_detector.threshold
        space = ParameterSpace(self.spec.parameters)
        value, low, high = (space.from_unit_cube(0.5 * point + 0.5) for point in points)
        return Estimates(value, low, high, unfamiliar)


def _get_feature_layout(spec: AdaptSpec) -> FeatureLayout:
    if spec.tracking:
        return get_tracking_layout(spec, posterior=2 * spec.varying_count)
    return FeatureLayout.create(
        posterior=2 * spec.varying_count,
        probe_countdown=1,
        observation=spec.observations.size,
        actions=spec.action_count * spec.actions.size,
        changes=spec.change_count * spec.observations.size,
    )


def _split_posterior(concatenated: Float[Array, "... posterior"]) -> LaplacePosterior:
    size = concatenated.shape[-1] // 2
    return LaplacePosterior(concatenated[..., :size], concatenated[..., size:])


CONTROLLER_TYPES = (AdaptController,)
