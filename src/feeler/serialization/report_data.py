"""A run's survey.safetensors, which caches the evaluation behind its report."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors
import safetensors.numpy

from feeler.core.parameter_space import Parameter, ParameterSpace
from feeler.serialization.documents import FORMAT_VERSION
from feeler.serialization.migrations import migrate_report_data
from feeler.utils.file_io import write_atomic

_DESCRIPTION_KEY = "box"


class StoredReportData(NamedTuple):
    """The content of the file.

    Attributes:
        parameter_space: The space of the evaluation's tasks.
        summary: A JSON object with the evaluation's metrics. Earlier versions stored none.
    """

    parameter_space: ParameterSpace
    arrays: dict[str, np.ndarray]
    summary: dict[str, Any] | None


def write_report_data(path: Path, data: StoredReportData) -> None:
    """Write `data` to `path`."""
    parameters = [asdict(item) for item in data.parameter_space.parameters]
    description = {"format": FORMAT_VERSION, "parameters": parameters, "summary": data.summary}
    write_atomic(path, safetensors.numpy.save(data.arrays, {_DESCRIPTION_KEY: json.dumps(description)}))


def read_report_data(path: Path) -> StoredReportData | None:
    """Return what `write_report_data` wrote to `path`, or None if the file is missing or unreadable."""
    try:
        with safetensors.safe_open(path, "numpy") as file:
            stored_arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            description, arrays = migrate_report_data(json.loads(file.metadata()[_DESCRIPTION_KEY]), stored_arrays)
        parameter_space = ParameterSpace(tuple(Parameter(**fields) for fields in description["parameters"]))
        return StoredReportData(parameter_space, arrays, description.get("summary"))
    except OSError, KeyError, TypeError, ValueError, safetensors.SafetensorError:
        return None
