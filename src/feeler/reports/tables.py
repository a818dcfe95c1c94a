"""Results as plain-text tables. The CLI imports this module at startup, so it must not import NumPy or JAX."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from feeler.core.metric_names import rename_collisions
from feeler.utils.terminal import escape_line

type Document = Mapping[str, Any]
"""A command's JSON result, or an object inside one."""
type TableRow = dict[str, str]
"""Formatted cells by column heading."""

_RESERVED_COLUMNS = frozenset(
    {"family", "split", "arm", "steps", "seeds", "mean", "95% interval", "IQM", "its interval", "worst tenth"}
    | {"episodes", "diverged", "optimum", "score", "steps to threshold"}
)


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]], text_columns: int = 1) -> None:
    """Print aligned plain text, so that a user's names are neither parsed as markup nor truncated.

    Args:
        header: The column headings.
        rows: The cells of each row.
        text_columns: The number of leading columns that are left-aligned. The others are right-aligned.
    """
    lines = [[escape_line(cell) for cell in line] for line in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        cells = (
            line[index].ljust(width) if index < text_columns else line[index].rjust(width)
            for index, width in enumerate(widths)
        )
        print("  ".join(cells).rstrip())


def format_number(value: float | None) -> str:
    """Format `value` with 4 significant digits and at least its integer part, or None as `-`."""
    if value is None:
        return "-"
    return f"{value:.0f}" if abs(value) >= 1000 else f"{value:#.4g}".rstrip(".")


def format_interval(interval: Sequence[float] | None) -> str:
    """Format `interval` as `LOW to HIGH`, or None as `-`."""
    return "-" if interval is None else f"{format_number(interval[0])} to {format_number(interval[1])}"


def format_range(low: float, high: float, is_relative: bool) -> str:
    """Format a parameter's range from `low` to `high`, with the prefix `x` if `is_relative`."""
    return f"{'x ' if is_relative else ''}{low:g} to {high:g}"


def align_rows(rows: Sequence[TableRow]) -> tuple[list[str], list[list[str]]]:
    """Return the union of the columns of `rows` as a header, and the cells under it, with `-` for missing ones."""
    header = list(dict.fromkeys(column for row in rows for column in row))
    return header, [[row.get(column, "-") for column in header] for row in rows]


def print_splits(result: Document) -> None:
    """Print the returns in the `result` of `feeler.eval`, with a row for each split."""
    rows = [{"split": name} | _format_metrics(split) for name, split in result["splits"].items()]
    print_table(*align_rows(rows))
    for note in _describe_divergence(result["splits"].values()):
        print(note)


def print_comparison(results: Document) -> None:
    """Print the `results` of `feeler.compare`, with a row for each family, split and arm."""
    rows = []
    for (family, split), group in build_comparison_rows(results).items():
        rows += [{"family": family, "split": split} | row for row in group]
    if rows:
        print_table(*align_rows(rows), text_columns=3)
        print(*build_comparison_notes(results), sep="\n")


def build_comparison_rows(results: Document) -> dict[tuple[str, str], list[TableRow]]:
    """Return the rows of a study's `results` by family and split, so that arms with the same tasks are adjacent."""
    seed_counts_differ = len(_get_seed_counts(results)) > 1
    groups: dict[tuple[str, str], list[TableRow]] = {}
    for label, arm in results["arms"].items():
        for split_name, split in arm["splits"].items():
            row = {"arm": label, "steps": f"{arm['steps']:,}"}
            if seed_counts_differ:
                row["seeds"] = str(len(split["by_seed"]))
            row |= _format_metrics(split)
            if split.get("steps_to_threshold_by_seed") is not None:
                row["steps to threshold"] = _format_steps_to_threshold(split)
            groups.setdefault((arm["family"], split_name), []).append(row)
    return groups


def build_comparison_notes(results: Document) -> Iterator[str]:
    """Yield the sentences that explain the table of a study's `results`."""
    if seed_counts := sorted(_get_seed_counts(results) - {1}):
        yield (
            f"Intervals are over {' or '.join(map(str, seed_counts))} seeds: "
            "Student's for the mean, and a bootstrap for the interquartile mean (IQM)."
        )
    else:
        yield "One seed gives no intervals."
    if (threshold := results.get("threshold")) is not None:
        yield f"Steps to a return of {threshold:g} are the median over seeds, with the number of seeds that reached it."
    yield from _describe_divergence(split for arm in results["arms"].values() for split in arm["splits"].values())


def _get_seed_counts(results: Document) -> set[int]:
    return {len(arm["runs"]) for arm in results["arms"].values()}


def _describe_divergence(splits: Iterable[Document]) -> Iterator[str]:
    diverged_splits = [split for split in splits if split["diverged"]]
    if any("diverged_return" not in split for split in diverged_splits):
        yield "These means omit the episodes that diverged, so they are too high. Run feeler compare again."
    elif diverged_splits:
        lowest_return = format_number(min(split["diverged_return"] for split in diverged_splits))
        yield (
            f"A diverged episode counts as the lowest reward at every step: a return as low as {lowest_return}. "
            "Measures cover only the other episodes."
        )


def _format_steps_to_threshold(split: Document) -> str:
    by_seed = split["steps_to_threshold_by_seed"]
    median = split["steps_to_threshold"]
    reached_count = sum(steps is not None for steps in by_seed)
    median_text = "never" if median is None else f"{median:,}"
    return f"{median_text} ({reached_count} of {len(by_seed)})"


def _format_metrics(split: Document) -> TableRow:
    row = {"mean": format_number(split["mean"]), "95% interval": format_interval(split["interval"])}
    if "iqm" in split:
        row["IQM"] = format_number(split["iqm"])
        row["its interval"] = format_interval(split.get("iqm_bootstrap"))
    row["worst tenth"] = format_number(split["worst10"])
    row["episodes"] = str(split["episodes"])
    if split["diverged"]:
        row["diverged"] = str(split["diverged"])
    for name, value in rename_collisions(split["measures"], _RESERVED_COLUMNS).items():
        row[name] = format_number(value)
    if "score" in split and "optimum" in split:
        row["optimum"] = format_number(round(split["optimum"], 5) + 0.0)  # adding 0.0 turns -0.0 into 0.0
        row["score"] = f"{split['score']:.3f}"
    return row


def print_check(result: Document) -> None:
    """Print the `result` of `feeler.check`: the spaces, and a row for each parameter."""
    observations = f"{result['observations']} observations"
    if result["critic_only"]:
        observations += f" and {result['critic_only']} for the critic"
    actions = f"{result['actions']} {'discrete' if result['discrete'] else 'continuous'} actions"
    print(f"{result['family']}: {observations}, {actions}, {result['horizon']} steps")
    rows = []
    for name, parameter in result["parameters"].items():
        low, high = parameter.get("scale") or parameter["range"]
        nominal = "-" if parameter["nominal"] is None else f"{parameter['nominal']:.4g}"
        rows.append((name, format_range(low, high, "scale" in parameter), nominal, parameter["effect"]))
    print_table(["parameter", "values", "nominal", "effect"], rows, text_columns=4)
    print("Values are finite, and a seed repeats its episode.")


def print_catalog(catalog: Document) -> None:
    """Print the families, methods and selectors of `catalog`, the result of `feeler.list`."""
    rows = []
    for name, family in catalog["families"].items():
        rows.append((name, family["description"]))
        rows.append(("", f"  parameters: {', '.join(family['parameters'])}"))
        rows.append(("", f"  splits: {', '.join([*family['splits'], 'test'])}"))
    print_table(["FAMILIES", ""], rows, text_columns=2)
    for group in ("methods", "selectors"):
        print()
        print_table([group.upper(), ""], catalog[group].items(), text_columns=2)


def print_settings(catalog: Document) -> None:
    """Print the settings of `catalog`, the result of `feeler.list`."""
    settings = catalog["settings"]
    rows = ((name, format_setting(setting["default"]), setting["description"]) for name, setting in settings.items())
    print_table(["setting", "default", "meaning"], rows, text_columns=3)


def format_setting(value: object) -> str:
    """Format the `value` of a setting as `--set` takes it, or None as `-`."""
    if value is None:
        return "-"
    if isinstance(value, tuple | list):
        return ",".join(map(str, value))
    return str(value).lower() if isinstance(value, bool) else str(value)
