"""DORAEMON (Tiboni et al. 2024): domain randomization by entropy maximization."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from scipy.optimize import minimize
from scipy.special import betaln, digamma, softmax, zeta

from feeler.core.settings import Settings
from feeler.families.family import Family
from feeler.selectors.config import DoraemonConfig
from feeler.selectors.nominal import compute_nominal_point
from feeler.selectors.return_quantiles import ReturnQuantileTracker

INITIAL_CONCENTRATION = 100
MAX_SHAPE = 1000
REFIT_INTERVAL = 8
MIN_TRIAL_COUNT = 32
MAX_TRIAL_COUNT = 1024
MAX_SAMPLE_COUNT = 509
"""Sampling a Beta distribution is slow, and a rollout seldom starts more trials than this."""
SUCCESS_FRACTION = 0.5
"""The default of `doraemon.success`, as a fraction of the range of returns."""
CONSTRAINT_TOLERANCE = 0.01
STEP_FRACTIONS = (1, 0.9, 0.7, 0.4)
"""Backtracking, since a search that reaches its iteration limit may end slightly outside the constraints."""

type ValueAndGradient = tuple[float, np.ndarray]
type ShapeFunction = Callable[[np.ndarray], ValueAndGradient]


class DoraemonState(NamedTuple):
    """The state of a `DoraemonSelector`.

    Attributes:
        shapes: The Beta distributions: a row with the alpha of each axis, and a row with the beta.
        trials: A row with the point and the return of each trial since `shapes` was last fitted.
        return_quantiles: Provides the default threshold of success.
        iterations: The number of updates.
    """

    shapes: np.ndarray
    trials: np.ndarray
    return_quantiles: ReturnQuantileTracker
    iterations: int


@dataclass(frozen=True)
class DoraemonSelector:
    """Widens Beta distributions around `nominal_point` while the success rate is at least `config.rate`."""

    config: DoraemonConfig
    nominal_point: np.ndarray

    @classmethod
    def create(cls, settings: Settings, family: Family) -> Self:
        """Create the selector that `settings` describe for `family`."""
        return cls(settings.get_group(DoraemonConfig), compute_nominal_point(family))

    def start(self, dimensions: int, rng: np.random.Generator) -> DoraemonState:
        shapes = 1 + INITIAL_CONCENTRATION * np.stack([self.nominal_point, 1 - self.nominal_point])
        return DoraemonState(shapes, np.zeros((0, dimensions + 1)), ReturnQuantileTracker(), 0)

    def select(self, state: DoraemonState, count: int, rng: np.random.Generator) -> np.ndarray:
        return rng.beta(state.shapes[0], state.shapes[1], (min(count, MAX_SAMPLE_COUNT), len(self.nominal_point)))

    def update(self, state: DoraemonState, points: np.ndarray, returns: np.ndarray) -> DoraemonState:
        trials = np.vstack([state.trials, np.column_stack([points, returns])])[-MAX_TRIAL_COUNT:]
        state = DoraemonState(state.shapes, trials, state.return_quantiles.add_returns(returns), state.iterations + 1)
        if state.iterations % REFIT_INTERVAL or len(trials) < MIN_TRIAL_COUNT or not len(self.nominal_point):
            return state
        is_success = trials[:, -1] >= state.return_quantiles.get_threshold(SUCCESS_FRACTION, self.config.success)
        return state._replace(shapes=self._fit_shapes(state.shapes, trials[:, :-1], is_success), trials=trials[:0])

    def _fit_shapes(self, old_shapes: np.ndarray, points: np.ndarray, is_success: np.ndarray) -> np.ndarray:
        """Within the KL limit, maximize the entropy subject to the success rate; or that rate, if it is too low."""
        statistics = np.log(np.stack([points, 1 - points], axis=1).clip(1e-6)).reshape(len(points), -1)
        max_kl = self.config.max_kl * old_shapes.shape[1]

        def compute_success_deficit(shapes: np.ndarray) -> ValueAndGradient:
            weights = softmax(statistics @ (shapes - old_shapes).ravel())  # self-normalized importance weights
            success_rate = weights @ is_success
            gradient = (weights * (is_success - success_rate)) @ statistics
            return self.config.rate - success_rate, -gradient.reshape(shapes.shape)

        def compute_kl_excess(shapes: np.ndarray) -> ValueAndGradient:
            kl, gradient = compute_beta_kl(shapes, old_shapes)
            return kl / max_kl - 1, gradient / max_kl

        if is_success.mean() < self.config.rate:
            return _minimize_constrained(compute_success_deficit, [compute_kl_excess], old_shapes)
        constraints: list[ShapeFunction] = [compute_kl_excess, compute_success_deficit]
        return _minimize_constrained(_compute_negative_entropy, constraints, old_shapes)


def compute_beta_kl(shapes: np.ndarray, reference_shapes: np.ndarray) -> ValueAndGradient:
    """Compute the KL divergence between two products of Beta distributions.

    Args:
        shapes: The parameters of p, as in `DoraemonState.shapes`.
        reference_shapes: The parameters of q.

    Returns:
        KL(p || q), and its gradient with respect to `shapes`.
    """
    difference = shapes - reference_shapes
    concentration = shapes.sum(axis=0)
    log_normalizer_ratio = (betaln(*reference_shapes) - betaln(*shapes)).sum()
    kl = log_normalizer_ratio + (difference * (digamma(shapes) - digamma(concentration))).sum()
    return kl, difference * zeta(2, shapes) - difference.sum(axis=0) * zeta(2, concentration)


def _compute_negative_entropy(shapes: np.ndarray) -> ValueAndGradient:
    return compute_beta_kl(shapes, np.ones_like(shapes))


def _minimize_constrained(objective: ShapeFunction, constraints: list[ShapeFunction], start: np.ndarray) -> np.ndarray:
    """Minimize `objective` over log shapes, with all `constraints` at most 0. Returns `start` if that fails."""

    def evaluate_in_log_space(function: ShapeFunction, log_shapes: np.ndarray) -> ValueAndGradient:
        shapes = np.exp(log_shapes).reshape(start.shape)
        value, gradient = function(shapes)
        return value, (gradient * shapes).ravel()

    def convert_constraint(constraint: ShapeFunction) -> dict[str, object]:
        return {
            "type": "ineq",
            "fun": lambda log_shapes: -evaluate_in_log_space(constraint, log_shapes)[0],
            "jac": lambda log_shapes: -evaluate_in_log_space(constraint, log_shapes)[1],
        }

    log_start = np.log(start).ravel()
    result = minimize(
        lambda log_shapes: evaluate_in_log_space(objective, log_shapes),
        log_start,
        method="SLSQP",
        jac=True,
        bounds=[(max(0, value - 1), min(value + 1, np.log(MAX_SHAPE))) for value in log_start],
        constraints=[convert_constraint(constraint) for constraint in constraints],
        options={"maxiter": 25, "ftol": 1e-3},
    )
    for fraction in STEP_FRACTIONS:
        shapes = start ** (1 - fraction) * np.exp(fraction * result.x).reshape(start.shape)
        if all(constraint(shapes)[0] <= CONSTRAINT_TOLERANCE for constraint in constraints):
            return shapes
    return start
