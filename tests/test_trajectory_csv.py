"""Clocks, gaps and headers in the CSV logs that `feeler estimate` reads."""

import re
import shlex
import time
from datetime import datetime, timedelta
from pathlib import Path

import numpy as np
import pytest

import feeler
from feeler.cli.key_value_options import parse_pairs
from feeler.core.spaces import ContinuousActionSpace, DiscreteActionSpace, ObservationSpace
from feeler.identification.trajectory_csv import read_trajectory
from feeler.reports.estimate_table import print_estimate

ROW_COUNT = 80
STEPS = np.arange(ROW_COUNT)
OBSERVATIONS = np.round(np.column_stack([20 + np.sin(STEPS), 30 + np.cos(STEPS)]), 3)
ACTIONS = STEPS * 7 % 11 * 10.0
ACTION_SPACE = ContinuousActionSpace.from_bounds([0], [100])
HEADINGS = "obs0,obs1,action"
START = datetime(2025, 3, 1, 23, 59, 30)
SAVED_AGENT = Path(__file__).parent / "saved" / "format-2" / "adapt"


def format_lines(times=STEPS, heading="time", observations=OBSERVATIONS, actions=ACTIONS):
    rows = zip(times, observations, actions, strict=True)
    return [f"{heading},{HEADINGS}", *(f"{t},{a:.3f},{b:.3f},{action:g}" for t, (a, b), action in rows)]


def format_dates(pattern, seconds=1.0):
    return [(START + timedelta(seconds=seconds * int(step))).strftime(pattern) for step in STEPS]


def format_fast_lines(stride):
    """The clean log, with rows between its control steps whose observations must not be used."""
    observations = np.full((ROW_COUNT * stride, 2), -5.0)
    observations[::stride] = OBSERVATIONS
    return format_lines(np.arange(ROW_COUNT * stride) / stride, "time", observations, ACTIONS.repeat(stride))


@pytest.fixture
def read_log(tmp_path):
    def read_lines(lines, period=1.0, columns=None, end="\n", action_space=ACTION_SPACE):
        path = tmp_path / "log.csv"
        path.write_text("\n".join(lines) + end)
        return read_trajectory(path, ObservationSpace.create_vector(2), action_space, period, columns or {})

    return read_lines


def assert_steps(trajectory, steps=STEPS):
    np.testing.assert_allclose(trajectory.observations, OBSERVATIONS[steps], rtol=1e-6)
    np.testing.assert_array_equal(trajectory.actions[:-1, 0], ACTIONS[steps][:-1])
    np.testing.assert_array_equal(trajectory.gap_lengths[1:], np.diff(steps) - 1)
    assert not trajectory.episode_start[1:].any()


def get_advised_columns(read_log, lines, **options):
    """Return the first `--column` option in the error for `lines`, parsed as a shell and the CLI would."""
    with pytest.raises(feeler.InputError) as error:
        read_log(lines, **options)
    advice = str(error.value).split("--column ")[1].split(" or")[0]
    return options.get("columns", {}) | parse_pairs(shlex.split(advice), "--column")


CLOCKS = {
    "t": lambda seconds: STEPS * seconds,
    "time_s": lambda seconds: STEPS * seconds,
    "simTimeMs": lambda seconds: STEPS * seconds * 1000,
    "Time (min)": lambda seconds: np.round(STEPS * seconds / 60, 5),
    "elapsed [h]": lambda seconds: STEPS * seconds / 3600,
    "timestamp": lambda seconds: 1_740_000_000_000 + STEPS * seconds * 1000,
    "%time": lambda seconds: 1_740_000_000 * 10**9 + STEPS * seconds * 10**9,
    "time": lambda seconds: format_dates("%Y-%m-%dT%H:%M:%SZ", seconds),
    "Datum": lambda seconds: format_dates("%d.%m.%Y %H:%M:%S", seconds),
    "recorded": lambda seconds: format_dates("%m/%d/%Y %I:%M:%S %p", seconds),
    "clock": lambda seconds: format_dates("%H:%M:%S.%f", seconds),
}


@pytest.mark.parametrize("heading", CLOCKS)
def test_clock_at_control_rate_is_read_log(heading, read_log):
    assert_steps(read_log(format_lines(CLOCKS[heading](1), heading)))


@pytest.mark.parametrize("heading", CLOCKS)
def test_clock_slower_than_control_rate_raises(heading, read_log):
    with pytest.raises(feeler.InputError, match="rows 3 s apart"):
        read_log(format_lines(CLOCKS[heading](3), heading))


