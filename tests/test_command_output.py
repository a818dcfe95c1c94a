"""What commands write to stdout and stderr."""

import json
import subprocess
import sys
import warnings

import pytest

import feeler
from feeler.reports import tables
from feeler.runs.progress import ProgressDisplay
from feeler.utils.errors import ChangedFileWarning

NOISY_COMMAND = """
import atexit, ctypes, os, subprocess, sys
import feeler, feeler.cli

def check_family(family):
    print("python")
    print("original", file=sys.__stdout__)
    os.write(1, b"descriptor\\n")
    ctypes.CDLL(None).printf(b"libc\\n")
    subprocess.run(["echo", "child"])
    atexit.register(print, "atexit")
    return {"family": family}

feeler.check = check_family
feeler.cli.main()
"""
NAME = "a\x1b]0;title\x07\x9b2J\rb"
ESCAPED_NAME = r"a\x1b]0;title\x07\x9b2J\rb"


@pytest.fixture(scope="module")
def noisy_process():
    command = [sys.executable, "-c", NOISY_COMMAND, "check", "noisy", "--json"]
    return subprocess.run(command, capture_output=True, text=True, check=True)


def test_user_output_does_not_corrupt_json(noisy_process):
    assert json.loads(noisy_process.stdout) == {"family": "noisy"}


def test_user_output_goes_to_stderr(noisy_process):
    assert set(noisy_process.stderr.split()) == {"python", "original", "descriptor", "libc", "child", "atexit"}


def test_subcommand_help_goes_to_stdout(cli):
    assert "--episodes" in cli("eval", "--help")[1]


def test_table_aligns_escaped_names(capsys):
    tables.print_table(["name", "value"], [[NAME + "\n", "1"]])
    assert capsys.readouterr().out.splitlines() == [
        f"{'name':<{len(ESCAPED_NAME) + 2}}  value",
        rf"{ESCAPED_NAME}\n      1",
    ]


def test_error_message_escapes_control_characters(cli):
    assert ESCAPED_NAME in cli("eval", NAME)[2]


def test_result_escapes_control_characters(cli, monkeypatch):
    monkeypatch.setattr(feeler, "report", lambda *_, **__: NAME)
    assert cli("report", "run")[1] == ESCAPED_NAME + "\n"


@pytest.mark.filterwarnings("always")
def test_warning_escapes_control_characters(cli, monkeypatch):
    monkeypatch.setattr(feeler, "report", lambda *_, **__: warnings.warn(NAME, ChangedFileWarning, stacklevel=1))
    assert cli("report", "run")[2] == f"Note: {ESCAPED_NAME}\n"


def test_redirected_progress_is_printed_before_phase_ends(capsys):
    with ProgressDisplay(enabled=True) as display:
        display.start_phase("policy", 1000)
        display.update_phase(300, "300 steps", is_last=False)
        assert "30% 300 steps" in capsys.readouterr().err


def test_redirected_progress_is_rate_limited(capsys):
    with ProgressDisplay(enabled=True) as display:
        display.start_phase("policy", 1000)
        for step_count in range(1, 1001):
            display.update_phase(step_count, "", is_last=step_count == 1000)
    assert len(capsys.readouterr().err.splitlines()) == 12
