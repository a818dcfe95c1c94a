"""The family-file keys and the source files of a MuJoCo model."""

from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar
from xml.etree import ElementTree

from feeler.core.config_group import ConfigGroup
from feeler.core.schema import ObjectReference
from feeler.simulators.builtin.objectives import is_builtin_objective, load_builtin_objective
from feeler.simulators.definition import BackendDefinition, resolve_reference
from feeler.simulators.mujoco.config import MujocoConfig
from feeler.utils.errors import InputError, prefix_input_errors
from feeler.utils.user_code import import_object

if TYPE_CHECKING:
    from feeler.simulators.base import SimulatorBackend

_INCLUDE_TAGS = ("include", "model")
_DIRECTORY_ATTRIBUTES = ("meshdir", "assetdir", "texturedir")


class MujocoDefinition(BackendDefinition):
    """An MJCF or URDF model, and the objective that makes it a task."""

    example: ClassVar[str | None] = 'mujoco = "arm.xml"'
    path_keys: ClassVar[tuple[str, ...]] = ("mujoco",)
    code_keys: ClassVar[tuple[str, ...]] = ("objective",)
    config_groups: ClassVar[tuple[type[ConfigGroup], ...]] = (MujocoConfig,)

    mujoco: str | None = None
    objective: ObjectReference | None = None
    critic_only: list[str] = []

    def create_backend(self, directory: Path) -> SimulatorBackend:
        from feeler.simulators.mujoco.backend import MujocoBackend

        assert self.mujoco is not None
        if self.objective is None:
            raise InputError('A MuJoCo model needs an objective. Add objective = "file.py:Class".')
        with prefix_input_errors("objective"):
            objective = _load_objective(self.objective, directory)
        return MujocoBackend(self.mujoco, directory, objective, self.critic_only)

    def list_data_files(self, directory: Path) -> list[Path]:
        return [path for model_path in super().list_data_files(directory) for path in _list_model_files(model_path)]

    def list_code_references(self) -> list[object]:
        return [] if is_builtin_objective(self.objective) else super().list_code_references()

    @classmethod
    def explain_unused_setting(cls, name: str) -> str:
        return f"Only a family with a mujoco model and an objective runs on MJX. Remove {name}."


def _load_objective(reference: Any, directory: Path) -> Any:
    """Return the object that `reference` names. `MujocoBackend` validates its type."""
    if not isinstance(reference, str):
        return reference
    if is_builtin_objective(reference):
        return load_builtin_objective(reference)
    return import_object(resolve_reference(reference, directory))


def _list_model_files(model_path: Path) -> list[Path]:
    """Return `model_path`, the documents that it includes, and every existing file that an asset may resolve to."""
    documents = _read_documents(model_path)
    asset_directories = {""}
    assets: list[tuple[Path, str]] = []
    for path, elements in documents.items():
        for element in elements:
            asset_directories.update(element.get(name, "") for name in _DIRECTORY_ATTRIBUTES)
            if element.tag not in _INCLUDE_TAGS:
                uris = [value for name, value in element.items() if name.startswith("file")]
                assets += [(path.parent, _resolve_asset(uri, model_path)) for uri in uris]
    candidates = (
        base_directory / asset_directory / file_name
        for document_directory, file_name in assets
        for base_directory in (model_path.parent, document_directory)
        for asset_directory in asset_directories
    )
    return [*documents, *filter(Path.is_file, dict.fromkeys(candidates))]


def _read_documents(model_path: Path) -> dict[Path, list[ElementTree.Element]]:
    """Return the elements of `model_path` and of each document that it includes, directly or indirectly."""
    documents: dict[Path, list[ElementTree.Element]] = {}
    visited: set[Path] = set()
    pending = [model_path]
    while pending:
        path = pending.pop()
        if not path.is_file() or path.resolve() in visited:
            continue
        visited.add(path.resolve())
        try:
            documents[path] = list(ElementTree.parse(path).iter())
        except ElementTree.ParseError, LookupError, OSError, ValueError:  # MuJoCo reports invalid documents
            documents[path] = []
        for element in documents[path]:
            if element.tag in _INCLUDE_TAGS:
                pending += [directory / element.get("file", "") for directory in (model_path.parent, path.parent)]
    return documents


def _resolve_asset(uri: str, model_path: Path) -> str:
    from feeler.simulators.mujoco.mjcf_source import resolve_uri

    # MuJoCo looks up an unresolved `package://` URI without its scheme.
    return resolve_uri(uri, model_path.absolute().parent).removeprefix("package://")
