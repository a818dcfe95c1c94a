"""The built-in selectors on synthetic returns, and selectors in training phases."""

import functools
import itertools
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import pytest
import scipy.stats
import tinygp

import feeler
from feeler.commands.training_job import create_training_job
from feeler.core.parameter_space import Parameter, ParameterSpace
from feeler.families.loader import load_family
from feeler.methods.registry import DEFAULT_METHOD, METHODS, get_method
from feeler.methods.settings import create_default_settings
from feeler.selectors.base import Selector
from feeler.selectors.doraemon import compute_beta_kl
from feeler.selectors.gp import GPDataset
from feeler.selectors.grid import GridSelector
from feeler.selectors.registry import SELECTORS, create_selector
from feeler.selectors.task_budget import TaskBudgetSelector
from feeler.utils.pytree import check_storable

EXAMPLE_SELECTOR = f"{Path(__file__).parents[1]}/examples/own_parts/parts.py:Hardest"
SHORT_PENDULUM = {"base": "pendulum", "horizon": 12}
TINY_LEARNER = {"learner.hidden": 8, "learner.envs": 16, "learner.rollout_steps": 8}
TINY_PROBE = {"probe.length": 3, "probe.steps": 400, "predictor.hidden": 8, "predictor.buffer": 4, "pretrain.steps": 0}
GP_NOISE = 0.1
UNSOLVABLE_BOUND = 0.7


def build_selector(name, dimensions=1, overrides=None, integer=False):
    """Create a selector for a parameter space whose nominal task is at 0.2 on each axis of the unit cube."""
    parameters = tuple(Parameter(f"p{index}", 0, 5, relative=True, integer=integer) for index in range(dimensions))
    family = replace(load_family("pendulum"), parameter_space=ParameterSpace(parameters))
    return create_selector(name, create_default_settings().apply_overrides(overrides or {}), family)


def run_selector(selector, dimensions, iteration_count, compute_returns, count=1):
    """Return the final state and all selected points. `compute_returns` takes the points and the iteration."""
    rng = np.random.default_rng(0)
    state = selector.start(dimensions, rng)
    batches = []
    for iteration in range(iteration_count):
        points = selector.select(state, count, rng)
        state = selector.update(state, points, compute_returns(points, iteration))
        batches.append(points)
    return state, np.concatenate(batches)


def compute_constant_returns(points, iteration):
    return np.ones(len(points))


def compute_reference_posterior(points, returns, queries, length_scale):
    """Evaluate equations 2.1 and 2.2 of the AL-EPI thesis with a dense inverse."""

    def compute_kernel(first, second):
        return np.exp(-((first[:, None] - second[None]) ** 2).sum(axis=2) / (2 * length_scale**2))

    inverse = np.linalg.inv(compute_kernel(points, points) + GP_NOISE * np.eye(len(points)))
    cross_covariance = compute_kernel(points, queries)
    explained_variance = np.einsum("iq,ij,jq->q", cross_covariance, inverse, cross_covariance)
    return cross_covariance.T @ inverse @ returns, 1 + GP_NOISE - explained_variance


@pytest.mark.parametrize("dimensions", [1, 30])
@pytest.mark.parametrize("count", [5, 16, 40])
def test_gp_posterior_matches_reference_on_latest_observations(dimensions, count):
    rng = np.random.default_rng(count)
    points = rng.random((count, dimensions))
    returns = rng.normal(size=count)
    queries = rng.random((20, dimensions))
    scale = 0.3 * dimensions**0.5
    dataset = GPDataset.create(16, dimensions)
    for point, value in zip(points, returns, strict=True):
        dataset = dataset.add_observations(point[None], value[None])
    actual = build_selector("gp-lcb").model.predict(dataset, np.full(dimensions, scale), queries)
    expected = compute_reference_posterior(points[-16:], returns[-16:], queries, scale)
    np.testing.assert_allclose(actual, expected, atol=1e-4)
    assert np.allclose(actual, compute_reference_posterior(points, returns, queries, scale), atol=1e-2) == (count <= 16)


