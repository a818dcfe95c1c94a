"""A first guess of the simulator's state at each logged step, learned from simulated states and observations."""

from itertools import permutations

import numpy as np
from scipy.spatial import KDTree

from feeler.identification.fitting.profile import SimulatorProfile
from feeler.identification.fitting.residuals import compute_deviation, estimate_white_noise
from feeler.identification.fitting.timeline import Timeline

LOOKAHEAD_STEPS = (1, 2, 4, 8)
MIN_SAMPLE_COUNT = 300
_EXACT_TOLERANCE = 0.02


def guess_states(profile: SimulatorProfile, timeline: Timeline) -> tuple[np.ndarray, np.ndarray]:
    """Guess the fitted state elements.

    An element is read from the observation if it is a linear function of it, or the angle of a sine and a cosine in
    it. A hidden element is regressed on the next observations and actions.

    Args:
        profile: Has the simulations to learn from.
        timeline: The logs.

    Returns:
        The guess for each row of `timeline`, and the typical magnitude of each element's variation.
    """
    assert profile.samples.states is not None
    logged = timeline.observations[:, profile.is_compared]
    rows = np.arange(len(logged))
    is_observed = np.isfinite(logged[:, 0])
    noise = estimate_white_noise(logged)
    logged = np.column_stack([np.interp(rows, rows[is_observed], column) for column in logged[is_observed].T])
    last_rows = timeline.stretches[np.searchsorted(timeline.stretches[:, 0], rows, "right") - 1, 1].clip(min=rows)
    log_features = _stack_features(logged, timeline.actions, rows, last_rows)

    simulated = profile.samples.observations[:, :-1, profile.is_compared]
    step_count = simulated.shape[1]
    simulated = simulated.reshape(-1, simulated.shape[2])
    states = profile.samples.states[:, 1:-1, profile.is_fitted_state].reshape(len(simulated), -1)
    actions = profile.actions[:, 1:].reshape(len(simulated), -1)
    rows = _select_samples(simulated, states, logged, step_count)
    noisy = simulated + noise * np.random.default_rng(0).normal(size=simulated.shape)
    features = _stack_features(noisy, actions, rows, rows + max(LOOKAHEAD_STEPS))
    simulated, states = simulated[rows], states[rows]

    guesses = np.empty((len(logged), states.shape[1]))
    for index, state in enumerate(states.T):
        guess = _read_element(simulated, state, logged)
        guesses[:, index] = _regress_element(features, state, log_features) if guess is None else guess
    scales = np.maximum(compute_deviation(states), compute_deviation(guesses))
    return guesses, np.where(scales > 0, scales, 1)


def _stack_features(
    observations: np.ndarray, actions: np.ndarray, rows: np.ndarray, last_rows: np.ndarray
) -> np.ndarray:
    changes = [observations[np.minimum(rows + lag, last_rows)] - observations[rows] for lag in LOOKAHEAD_STEPS]
    next_actions = [actions[np.minimum(rows + lag - 1, last_rows)] for lag in LOOKAHEAD_STEPS]
    return np.hstack([observations[rows], *changes, *next_actions])


def _select_samples(simulated: np.ndarray, states: np.ndarray, logged: np.ndarray, step_count: int) -> np.ndarray:
    """Return the finite rows of `simulated` that are nearest to the range of `logged`."""
    lookahead = max(LOOKAHEAD_STEPS)
    rows = np.flatnonzero(np.arange(len(simulated)) % step_count < step_count - lookahead)
    rows = rows[np.isfinite(simulated[rows + lookahead]).all(axis=1) & np.isfinite(states[rows]).all(axis=1)]
    distances = (np.abs(simulated[rows] - logged.mean(axis=0)) / np.ptp(logged, axis=0).clip(min=1e-12)).max(axis=1)
    return np.sort(rows[np.argsort(distances, kind="stable")[: max(MIN_SAMPLE_COUNT, np.sum(distances < 2))]])


def _predict_linear(features: np.ndarray, targets: np.ndarray, queries: np.ndarray) -> tuple[np.ndarray, float]:
    """Return the least-squares prediction for `queries`, and the root mean square error on `targets`."""
    mean, scale = features.mean(axis=0), features.std(axis=0).clip(min=1e-12)
    features = (features - mean) / scale
    weights = np.linalg.lstsq(features, targets - targets.mean(), rcond=1e-5)[0]
    return (queries - mean) / scale @ weights + targets.mean(), float(np.std(features @ weights - targets))


def _read_element(simulated: np.ndarray, state: np.ndarray, logged: np.ndarray) -> np.ndarray | None:
    """Return the element for each row of `logged` if one observation determines it, and otherwise None."""
    tolerance = _EXACT_TOLERANCE * state.std()
    is_bounded = np.abs(simulated).max(axis=0) < 1.1
    for sine, cosine in permutations(np.flatnonzero(is_bounded), 2):
        errors = np.exp(1j * state) - (simulated[:, cosine] + 1j * simulated[:, sine])
        if np.abs(errors).mean() < _EXACT_TOLERANCE:
            return np.arctan2(logged[:, sine], logged[:, cosine])
    for columns in (*np.arange(logged.shape[1])[:, None], slice(None)):
        guess, error = _predict_linear(simulated[:, columns], state, logged[:, columns])
        if error <= tolerance:
            return guess
    return None


def _regress_element(features: np.ndarray, state: np.ndarray, log_features: np.ndarray) -> np.ndarray:
    """Predict linearly, or by the nearest neighbor if that is clearly more accurate on other simulations."""
    guess, linear_error = _predict_linear(features, state, log_features)
    if linear_error < 0.2 * state.std():
        return guess
    scale = features.std(axis=0).clip(min=1e-12)
    half = len(features) // 2
    _, neighbors = KDTree(features[:half] / scale).query(features[half:] / scale, eps=1)
    if np.std(state[neighbors] - state[half:]) > 0.5 * linear_error:
        return guess
    return state[KDTree(features / scale).query(log_features / scale, eps=1)[1]]
