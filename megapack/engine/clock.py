"""Measures when a rank's actions ran, without making the host wait for the device."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from schedules.plan import Action
from schedules.simulator import Span


class Clock:
    def __init__(self, device: torch.device, enabled: bool) -> None:
        self._cuda, self._enabled = device.type == "cuda", enabled
        self._marks: list[tuple[Action, Any, Any]] = []
        self._origin = self._now() if enabled else None

    @contextmanager
    def span(self, action: Action) -> Iterator[None]:
        start = self._now() if self._enabled else None
        yield
        if self._enabled:
            self._marks.append((action, start, self._now()))

    def spans(self) -> list[Span]:
        """In seconds since the clock was made. Call it once the step's results have been read."""
        return [Span(action, self._seconds(start), self._seconds(stop)) for action, start, stop in self._marks]

    def _now(self) -> Any:
        if not self._cuda:
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def _seconds(self, mark: Any) -> float:
        origin: Any = self._origin
        return float(origin.elapsed_time(mark) / 1000 if self._cuda else mark - origin)
