"""The definitions of the baselines, each of which has one phase."""

from feeler.core.settings import Settings
from feeler.families.family import Family
from feeler.methods.base import MethodDefinition
from feeler.methods.baselines.config import HistoryConfig, LSTMConfig
from feeler.methods.baselines.controller import HistoryController, HistorySpec, RecurrentController, RecurrentSpec
from feeler.training.actuators import create_actuator_fields
from feeler.training.builders import create_feedforward_builder, create_policy_phase, create_spec, get_history_delay
from feeler.training.config import ActuatorConfig, PolicyConfig
from feeler.training.phase import Phase


def _create_nominal_phases(family: Family, settings: Settings) -> list[Phase]:
    builder = create_feedforward_builder(family, settings)
    return [create_policy_phase(family, settings, builder, family.get_single_task_space({}))]


def _create_blind_phases(family: Family, settings: Settings) -> list[Phase]:
    return [create_policy_phase(family, settings, create_feedforward_builder(family, settings))]


def _create_oracle_phases(family: Family, settings: Settings) -> list[Phase]:
    builder = create_feedforward_builder(family, settings, family.parameter_space.parameters)
    return [create_policy_phase(family, settings, builder)]


def _create_lstm_phases(family: Family, settings: Settings) -> list[Phase]:
    size = settings.get_group(LSTMConfig).size
    keeps_state = settings.get_group(PolicyConfig).episodes > 1
    spec = create_spec(RecurrentSpec, family, settings, lstm_size=size, keep_state_across_episodes=keeps_state)
    log_std = settings["learner.log_spread"]
    return [create_policy_phase(family, settings, lambda _, rng: RecurrentController.create(spec, rng, log_std))]


def _create_history_phases(family: Family, settings: Settings) -> list[Phase]:
    history_length = max(settings.get_group(HistoryConfig).window, 1 + get_history_delay(family))
    actuator_fields = create_actuator_fields(family, settings, history_length)
    spec = create_spec(HistorySpec, family, settings, history_length=history_length, **actuator_fields)
    log_std = settings["learner.log_spread"]
    return [create_policy_phase(family, settings, lambda _, rng: HistoryController.create(spec, rng, log_std))]


HISTORY = MethodDefinition(
    "A policy on the last few observations and actions",
    _create_history_phases,
    (PolicyConfig, HistoryConfig, ActuatorConfig),
)
LSTM = MethodDefinition(
    "A recurrent policy on the observation and the last action", _create_lstm_phases, (PolicyConfig, LSTMConfig)
)
BLIND = MethodDefinition("Domain randomisation: one policy that infers nothing", _create_blind_phases)
NOMINAL = MethodDefinition("Trained on the nominal task alone", _create_nominal_phases)
ORACLE = MethodDefinition("Sees the true task, so it is for evaluation only", _create_oracle_phases, observes_task=True)
