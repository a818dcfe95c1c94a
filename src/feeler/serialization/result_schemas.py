"""The keys that Feeler reads back from a study's evaluation.json and results.json files."""

from typing import Annotated, Any

from pydantic import ConfigDict, Field

from feeler.core.schema import Schema

Interval = tuple[float, float] | None
Curve = Annotated[list[tuple[int, float]], Field(min_length=1)]
Number = Annotated[float, Field(strict=True)]


class _Document(Schema):
    model_config = ConfigDict(extra="ignore", allow_inf_nan=True)


class _SplitMetrics(_Document):
    mean: Number
    interval: Interval
    worst10: Number
    episodes: Number
    diverged: Number
    measures: dict[str, Number | None]
    score: Number = 0.0
    optimum: Number = 0.0


class RunScores(_Document):
    """A run's evaluation.json."""

    asked: dict[str, Any]
    splits: dict[str, _SplitMetrics]
    curve: Curve = [(0, 0.0)]


class _ArmSplitMetrics(_SplitMetrics):
    by_seed: list[Number] = Field(min_length=1)
    iqm: Number = 0.0
    iqm_bootstrap: Interval = None


class _Arm(_Document):
    family: str
    runs: list[str]
    steps: Number
    splits: dict[str, _ArmSplitMetrics] = Field(min_length=1)
    curves: list[Curve] = []


class _Failure(_Document):
    arm: str
    seed: int
    error: str


class StudyResults(_Document):
    """A study's results.json."""

    arms: dict[str, _Arm]
    threshold: Number | None = None
    failed: list[_Failure] = []
