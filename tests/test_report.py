"""The HTML reports of runs and studies."""

import base64
import itertools
import os
import re
import shutil
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from selenium import webdriver
from selenium.webdriver.support.wait import WebDriverWait
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import feeler
from feeler.commands.report import write_report_after_training
from feeler.core.parameter_space import Parameter, ParameterSpace
from feeler.evaluation.report_data import load_report_data, save_report_data
from feeler.reports import agent_figures, run_page
from feeler.reports.plot_style import create_panels, set_parameter_axis, use_report_style
from feeler.reports.regions import find_weakest_region, rank_parameters
from feeler.serialization.documents import read_document

SAVED_RUNS = Path(__file__).parent / "saved"
SPACE = ParameterSpace((Parameter("a", 0, 1), Parameter("b", 1, 100, log=True), Parameter("c", 0, 3, integer=True)))
NAME_WITH_MARKUP = "<img src=x onerror=alert(1)>$x^$_ &amp;"
EPISODE_COUNT = 64
USER_FILES = ("report.html", "events.out.tfevents.1.user")
BROWSER_FLAGS = (
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND",
)


def read_figures(path):
    """Return the SVG source of each figure of the report at `path`, by id."""
    matches = re.findall(r'<figure id="(.*?)">.*?base64,(.*?)"', path.read_text("utf-8"), re.DOTALL)
    return {name: base64.b64decode(data).decode() for name, data in matches}


def copy_run(source, directory):
    return feeler.Run(shutil.copytree(source, directory / "run"))


def collect_page_content(run, **options):
    """Return the notes of the report of `run`, and an iterator that creates its figures without encoding them."""
    with mock.patch.object(run_page, "write_page") as write_page:
        feeler.report(run, **options)
    _, _, notes, _, figures = write_page.call_args.args
    return " ".join(notes), figures


def remove_simulator():
    return mock.patch.object(feeler.Run, "family", side_effect=feeler.InputError("The simulator is missing."))


@pytest.fixture(scope="module")
def al_epi_figures(pendulum_run, tmp_path_factory):
    run = copy_run(pendulum_run, tmp_path_factory.mktemp("al-epi"))
    return read_figures(feeler.report(run, episodes=EPISODE_COUNT))


@pytest.fixture(scope="module")
def reported_run(adapt_run, tmp_path_factory):
    """A run of `adapt` with a report and a cached evaluation."""
    run = copy_run(adapt_run, tmp_path_factory.mktemp("adapt"))
    feeler.report(run, episodes=EPISODE_COUNT)
    return run


@pytest.fixture(scope="module")
def report_data(reported_run):
    return load_report_data(reported_run)[1]


def test_al_epi_report_has_expected_figures(al_epi_figures):
    assert list(al_epi_figures) == ["episodes", "learning", "returns", "embeddings", "probe", "tasks", "gp-probe"]


@pytest.mark.parametrize("phase", ["pretrain", "probe", "policy"])
def test_learning_curves_show_phase(al_epi_figures, phase):
    assert phase in al_epi_figures["learning"]


def test_selector_diagnostics_match_dense_gaussian_process(pendulum_run):
    diagnostics = read_document(feeler.Run.open(f"{pendulum_run}@probe").agent_directory / "selector.json")
    rows = [row for row in pendulum_run.tasks() if row["phase"] == "probe"][1:][-32:]
    points = np.array([(row["task"]["length"] - 0.5) / 5.5 for row in rows])
    returns = np.array([row["return"] for row in rows])

    def compute_kernel(queries):
        return np.exp(-0.5 * ((queries[:, None] - points) / 0.1) ** 2)

    cross_covariance = compute_kernel(np.linspace(0, 1, 64))
    weights = cross_covariance @ np.linalg.inv(compute_kernel(points) + 0.1 * np.eye(len(points)))
    mean = weights @ (returns - returns.mean()) / returns.std()
    std = np.sqrt(1.1 - (weights * cross_covariance).sum(axis=1))
    np.testing.assert_allclose(diagnostics["mean"][0], mean, atol=5e-3)
    np.testing.assert_allclose(diagnostics["acquisition"][0], mean - 2 * std, atol=5e-3)


