"""The sizes of `adapt` that depend on the family and the budget."""

from collections.abc import Collection

from feeler.algorithms.registry import create_algorithm
from feeler.core.settings import Settings
from feeler.families.family import Family
from feeler.methods.adapt.config import EstimatorConfig
from feeler.methods.adapt.identifier.experiments import MIN_EXPERIMENT_STEPS
from feeler.methods.adapt.identifier.identifier import MAX_ACTION_SIZE
from feeler.methods.adapt.spec import IdentifierSpec
from feeler.simulators.wrappers.channels import LAG, NOISE, QUANTIZATION, get_max_value
from feeler.training.actuators import TRACKING_WINDOW
from feeler.training.builders import (
    get_history_delay,
)
from feeler.utils.errors import InputError

NOISY_CHANGE_COUNT = 3
"""The default number of past changes that the policy sees if observations are noisy."""
HIDDEN_STATE_INPUT_COUNT = 48
MAX_HIDDEN_STATE_WINDOW = 9
HIDDEN_ACTION_INPUT_COUNT = 16
MIN_ACTION_LAG_COUNT = 2
MAX_LATENT_SIZE = 32
MAX_WHOLE_NUMBER_LATENTS = 10
IDENTIFIER_FRACTION = 0.1
DEFAULT_IDENTIFIER_STEPS = 600_000
MAX_IDENTIFIER_STEPS = 5_000_000
MAX_EXPERIMENT_BYTES = 2**30
EXPERIMENT_BYTES_PER_ELEMENT = 160
"""The peak memory of the identifier's training, for each step and each element of the observation and the action."""
EXPERIMENT_BYTES_PER_LAG = 24
EXPERIMENT_BYTES_PER_PARAMETER = 48
"""The same for each element of the past actions and of the task, which dominate if those are many."""


def resolve_adapt_settings(
    settings: Settings, override_names: Collection[str], family: Family, phases: Collection[str]
) -> Settings:
    """Set the identifier's budget, the length of the past and the batch sizes. See `MethodDefinition`."""
    config = settings.get_group(EstimatorConfig)
    identifier_steps = _resolve_identifier_steps(family, config, settings["policy.steps"])
    resolved = {"belief.steps": identifier_steps}
    if family.loops:
        resolved["belief.window"] = config.window if "belief.window" in override_names else TRACKING_WINDOW
    elif config.history is None and not observes_state(family):
        # The simulator may hide velocities, lags and delays. A small system can afford a long past.
        step_size = 2 * family.spaces.observations.size + family.spaces.actions.size
        window = min(HIDDEN_STATE_INPUT_COUNT // step_size, MAX_HIDDEN_STATE_WINDOW)
        window = config.window if "belief.window" in override_names else max(window, config.window)
        change_count = NOISY_CHANGE_COUNT if is_noisy(family) else min(max(window - 1, 1), NOISY_CHANGE_COUNT)
        resolved |= {
            "belief.window": window,
            "belief.history": change_count,
            "belief.actions": config.actions or window,
        }
    policy_steps = settings["policy.steps"] - identifier_steps
    sizes = create_algorithm(settings).resolve_batch_sizes("policy", policy_steps, override_names)
    return settings.apply_overrides(resolved | sizes)


def _resolve_identifier_steps(family: Family, config: EstimatorConfig, budget: int) -> int:
    """Return the steps of the identifier's experiments, out of `budget`. With 0, the agent has no identifier."""
    max_steps = get_max_identifier_steps(family)
    if not family.parameter_space.varying_indices:
        return 0
    if config.steps is None:
        steps = min(int(IDENTIFIER_FRACTION * budget), DEFAULT_IDENTIFIER_STEPS, max_steps)
        return steps if steps >= MIN_EXPERIMENT_STEPS else 0
    max_steps = min(max_steps, budget // 2)
    if config.steps and not MIN_EXPERIMENT_STEPS <= config.steps <= max_steps:
        raise InputError(
            f"belief.steps = {config.steps:,} is not valid. Set it to 0, or to at least {MIN_EXPERIMENT_STEPS:,} and "
            f"at most {max_steps:,}, which the policy's budget and the size of the observation allow."
        )
    return config.steps


def get_max_identifier_steps(family: Family) -> int:
    """Return the number of steps of `family` that the identifier's training can hold in memory."""
    element_count = family.spaces.observations.size + family.spaces.actions.size
    lag_count = create_identifier_spec(family).action_lag_count * min(family.spaces.actions.size, MAX_ACTION_SIZE)
    step_bytes = max(
        EXPERIMENT_BYTES_PER_ELEMENT * element_count,
        EXPERIMENT_BYTES_PER_LAG * lag_count + EXPERIMENT_BYTES_PER_PARAMETER * len(family.parameter_space),
    )
    max_steps = MAX_EXPERIMENT_BYTES // step_bytes
    return max(min(max_steps, MAX_IDENTIFIER_STEPS), MIN_EXPERIMENT_STEPS)


def is_noisy(family: Family) -> bool:
    """Return whether `family` adds noise to its observations, or quantizes them."""
    return get_max_value(family.parameter_space, NOISE, QUANTIZATION) > 0


def observes_state(family: Family) -> bool:
    """Return whether the observation of `family` is known to hide no velocity or lag."""
    return family.backend.observes_state and get_max_value(family.parameter_space, LAG) == 0


def create_identifier_spec(family: Family) -> IdentifierSpec:
    """Return the sizes of the identifier for `family`."""
    space = family.parameter_space
    varying = [space.parameters[index] for index in space.varying_indices]
    # Each value of a whole number, such as a delay, can change the form of the dynamics.
    value_count = sum(int(parameter.high - parameter.low) for parameter in varying if parameter.integer)
    latent_size = 2 * len(varying) + 3 + min(2 * value_count, MAX_WHOLE_NUMBER_LATENTS)
    hidden_lag_count = MIN_ACTION_LAG_COUNT
    if not observes_state(family):
        hidden_lag_count = max(HIDDEN_ACTION_INPUT_COUNT // family.spaces.actions.size, MIN_ACTION_LAG_COUNT)
    action_lag_count = hidden_lag_count + get_history_delay(family)
    return IdentifierSpec(latent_size=min(latent_size, MAX_LATENT_SIZE), action_lag_count=action_lag_count)
