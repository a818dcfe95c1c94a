"""The page and the table of a fit, from given results."""

import base64
import html
import json
import re
import types
from xml.etree import ElementTree

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from feeler.core.parameter_space import Parameter, ParameterSpace
from feeler.identification.fitting.result import FitResult, LogFit, ParameterFit
from feeler.identification.fitting.summary import summarize_fit
from feeler.reports import fit_figures
from feeler.reports.fit_page import render_fit_page
from feeler.reports.fit_table import format_estimate, print_fit

NAME_WITH_MARKUP = "<img src=x onerror=alert(1)>$x^$\x1b\n&amp;"


def create_log(name, row_count, errors, is_held_out=False):
    """Return a log whose observations have a standard deviation of 1, and constant residuals of `errors`."""
    steps = np.arange(row_count)
    measured = np.tile(np.sqrt(2) * np.sin(steps / 5.0)[:, None], len(errors))
    errors = np.array(errors, float)
    segment_starts = np.array([0])
    return LogFit(
        name, is_held_out, steps, 0.1, measured, measured, measured - errors, segment_starts, errors, errors, {}
    )


def create_result(logs, names=("a", "b"), explains_data=True):
    """Return a result whose parameters and observations are both called `names`, and its summary."""
    parameters = tuple(ParameterFit(Parameter(name, 0, 9), 2.0, (1.9, 2.1), (1.8, 2.2), True) for name in names)
    correlations = np.eye(len(names))
    correlations[0, -1] = correlations[-1, 0] = -0.97
    result = FitResult(parameters, correlations, tuple(logs), names, np.ones(len(names), bool), explains_data, (), 1)
    trajectories = {log.name: types.SimpleNamespace(episode_start=log.steps == 0, notes=[]) for log in logs}
    space = ParameterSpace(tuple(estimate.declared for estimate in parameters))
    family = types.SimpleNamespace(name=names[0], splits={}, parameter_space=space)
    summary = summarize_fit(family, result, trajectories)
    return result, summary | {"out": "x.toml", "page": "x.html"}


def test_summary_separates_fitted_and_held_out_errors():
    logs = [create_log("a", 9, [0.1, 0.7]), create_log("b", 9, [np.nan, 0.2], is_held_out=True)]
    _, summary = create_result(logs)
    assert (summary["error"], summary["holdout_error"]) == pytest.approx((0.5, 0.2))
    assert summary["correlated"] == [{"parameters": ["a", "b"], "correlation": -0.97}]
    assert json.loads(json.dumps(summary, allow_nan=False))["logs"]["b"]["observations"]["a"]["error"] is None


@pytest.mark.parametrize(
    ("name", "error", "has_note"), [("b", 0.02, True), ("b", 1e-6, False), ("observation.noise.0", 0.02, False)]
)
def test_undeclared_noise_is_noted(name, error, has_note):
    _, summary = create_result([create_log("a", 9, [error, error])], ("a", name))
    assert ("declares no observation.noise" in " ".join(summary["notes"])) == has_note


def test_page_of_a_long_log_is_small_and_escapes_names(capsys):
    log = create_log(NAME_WITH_MARKUP, 1_000_000, [0.5, 0.01], is_held_out=True)
    log.simulated[5000:9000] = np.nan
    result, summary = create_result([log], (NAME_WITH_MARKUP, "b"), explains_data=False)
    page = render_fit_page(result, summary).decode()
    assert len(page) < 1_000_000
    assert "DOES NOT EXPLAIN" in page
    assert "<img src=x" not in page
    assert f"<h1>Fit of {NAME_WITH_MARKUP}</h1>" in html.unescape(page)
    figures = dict(re.findall(r'<figure id="(.*?)">.*?base64,(.*?)"', page, re.DOTALL))
    assert list(figures) == ["log-1", "log-1-detail", "correlations"]
    texts = ["".join(ElementTree.fromstring(base64.b64decode(data)).itertext()) for data in figures.values()]
    assert all("<img src=x" in text for text in texts)
    assert "b: error 1.0%" in texts[0]
    assert "-0.97" in texts[2]

    print_fit(summary)
    assert "\x1b" not in capsys.readouterr().out


def test_worst_logs_and_observations_are_plotted():
    names = tuple(f"y{index}" for index in range(200))
    errors = np.full(200, 0.001)
    errors[[17, 150]] = 0.002
    logs = [create_log(str(index), 20, errors * (index + 1), is_held_out=index == 0) for index in range(30)]
    figure = next(fit_figures.plot_logs(*create_result(logs, names)))
    assert figure.title == "Held out: 0"
    assert "6 of 30 logs" in figure.caption
    titles = [axes.get_title("left").partition(":")[0] for axes in figure.figure.axes]
    assert titles == ["y17", "", "y150", "", "the first 4 actions"]
    measured, simulated = (line.get_ydata() for line in figure.figure.axes[0].lines)
    np.testing.assert_array_equal(measured, logs[0].measured[:, 17])
    np.testing.assert_array_equal(simulated, logs[0].simulated[:, 17])
    np.testing.assert_allclose(figure.figure.axes[1].lines[-1].get_ydata(), 0.002)


@given(row_count=st.integers(2, 5000), gap_length=st.integers(0, 10**7), seed=st.integers(0, 99))
def test_envelope_keeps_the_extremes_and_shows_gaps(row_count, gap_length, seed):
    values = np.random.default_rng(seed).normal(size=row_count)
    steps = np.arange(row_count) + gap_length * (np.arange(row_count) >= row_count // 2)
    line_steps, line_values = fit_figures.compute_envelope(steps, values)
    assert len(line_steps) == len(line_values) <= 2 * fit_figures.MAX_POINT_COUNT
    assert (np.nanmin(line_values), np.nanmax(line_values)) == (values.min(), values.max())
    if gap_length == 0 or gap_length > row_count:
        assert np.isnan(line_values).any() == (gap_length > 0)


@pytest.mark.parametrize(
    ("value", "interval", "expected"),
    [
        (8.0000312, [7.9999123, 8.0001456], ["8.000031", "7.999912", "8.000146"]),
        (0.5, [0.0, 1.0], ["0.5000", "0.000", "1.000"]),
        (3, [3.0, 3.0], ["3", "3", "3"]),
    ],
)
def test_estimate_has_enough_digits(value, interval, expected):
    assert format_estimate({"value": value, "interval": interval}) == expected
