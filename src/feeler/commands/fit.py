"""`feeler.fit`: fit a family's parameters to logs of the real system, and write the narrowed family."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from feeler.families.family import Family
from feeler.families.loader import FamilyLike, load_family
from feeler.identification.fitting.family_file import FamilyFileEditor
from feeler.identification.fitting.fit import fit_family
from feeler.identification.fitting.result import FitProgress, FitResult
from feeler.identification.fitting.summary import summarize_fit
from feeler.identification.trajectory_csv import Trajectory, read_trajectory
from feeler.reports.fit_table import build_file_header
from feeler.runs.new_files import check_absent, create_files
from feeler.runs.progress import ProgressDisplay
from feeler.utils.errors import InputError, prefix_input_errors
from feeler.utils.file_io import PathLike

_PROGRESS_TOTAL = 1000


def fit(
    family: FamilyLike,
    *,
    log: PathLike | Sequence[PathLike],
    out: PathLike | None = None,
    columns: Mapping[str, str] | None = None,
    holdout: PathLike | Sequence[PathLike] | None = None,
    progress: bool = True,
) -> dict[str, Any]:
    """Find the parameter values with which a family's simulator reproduces CSV logs. No agent is needed.

    Args:
        family: A built-in name, the path of a family file, or a dictionary with its keys.
        log: The path of a CSV file, or several paths.
        out: The `.toml` family file to write, whose ranges are the uncertainty that remains. A page with the suffix
            `.html` is written beside it. Neither may exist. With None, nothing is written.
        columns: The heading or column number for any of Feeler's column names, in every log.
        holdout: Logs that are not fitted, and only compared with the fitted simulator.
        progress: Whether to show progress on stderr.

    Returns:
        `parameters`, with the `value`, 90% `interval` and `identifiable` of each; `explains_data`; the simulation
        `error` and `holdout_error`, as fractions of the logs' standard deviation; `logs`; `correlated`; `notes`; and
        the paths `out` and `page`. docs/fit.md lists every key.

    Raises:
        InputError: If the family or a log is invalid, or an output file exists or cannot be written. These are checked
            before the search.
        SimulationError: If the simulator fails.
    """
    log_names, holdout_names = _list_paths(log), _list_paths(holdout)
    if not log_names:
        raise InputError("log is empty. Pass the path of at least one CSV file.")
    if out is not None:
        _check_output_paths(Path(out))
    family = load_family(family)
    trajectories = _read_logs(family, [*log_names, *holdout_names], columns or {})
    editor = None if out is None else FamilyFileEditor.create(family, Path(out))
    if editor is not None:
        editor.render_file([], [])  # raises now if the family cannot be written to that directory

    logs = {name: trajectories[name] for name in log_names}
    held_out_logs = {name: trajectories[name] for name in holdout_names}
    result = _fit_with_progress(family, logs, held_out_logs, progress)
    summary = summarize_fit(family, result, trajectories)
    if editor is None:
        return summary | {"out": None, "page": None}
    summary |= {"out": str(editor.output_path), "page": str(_get_page_path(editor.output_path))}
    _write_outputs(editor, result, summary)
    return summary


def _list_paths(paths: PathLike | Sequence[PathLike] | None) -> list[str]:
    if isinstance(paths, str | os.PathLike):
        return [os.fspath(paths)]
    return [os.fspath(path) for path in paths or ()]


def _get_page_path(output_path: Path) -> Path:
    return output_path.with_suffix(".html")


def _check_output_paths(output_path: Path) -> None:
    if output_path.suffix.lower() != ".toml":
        raise InputError(f"--out {output_path} is not a family file. Give a name that ends in .toml.")
    check_absent(output_path, "--out")
    check_absent(_get_page_path(output_path), "--out")


def _read_logs(family: Family, names: Sequence[str], columns: Mapping[str, str]) -> dict[str, Trajectory]:
    """Read the files `names`. A repeated log would narrow the intervals or hide a held-out error, so it is an error."""
    spaces = family.spaces
    trajectories: dict[str, Trajectory] = {}
    names_by_content: dict[tuple[bytes, bytes], str] = {}
    for name in names:
        with prefix_input_errors(name):
            trajectory = read_trajectory(Path(name), spaces.observations, spaces.actions, family.period, columns)
        content = (trajectory.observations.tobytes(), trajectory.actions.tobytes())
        if content in names_by_content:
            raise InputError(f"{name} has the same rows as {names_by_content[content]}. Pass each log once.")
        names_by_content[content] = name
        trajectories[name] = trajectory
    return trajectories


def _fit_with_progress(
    family: Family, logs: Mapping[str, Trajectory], held_out_logs: Mapping[str, Trajectory], enabled: bool
) -> FitResult:
    with ProgressDisplay(enabled) as display:

        def show_progress(progress: FitProgress) -> None:
            note = progress.stage
            if progress.relative_error is not None:
                note += f", error {progress.relative_error:.1%}"
            display.update_phase(round(progress.fraction * _PROGRESS_TOTAL), note, is_last=False)

        display.start_phase("fit", _PROGRESS_TOTAL)
        result = fit_family(family, logs, held_out_logs, show_progress)
        show_progress(FitProgress("done", 1.0))
    return result


def _write_outputs(editor: FamilyFileEditor, result: FitResult, summary: Mapping[str, Any]) -> None:
    from feeler.reports.fit_page import render_fit_page  # Matplotlib's import would delay errors in the input

    family_file = editor.render_file(result.parameters, build_file_header(summary))
    page = render_fit_page(result, summary)
    create_files({editor.output_path: family_file, _get_page_path(editor.output_path): page}, "--out")
