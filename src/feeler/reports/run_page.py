"""The HTML report of a run."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from feeler.agents.controller import EncoderFactory
from feeler.core.parameter_space import Parameter, ParameterSpace
from feeler.evaluation.assessment import Baseline
from feeler.evaluation.compatibility import check_compatibility, check_same_spaces
from feeler.evaluation.report_data import ReportData, collect_report_data, load_report_data, save_report_data
from feeler.evaluation.statistics import compute_cvar, compute_mean_interval
from feeler.families.family import Family
from feeler.methods.registry import get_method
from feeler.methods.settings import create_default_settings, list_used_settings
from feeler.reports.agent_figures import plot_agent
from feeler.reports.assessment_table import build_assessment_notes, build_assessment_rows
from feeler.reports.episode_figures import plot_example_episodes
from feeler.reports.html import Table, write_page
from feeler.reports.plot_style import ReportFigure, use_report_style
from feeler.reports.regions import find_weakest_region, rank_parameters
from feeler.reports.tables import format_interval, format_number, format_range, format_setting
from feeler.reports.training_figures import (
    LogRows,
    SelectorDiagnostics,
    plot_gaussian_process,
    plot_learning_curves,
    plot_training_tasks,
)
from feeler.runs.provenance import describe_family
from feeler.runs.run import SELECTOR_FILE, Run
from feeler.serialization.documents import read_document
from feeler.simulators.registry import load_definitions
from feeler.utils.dicts import flatten_dict
from feeler.utils.errors import InputError, SimulationError


class _Evaluation(NamedTuple):
    parameter_space: ParameterSpace | None
    """None if the family could not be loaded."""
    report_data: ReportData | None
    """None if the evaluation failed with `error`."""
    error: Exception | None = None


def write_run_page(
    run: Run,
    path: Path,
    family: Family | None,
    encoder: EncoderFactory | str | None,
    episodes: int | None,
    baseline: Baseline | None = None,
) -> Path:
    """Write the report of `run`. If its agent cannot be evaluated, the page shows the logs and the error.

    Args:
        run: A finished or unfinished run.
        path: The output file.
        family: The family to evaluate on, or None for the run's stored family.
        encoder: The agent's custom encoder, or None for the one that the run names.
        episodes: The number of evaluation episodes, or None to reuse the cached evaluation if there is one.
        baseline: What to compare the agent with, or None for the neutral action.

    Returns:
        `path`.

    Raises:
        InputError: The run is damaged, `family` is incompatible with the agent, `path` cannot be written, or the
            comparison with `baseline` fails.
    """
    metrics = run.metrics()
    tasks = run.tasks()
    notes = list(_describe_training(run, metrics))
    is_other_family = False
    if family is not None:
        is_other_family = describe_family(family)["declaration"] != run.config["family"]["declaration"]
        if is_other_family:
            notes.append(f"The agent is evaluated on {family.name}, which differs from the training family.")
        else:
            family = family.pin_task(run.config["task"])
        if run.finished and (is_other_family or run.find_changed_files("simulator")):
            check_compatibility(run.spec, family)

    parameter_space, report_data, error = _evaluate_agent(
        run, family, encoder, episodes, baseline, save=not is_other_family and baseline is None
    )
    diagnostics = {} if parameter_space is None or is_other_family else _read_selector_diagnostics(run)
    if parameter_space is None:
        parameter_space = _infer_parameter_space(tasks)
    if report_data is None:
        notes.append(f"The agent was not evaluated. {error}")
    else:
        notes += _describe_returns(parameter_space, report_data)

    title = f"{run.config['method']} on {run.config['family']['name']}"
    if run.config.get("target"):
        title += ", refined"
    tables = [*_build_assessment_tables(report_data), *_build_tables(run, parameter_space)]
    figures = itertools.chain(
        plot_example_episodes(report_data),
        plot_learning_curves(metrics),
        _plot_by_parameter(run, parameter_space, report_data, tasks),
        (plot_gaussian_process(parameter_space, phase, by_step) for phase, by_step in diagnostics.items()),
    )
    with use_report_style():  # `figures` is lazy, so they are created inside this context
        return write_page(path, title, notes, tables, figures)


def _describe_training(run: Run, metrics: LogRows) -> Iterator[str]:
    seed = run.config["settings"]["seed"]
    if metrics:
        yield f"Seed {seed}: {metrics[-1]['step']:,} steps in {metrics[-1]['seconds']:,.0f} s."
    else:
        yield f"Seed {seed}: {_count_ledger_steps(run):,} steps."
    if target := run.config.get("target"):
        task = ", ".join(f"{name}={value:g}" for name, value in (target["task"] or {}).items())
        yield f"It was refined on {task or 'an environment'}. The test tasks below are from the whole family."


def _count_ledger_steps(run: Run) -> int:
    """Return the step count of the final agent, or else of the latest checkpoint."""
    if run.finished:
        return run.steps
    checkpoints = run.checkpoints
    return replace(run, step=checkpoints[-1]).steps if checkpoints else 0


def _evaluate_agent(
    run: Run,
    family: Family | None,
    encoder: EncoderFactory | str | None,
    episodes: int | None,
    baseline: Baseline | None,
    save: bool,
) -> _Evaluation:
    can_use_cache = family is None and episodes is None and baseline is None and run.finished
    cached = load_report_data(run) if can_use_cache else None
    if cached and cached[1].summary:
        return _Evaluation(*cached)
    parameter_space = None
    try:
        if family is None:
            family = run.family()
        parameter_space = family.parameter_space
        controller = run.agent(run.encoder(encoder))
        check_same_spaces(controller.spec, family)
        report_data = collect_report_data(run, controller, family, episodes, baseline)
    except (InputError, SimulationError) as error:
        if baseline is not None:
            raise
        return _Evaluation(*cached) if cached else _Evaluation(parameter_space, None, error)
    if save:
        save_report_data(run, parameter_space, report_data)
    return _Evaluation(parameter_space, report_data)


def _infer_parameter_space(tasks: LogRows) -> ParameterSpace:
    """Return the ranges that occur in the task log, for a run whose family cannot be loaded."""
    parameters = []
    for name in tasks[-1]["task"] if tasks else ():
        values = [row["task"].get(name, 0) for row in tasks]
        parameters.append(Parameter(name, min(values), max(values)))
    return ParameterSpace(tuple(parameters))


def _describe_returns(parameter_space: ParameterSpace, report_data: ReportData) -> Iterator[str]:
    """Yield a sentence each on the diverged trials, the mean return and the weakest region, where they apply."""
    tasks, returns = report_data.get_all_trials()
    if diverged_count := len(report_data.diverged):
        yield (
            f"The simulator diverged on {diverged_count:,} of {len(returns):,} test tasks. Each counts as a return of "
            f"{format_number(report_data.diverged_returns[0])}, the lowest reward at every step."
        )
    if len(returns) < 2:
        return
    yield (
        f"On {len(returns):,} test tasks the mean return is {format_number(returns.mean())} "
        f"(95% interval {format_interval(compute_mean_interval(returns))}), "
        f"and that of the worst tenth {format_number(compute_cvar(returns))}."
    )
    if region := find_weakest_region(parameter_space, tasks, returns):
        bounds = " and ".join(f"{name} is {low:.3g} to {high:.3g}" for name, (low, high) in region.bounds.items())
        yield (
            f"Returns are lowest where {bounds}: {format_number(region.mean_return_inside)} on that "
            f"{region.trial_fraction:.0%} of tasks, against {format_number(region.mean_return_outside)} on the rest."
        )


def _plot_by_parameter(
    run: Run, parameter_space: ParameterSpace, report_data: ReportData | None, tasks: LogRows
) -> Iterator[ReportFigure]:
    parameter_indices = list(parameter_space.varying_indices)
    if report_data is not None:
        if len(report_data.returns) < 2:
            return
        parameter_indices = rank_parameters(parameter_space, *report_data.get_all_trials())
        yield from plot_agent(parameter_space, report_data, parameter_indices, run.spec)
    yield from plot_training_tasks(parameter_space, tasks, parameter_indices)


def _read_selector_diagnostics(run: Run) -> dict[str, dict[int, SelectorDiagnostics]]:
    """Return the selector's diagnostics by phase and checkpoint step."""
    by_phase: dict[str, dict[int, SelectorDiagnostics]] = {}
    for step in run.checkpoints:
        path = replace(run, step=step).agent_directory / SELECTOR_FILE
        if path.exists():
            diagnostics = read_document(path)
            by_phase.setdefault(diagnostics["phase"], {})[step] = diagnostics
    return by_phase


