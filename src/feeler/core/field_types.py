"""Validated field types for schemas."""

import re
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

MAX_STEPS = 10**12
UNLIMITED = 1e30


def _parse_step_count(value: Any) -> Any:
    if not isinstance(value, str):
        return _reject_bool(value)
    written = re.fullmatch(r"([-+]?[\d_]+\.?\d*(?:e\+?\d{1,2})?) ?([km]?)", value.strip().lower())
    if written is None:
        raise ValueError("write a number of steps such as 200000, 2e6, 500k or 2M")
    return round(float(written[1]) * {"": 1, "k": 1e3, "m": 1e6}[written[2]], 3)


def _reject_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("it should be a number")
    return value


def _parse_number_list(value: Any) -> Any:
    if isinstance(value, str):
        if "x" in value.lower():
            raise ValueError("list each number, as in 128,128,128")
        return re.findall(r"[^,\s]+", value.strip("[]() "))
    return [value] if isinstance(value, int | float) else value


def _clip_to_float32(value: Any) -> Any:
    """So that `inf` can stand for no limit, though JSON has no such number."""
    return min(max(float(_reject_bool(value)), -UNLIMITED), UNLIMITED) if isinstance(value, str | float) else value


Int = Annotated[int, BeforeValidator(_reject_bool)]
Number = Annotated[float, BeforeValidator(_reject_bool)]
StepCount = Annotated[int, Field(ge=0, le=MAX_STEPS), BeforeValidator(_parse_step_count)]
LayerSizes = Annotated[
    tuple[Annotated[Int, Field(ge=1, le=4096)], ...],
    Field(min_length=1, max_length=16),
    BeforeValidator(_parse_number_list),
]
Indices = Annotated[tuple[Annotated[Int, Field(ge=0)], ...], BeforeValidator(_parse_number_list)]
Scales = Annotated[tuple[Annotated[Number, Field(ge=1e-4, le=1e3)], ...], BeforeValidator(_parse_number_list)]
Limits = Annotated[
    tuple[Annotated[Number, BeforeValidator(_clip_to_float32)], ...], BeforeValidator(_parse_number_list)
]
Activation = Literal["relu", "tanh", "silu"]
Fraction = Annotated[Number, Field(ge=0, le=1)]
Rate = Annotated[Number, Field(gt=0, le=1)]
Weight = Annotated[Number, Field(ge=0, le=1e6)]