@pytest.mark.parametrize(
    ("kernel", "formula"),
    [
        ("matern32", lambda r: (1 + 3**0.5 * r) * np.exp(-(3**0.5) * r)),
        ("matern52", lambda r: (1 + 5**0.5 * r + 5 * r**2 / 3) * np.exp(-(5**0.5) * r)),
        (lambda: tinygp.kernels.Exp(distance=tinygp.kernels.L2Distance()), lambda r: np.exp(-r)),
    ],
    ids=["matern32", "matern52", "custom"],
)
def test_anisotropic_kernel_with_time_decay_matches_formula(kernel, formula):
    selector = build_selector("gp-lcb", 2, {"gp.kernel": kernel, "gp.length_scales": "0.2,1.5", "gp.time_scale": 10})
    rng = np.random.default_rng(0)
    count = 40  # more than gp.window, which must not drop any
    points = rng.random((count, 2))
    returns = rng.normal(size=count)
    queries = rng.random((9, 2))
    state = selector.start(2, rng)
    for point, value in zip(points, returns, strict=True):
        state = selector.update(state, point[None], value[None])

    def compute_mean(ages):
        def compute_covariance(rows, row_ages):
            distance = np.linalg.norm((rows[:, None] - points) / [0.2, 1.5], axis=2)
            return formula(distance) * np.exp(-abs(row_ages[:, None] - ages) / 10)

        weights = np.linalg.solve(compute_covariance(points, ages) + GP_NOISE * np.eye(count), returns)
        return compute_covariance(queries, np.zeros(len(queries))) @ weights

    actual, _ = selector.model.predict(state.dataset, state.scales, queries)
    np.testing.assert_allclose(actual, compute_mean(np.arange(count)[::-1]), atol=1e-3)
    assert not np.allclose(actual, compute_mean(np.zeros(count)), atol=0.05)


def test_fitted_length_scale_is_longer_for_irrelevant_parameter():
    selector = build_selector("gp-lcb", 2, {"gp.fit": True})
    rng = np.random.default_rng(0)
    state = selector.start(2, rng)
    for point in rng.random((80, 1, 2)):
        state = selector.update(state, point, np.sin(8 * point[:, 0]))
    assert state.scales[1] > 4 * state.scales[0]


def test_gp_lcb_selects_minimum_of_lower_bound():
    selector = build_selector("gp-lcb")
    state, points = run_selector(selector, 1, 6, lambda points, _: np.sin(7 * points[:, 0]))
    queries = np.linspace(0, 1, 2001)[:, None]
    mean, variance = compute_reference_posterior(points, scipy.stats.zscore(np.sin(7 * points[:, 0])), queries, 0.1)
    expected = queries[(mean - 2 * np.sqrt(variance)).argmin()]
    assert selector.select(state, 99, np.random.default_rng(1)) == pytest.approx(expected[None], abs=0.005)


@pytest.mark.parametrize("dimensions", [1, 2])
def test_gp_lcb_tracks_moving_minimum(dimensions):
    def compute_returns(points, iteration):
        return ((points - (0.2 if iteration < 100 else 0.8)) ** 2).sum(axis=1)

    _, points = run_selector(build_selector("gp-lcb"), dimensions, 200, compute_returns)
    assert np.median(points[40:100]) < 0.35
    assert np.median(points[140:]) > 0.65


@pytest.mark.parametrize(("dimensions", "has_budget"), [(0, False), (0, True), (1, False), (2, True), (30, False)])
@pytest.mark.parametrize("name", SELECTORS)
class TestSelectorContract:
    @staticmethod
    @functools.cache
    def run_case(name, dimensions, has_budget):
        selector = build_selector(name, dimensions)
        if has_budget:
            selector = TaskBudgetSelector(selector, 2)
        return selector, *run_selector(selector, dimensions, 25, compute_constant_returns, count=7)

    def test_points_are_in_unit_cube(self, name, dimensions, has_budget):
        _, _, points = self.run_case(name, dimensions, has_budget)
        assert points.shape[1] == dimensions
        assert 25 <= len(points) <= 25 * 7
        np.testing.assert_array_equal(points, points.clip(0, 1))

    def test_same_seed_repeats_points(self, name, dimensions, has_budget):
        selector, _, expected = self.run_case(name, dimensions, has_budget)
        _, actual = run_selector(selector, dimensions, 25, compute_constant_returns, count=7)
        np.testing.assert_array_equal(actual, expected)

    def test_update_accepts_empty_batch(self, name, dimensions, has_budget):
        selector, state, _ = self.run_case(name, dimensions, has_budget)
        state = selector.update(state, np.empty((0, dimensions)), np.empty(0))
        check_storable(state)
        assert np.isfinite(selector.select(state, 3, np.random.default_rng(0))).all()


def test_uniform_selector_ignores_returns():
    _, points = run_selector(build_selector("uniform"), 1, 30, lambda points, _: points[:, 0], count=64)
    assert scipy.stats.kstest(points[:, 0], "uniform").pvalue > 0.01


