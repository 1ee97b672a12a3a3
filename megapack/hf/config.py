"""The `export` config section."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from pydantic import PositiveFloat


@dataclass(frozen=True)
class ExportConfig:
    out: str | None = None
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = "auto"  # auto: the master weights, unrounded
    shard_gib: PositiveFloat = 4.0
