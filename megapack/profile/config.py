"""The `profile` config section."""

from __future__ import annotations

from dataclasses import dataclass

from pydantic import PositiveInt


@dataclass(frozen=True)
class ProfileConfig:
    out: str = "profile.yaml"
    repeats: PositiveInt = 20
