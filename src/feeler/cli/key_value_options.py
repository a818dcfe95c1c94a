"""Parsing of options of the form NAME=VALUE, and of options with several values after one flag."""

import itertools
from pathlib import Path

from feeler.utils.errors import InputError

_KEY_VALUE_FLAGS = ("--set", "--task", "--column")
_FILE_LIST_FLAGS = {"fit": ("--log", "--holdout")}
"""By command, the flags that take several paths."""


def parse_pairs(items: list[str] | None, flag: str) -> dict[str, str]:
    """Parse the values of a repeated option.

    Args:
        items: The `NAME=VALUE` strings, or None if the option was not given.
        flag: The option, for the error message.

    Returns:
        The last value of each name.

    Raises:
        InputError: An item lacks its name, equals sign or value.
    """
    pairs = {}
    for item in items or []:
        name, _, value = (part.strip() for part in item.partition("="))
        if not (name and value):
            raise InputError(f"{flag} {item} is not of the form name=value. Write it with an equals sign.")
        pairs[name] = value
    return pairs


def parse_task(items: list[str] | None) -> dict[str, float]:
    """Return the parameter values in the `--task` `items`.

    Raises:
        InputError: An item is not of the form `NAME=NUMBER`.
    """
    task = {}
    for name, value in parse_pairs(items, "--task").items():
        try:
            task[name] = float(value)
        except ValueError:
            raise InputError(f"--task {name}={value}: {value!r} is not a number. Write one such as 2.5.") from None
    return task


def parse_tasks(items: list[str] | None) -> list[dict[str, float]]:
    """Parse `--task` values in which a name can repeat.

    Args:
        items: The `NAME=NUMBER` strings, or None if the option was not given.

    Returns:
        The tasks. The k-th value of a name belongs to the k-th task, and a name with one value applies to all.

    Raises:
        InputError: An item is malformed, or two repeated names have different numbers of values.
    """
    values_by_name: dict[str, list[float]] = {}
    for item in items or []:
        for name, value in parse_task([item]).items():
            values_by_name.setdefault(name, []).append(value)
    task_count = max(map(len, values_by_name.values()), default=0)
    for name, values in values_by_name.items():
        if len(values) not in (1, task_count):
            raise InputError(
                f"--task {name} has {len(values)} values. Give it one, or one for each of {task_count} tasks."
            )
    return [
        {name: values[index % len(values)] for name, values in values_by_name.items()} for index in range(task_count)
    ]


def expand_repeated_options(arguments: list[str]) -> list[str]:
    """Return `arguments`, which start with the command, with `--set a=1 b=2` expanded to `--set a=1 --set b=2`."""
    file_list_flags = _FILE_LIST_FLAGS.get(arguments[0], ()) if arguments else ()
    expanded = []
    active_flag = None
    for previous, argument in itertools.pairwise(["", *arguments]):
        if previous in (*_KEY_VALUE_FLAGS, *file_list_flags):
            active_flag = previous
        elif (flag := argument.partition("=")[0]) in file_list_flags:
            active_flag = flag
        elif active_flag and (_is_log_path(argument) if active_flag in file_list_flags else _is_pair(argument)):
            expanded.append(active_flag)
        else:
            active_flag = None
        expanded.append(argument)
    return expanded


def _is_log_path(argument: str) -> bool:
    """Return whether `argument` is neither an option nor a family file."""
    return not argument.startswith("-") and not argument.endswith(".toml")


def _is_pair(argument: str) -> bool:
    """Return whether `argument` is `NAME=VALUE`, and not an option or a run path that contains an equals sign."""
    return "=" in argument and not argument.startswith("-") and not Path(argument.partition("@")[0]).exists()
