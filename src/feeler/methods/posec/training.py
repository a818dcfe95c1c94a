"""The definition of `posec`."""

from collections.abc import Callable, Collection

from feeler.agents.feedforward import FeedforwardSpec
from feeler.agents.spec import AgentSpec
from feeler.algorithms.base import MIN_ITERATION_COUNT
from feeler.algorithms.config import KLTargetConfig
from feeler.algorithms.registry import create_algorithm
from feeler.core.settings import Settings
from feeler.families.family import Family
from feeler.methods.base import MethodDefinition, PhaseSpec
from feeler.methods.posec.base_phase import create_base_phase
from feeler.methods.posec.calibration_phase import CalibrationPhase, compute_candidate_steps
from feeler.methods.posec.config import CONFIG_GROUPS, POSECConfig
from feeler.methods.posec.controller import POSECSpec
from feeler.methods.posec.mixture import MixtureSpec
from feeler.methods.posec.regression_phase import RegressionPhase
from feeler.methods.posec.scoring import compute_trial_steps
from feeler.methods.posec.weights_phase import WeightsPhase
from feeler.training.budgets import PhaseBudget
from feeler.training.builders import create_policy_selector, create_pretraining_phases, create_probe_spec, create_spec
from feeler.training.config import TaskSelectionConfig
from feeler.training.phase import Phase
from feeler.utils.errors import InputError

MAX_ENV_COUNT = 2**16
MAX_DEFAULT_ENV_COUNT = {"low": 8192, "high": 1024}
"""By the simulator's step cost."""
MAX_REGRESSION_ROWS = 2048
_NETWORK_SETTINGS = "learner.hidden", "learner.activation"


def _create_phases(family: Family, settings: Settings) -> list[Phase]:
    config = POSECConfig.from_settings(settings)
    probe = create_probe_spec(family, settings)
    observation_size = family.spaces.observations.size
    _check_regression(config, observation_size)
    mixture_fields = {
        "policy_count": config.base.policies,
        "task_count": config.weights.tasks,
        "parameters": family.parameter_space.parameters,
    }
    mixture_spec = create_spec(MixtureSpec, family, settings, **mixture_fields)
    spec = create_spec(
        POSECSpec,
        family,
        settings,
        probe=probe,
        embedding_size=config.base.policies,
        regression_features=config.regression.features or tuple(range(observation_size)),
        **mixture_fields,
    )
    regression = RegressionPhase(family, spec, config.regression)
    phases = [
        *create_pretraining_phases(family, settings, create_policy_selector(family, settings)),
        create_base_phase(family, settings, mixture_spec),
        WeightsPhase(config.weights.steps or 0, family, mixture_spec, config.search, config.weights.episodes or 1),
        regression,
    ]
    if not config.probe.random:
        budget = (config.calibration.steps or 0) - regression.budget
        phases.append(CalibrationPhase(budget, family, config, config.calibration.episodes or 1))
    return phases


def _check_regression(config: POSECConfig, observation_size: int) -> None:
    max_index = max(config.regression.features, default=0)
    if max_index >= observation_size:
        raise InputError(
            f"regression.features has {max_index}, past the observation's end. Use indices below {observation_size}."
        )
    row_count = config.weights.tasks * config.regression.probes
    if row_count > MAX_REGRESSION_ROWS:
        raise InputError(
            f"weights.tasks x regression.probes = {row_count:,} is over {MAX_REGRESSION_ROWS:,}. Lower one of them."
        )


