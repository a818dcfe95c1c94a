"""The manual's examples are valid, and its links resolve."""

import re
import shlex
import shutil
import tomllib
from pathlib import Path

import pytest
import typer.main

import feeler
from feeler.cli.commands import app
from feeler.cli.key_value_options import expand_repeated_options, parse_pairs, parse_tasks
from feeler.methods.registry import get_method
from feeler.methods.settings import check_settings_used, create_default_settings
from feeler.studies.config import list_arms, read_study

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]


def get_page_id(page):
    return page.relative_to(ROOT).with_suffix("").as_posix()


def find_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text("utf-8"), re.S)


def collect_code_blocks(language):
    return [
        pytest.param(block, id=f"{get_page_id(page)}-{index}")
        for page in PAGES
        for index, block in enumerate(find_code_blocks(page, language))
    ]


def collect_command_lines():
    blocks = [block for page in PAGES for block in find_code_blocks(page, "console")]
    return [line for block in blocks for line in block.splitlines() if line.startswith("feeler ")]


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.M)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def validate_command_line(line):
    """Parse `line` as the CLI does and validate its methods and settings, without running the command."""
    name, *arguments = expand_repeated_options(shlex.split(line, comments=True)[1:])
    command = typer.main.get_command(app).commands[name]
    options = command.make_context(name, arguments).params
    parse_tasks(options.get("task"))
    parse_pairs(options.get("columns"), "--column")
    if options.get("methods"):
        for method_name in options["methods"].split(","):
            get_method(method_name)
    if name != "list":  # its `settings` is a flag
        overrides = parse_pairs(options.get("settings"), "--set")
        settings = create_default_settings().apply_overrides(overrides)
        if options.get("method"):
            check_settings_used(overrides, options["method"], settings)


@pytest.mark.parametrize("code", collect_code_blocks("python"))
def test_python_example_runs(code, adapt_run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(adapt_run.path, "runs/demo")
    namespace = {}
    exec(code, namespace)
    if "Reach" in namespace:
        model_path = str(ROOT / "examples/reacher/reacher.xml")
        assert feeler.check({"mujoco": model_path, "objective": namespace["Reach"]})["observations"] == 6


@pytest.mark.parametrize("text", collect_code_blocks("toml"))
def test_toml_example_is_valid(text, tmp_path):
    path = shutil.copytree(ROOT / "examples/reacher", tmp_path / "example") / "example.toml"
    path.write_text(text)
    if "arms" in tomllib.loads(text):
        assert list_arms(read_study(path), path.parent)
    else:
        assert feeler.check(path)["parameters"]


@pytest.mark.parametrize("line", collect_command_lines())
def test_command_line_is_valid(line):
    validate_command_line(line)


@pytest.mark.parametrize(
    ("line", "expected_message"),
    [
        ("feeler eval runs/demo --splits long", "No such option"),
        ("feeler export runs/demo", "Missing"),
        ("feeler train pendulum --set seed=1 learner.env=8", "learner.env"),
        ("feeler train pendulum --method lstm --set gp.kappa=9", "has no effect"),
    ],
)
def test_invalid_command_line_is_detected(line, expected_message):
    with pytest.raises(Exception, match=expected_message):
        validate_command_line(line)


@pytest.mark.parametrize("page", PAGES, ids=get_page_id)
def test_relative_links_resolve(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            assert anchor in list_anchors(path), f"{target}#{anchor}"


def test_development_page_names_existing_modules():
    text = (ROOT / "docs/development.md").read_text("utf-8")
    paths = re.findall(r"`(\w+/[\w/]+\.py)`", text)
    assert [path for path in paths if not ((ROOT / path).exists() or (ROOT / "src/feeler" / path).exists())] == []
