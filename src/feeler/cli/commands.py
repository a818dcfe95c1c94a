"""The subcommands. Each wraps the public function of the same name, and its docstring is its help text."""

import json
from collections.abc import Callable
from typing import Annotated, Any

import typer
from typer import Argument, Option
from typer.core import TyperGroup

import feeler
from feeler.cli.key_value_options import parse_pairs, parse_task, parse_tasks
from feeler.cli.options import (
    BaselineOption,
    ColumnsOption,
    ConfigOption,
    EncoderOption,
    EvaluationSeedOption,
    FamilyArgument,
    FamilyOption,
    JsonFlag,
    NoReportFlag,
    OverwriteFlag,
    QuietFlag,
    RunArgument,
    SettingsOption,
    TaskOption,
    TrainingSeedOption,
)
from feeler.cli.streams import capture_result, print_result, reserve_stdout
from feeler.reports.assessment_table import print_evaluation
from feeler.reports.estimate_table import print_estimate
from feeler.reports.fit_table import print_fit
from feeler.reports.tables import (
    Document,
    print_catalog,
    print_check,
    print_comparison,
    print_settings,
)
from feeler.utils.errors import Interrupted, StudyError
from feeler.utils.terminal import print_message


class _CommandGroup(TyperGroup):
    """Reserves stdout for each subcommand's result, and prints the message of an interruption."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        for command in self.commands.values():  # only the callback is wrapped, so that --help still goes to stdout
            assert command.callback is not None
            command.callback = reserve_stdout()(command.callback)

    def invoke(self, context: Any) -> Any:
        try:
            return super().invoke(context)
        except Interrupted as interruption:  # Typer would discard its message
            print_message(interruption)
            raise typer.Exit(1) from None


app = typer.Typer(
    cls=_CommandGroup,
    help=feeler.__doc__,
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


@app.command("train")
def train_agent(
    family: FamilyArgument,
    method: Annotated[str | None, Option(help="The training method; adapt by default.")] = None,
    selector: Annotated[str | None, Option(help="The task selector: a name, or file.py:Class.")] = None,
    steps: Annotated[str | None, Option(metavar="N", help="Step budget of all phases, as 2e6 or 2M.")] = None,
    seed: TrainingSeedOption = None,
    out: Annotated[str | None, Option(metavar="RUN", help="Output directory; a new one in runs/ by default.")] = None,
    config: ConfigOption = None,
    settings: SettingsOption = None,
    task: TaskOption = None,
    from_run: Annotated[
        str | None, Option("--from", metavar="RUN@STEP", help="Reuse the earlier phases of this checkpoint.")
    ] = None,
    overwrite: OverwriteFlag = False,
    quiet: QuietFlag = False,
    no_report: NoReportFlag = False,
) -> None:
    """Train an agent for a family, and print its run directory."""
    run = feeler.train(
        family,
        method=method,
        selector=selector,
        steps=steps,
        seed=seed,
        out=out,
        config=config,
        settings=parse_pairs(settings, "--set"),
        task=parse_task(task),
        from_run=from_run,
        overwrite=overwrite,
        progress=not quiet,
        report=not no_report,
    )
    print_result(run)


@app.command("resume")
def resume_run(
    run: Annotated[str, Argument(metavar="RUN", help="A run directory.")],
    steps: Annotated[str | None, Option(metavar="N", help="A larger budget for the whole run, as 2e7 or 20M.")] = None,
    family: Annotated[str | None, Option(help="The family file, if its simulator has moved or changed.")] = None,
    settings: Annotated[
        list[str] | None, Option("--set", metavar="KEY=VALUE", help="A selector, encoder or kernel that has moved.")
    ] = None,
    quiet: QuietFlag = False,
    no_report: NoReportFlag = False,
) -> None:
    """Resume a run from its last checkpoint, or extend a finished run."""
    overrides = parse_pairs(settings, "--set")
    resumed = feeler.resume(
        run, steps=steps, family=family, settings=overrides, progress=not quiet, report=not no_report
    )
    print_result(resumed)


@app.command("export")
def export_agent(
    run: RunArgument,
    onnx: Annotated[str, Option(metavar="FILE", help="The file to write.")],
    encoder: EncoderOption = None,
) -> None:
    """Export an agent, including its probe, as an ONNX model that needs only onnxruntime."""
    print_result(feeler.export(run, onnx=onnx, encoder=encoder))


@app.command("refine")
def refine_agent(
    run: RunArgument,
    out: Annotated[str, Option(metavar="RUN2", help="Output directory. RUN is not modified.")],
    task: Annotated[
        list[str] | None, Option("--task", metavar="NAME=VALUE", help="The target. Omitted parameters are nominal.")
    ] = None,
    steps: Annotated[str | None, Option(metavar="N", help="Step budget on the target; 200k by default.")] = None,
    seed: TrainingSeedOption = None,
    max_spread: Annotated[
        float | None,
        Option(help="Maximum standard deviation of the exploration noise, as a fraction of half the action range."),
    ] = None,
    family: Annotated[str | None, Option(help="Take the task from another family with the same spaces.")] = None,
    encoder: EncoderOption = None,
    config: ConfigOption = None,
    settings: SettingsOption = None,
    overwrite: OverwriteFlag = False,
    quiet: QuietFlag = False,
    no_report: NoReportFlag = False,
) -> None:
    """Fine-tune an agent on one target task, and print the new run directory."""
    refined = feeler.refine(
        run,
        out=out,
        task=parse_task(task),
        steps=steps,
        seed=seed,
        max_spread=max_spread,
        family=family,
        encoder=encoder,
        config=config,
        settings=parse_pairs(settings, "--set"),
        overwrite=overwrite,
        progress=not quiet,
        report=not no_report,
    )
    print_result(refined)


@app.command("eval")
def evaluate_agent(
    run: Annotated[
        str, Argument(metavar="RUN", help="A run directory, RUN@STEP for a checkpoint, or FILE.py:NAME with --family.")
    ],
    split: Annotated[str | None, Option(help="One split; all of them by default.")] = None,
    task: TaskOption = None,
    episodes: Annotated[int | None, Option(help="Episodes for each split.")] = None,
    episode: Annotated[int, Option(help="Which episode after the probe is scored.")] = 1,
    seed: EvaluationSeedOption = 0,
    family: FamilyOption = None,
    encoder: EncoderOption = None,
    baseline: BaselineOption = None,
    no_margins: Annotated[bool, Option("--no-margins", help="Do not measure the delay and gain margins.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Evaluate an agent on unseen tasks and initial states, beside a baseline."""
    pinned = parse_task(task)
    result = feeler.eval(
        run,
        family=family,
        split=split,
        task=pinned,
        episodes=episodes,
        episode=episode,
        seed=seed,
        encoder=encoder,
        baseline=baseline,
        margins=not no_margins,
    )
    _print_document(result, as_json, print_evaluation)


