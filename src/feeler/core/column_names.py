"""The names of observation and action elements in trajectory logs and exported models."""

import functools
import re

from feeler.core.spaces import ActionSpace, DiscreteActionSpace, ObservationSpace

EPISODE = "episode"
TIME = "time"
OPTIONAL_NAMES = (EPISODE, TIME)

_ABBREVIATIONS = {"obs": "observation", "observations": "observation", "act": "action", "actions": "action"}
_BRACKETED_UNIT = re.compile(r"\s*(?:\((?!\d+\))(.*)\)|\[(?!\d+\])(.*)\])\s*$")


def get_column_names(observations: ObservationSpace, actions: ActionSpace) -> tuple[list[str], list[str]]:
    """Return the column names of `observations` and the column names of `actions`."""
    observation_names = [
        name for field in observations.fields for name in _enumerate_names(_get_stem(field.key), field.raw_size)
    ]
    action_count = 1 if isinstance(actions, DiscreteActionSpace) else actions.size
    return observation_names, _enumerate_names("action", action_count)


def split_unit(heading: str) -> tuple[str, str]:
    """Split `Time (ms)` into `Time` and `ms`. The unit is empty if `heading` does not end with one in brackets."""
    match = _BRACKETED_UNIT.search(heading)
    if match is None:
        return heading, ""
    return heading[: match.start()], match[1] or match[2] or ""


@functools.lru_cache(maxsize=2**14)
def normalize_heading(heading: str) -> str:
    """Return the same key for `observation.0`, `Observation 0`, `obs_0` and `obs[0] (rad)`."""
    words = re.findall(r"[^\W\d_]+|\d+", split_unit(heading)[0].casefold())
    return ".".join(_ABBREVIATIONS.get(word, word) for word in words)


def _enumerate_names(stem: str, count: int) -> list[str]:
    return [stem] if count == 1 else [f"{stem}.{index}" for index in range(count)]


def _get_stem(key: str | None) -> str:
    if not key:
        return "observation"
    is_reserved = normalize_heading(key) in ("action", *OPTIONAL_NAMES)
    return f"observation.{key}" if is_reserved else key
