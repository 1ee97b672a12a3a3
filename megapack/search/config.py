"""The `plan` and `tune` config sections."""

from __future__ import annotations

from dataclasses import dataclass

from pydantic import PositiveInt


@dataclass(frozen=True)
class PlanConfig:
    lengths: str | None = None
    out: str = "plan.json"


@dataclass(frozen=True)
class TuneConfig:
    top: PositiveInt = 10