def test_report_mean_return_matches_eval(reported_run, report_data):
    result = feeler.eval(reported_run, split="test", episodes=EPISODE_COUNT)
    assert report_data.returns.mean() == pytest.approx(result["splits"]["test"]["mean"])


def test_report_metrics_match_eval(reported_run, report_data):
    expected = feeler.eval(reported_run, split="test", episodes=EPISODE_COUNT)["splits"]["test"]
    actual = report_data.summary["metrics"]
    assert actual["margins"] == expected["margins"] is not None
    assert actual["baseline"] == expected["baseline"]
    assert actual["travel"] == pytest.approx(expected["travel"])


def test_example_traces_are_the_scored_episodes_without_the_probe(report_data):
    cosine, sine, speed, torque = report_data.examples[:, 0].swapaxes(0, 1)
    costs = np.arctan2(sine, cosine) ** 2 + 0.1 * speed**2 + 0.001 * torque**2
    expected = np.sort(report_data.returns)[[EPISODE_COUNT // 2, 0]]
    np.testing.assert_allclose(-costs.sum(axis=1), expected, rtol=1e-3)
    np.testing.assert_array_equal(report_data.examples[:, 0, :3, 0], report_data.examples[:, 1, :3, 0])


def test_run_does_not_differ_from_itself_as_baseline(reported_run):
    result = feeler.eval(reported_run, split="test", episodes=EPISODE_COUNT, baseline=reported_run, margins=False)
    assert result["splits"]["test"]["difference"]["mean"] == {"value": 0, "interval": [0, 0]}


def test_report_with_baseline_is_not_cached(reported_run, tmp_path):
    class Constant:
        def __call__(self, observation):
            return [0.1]

    run = copy_run(reported_run, tmp_path)
    with mock.patch.object(run_page, "write_page") as write_page:
        feeler.report(run, episodes=EPISODE_COUNT, baseline=Constant)
    assert write_page.call_args.args[3][0].header[2] == "Constant"
    assert load_report_data(run)[1].summary["metrics"]["baseline"]["name"] == "doing nothing"


def test_cache_without_summary_is_used_if_simulator_is_missing(reported_run, tmp_path):
    run = copy_run(reported_run, tmp_path)
    parameter_space, data = load_report_data(run)
    save_report_data(run, parameter_space, data._replace(examples=None, summary=None))
    with remove_simulator():
        notes, _ = collect_page_content(run)
    assert f"On {EPISODE_COUNT} test tasks" in notes


def test_report_lists_only_used_settings(reported_run):
    names = set(re.findall(r"<td>([\w.]+)</td>", (reported_run.path / "report.html").read_text("utf-8")))
    assert {"learner.clip", "probe.reset", "seed"} <= names
    assert not names & {"learner.max_kl", "mujoco.backend", "encoder.network"}
    assert not [name for name in names if name.startswith(("posec.", "gp.", "adr."))]


@pytest.mark.parametrize(
    "parameter",
    [
        Parameter("narrow", 1.1, 1.9, log=True),
        Parameter("fitted", 7.9731, 8.0214, log=True),
        Parameter("decades", 1e-5, 0.1, log=True),
        Parameter("wide", 1e-9, 1e9, log=True),
        Parameter("decimals", 0.00011, 0.00029),
        Parameter("large", 101_000, 118_000),
    ],
    ids=lambda parameter: parameter.name,
)
def test_tick_labels_are_present_and_do_not_overlap(parameter):
    with use_report_style():
        figure, (axes, *_) = create_panels(3)
        axes.plot([parameter.low, parameter.high], [parameter.low, parameter.high])
        set_parameter_axis(axes, "x", parameter)
        set_parameter_axis(axes, "y", parameter)
        figure.draw_without_rendering()
        for axis in (axes.xaxis, axes.yaxis):
            low, high = axis.get_view_interval()
            ticks = zip(axis.get_majorticklocs(), axis.get_majorticklabels(), strict=True)
            labels = [label for value, label in ticks if low <= value <= high]
            assert len({label.get_text() for label in labels}) == len(labels) >= 2
            boxes = [label.get_window_extent() for label in labels]
            assert not any(first.overlaps(second) for first, second in itertools.pairwise(boxes))


def test_report_estimates_correlate_with_tasks(report_data):
    assert np.corrcoef(report_data.inferred[:, 0], report_data.tasks[:, 0])[0, 1] > 0.8


def test_report_data_has_probe_actions(report_data):
    assert report_data.probes.shape == (48, 10, 1)


def test_adapt_report_shows_estimates(reported_run):
    assert "estimates" in read_figures(reported_run.path / "report.html")


def test_report_is_under_5_megabytes(reported_run):
    assert (reported_run.path / "report.html").stat().st_size < 5e6


def test_cached_evaluation_reproduces_report_without_simulator(reported_run, tmp_path):
    with remove_simulator():
        path = feeler.report(reported_run, out=tmp_path / "report.html")
    assert path.read_bytes() == (reported_run.path / "report.html").read_bytes()


def test_report_falls_back_to_logs_if_cache_is_damaged(reported_run, tmp_path):
    run = copy_run(reported_run, tmp_path)
    (run.path / "survey.safetensors").write_bytes(b"truncated")
    with remove_simulator():
        notes, figures = collect_page_content(run)
    assert "The simulator is missing." in notes
    assert [figure.name for figure in figures] == ["learning", "tasks"]


def test_step_count_comes_from_ledger_without_metrics(reported_run, tmp_path):
    run = copy_run(reported_run, tmp_path)
    (run.path / "metrics.jsonl").unlink()
    notes, _ = collect_page_content(run)
    assert f": {run.steps:,} steps." in notes


def test_step_count_of_unfinished_run_comes_from_latest_checkpoint(reported_run, tmp_path):
    run = copy_run(reported_run, tmp_path)
    (run.path / "metrics.jsonl").unlink()
    (run.path / "agent.json").unlink()
    notes, _ = collect_page_content(run)
    assert f": {replace(run, step=run.checkpoints[-1]).steps:,} steps." in notes


@pytest.fixture(scope="module")
def other_family_run(adapt_run, tmp_path_factory):
    return copy_run(adapt_run, tmp_path_factory.mktemp("other-family"))


@pytest.fixture(scope="module")
def other_family_page(other_family_run):
    family = {"base": "pendulum", "parameters": {"gravity": {"range": [9.999, 10.001]}, "length": {"range": [0.5, 6]}}}
    return collect_page_content(other_family_run, episodes=EPISODE_COUNT, family=family)


def test_report_notes_other_family(other_family_page):
    notes, _ = other_family_page
    assert "differs from the training family" in notes


@pytest.mark.usefixtures("other_family_page")
def test_evaluation_on_other_family_is_not_cached(other_family_run):
    assert load_report_data(other_family_run) is None


def test_estimates_on_other_family_are_matched_by_name(other_family_page):
    _, figures = other_family_page
    (axes,) = next(figure for figure in figures if figure.name == "estimates").figure.axes
    assert int(re.search(r"coverage (\d+)%", axes.get_title())[1]) > 50


@pytest.mark.parametrize(("saved", "expected_name"), [("format-1/lstm", "returns"), ("format-2/posec", "weights")])
def test_run_of_earlier_format_has_report(saved, expected_name, tmp_path):
    assert expected_name in read_figures(feeler.report(copy_run(SAVED_RUNS / saved, tmp_path)))


def test_compare_preserves_user_results_file(cli):
    Path("results.csv").write_text("user content")
    assert cli("compare", "puck", "--methods", "blind", "--out", ".")[0] == 2
    assert Path("results.csv").read_text() == "user content"


def train_with_report(directory):
    """Train a tiny run with the automatic report, which conftest.py disables."""
    with mock.patch("feeler.commands.train.write_report_after_training", write_report_after_training):
        return feeler.train("puck", method="blind", steps="2k", out=directory, overwrite=True, progress=False)


@pytest.fixture(scope="module")
def puck_run(tmp_path_factory):
    return train_with_report(tmp_path_factory.mktemp("puck") / "run")


@pytest.fixture(scope="module")
def resumed_run(puck_run, tmp_path_factory):
    """A run that was resumed twice from one state, as after a kill before the next checkpoint."""
    run = copy_run(puck_run, tmp_path_factory.mktemp("resumed"))
    state = (run.path / "state.safetensors").read_bytes()
    for _ in range(2):
        (run.path / "state.safetensors").write_bytes(state)
        feeler.resume(run, steps="3k", progress=False, report=False)
    return run


def test_training_writes_report(puck_run):
    assert "map" in read_figures(puck_run.path / "report.html")


def test_resume_deletes_stale_report(resumed_run):
    assert not (resumed_run.path / "report.html").exists()


def test_resume_deletes_stale_evaluation(resumed_run):
    assert load_report_data(resumed_run) is None


def test_tensorboard_has_each_step_once_after_resume(resumed_run):
    events = EventAccumulator(str(resumed_run.path)).Reload().Scalars("policy/value_loss")
    expected = [(row["step"], np.float32(row["value_loss"])) for row in resumed_run.metrics()]
    assert [(event.step, event.value) for event in events] == expected


@pytest.fixture(scope="module")
def overwritten_run(resumed_run, tmp_path_factory):
    """A run that replaced another in a directory that also holds `USER_FILES`."""
    directory = copy_run(resumed_run, tmp_path_factory.mktemp("overwritten")).path
    for name in USER_FILES:
        (directory / name).write_text("user content")
    return train_with_report(directory)


@pytest.mark.parametrize("name", USER_FILES)
def test_overwrite_preserves_user_file(overwritten_run, name):
    assert (overwritten_run.path / name).read_text() == "user content"


def test_overwrite_leaves_one_event_file(overwritten_run):
    assert len([path for path in overwritten_run.path.glob("events.*") if path.name not in USER_FILES]) == 1


def test_report_error_after_training_is_printed_escaped(puck_run, capsys):
    with mock.patch.object(run_page, "write_page", side_effect=OSError("disk\x1b full")):
        write_report_after_training(puck_run, None, None, progress=False)
    assert r"report could not be written: disk\x1b full" in capsys.readouterr().err


def sample_trials(seed):
    """Return tasks, returns that are lower in 30% of `SPACE`, and the noise in those returns."""
    rng = np.random.default_rng(seed)
    tasks = SPACE.sample_tasks(rng, 600)
    noise = rng.normal(0, 0.3, 600)
    return tasks, noise - ((tasks[:, 0] > 0.4) & (tasks[:, 1] < 10)), noise


@given(st.integers(0, 2**32))
def test_low_return_region_is_found(seed):
    tasks, returns, _ = sample_trials(seed)
    region = find_weakest_region(SPACE, tasks, returns)
    assert region.bounds["a"] == pytest.approx((0.4, 1), abs=0.1)
    assert 6 < region.bounds["b"][1] < 16


@given(st.integers(0, 2**32))
def test_noise_has_no_low_return_region(seed):
    tasks, _, noise = sample_trials(seed)
    assert find_weakest_region(SPACE, tasks, noise) is None


@given(st.integers(0, 2**32))
def test_irrelevant_parameter_ranks_last(seed):
    tasks, returns, _ = sample_trials(seed)
    assert rank_parameters(SPACE, tasks, returns)[-1] == 2


def test_heatmap_is_low_where_agent_fails():
    tasks = SPACE.sample_tasks(np.random.default_rng(0), 2000)
    returns = 1.0 * ((tasks[:, 0] < 0.5) | (tasks[:, 1] > 10))
    report_data = mock.Mock(get_all_trials=lambda: (tasks, returns))
    figure = agent_figures._plot_return_heatmaps(SPACE, report_data, [0, 1]).figure
    expected = np.ones((12, 12))
    expected[:6, 6:] = 0
    np.testing.assert_array_equal(figure.axes[0].collections[0].get_array().filled(np.nan), expected)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["."], "neither a run's"), ([".", "--out", "agent.json"], ".html"), (["missing"], "missing")],
)
def test_invalid_arguments_exit_with_status_2(cli, arguments, message):
    status, _, stderr = cli("report", *arguments)
    assert status == 2
    assert message in stderr


