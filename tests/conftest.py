import contextlib
import os
import sys
from unittest import mock

import filelock
import hypothesis
import jax
import jax_test_envs
import pytest
from jax.experimental.compilation_cache import compilation_cache

import feeler
import feeler.cli
import feeler.simulators.builtin.jax_backends
from feeler.utils.jit import clear_jit_cache_if_full

# Most of the suite's time is compilation, and its runs are too short to repay LLVM's optimizer.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")
# (T,) - (T, 1) silently becoming (T, T) is a common bug in learning code.
jax.config.update("jax_numpy_rank_promotion", "raise")
hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
hypothesis.settings.load_profile("seeded")
feeler.simulators.builtin.jax_backends.JAX_BACKENDS.update(jax_test_envs.TEST_BACKENDS)


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="Also run the cases that are marked slow.")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--slow"):
        config.hook.pytest_deselected(items=[item for item in items if is_slow(item)])
        items[:] = [item for item in items if not is_slow(item)]


def is_slow(item):
    marker = item.get_closest_marker("slow")
    return marker is not None and (not marker.args or item.callspec.id in marker.args)


@pytest.fixture(scope="session")
def shared_directory(tmp_path_factory, worker_id):
    """A directory that all workers share."""
    directory = tmp_path_factory.getbasetemp()
    return directory if worker_id == "master" else directory.parent


@pytest.fixture(autouse=True, scope="session")
def share_compilation_cache(shared_directory):
    """Workers and subprocesses compile many of the same programs."""
    cache = os.environ.get("JAX_COMPILATION_CACHE_DIR") or str(shared_directory / "compiled")
    for name, value in {"jax_compilation_cache_dir": cache, "jax_persistent_cache_min_compile_time_secs": 0.2}.items():
        os.environ[name.upper()] = str(value)
        jax.config.update(name, value)
    compilation_cache.reset_cache()


@pytest.fixture(autouse=True, scope="session")
def skip_run_reports():
    """Hundreds of tiny runs are trained, and their reports would take longer than they do. See test_report.py."""
    with contextlib.ExitStack() as stack:
        for command in ("train", "resume", "refine"):
            stack.enter_context(mock.patch(f"feeler.commands.{command}.write_report_after_training"))
        yield


@pytest.fixture(autouse=True, scope="module")
def limit_jit_cache():
    clear_jit_cache_if_full()


@pytest.fixture(scope="session")
def pendulum_run(shared_directory):
    """A short run of AL-EPI. Tests must not change it."""
    return train_once(shared_directory / "al-epi", method="al-epi", steps="100k", settings=jax_test_envs.SMALL_SETTINGS)


@pytest.fixture(scope="session")
def adapt_run(shared_directory):
    """A short run of the default method. Tests must not change it."""
    settings = {"learner.hidden": "32,32", "learner.epochs": 2, "learner.envs": 64, "belief.hidden": "32,32"}
    return train_once(shared_directory / "adapt", steps="600k", settings=settings)


def train_once(out, **options):
    with filelock.FileLock(out.with_suffix(".lock")):
        return feeler.Run(out) if out.exists() else feeler.train("pendulum", out=out, progress=False, **options)


@pytest.fixture
def cli(monkeypatch, capsys, tmp_path):
    """Runs `feeler ...` in an empty directory, and returns its exit status, stdout and stderr."""
    monkeypatch.chdir(tmp_path)

    def run_command(*arguments):
        monkeypatch.setattr(sys, "argv", ["feeler", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_:
            feeler.cli.main()
        return exit_.value.code, *capsys.readouterr()

    return run_command
