"""Delimiters, number formats, headings and spaces in the CSV logs that `feeler estimate` reads."""

import numpy as np
import pytest

import feeler
from feeler.core.spaces import ContinuousActionSpace, DiscreteActionSpace, ObservationField, ObservationSpace
from feeler.identification.trajectory_csv import read_trajectory

CLEAN_LOG = "time,observation.0,observation.1,action\n0,1.5,-2,0.25\n0.05,1.25,3,-1\n0.1,0.001,4,\n"
ACTION_SPACE = ContinuousActionSpace.from_bounds([-2], [2])
SPACES = ObservationSpace.create_vector(2), ACTION_SPACE
DISCRETE_FIELDS = (
    ObservationField(key="level", shape=(1,)),
    ObservationField(key="mode", shape=(), categories=2, first=5),
)
DISCRETE_SPACES = ObservationSpace(fields=DISCRETE_FIELDS), DiscreteActionSpace(count=3, first=-1)
DISCRETE_LOG = "run,mode,h,u\na,6,1,-1\n,5,2,1\nb,5,3,0\n"
DISCRETE_COLUMNS = {"level": "h", "action": "u", "episode": "run"}


@pytest.fixture
def read_log(tmp_path):
    def read_text(text, spaces=SPACES, columns=None):
        path = tmp_path / "log.csv"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return read_trajectory(path, *spaces, 0.05, columns or {})

    return read_text


@pytest.mark.parametrize(
    "text",
    [
        CLEAN_LOG,
        CLEAN_LOG.replace("\n0.05", "\n#paused\n0.05"),
        CLEAN_LOG.replace("0.05,", "#N/A,"),
        CLEAN_LOG.replace("0.05,", "\uff10\uff0e\uff10\uff15,"),
        CLEAN_LOG.replace("action\n", "action\ns,m,1/s,N m\n"),
        "\ufeff" + CLEAN_LOG.replace("\n", "\r\n"),
        CLEAN_LOG.replace(",", "\t").replace("\n", "\r"),
        "Rig 3, morning\n\n" + CLEAN_LOG.replace(",", " , ") + ",,,\n",
        "Time (ms);Obs 0 [rad];obs[1];Act_0\n0;1,5;-2;0,25\n50;1,25;3;-1\n100;1E-3;4;0\n",
        'action,note,observation.1,observation.0\n+0.25,"a, b",\u22122,1.5\n\n-1,,3,1.25\n1,,4,.001',
    ],
)
def test_format_variant_gives_same_trajectory(text, read_log):
    trajectory = read_log(text)
    np.testing.assert_allclose(trajectory.observations, [[1.5, -2], [1.25, 3], [0.001, 4]])
    assert trajectory.actions[:2, 0].tolist() == [0.25, -1]
    assert trajectory.episode_start.tolist() == [True, False, False]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN_LOG.replace("1.25", "1.25 V"), "line 3: observation.0 is '1.25 V'"),
        (CLEAN_LOG.replace("1.25", "NaN"), "no transition"),
        (CLEAN_LOG.replace("1.25", '"1,250"'), "decimals or thousands"),
        (CLEAN_LOG.replace("1.25", "1,25"), "more cells"),
        (CLEAN_LOG.replace("-1", "-2.3"), "outside the agent's bounds"),
        (CLEAN_LOG.replace("action", "torque"), "--column action=torque"),
        (CLEAN_LOG.replace("observation.0,observation.1", "obs1,obs2"), "No heading matches observation.0"),
        (CLEAN_LOG.replace("time", "action"), "could both be"),
        (CLEAN_LOG.replace("0.05,", "0.02,").replace("0.1,", "0.04,"), "control period of 0.05 s"),
        ("Time (ms),obs0,obs1,act\n0,1,1,1\n70,1,1,1\n,1,1,1\n", "control period"),
        (CLEAN_LOG.encode("utf-16"), "UTF-8"),
        (CLEAN_LOG.partition("\n")[0], "no transition"),
    ],
)
def test_invalid_log_raises_with_cause(text, message, read_log):
    with pytest.raises(feeler.InputError, match=message):
        read_log(text)


def test_discrete_columns_are_encoded(read_log):
    trajectory = read_log(DISCRETE_LOG, DISCRETE_SPACES, DISCRETE_COLUMNS)
    assert trajectory.observations.tolist() == [[1, 0, 1], [2, 1, 0], [3, 1, 0]]
    assert trajectory.actions[0] == 0


def test_blank_episode_label_continues_episode(read_log):
    assert read_log(DISCRETE_LOG, DISCRETE_SPACES, DISCRETE_COLUMNS).episode_start.tolist() == [True, False, True]


def test_invalid_category_raises(read_log):
    with pytest.raises(feeler.InputError, match="line 2: mode is 7"):
        read_log(DISCRETE_LOG.replace("6", "7"), DISCRETE_SPACES, DISCRETE_COLUMNS)


def test_column_assigned_to_two_names_raises(read_log):
    with pytest.raises(feeler.InputError, match="would be both"):
        read_log("obs1,obs2,action\n1,2,0\n1,2,0\n", columns={"observation.0": "obs1"})


def test_observation_key_with_reserved_name_is_prefixed(read_log):
    fields = ObservationField(key="action", shape=(1,)), ObservationField(key="time", shape=(1,))
    spaces = ObservationSpace(fields=fields), ACTION_SPACE
    trajectory = read_log("observation.time,observation.action,action\n7,8,1\n9,8,0\n", spaces)
    assert trajectory.observations.tolist() == [[8, 7], [8, 9]]
    assert trajectory.actions[0] == 1
