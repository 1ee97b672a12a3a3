"""The `data` and `prepare` config sections."""

from __future__ import annotations

from dataclasses import dataclass

from pydantic import PositiveInt


@dataclass(frozen=True)
class DataConfig:
    path: str | list[str] | None = None
    tokenizer: str | None = None
    context: PositiveInt = 4096
    step_tokens: PositiveInt = 16384
    shuffle: bool = True


@dataclass(frozen=True)
class PrepareConfig:
    input: str | list[str] | None = None
    out: str | None = None
