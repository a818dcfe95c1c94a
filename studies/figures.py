"""Generate the manual's figures and per-seed tables: python studies/figures.py RUNS

RUNS contains an output directory for each study file here, with the file's name. Missing studies are skipped.
"""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
from al_epi import count_iterations_to_converge, list_runs, read_arms

import feeler
from feeler.reports.plot_style import (
    add_legend,
    create_panels,
    encode_svg,
    get_line_style,
    set_step_axis,
    use_report_style,
)
from feeler.reports.study_figures import compute_seed_curves, draw_confidence_band, plot_final_returns, plot_sweeps

DOCS_DIRECTORY = Path(__file__).parents[1] / "docs"
ARM_FAMILIES = ("pusher", "striker", "thrower")
REFINEMENT_LABELS = {"posec": "posec", "lstm": "lstm", "one base policy": "one base policy", "scratch": "from scratch"}


def plot_test_returns(runs_directory, study_names):
    """Plot the test split of several studies. `study_names` maps each panel's title to its study."""
    arms = {}
    for title, name in study_names.items():
        for label, arm in read_arms(runs_directory / name).items():
            if not arm["sweep"]:
                arms.setdefault(label, {"splits": {}})["splits"][title] = arm["splits"]["test"]
    return next(plot_final_returns(arms)).figure


def plot_methods(runs_directory):
    """Plot the returns of every method."""
    families = ("pendulum", "pendulum-wide", "puck")
    return plot_test_returns(runs_directory, {family: f"methods-{family}" for family in families})


def plot_epi(runs_directory):
    """Plot the returns of EPI, its ablations and its baselines."""
    return plot_test_returns(runs_directory, {name: name for name in ("hopper", "striker-epi", "puck")})


def plot_al_epi_budget(runs_directory):
    """Plot the learning curve for each pendulum length, and the iteration at which the 2 m one converges."""
    study_directory = runs_directory / "al-epi-budget"
    runs_by_label = {label: list_runs(study_directory, arm) for label, arm in read_arms(study_directory).items()}
    learner = runs_by_label["2 m"][0].config["settings"]["learner"]
    figure, grid = create_panels(1, height=3)
    axes = grid[0]
    handles = []
    for index, runs in enumerate(runs_by_label.values()):
        steps, returns = compute_seed_curves(runs)
        handles.append(
            draw_confidence_band(
                axes, steps / learner["envs"] / learner["rollout_steps"], returns, **get_line_style(index)
            )
        )
    budget = np.mean([count_iterations_to_converge(run) for run in runs_by_label["2 m"]])
    handles.append(axes.axvline(budget, color="0.3", linestyle="--"))
    axes.set(xlabel="iterations", ylabel="return")
    add_legend(figure, handles, [*runs_by_label, "the budget"])
    return figure


def plot_al_epi_curves(runs_directory):
    """Plot the task policy's learning curve for each phase-1 budget."""
    study_directory = runs_directory / "al-epi"
    arms = read_arms(study_directory).values()
    budgets = sorted({arm["sweep"]["probe.steps"] for arm in arms if arm["sweep"]})
    figure, grid = create_panels(3, sharey=True, height=3)
    handles = {}
    for axes, label in zip(grid, ("al-epi", "uniform tasks", "epi"), strict=True):
        for arm in arms:
            if arm["stem"] == label:
                steps, returns = compute_seed_curves(list_runs(study_directory, arm), 15)
                budget = arm["sweep"]["probe.steps"]
                style = get_line_style(budgets.index(budget))
                handles[f"{budget:,} steps in phase 1"] = draw_confidence_band(axes, steps - budget, returns, **style)
        axes.set_title(label)
        set_step_axis(axes, "steps of the task policy")
    grid[0].set_ylabel("return")
    add_legend(figure, list(handles.values()), list(handles))
    return figure


def plot_al_epi_returns(runs_directory):
    """Plot the final return against the phase-1 budget, with `blind` as a dotted line."""
    arms = read_arms(runs_directory / "al-epi")
    for arm in arms.values():
        del arm["splits"]["test"]
    figure = next(plot_sweeps(arms)).figure
    for axes, metrics in zip(figure.axes, arms["blind"]["splits"].values(), strict=True):
        axes.axhline(metrics["mean"], color="0.4", linestyle=":", linewidth=1)
        axes.set_xlabel("steps in phase 1")
    return figure


def plot_refinement(runs_directory):
    """Plot returns relative to the final return from scratch, because each seed has a different target task."""
    figure, grid = create_panels(3, height=3)
    for axes, family in zip(grid, ARM_FAMILIES, strict=True):
        paths = sorted(runs_directory.glob(f"posec-{family}/refinement/seed-*.json"))
        seed_curves = [json.loads(path.read_text()) for path in paths]
        handles = []
        for index, label in enumerate(REFINEMENT_LABELS):
            steps = np.transpose(seed_curves[0][label])[0]
            differences = np.transpose(
                [np.interp(steps, *np.transpose(curves[label])) - curves["scratch"][-1][1] for curves in seed_curves]
            )
            style = get_line_style(index)
            handles += axes.plot(steps, differences.mean(axis=1), marker=".", **style)
            bounds = differences.min(axis=1), differences.max(axis=1)
            axes.fill_between(steps, *bounds, color=style["color"], alpha=0.12, linewidth=0)
        axes.set_title(family)
        set_step_axis(axes, "steps on the target")
    grid[0].set_ylabel("return, minus the last from scratch")
    add_legend(figure, handles, list(REFINEMENT_LABELS.values()))
    return figure


FIGURES = {
    "methods": plot_methods,
    "epi": plot_epi,
    "al-epi-budget": plot_al_epi_budget,
    "al-epi-curves": plot_al_epi_curves,
    "al-epi-returns": plot_al_epi_returns,
    "refinement": plot_refinement,
}


def main():
    runs_directory = Path(sys.argv[1])
    for name in ("figures", "data"):
        (DOCS_DIRECTORY / name).mkdir(exist_ok=True)
    for study_path in Path(__file__).parent.glob("*.toml"):
        table_path = runs_directory / study_path.stem / "runs.csv"
        if table_path.exists():
            shutil.copy(table_path, DOCS_DIRECTORY / f"data/{study_path.stem}.csv")
    for name, plot_figure in FIGURES.items():
        try:
            with use_report_style():
                (DOCS_DIRECTORY / f"figures/{name}.svg").write_bytes(encode_svg(plot_figure(runs_directory)))
        except (FileNotFoundError, IndexError) as error:
            print(f"{name}: {error}", file=sys.stderr)
    run = feeler.Run(runs_directory / "adapt-pendulum/adapt/seed-0")
    if run.finished:
        tasks = [{"length": length} for length in (1, 2, 3, 4)]
        feeler.render(run, out=DOCS_DIRECTORY / "figures/pendulums.gif", task=tasks)


if __name__ == "__main__":
    main()