@pytest.fixture(scope="module")
def study_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("study")
    arm = f'[arms."={NAME_WITH_MARKUP}"]\nmethod = "blind"\nsweep = {{ steps = ["2k", "2010"] }}'
    (directory / "study.toml").write_text(f'family = "puck"\nseeds = 2\nepisodes = 16\nsplits = ["test"]\n{arm}')
    feeler.compare(directory / "study.toml", out=directory, progress=False)
    return directory


@pytest.fixture(scope="module")
def browser(study_directory):
    """Chromium, showing the study's report."""
    driver_path = shutil.which("chromedriver")
    if driver_path is None:
        message = "chromedriver is not on PATH. Install chromium and chromium-driver."
        if os.environ.get("CI") == "true":
            pytest.fail(message)
        pytest.skip(message)
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium") or ""
    options.add_experimental_option("prefs", {"download.default_directory": str(study_directory)})
    for flag in BROWSER_FLAGS:
        options.add_argument(flag)
    if os.geteuid() == 0:
        options.add_argument("--no-sandbox")
    with (
        mock.patch.dict(os.environ, SE_OFFLINE="true"),
        webdriver.Chrome(options, webdriver.ChromeService(driver_path)) as driver,
    ):
        driver.get((study_directory / "report.html").as_uri())
        yield driver


