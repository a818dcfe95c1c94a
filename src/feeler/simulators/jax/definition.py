"""The family-file keys of a JAX simulator."""

from pathlib import Path
from typing import TYPE_CHECKING

from feeler.simulators.definition import BackendDefinition

if TYPE_CHECKING:
    from feeler.simulators.base import SimulatorBackend


class JaxDefinition(BackendDefinition):
    """A built-in JAX simulator, by name."""

    jax: str | None = None

    def create_backend(self, directory: Path) -> SimulatorBackend:
        from feeler.simulators.builtin.jax_backends import get_jax_backend

        assert self.jax is not None
        return get_jax_backend(self.jax)
