"""Training an identifier on experiments, from start to end."""

import jax
import numpy as np
import threadpoolctl
from jaxtyping import PyTree

from feeler.algorithms.soap import REFRESH_STEPS
from feeler.core.parameter_space import ParameterSpace
from feeler.methods.adapt.identifier.calibration import calibrate_identifier
from feeler.methods.adapt.identifier.dataset import create_dataset
from feeler.methods.adapt.identifier.experiments import Experiments
from feeler.methods.adapt.identifier.identifier import Identifier
from feeler.methods.adapt.identifier.latent_basis import install_model
from feeler.methods.adapt.identifier.model_training import train_model
from feeler.methods.adapt.identifier.readout_training import train_readout
from feeler.methods.adapt.spec import AdaptSpec
from feeler.utils.errors import SimulationError

MINIBATCH = 512
MODEL_UPDATES = (1000, 4000)
READOUT_UPDATES = (400, 1600)
"""The numbers of gradient steps for a small dataset, and for one of `FULL_TRAINING_STEPS` transitions or more."""
FULL_TRAINING_STEPS = 300_000
HOLDOUT_FRACTION = 0.2
TARGET_HOLDOUT_COUNT = 32
MAX_DIVERGED_FRACTION = 0.9


def train_identifier(
    spec: AdaptSpec, experiments: Experiments, random_count: int, rng: np.random.Generator
) -> tuple[Identifier, dict[str, float]]:
    """Train and calibrate an identifier.

    Args:
        spec: The spec of its agent.
        experiments: The data.
        random_count: The number of leading environments that ran random motions. Some of those are held out.
        rng: The source of randomness.

    Returns:
        The identifier, and scalars for the metrics log.

    Raises:
        SimulationError: If nearly all steps diverged, or the weights stop being finite.
        numpy.linalg.LinAlgError: If a decomposition fails.
    """
    holdout_count = max(int(HOLDOUT_FRACTION * random_count), min(random_count // 2, TARGET_HOLDOUT_COUNT))
    if max(part.mean() for part in np.split(experiments.diverged, [holdout_count], axis=1)) > MAX_DIVERGED_FRACTION:
        raise SimulationError(f"Over {MAX_DIVERGED_FRACTION:.0%} of the steps under random actions diverged.")
    # The matrices are small, and idle BLAS threads would spin against the compiled gradient steps.
    with threadpoolctl.threadpool_limits(1, "blas"):
        identifier, dataset = create_dataset(Identifier.create(spec, rng), experiments, rng)
        holdout = jax.tree.map(lambda array: np.ascontiguousarray(array[:, :holdout_count]), dataset)
        dataset = jax.tree.map(lambda array: np.ascontiguousarray(array[:, holdout_count:]), dataset)

        def sample_minibatches(counts: tuple[int, int]) -> np.ndarray:
            count = np.interp(experiments.diverged.size, [0, FULL_TRAINING_STEPS], counts)
            shape = REFRESH_STEPS * round(count / REFRESH_STEPS), MINIBATCH
            return rng.choice(np.flatnonzero(dataset.is_valid), shape)

        models, model_loss = train_model(identifier, dataset, sample_minibatches(MODEL_UPDATES), rng)
        _check_finite(models)
        identifier, analysis = install_model(identifier, models, dataset)
        space = ParameterSpace(spec.parameters)
        minibatches = sample_minibatches(READOUT_UPDATES)
        identifier, readout_loss = train_readout(identifier, analysis, space, dataset, minibatches, rng)
        identifier, coverage = calibrate_identifier(identifier, analysis, holdout)
    _check_finite(identifier)
    metrics = {"model_loss": model_loss, "readout_loss": readout_loss, "holdout_coverage": coverage}
    return jax.device_put(identifier), metrics


def _check_finite(weights: PyTree) -> None:
    if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(weights)):
        raise SimulationError("The identifier's weights stopped being finite.")
