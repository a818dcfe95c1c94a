"""The arguments and options that several subcommands share."""

from typing import Annotated

from typer import Argument, Option

# Typer does not resolve aliases that are declared with the `type` statement.
FamilyArgument = Annotated[
    str, Argument(metavar="FAMILY", help="A built-in name (see `feeler list`) or a family file.")
]
RunArgument = Annotated[str, Argument(metavar="RUN", help="A run directory, or RUN@STEP for a checkpoint.")]
TaskOption = Annotated[
    list[str] | None, Option("--task", metavar="NAME=VALUE", help="Pin a parameter. May be repeated.")
]
TrainingSeedOption = Annotated[int | None, Option(help="The random seed; 0 by default.")]
EvaluationSeedOption = Annotated[int, Option(help="The seed of the tasks and initial states.")]
ConfigOption = Annotated[str | None, Option(metavar="FILE", help="A TOML file of settings.")]
SettingsOption = Annotated[
    list[str] | None, Option("--set", metavar="KEY=VALUE", help="Override a setting. May be repeated.")
]
FamilyOption = Annotated[str | None, Option(help="Use another family with the same spaces.")]
EncoderOption = Annotated[
    str | None, Option(metavar="FILE.py:CLASS", help="The agent's custom encoder, if it has one.")
]
BaselineOption = Annotated[
    str | None,
    Option(metavar="FILE.py:NAME|RUN", help="The controller or run to compare with; doing nothing by default."),
]
ColumnsOption = Annotated[
    list[str] | None, Option("--column", metavar="NAME=HEADING", help="The log column of an observation or action.")
]
OverwriteFlag = Annotated[bool, Option("--overwrite", help="Replace the run in --out.")]
QuietFlag = Annotated[bool, Option("--quiet", help="Show no progress.")]
NoReportFlag = Annotated[bool, Option("--no-report", help="Write no report.html at the end.")]
JsonFlag = Annotated[bool, Option("--json", help="Print JSON instead of a table.")]
