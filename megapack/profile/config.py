"""The `profile` config section."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class ProfileConfig:
    out: str = "profile.yaml"
