"""`feeler.train`: validate the user's input and train a new run."""

from collections.abc import Callable, Mapping
from pathlib import Path

from feeler.commands.report import write_report_after_training
from feeler.commands.settings_resolution import read_overrides
from feeler.commands.training_job import create_training_job
from feeler.families.loader import FamilyLike
from feeler.families.validation import check_family
from feeler.methods.registry import DEFAULT_METHOD, get_method
from feeler.methods.settings import check_settings_used
from feeler.runs.run import Run
from feeler.runs.writer import check_output_directory
from feeler.selectors.base import Selector
from feeler.utils.file_io import PathLike


def train(
    family: FamilyLike,
    *,
    method: str | None = None,
    selector: str | Selector | Callable[[], Selector] | None = None,
    steps: int | float | str | None = None,
    seed: int | None = None,
    out: PathLike | None = None,
    config: PathLike | None = None,
    settings: Mapping[str, object] | None = None,
    task: Mapping[str, float] | None = None,
    from_run: PathLike | None = None,
    overwrite: bool = False,
    progress: bool = True,
    report: bool = True,
) -> Run:
    """Train an agent for a family.

    Args:
        family: A built-in name, a family file, or the same content as a dictionary.
        method: The name of the method. The default is that of `from_run`, or else Feeler's default.
        selector: A name, `file.py:Class`, or a custom `Selector` or its class.
        steps: The budget of all phases together.
        seed: The seed of every random draw.
        out: The output directory. The default is a new one under `runs/`.
        config: A TOML file of settings, which override the defaults of the family and the method.
        settings: Settings by dotted name, which override `config`.
        task: The values of the parameters to pin.
        from_run: `RUN` or `RUN@STEP`, which supplies the earlier phases.
        overwrite: Whether to replace an existing run in `out`.
        progress: Whether to show progress on stderr.
        report: Whether to write the page that `feeler.report` writes.

    Returns:
        The finished run.

    Raises:
        InputError: If an argument is invalid. Nothing has been written.
        SimulationError: If the simulator fails, training diverges, or a write fails.
        Interrupted: If a signal stops training. The run can be resumed.
    """
    if method is None:
        method = DEFAULT_METHOD if from_run is None else Run.open(from_run).config["method"]
    flags = {get_method(method).selector_setting: selector, "steps": steps, "seed": seed}
    overrides = read_overrides(config, settings, flags)
    job = create_training_job(family, method, overrides, task or {}, from_run)
    check_settings_used(overrides, method, job.settings)
    output_directory = job.find_unused_directory() if out is None else Path(out)
    check_output_directory(output_directory, overwrite)
    check_family(job.family)
    run = job.run_training(output_directory, overwrite, progress)
    if report:
        write_report_after_training(run, job.family, job.settings["encoder.network"], progress)
    return run
