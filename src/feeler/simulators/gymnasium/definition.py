"""The family-file keys of a Gymnasium environment."""

from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from feeler.core.schema import ObjectReference
from feeler.simulators.definition import BackendDefinition, resolve_reference

if TYPE_CHECKING:
    from feeler.simulators.base import SimulatorBackend


class GymnasiumDefinition(BackendDefinition):
    """An environment's id or factory, its constructor arguments, and a function that sets its parameters."""

    example: ClassVar[str | None] = 'gymnasium = "Acrobot-v1"'
    code_keys: ClassVar[tuple[str, ...]] = ("gymnasium", "setter")
    wraps_external_envs: ClassVar[bool] = True

    gymnasium: ObjectReference | None = None
    setter: ObjectReference | None = None
    arguments: dict[str, Any] = {}
    critic_only: list[str] = []

    def create_backend(self, directory: Path) -> SimulatorBackend:
        from feeler.simulators.gymnasium.backend import GymnasiumBackend
        from feeler.simulators.gymnasium.env_factory import EnvFactory

        environment = resolve_reference(self.gymnasium, directory)
        assert environment is not None
        setter = resolve_reference(self.setter, directory)
        return GymnasiumBackend(EnvFactory.create(environment, self.arguments, setter), self.critic_only)