def _build_assessment_tables(report_data: ReportData | None) -> Iterator[Table]:
    if report_data is None or report_data.summary is None:
        return
    metrics = report_data.summary["metrics"]
    header, rows = build_assessment_rows(metrics, report_data.summary["period"])
    title = f"Beside {metrics['baseline']['name']}" if "baseline" in metrics else "On the test tasks"
    yield Table(title, header, rows, notes=list(build_assessment_notes([metrics])), wraps_cells=True)


def _build_tables(run: Run, parameter_space: ParameterSpace) -> Iterator[Table]:
    ranges = [
        (parameter.name, format_range(parameter.low, parameter.high, parameter.relative))
        for parameter in parameter_space.parameters
    ]
    yield Table("Parameters", ("parameter", "values"), ranges, text_column_count=2, collapsed=True)
    if run.finished:
        steps = [(phase, use, f"{count:,}") for phase, uses in run.ledger.items() for use, count in uses.items()]
        yield Table("Steps by phase", ("phase", "use", "steps"), steps, text_column_count=2, collapsed=True)
    overrides = run.config["chosen"]
    settings = _select_used_settings(run)
    names = sorted(settings, key=lambda name: name not in overrides)
    rows = [(name, format_setting(settings[name]), "chosen" if name in overrides else "") for name in names]
    yield Table("Settings", ("setting", "value", ""), rows, text_column_count=3, collapsed=True)


def _select_used_settings(run: Run) -> dict[str, object]:
    """Return the settings that the run's method, algorithm, selectors and back end read, and that have a value."""
    stored = flatten_dict(run.config["settings"])
    method_name = run.config["method"]
    try:
        method = get_method(method_name)
        defaults = create_default_settings()
        settings = defaults.apply_overrides({name: value for name, value in stored.items() if name in defaults})
        used_names = list_used_settings(method_name, settings)
    except InputError:  # The run has a method or a value that this installation does not have.
        return stored
    for kind, definition in load_definitions().items():
        if kind not in run.config["family"]["declaration"]:
            used_names -= {name for group in definition.config_groups for name in group.get_setting_names()}
    return {
        name: value
        for name, value in stored.items()
        if name in used_names and value is not None and not method.explain_unused_setting(name, settings)
    }