@app.command("estimate")
def estimate_parameters(
    run: RunArgument,
    log: Annotated[str, Option(metavar="FILE.csv", help="Observations and actions, one row per step.")],
    columns: ColumnsOption = None,
    encoder: EncoderOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Estimate a system's parameters from its log, and report whether it is out of distribution."""
    result = feeler.estimate(run, log=log, columns=parse_pairs(columns, "--column"), encoder=encoder)
    _print_document(result, as_json, print_estimate)


@app.command("fit")
def fit_parameters(
    family: FamilyArgument,
    log: Annotated[list[str], Option(metavar="FILE.csv ...", help="One or more logs of the real system.")],
    out: Annotated[str, Option(metavar="FILE.toml", help="The new family file. FILE.html is written beside it.")],
    columns: ColumnsOption = None,
    holdout: Annotated[
        list[str] | None, Option(metavar="FILE.csv ...", help="Logs that test the fit, and are not fitted.")
    ] = None,
    quiet: QuietFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Fit a family's parameters to logs, and write a family whose ranges are the uncertainty that remains."""
    headings = parse_pairs(columns, "--column")
    result = feeler.fit(family, log=log, out=out, columns=headings, holdout=holdout, progress=not quiet)
    _print_document(result, as_json, print_fit)


@app.command("check")
def check_family(family: FamilyArgument, as_json: JsonFlag = False) -> None:
    """Check a family: its spaces, finite values, seeding, and that each parameter has an effect."""
    _print_document(feeler.check(family), as_json, print_check)


@app.command("compare")
def compare_arms(
    study: Annotated[str, Argument(metavar="STUDY", help="A study file; or a family, with --methods.")],
    out: Annotated[str, Option(metavar="DIR", help="Output directory for the runs, results and report.")],
    methods: Annotated[str | None, Option(metavar="A,B", help="Methods to compare on the family.")] = None,
    seeds: Annotated[int | None, Option(metavar="N", help="Seeds for each arm; 3 by default.")] = None,
    steps: Annotated[str | None, Option(metavar="N", help="Step budget of each run.")] = None,
    threshold: Annotated[float | None, Option(metavar="RETURN", help="Count the steps to this mean return.")] = None,
    ray: Annotated[str | None, Option(metavar="ADDRESS", help="Train on this Ray cluster; local starts one.")] = None,
    quiet: QuietFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Train several arms with several seeds, and evaluate them on the same tasks and initial states."""
    names = None if methods is None else [name.strip() for name in methods.split(",")]
    try:
        results = feeler.compare(
            study, out=out, methods=names, seeds=seeds, steps=steps, threshold=threshold, ray=ray, progress=not quiet
        )
    except StudyError as error:
        _print_document(error.results, as_json, print_comparison)
        raise
    _print_document(results, as_json, print_comparison)


@app.command("report")
def write_report(
    run: Annotated[str, Argument(metavar="RUN_OR_DIR", help="The directory of a run or a study.")],
    out: Annotated[str | None, Option(metavar="FILE.html", help="report.html in that directory by default.")] = None,
    episodes: Annotated[int | None, Option(help="Evaluate a run's agent again, on this many test tasks.")] = None,
    family: FamilyOption = None,
    encoder: EncoderOption = None,
    baseline: BaselineOption = None,
) -> None:
    """Write the HTML report of a run or a study, and print its path."""
    print_result(feeler.report(run, out=out, episodes=episodes, family=family, encoder=encoder, baseline=baseline))


@app.command("render")
def render_video(
    run: RunArgument,
    out: Annotated[str, Option(metavar="FILE", help="The .gif or .mp4 to write.")],
    task: Annotated[
        list[str] | None, Option("--task", metavar="NAME=VALUE", help="Pin a parameter. Repeat a name for more tasks.")
    ] = None,
    tasks: Annotated[int | None, Option(metavar="N", help="The number of tasks; 4 by default.")] = None,
    split: Annotated[str | None, Option(help="The split of the tasks; test by default.")] = None,
    seed: EvaluationSeedOption = 0,
    family: FamilyOption = None,
    encoder: EncoderOption = None,
) -> None:
    """Render an agent on several tasks side by side, with its probe marked. No display is needed."""
    pinned = parse_tasks(task)
    path = feeler.render(run, out=out, task=pinned, tasks=tasks, split=split, seed=seed, family=family, encoder=encoder)
    print_result(path)


@app.command("list")
def list_catalog(
    settings: Annotated[bool, Option("--settings", help="List the settings.")] = False, as_json: JsonFlag = False
) -> None:
    """List the built-in families, the methods and the selectors."""
    _print_document(feeler.list(), as_json, print_settings if settings else print_catalog)


def _print_document(result: Document, as_json: bool, print_as_table: Callable[[Document], None]) -> None:
    if as_json:
        print_result(json.dumps(result, indent=2))
    else:
        with capture_result():
            print_as_table(result)
