"""The velocity form of a policy, for a family with `[track]`.

The policy outputs the change of the action, as a linear function of the errors and of recent changes. The action is
therefore an integrator, which its bounds clip, and rest at zero error is an equilibrium at any operating point.
"""

from dataclasses import replace

import numpy as np
from jaxtyping import Array

from feeler.agents.history_buffer import HistoryBuffer
from feeler.agents.spec import AgentSpec
from feeler.core.feature_layout import FeatureLayout
from feeler.core.loops import compute_errors
from feeler.networks.actor import Policy
from feeler.networks.normalizer import RunningNormalizer
from feeler.networks.scheduled_gains import ScheduledGainActor


def get_tracking_layout(spec: AgentSpec, **context_sizes: int) -> FeatureLayout:
    """Return the layout of the features. The parts with `context_sizes` schedule the gains, and nothing else does."""
    assert spec.tracking is not None
    return FeatureLayout.create(
        **context_sizes,
        zero=1,  # so that the schedule is never empty
        observation=spec.observations.size,
        action=spec.actions.size,
        errors=len(spec.tracking.loops),
        changes=spec.tracking.change_count * spec.observations.size,
        action_changes=(spec.history_length - 1) * spec.actions.size,
    )


def get_tracking_features(spec: AgentSpec, history: HistoryBuffer) -> dict[str, Array]:
    """Return the parts of `get_tracking_layout` other than the context, by name."""
    assert spec.tracking is not None
    observation = history.get_observation(spec)
    size = spec.actions.size
    return {
        "zero": 0 * history.step_count[:, None],
        "observation": observation,
        "action": history.get_actions(spec, 1),
        "errors": compute_errors(spec.tracking.loops, observation),
        "changes": history.get_changes(spec, spec.tracking.change_count),
        "action_changes": history.actions[:, :-size] - history.actions[:, size:],
    }


def create_tracking_policy(spec: AgentSpec, layout: FeatureLayout, log_std: float, rng: np.random.Generator) -> Policy:
    """Create an untrained policy on the features of `layout`, with exploration noise of `log_std`."""
    assert spec.tracking is not None
    centered_count = layout.get_slice("errors").start
    sizes = layout.get_slice("zero").stop, layout.size - centered_count, spec.actions.size
    actor = ScheduledGainActor.create(sizes, spec.hidden, spec.activation, log_std, spec.tracking.move_penalty, rng)
    return Policy(replace(RunningNormalizer.create(layout.size), centered_count=centered_count), actor)
