"""Evaluating one run of a study. Its scores are cached in its directory."""

import contextlib
import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from feeler.commands.evaluate import AllDivergedError, evaluate, get_default_episode_count
from feeler.core.schema import validate_document
from feeler.evaluation.assessment import SplitMetrics
from feeler.evaluation.open_loop import compute_diverged_return, evaluate_exploratory_actions
from feeler.evaluation.sampling import sample_trials
from feeler.families.family import TEST_SPLIT, Family
from feeler.runs.run import EVALUATION_FILE, Run
from feeler.serialization.documents import FORMAT_VERSION, read_document
from feeler.serialization.result_schemas import RunScores
from feeler.utils.errors import InputError, SimulationError
from feeler.utils.file_io import write_json

FINGERPRINT_TRIAL_COUNT = 4

type Scores = dict[str, Any]
"""A run's `EVALUATION_FILE`: metrics by split under `splits`, and pairs of steps and mean return under `curve`."""


def hash_rollouts(family: Family) -> str:
    """Return a hash of a few open-loop returns of `family`, which changes with data files and libraries too."""
    trials = sample_trials(family, TEST_SPLIT, family.parameter_space, FINGERPRINT_TRIAL_COUNT, seed=0)
    try:
        content = evaluate_exploratory_actions(family, trials).returns.tobytes()
    except SimulationError:  # A simulator may raise on actions that no agent takes.
        content = b""
    return hashlib.sha256(content).hexdigest()


@contextlib.contextmanager
def report_write_errors(path: Path) -> Iterator[None]:
    """Convert an `OSError`, such as that of a full disk, to a `SimulationError` that names `path`."""
    try:
        yield
    except OSError as error:
        raise SimulationError(
            f"Cannot write {path}: {error.strerror}. Finished runs are kept. Fix that, then repeat the command."
        ) from None


class EvaluationSpec(NamedTuple):
    """How the runs of an arm are evaluated.

    Attributes:
        family: The test family.
        episode_count: The number of episodes per split, or None for the default.
        splits: The names of the splits, or None for all.
        curve_split: The split on which the final phase's checkpoints are evaluated, if any.
        fingerprint: Identifies the version of the simulator. Scores with another fingerprint are not reused.
    """

    family: Family
    episode_count: int | None
    splits: list[str] | None
    curve_split: str | None
    fingerprint: dict[str, object]

    def load_cached_scores(self, run: Run) -> Scores | None:
        """Return the saved scores of `run`, or None if they are missing, outdated, damaged or incomplete."""
        scores = self._read_scores(run)
        if scores is None or self.curve_split is None:
            return scores
        return scores if scores.get("curve_split") == self.curve_split and "curve" in scores else None

    def update_cache_key(self, run: Run) -> None:
        """Mark the saved scores of `run` as valid here. They were computed on a copy of the family at another path."""
        _write_scores(run, read_document(run.path / EVALUATION_FILE) | {"asked": self._cache_key})

    def evaluate_run(self, run: Run, encoder: str | None = None) -> None:
        """Evaluate a finished run, and save its scores. Valid saved metrics of the final agent are reused.

        Args:
            run: The run.
            encoder: The run's `encoder.network`, if that file has moved.

        Raises:
            SimulationError: If the simulator fails, or the scores cannot be written.
        """
        scores = self._read_scores(run)
        if scores is None:
            splits: dict[str, SplitMetrics] = {}
            for split in self.splits or (None,):
                splits |= self._evaluate_split(run, split, encoder, score=True)
            scores = {"format": FORMAT_VERSION, "asked": self._cache_key, "splits": splits}
        if self.curve_split is not None:
            curve = self._compute_curve(run, self.curve_split, scores, encoder)
            scores |= {"curve_split": self.curve_split, "curve": curve}
        _write_scores(run, scores)

    def create_diverged_scores(self, other_scores: Sequence[Scores]) -> Scores:
        """Create the scores of a run whose training stopped because most episodes diverged.

        Args:
            other_scores: The scores of the arm's finished runs. There is at least one.

        Returns:
            Scores in which every episode diverged, with a return that is no higher than any in `other_scores`.
        """
        splits = {}
        for name, metrics in other_scores[0]["splits"].items():
            diverged_return = self._compute_diverged_return(name, other_scores)
            splits[name] = {
                "mean": diverged_return,
                "worst10": diverged_return,
                "diverged_return": diverged_return,
                "measures": {},
                "episodes": metrics["episodes"],
                "diverged": metrics["episodes"],
            }
        if self.curve_split is None:
            return {"splits": splits}
        curve = [[steps, splits[self.curve_split]["mean"]] for steps, _ in other_scores[0]["curve"]]
        return {"splits": splits, "curve": curve}

    @property
    def _cache_key(self) -> dict[str, object]:
        return {
            "family": self.family.config.model_dump(mode="json"),
            "episodes": self.episode_count,
            "splits": self.splits,
            "simulator": self.fingerprint,
        }

    def _read_scores(self, run: Run) -> Scores | None:
        """Return the saved scores if their `splits` are valid. The file is a cache, so damage is not an error."""
        try:
            scores = read_document(run.path / EVALUATION_FILE)
            validate_document(RunScores, scores)
        except InputError:
            return None
        has_every_split = scores["splits"].keys() == set(self.splits or self.family.split_names)
        return scores if run.finished and has_every_split and scores["asked"] == self._cache_key else None

    def _evaluate_split(self, run: Run, split: str | None, encoder: str | None, score: bool) -> dict[str, SplitMetrics]:
        """Return the metrics of `split`, or of every split if it is None, by name."""
        try:
            result = evaluate(
                run,
                family=self.family,
                split=split,
                episodes=self.episode_count,
                score=score,
                encoder=encoder,
                baseline=False,
                margins=False,
            )
        except AllDivergedError as error:  # Omitting this seed or checkpoint would increase the arm's mean.
            result = error.result
        return result["splits"]

    def _compute_curve(self, run: Run, split: str, scores: Scores, encoder: str | None) -> list[list[float]]:
        """Return the steps and the mean return of each checkpoint of the final phase, and of the final agent."""
        final_phase = list(run.ledger)[-1]
        curve: list[list[float]] = []
        for step in run.checkpoints:
            checkpoint = replace(run, step=step)
            if step >= run.steps or list(checkpoint.ledger)[-1] != final_phase:  # Other phases train other agents.
                continue
            try:
                mean_return = self._evaluate_split(checkpoint, split, encoder, score=False)[split]["mean"]
            except SimulationError:  # An early policy may make the simulator raise.
                mean_return = self._compute_diverged_return(split, [scores])
            curve.append([checkpoint.steps, mean_return])
        return [*curve, [run.steps, scores["splits"][split]["mean"]]]

    def _compute_diverged_return(self, split: str, other_scores: Sequence[Scores]) -> float:
        episode_count = self.episode_count or get_default_episode_count(self.family)
        trials = sample_trials(self.family, split, self.family.get_split(split), episode_count, seed=0)
        lowest_cvar = min(scores["splits"][split]["worst10"] for scores in other_scores)
        return min(compute_diverged_return(self.family, trials), lowest_cvar)


def _write_scores(run: Run, scores: Scores) -> None:
    with report_write_errors(run.path / EVALUATION_FILE):
        write_json(run.path / EVALUATION_FILE, scores)