def test_each_grid_pass_covers_regular_grid():
    _, points = run_selector(GridSelector(10), 2, 1, compute_constant_returns, count=18)
    expected = list(itertools.product((0, 0.5, 1), repeat=2))
    assert sorted(map(tuple, points[:9])) == expected
    assert sorted(map(tuple, points[9:])) == expected


def test_high_dimensional_grid_has_fixed_point_count():
    _, points = run_selector(GridSelector(10), 8, 20, compute_constant_returns, count=7)
    assert len(np.unique(points, axis=0)) == 10


@pytest.mark.parametrize("name", SELECTORS)
def test_task_budget_gives_each_task_fixed_iteration_count(name):
    selector = TaskBudgetSelector(build_selector(name, overrides={"grid.points": 4}), 3)
    _, points = run_selector(selector, 1, 30, lambda points, _: points[:, 0], count=50)
    np.testing.assert_array_equal(points, points[::3].repeat(3, axis=0))
    assert len(np.unique(points)) == 10


def measure_unsolvable_fraction(name):
    """Return the fraction of tasks selected beyond `UNSOLVABLE_BOUND`. Returns improve on the others, easiest first."""
    noise_rng = np.random.default_rng(1)

    def compute_returns(points, iteration):
        skill = np.tanh(np.maximum(iteration / 40 - 3 * points[:, 0], 0))
        return np.where(points[:, 0] > UNSOLVABLE_BOUND, -1, skill) + 0.05 * noise_rng.standard_normal(len(points))

    _, points = run_selector(build_selector(name, 2), 2, 120, compute_returns, count=64)
    return (points[len(points) // 4 :, 0] > UNSOLVABLE_BOUND).mean()


def test_gp_lcb_oversamples_unsolvable_tasks():
    assert measure_unsolvable_fraction("gp-lcb") > 2 * measure_unsolvable_fraction("uniform")


@pytest.mark.parametrize("name", ["gp-progress", "alp-gmm", "adr"])
def test_curriculum_undersamples_unsolvable_tasks(name):
    assert measure_unsolvable_fraction(name) < 0.8 * measure_unsolvable_fraction("uniform")


def test_default_policy_selector_is_uniform():
    assert create_training_job("pendulum-wide", DEFAULT_METHOD, {}, {}, None).settings["policy.selector"] == "uniform"


@pytest.mark.parametrize("integer", [False, True])
def test_adr_starts_at_nominal_task(integer):
    selector = build_selector("adr", 2, integer=integer)
    _, points = run_selector(selector, 2, 1, compute_constant_returns, count=9)
    np.testing.assert_allclose(selector.parameter_space.from_unit_cube(points), 1, atol=1e-6)


@pytest.mark.parametrize("integer", [False, True])
def test_adr_expands_until_returns_drop(integer):
    selector = build_selector("adr", 2, {"adr.high": 0.8, "adr.low": 0.2}, integer)
    space = selector.parameter_space
    rng = np.random.default_rng(0)
    state = selector.start(2, rng)
    for _ in range(80):
        tasks = space.from_unit_cube(selector.select(state, 64, rng)).astype(np.float32).astype(float)
        state = selector.update(state, space.to_unit_cube(tasks), 1.0 * (tasks[:, 0] < 3.1))
    low, high = space.from_unit_cube(state.bounds)
    assert low.tolist() == [0, 0]
    assert 2.7 < high[0] < 4.1
    assert high[1] == 5


def test_beta_kl_matches_quadrature():
    shapes = np.array([[2.0], [5.0]])
    reference_shapes = np.array([[3.0], [1.5]])
    reference = scipy.stats.beta(*reference_shapes[:, 0])

    def integrate_kl(shapes):
        distribution = scipy.stats.beta(*shapes[:, 0])
        return distribution.expect(lambda x: distribution.logpdf(x) - reference.logpdf(x))

    kl, gradient = compute_beta_kl(shapes, reference_shapes)
    steps = 1e-4 * np.eye(2)[:, :, None]
    expected_gradient = [(integrate_kl(shapes + step) - integrate_kl(shapes - step)) / 2e-4 for step in steps]
    assert kl == pytest.approx(integrate_kl(shapes))
    assert gradient[:, 0] == pytest.approx(expected_gradient, abs=1e-4)


@pytest.mark.parametrize(("solvable_bound", "expected_rate"), [(2, 1), (0.3, 0.5)])
def test_doraemon_widens_down_to_target_success_rate(solvable_bound, expected_rate):
    selector = build_selector("doraemon", 2, {"doraemon.success": 0.5})
    _, points = run_selector(selector, 2, 200, lambda points, _: 1.0 * (points[:, 0] < solvable_bound), count=64)
    assert points[:64].std(axis=0).max() < 0.06
    assert points[-2000:, 1].std() > 0.26
    assert (points[-2000:, 0] < solvable_bound).mean() == pytest.approx(expected_rate, abs=0.07)


@dataclass
class RecordingSelector:
    """Records what a phase exchanges with `selector`, and the tasks and returns that the phase logs."""

    selector: Selector
    selected_points: list = field(default_factory=list)
    received_returns: list = field(default_factory=list)
    logged_points: list = field(default_factory=list)
    logged_returns: list = field(default_factory=list)

    def start(self, dimensions, rng):
        return self.selector.start(dimensions, rng)

    def select(self, state, count, rng):
        points = self.selector.select(state, count, rng)
        self.selected_points.extend(points[:, 0])
        return points

    def update(self, state, points, returns):
        self.received_returns.append(returns)
        return self.selector.update(state, points, returns)


def record_first_phase(method, reference):
    """Run a few iterations of the first phase of `method` with the selector `reference`."""
    overrides = TINY_LEARNER | {"steps": 4000, get_method(method).selector_setting: reference}
    if method == "al-epi":
        overrides |= TINY_PROBE
    phase = create_training_job(SHORT_PENDULUM, method, overrides, {}, None).phases[0]
    recording = RecordingSelector(phase.selector)
    phase = replace(phase, selector=recording)
    rng = np.random.default_rng(0)
    with phase.resources:
        state = phase.init_state(None, rng)
        for iteration in range(8):
            state, result = phase.run_iteration(state, iteration * phase.get_max_iteration_steps(state), rng)
            recording.logged_points.extend(phase.parameter_space.to_unit_cube(result.tasks)[:, 0])
            recording.logged_returns.append(result.returns)
    return recording


@pytest.fixture(scope="module", params=["blind", "al-epi"], ids=["policy-phase", "probe-phase"])
def recordings(request):
    return {reference: record_first_phase(request.param, reference) for reference in [*SELECTORS, EXAMPLE_SELECTOR]}


def test_phase_trains_only_on_selected_tasks(recordings):
    for reference, recording in recordings.items():
        distances = np.abs(np.subtract.outer(recording.logged_points, recording.selected_points))
        assert distances.min(axis=1).max() < 1e-6, reference


def test_phase_passes_logged_returns_to_selector(recordings):
    for reference, recording in recordings.items():
        # The probe phase withholds the returns of its first iteration.
        expected = np.concatenate(recording.logged_returns[1:])
        assert len(expected), reference
        np.testing.assert_array_equal(np.concatenate(recording.received_returns[1:]), expected, reference)


def test_no_two_selectors_give_same_tasks(recordings):
    for first, second in itertools.combinations(recordings, 2):
        assert recordings[first].logged_points != recordings[second].logged_points, (first, second)


class ConstantSelector:
    def __init__(self, point=0.25, initial_state=0, next_state=0):
        self.point = point
        self.initial_state = initial_state
        self.next_state = next_state

    def start(self, dimensions, rng):
        return self.initial_state

    def select(self, state, count, rng):
        return [[self.point]]

    def update(self, state, points, returns):
        return self.next_state


@pytest.mark.parametrize("method", sorted(set(METHODS) - {"nominal"}))
def test_method_accepts_custom_selector_instance(method):
    selector = ConstantSelector()
    phases = create_training_job("pendulum", method, {get_method(method).selector_setting: selector}, {}, None).phases
    adapters = [getattr(getattr(phase, "policy_phase", phase), "selector", None) for phase in phases]
    assert any(getattr(adapter, "selector", None) is selector for adapter in adapters)


@pytest.mark.parametrize(
    ("selector", "message"),
    [
        (ConstantSelector(3), "returned 3, which is outside the unit cube"),
        (ConstantSelector([0, 1]), r"shape \(1, 1, 2\)"),
        (ConstantSelector(initial_state=object()), "cannot store"),
        (ConstantSelector(next_state=None), "update returned None"),
    ],
)
def test_invalid_custom_selector_fails_before_run_is_created(selector, message, tmp_path):
    with pytest.raises(feeler.InputError, match=message):
        feeler.train("pendulum", method="blind", steps=4000, selector=selector, out=tmp_path / "run", progress=False)
    assert not (tmp_path / "run").exists()


def test_custom_selector_class_determines_training_tasks(tmp_path):
    options = {"method": "blind", "steps": 4000, "settings": TINY_LEARNER, "progress": False}
    run = feeler.train(SHORT_PENDULUM, selector=ConstantSelector, out=tmp_path / "run", **options)
    assert {row["task"]["length"] for row in run.tasks()} == {0.5 + 5.5 / 4}
