"""Work that may fail on some ranks only, and must end the same way on all of them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist

from megapack.errors import UserError

T = TypeVar("T")


class SharedError(UserError):
    """A UserError that every rank raises at the same point, so that none is left waiting for another."""


def gather(value: T, group: dist.ProcessGroup) -> list[T]:
    """Every rank's `value`, by rank."""
    values: list[Any] = [None] * group.size()
    dist.all_gather_object(values, value, group)
    return values


def together(work: Callable[[], T], group: dist.ProcessGroup) -> list[T]:
    """Run `work` on every rank and return the results by rank. A UserError on any rank is raised on all."""
    outcome: Any
    try:
        outcome = work()
    except UserError as error:
        outcome = SharedError(str(error))
    outcomes = gather(outcome, group)
    for outcome in outcomes:
        if isinstance(outcome, SharedError):
            raise outcome
    return outcomes


def on_first_rank(work: Callable[[], T], group: dist.ProcessGroup) -> T:
    """Run `work` on rank 0. All ranks get its result, or its UserError."""
    nothing: Any = None
    return together(work if group.rank() == 0 else lambda: nothing, group)[0]
