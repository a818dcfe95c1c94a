"""The algorithms, by the value of `learner.algorithm`. A new one is a subclass of `Algorithm` and a line here."""

from feeler.algorithms.base import Algorithm
from feeler.core.settings import Settings
from feeler.utils.registry import load_entry

ALGORITHMS = {
    "ppo": "feeler.algorithms.ppo:PPO",
    "trpo": "feeler.algorithms.trpo:TRPO",
}


def get_algorithm_type(name: str) -> type[Algorithm]:
    """Return the algorithm class registered as `name`.

    Raises:
        InputError: If there is none.
    """
    return load_entry(ALGORITHMS, "learner.algorithm", name)


def create_algorithm(settings: Settings) -> Algorithm:
    """Return the algorithm that `settings` select and configure."""
    return get_algorithm_type(settings["learner.algorithm"]).from_settings(settings)