@pytest.mark.parametrize("seconds", [0.4, 0.3, 0.75])
def test_fractional_multiple_of_control_rate_raises(seconds, read_log):
    with pytest.raises(feeler.InputError, match="does not divide"):
        read_log(format_lines(STEPS * seconds, "time_s"))


def test_unit_row_sets_clock_unit(read_log):
    header, *rows = format_lines()
    with pytest.raises(feeler.InputError, match="rows 60 s apart"):
        read_log([header, "min,C,C,%", *rows])


@pytest.mark.parametrize("period", [0.05, 60])
def test_integers_without_unit_are_ambiguous(period, read_log):
    with pytest.raises(feeler.InputError, match="ambiguous"):
        read_log(format_lines(), period=period)


def test_truncated_timestamps_are_read_log(read_log):
    assert_steps(read_log(format_lines((STEPS + 7) // 20), period=0.05))


def test_dropped_row_under_truncated_timestamps_is_not_a_transition(read_log):
    lines = format_lines(STEPS // 10)
    del lines[35]
    np.testing.assert_array_equal(np.flatnonzero(read_log(lines, period=0.1).gap_lengths), [30])


def test_jitter_is_not_a_gap(read_log):
    assert_steps(read_log(format_lines(STEPS + np.random.default_rng(0).uniform(-0.25, 0.25, ROW_COUNT))))


def test_period_is_measured(read_log):
    assert read_log(format_lines(STEPS * 1.04)).period == pytest.approx(1.04)


def test_rate_change_raises(read_log):
    with pytest.raises(feeler.InputError, match="one sampling rate"):
        read_log(format_lines(np.cumsum(np.where(STEPS < 60, 1, 0.5))))


def test_clocks_with_different_rates_raise(read_log):
    with pytest.raises(feeler.InputError, match="--column time=sim_time or --column time=wall_time"):
        read_log(format_lines([f"{step},{3 * step}" for step in STEPS], "sim_time,wall_time"))


@pytest.mark.parametrize(("heading", "values"), [("T", np.sin(STEPS)), ("loop_time", STEPS % 2), ("", STEPS)])
def test_other_column_is_not_taken_for_clock(heading, values, read_log):
    assert_steps(read_log(format_lines(values, heading), period=0.05))


@pytest.mark.parametrize(
    "order",
    [STEPS[::-1], np.random.default_rng(0).permutation(ROW_COUNT), [0, 2, 1, *STEPS[3:]], [*STEPS[:9], *STEPS[8:]]],
    ids=["newest first", "shuffled", "swapped", "repeated"],
)
def test_rows_are_ordered_by_time(order, read_log):
    header, *rows = format_lines()
    assert_steps(read_log([header, *(rows[index] for index in order)]))


def test_clock_restart_starts_episode(read_log):
    trajectory = read_log(format_lines(STEPS % 50 + 0.5 * (STEPS >= 50)))
    np.testing.assert_array_equal(np.flatnonzero(trajectory.episode_start), [0, 50])


@pytest.mark.parametrize("fraction", [0.05, 0.4])
def test_dropped_rows_are_gaps(fraction, read_log):
    header, *rows = format_lines()
    steps = STEPS[np.random.default_rng(0).random(ROW_COUNT) > fraction]
    assert_steps(read_log([header, *(rows[step] for step in steps)]), steps)


@pytest.mark.parametrize("row", ["9,,30,0", "9,NaN,#N/A,0", "9,inf,30,0", "9,,,", "9,20"])
def test_missing_observation_is_gap(row, read_log):
    lines = format_lines()
    lines[10] = row
    assert_steps(read_log(lines), np.delete(STEPS, 9))


def test_missing_action_is_gap(read_log):
    actions = np.where(STEPS == 9, np.nan, ACTIONS)
    np.testing.assert_array_equal(np.flatnonzero(read_log(format_lines(actions=actions)).gap_lengths), [10])


@pytest.mark.parametrize("stride", [2, 4, 50])
def test_multiple_of_control_rate_is_decimated(stride, read_log):
    assert_steps(read_log(format_fast_lines(stride)))


def test_decimation_aligns_with_action_changes(read_log):
    header, *rows = format_fast_lines(4)
    assert_steps(read_log([header, *rows[1:]]), STEPS[1:])


def test_action_is_averaged_within_control_step(read_log):
    trajectory = read_log(format_lines(STEPS / 4))
    np.testing.assert_allclose(trajectory.actions[:-1, 0], ACTIONS.reshape(-1, 4).mean(axis=1)[:-1])


def test_discrete_action_that_varies_within_control_step_is_gap(read_log):
    actions = STEPS // 4 % 2
    actions[10] = 2
    trajectory = read_log(format_lines(STEPS / 4, actions=actions), action_space=DiscreteActionSpace(count=3))
    np.testing.assert_array_equal(np.flatnonzero(trajectory.gap_lengths), [3])


@pytest.mark.parametrize("end", ["", "\n"])
@pytest.mark.parametrize("last_line", ["80,20.", "80,20.123,3", "80,20.123,-"])
def test_truncated_last_line_is_ignored(last_line, end, read_log):
    assert_steps(read_log([*format_lines(), last_line], end=end))


def test_truncated_last_number_is_ignored(read_log):
    rows = [f"{action},{a:.3f},{b:.3f}" for (a, b), action in zip(OBSERVATIONS, ACTIONS, strict=True)]
    assert_steps(read_log(["action,obs0,obs1", *rows, "0,20.123,3"], end=""))


def test_summary_row_is_ignored(read_log):
    assert_steps(read_log([*format_lines(), "Total,1600,2400,4000"]))


def test_action_slightly_past_bound_is_clipped(read_log):
    assert_steps(read_log(format_lines(actions=np.select([ACTIONS == 100, ACTIONS == 0], [102.5, -2.5], ACTIONS))))


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        (format_lines(actions=ACTIONS * 1.025), "Clipped"),
        (format_lines(STEPS + (STEPS > 9)), "gaps.* line 12"),
        (format_lines(-STEPS), "newest first"),
        (format_fast_lines(4), "every 4 rows"),
        ([*format_lines(), "80,2"], "Line 82 is truncated"),
    ],
)
def test_correction_is_noted(lines, expected, read_log):
    assert re.search(expected, "\n".join(read_log(lines).notes))


@pytest.mark.parametrize("header", ["# time obs0 obs1 action", "Time (s)\tobs0 obs1 action", "t  Obs 0  Obs 1  Act"])
@pytest.mark.parametrize("times", [STEPS, format_dates("%Y-%m-%d %H:%M:%S")])
def test_space_separated_cells_are_read_log(header, times, read_log):
    assert_steps(read_log([header, *(" " + row.replace(",", "   ") for row in format_lines(times)[1:])]))


@pytest.mark.parametrize(
    ("header", "options"),
    [
        ("time,obsevation.0,observation.1,action", {}),
        ("time,obs1,obs2,action", {}),
        ("time,Tank A (cm),Tank B (cm),pump", {}),
        ("time,obs0,obs1,heater", {"columns": {"action": "haeter"}}),
        ("zeitpunkt,obs0,obs1,action", {"columns": {"time": "zeitpnkt"}}),
        ("time,x,x,action", {}),
        ("0,1,2,3", {"columns": {"time": "0"}}),
        ("", {}),
        ("time,obs0,obs1,action", {"period": 0.05}),
    ],
)
def test_advised_option_reads_log(header, options, read_log):
    lines = [header, *format_lines()[1:]]
    assert_steps(read_log(lines, **options | {"columns": get_advised_columns(read_log, lines, **options)}))


def test_wide_log_with_unknown_headings_raises_quickly(tmp_path):
    path = tmp_path / "wide.csv"
    np.savetxt(path, np.ones((120, 100)), "%g", ",", header=",".join(f"sensor_{i}" for i in range(100)))
    start = time.process_time()
    with pytest.raises(feeler.InputError, match="No heading matches"):
        read_trajectory(path, ObservationSpace.create_vector(99), ACTION_SPACE, 1.0, {})
    assert time.process_time() - start < 1


@pytest.fixture(scope="module")
def estimate_from_rows(tmp_path_factory):
    agent = feeler.load(SAVED_AGENT)
    path = tmp_path_factory.mktemp("logs") / "log.csv"

    def estimate_rows(rows):
        np.savetxt(path, rows, delimiter=",", header="t,obs0,obs1,obs2,obs3,action")
        return feeler.estimate(agent, log=path)

    return estimate_rows


AGENT_ROWS = np.column_stack([STEPS / 10, np.random.default_rng(0).random((ROW_COUNT, 5))])


def test_transition_across_gap_is_not_evidence(estimate_from_rows):
    outlier = [[9.0, 50, 50, 50, 50, 0]]
    expected = estimate_from_rows(AGENT_ROWS)["parameters"]
    assert estimate_from_rows(np.vstack([AGENT_ROWS, outlier]))["parameters"] == expected


def test_output_states_period(estimate_from_rows, capsys):
    print_estimate(estimate_from_rows(AGENT_ROWS))
    assert "80 steps with a period of 0.1 s" in capsys.readouterr().out
