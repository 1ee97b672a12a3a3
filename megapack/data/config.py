"""The `data` and `prepare` config sections. docs/data.md describes the keys."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Annotated

from pydantic import Field, PositiveFloat, PositiveInt

Share = Annotated[float, Field(gt=0, lt=1)]
ShareOrPaths = Annotated[Share | str | list[str] | None, Field(union_mode="left_to_right")]  # "0.05" is a share


@dataclass(frozen=True)
class DataConfig:
    path: str | list[str] | None = None
    weights: list[PositiveFloat] | None = None  # each path's share of the tokens; unset: the paths are one dataset
    validation: ShareOrPaths = None  # a share of the documents to hold out, or paths
    tokenizer: str | None = None
    fields: str | list[str] | None = None  # a record's text or chat field, or its prompt and completion fields
    cache_dir: str | None = None
    context: PositiveInt = 4096
    step_tokens: PositiveInt = 16384
    shuffle: bool = True


@dataclass(frozen=True)
class PrepareConfig:
    input: str | list[str] | None = None
    out: str | None = None


def as_list(value: str | list[str] | None) -> list[str]:
    return [] if value is None else [value] if isinstance(value, str) else list(value)