def _resolve_settings(
    settings: Settings, override_names: Collection[str], family: Family, phases: Collection[str]
) -> Settings:
    def count_weights_steps(config: POSECConfig, episodes: int) -> int:
        return config.weights.tasks * episodes * compute_trial_steps(family, 0)

    def count_calibration_steps(config: POSECConfig, episodes: int) -> int:
        return compute_candidate_steps(family, config, episodes)

    if "base" in phases:
        algorithm = create_algorithm(settings)
        sizes = algorithm.resolve_batch_sizes("base", settings["base.steps"], override_names, settings["base.policies"])
        settings = settings.apply_overrides(sizes)
    if "weights" in phases:
        settings = _resolve_search_sizes(settings, override_names, family, "weights", count_weights_steps)
    return _resolve_search_sizes(settings, override_names, family, "calibration", count_calibration_steps)


def _resolve_search_sizes(
    settings: Settings,
    override_names: Collection[str],
    family: Family,
    phase: str,
    count_candidate_steps: Callable[[POSECConfig, int], int],
) -> Settings:
    """Use as many episodes as leave `search.evaluations` candidates; or fewer tasks, if one episode is too many."""
    config = POSECConfig.from_settings(settings)
    population_size = config.search.population_size
    tasks_name = f"{phase}.tasks"
    episodes_name = f"{phase}.episodes"
    budget = settings[f"{phase}.steps"]
    affordable_episodes = round(budget / (config.search.evaluations * count_candidate_steps(config, 1)))
    max_episodes = MAX_DEFAULT_ENV_COUNT[family.backend.step_cost] // (population_size * settings[tasks_name])
    episodes = settings[episodes_name] or max(1, min(affordable_episodes, max_episodes))

    def count_steps(generation_count: int) -> int:
        # The regression phase comes out of the calibration's budget too, and costs less than one candidate.
        candidate_steps = count_candidate_steps(POSECConfig.from_settings(settings), episodes)
        return (generation_count * population_size + 1) * candidate_steps

    while (
        tasks_name not in override_names and settings[tasks_name] > 2 and count_steps(2 * MIN_ITERATION_COUNT) > budget
    ):
        settings = settings.apply_overrides({tasks_name: max(2, settings[tasks_name] // 2)})
    if count_steps(1) > budget:
        raise InputError(
            f"The {phase} search has {budget:,} steps and needs {count_steps(1):,}. Raise {phase}.steps, or --steps."
        )
    env_count = population_size * settings[tasks_name] * episodes
    if env_count > MAX_ENV_COUNT:
        raise InputError(
            f"search.generation x {tasks_name} x {episodes_name} = {env_count:,} is over {MAX_ENV_COUNT:,} "
            "simulations. Lower one."
        )
    return settings.apply_overrides({episodes_name: episodes})


def _has_base_policies(spec: AgentSpec) -> bool:
    return isinstance(spec, MixtureSpec)


def _explain_range_mismatch(spec: AgentSpec, family: Family) -> str | None:
    if isinstance(spec, MixtureSpec) and spec.parameters != family.parameter_space.parameters:
        return "searched its weights in other ranges. Use --from RUN@base, where RUN trained the base policies."
    return None


def _explain_fixed_budget(settings: Settings) -> str | None:
    return "A random calibration has no search to continue." if settings["probe.random"] else None


POSEC = MethodDefinition(
    description="Base policies, blended by what a few learned calibration actions reveal",
    create_phases=_create_phases,
    config_groups=(TaskSelectionConfig, KLTargetConfig, *CONFIG_GROUPS),
    reusable_phases={
        "pretrain": PhaseSpec(
            PhaseBudget(0.35, is_optional=True),
            ("pretrain.steps", *_NETWORK_SETTINGS),
            lambda spec: isinstance(spec, FeedforwardSpec),
        ),
        "base": PhaseSpec(PhaseBudget(0.35), ("pretrain.steps", "base.", *_NETWORK_SETTINGS), _has_base_policies),
        "weights": PhaseSpec(PhaseBudget(0.15), ("weights.",), _has_base_policies, _explain_range_mismatch),
    },
    final_phase="calibration",
    resolve_settings=_resolve_settings,
    defaults={"probe.length": 5},
    explain_fixed_budget=_explain_fixed_budget,
)