def test_results_csv_escapes_formula(study_directory):
    assert (study_directory / "results.csv").read_text("utf-8-sig").splitlines()[1].startswith("'=<img")


def test_browser_renders_all_figures(browser):
    widths = browser.execute_script("return [...document.images].map(image => image.naturalWidth)")
    assert len(widths) == 3
    assert min(widths) > 300


def test_browser_logs_no_errors(browser):
    assert browser.get_log("browser") == []


def test_browser_fetches_no_resources(browser):
    assert browser.execute_script("return performance.getEntriesByType('resource').length") == 0


def test_browser_shows_markup_in_name_as_text(browser):
    assert browser.find_element("css selector", "td").text == f"={NAME_WITH_MARKUP} steps=2k"


def test_browser_downloads_svg_with_escaped_name(browser, study_directory):
    path = study_directory / "returns.svg"
    browser.find_element("link text", "Save as SVG").click()
    WebDriverWait(browser, 20, poll_frequency=0.05).until(lambda _: path.exists() and path.stat().st_size)
    assert "&lt;img src=x" in path.read_text("utf-8")


@pytest.fixture
def run_browser(browser, reported_run):
    """Chromium, showing a run's report in another tab."""
    study_tab = browser.current_window_handle
    browser.switch_to.new_window("tab")
    browser.get((reported_run.path / "report.html").as_uri())
    yield browser
    browser.close()
    browser.switch_to.window(study_tab)


@pytest.mark.parametrize("width", [360, 1280])
def test_browser_shows_comparison_and_traces_within_page_width(run_browser, report_data, width):
    metrics = {"width": width, "height": 800, "deviceScaleFactor": 1, "mobile": False}
    run_browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)
    table = run_browser.find_element("css selector", "table")
    assert table.rect["x"] + table.rect["width"] <= width
    assert run_browser.execute_script("return document.documentElement.scrollWidth") <= width
    cells = [cell.text for cell in table.find_elements("css selector", "tbody tr:first-child td")]
    assert float(cells[1]) == pytest.approx(report_data.returns.mean(), rel=1e-3)
    assert "extra delay tolerated" in table.text
    assert run_browser.find_element("css selector", "#episodes img").rect["width"] >= 600
