"""Context parallelism's one transfer: replicas that share documents swap runs of rows."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from parallel.group import Group


def swap_rows(
    group: Group, outgoing: Mapping[int, list[Tensor]], incoming: Mapping[int, list[Tensor]], *, add: bool
) -> Callable[[], None]:
    """Start one message each way for each peer. The result waits, then writes or adds into the `incoming` views."""
    if not incoming:
        return lambda: None
    landing = {
        peer: views[0].new_empty(sum(map(len, views)), *views[0].shape[1:]) for peer, views in sorted(incoming.items())
    }
    finish = group.exchange({peer: torch.cat(views) for peer, views in outgoing.items()}, landing)

    def arrive() -> None:
        finish()
        for peer in list(landing):
            parts = landing.pop(peer).split([len(view) for view in incoming[peer]])
            for view, part in zip(incoming[peer], parts, strict=True):
                (view.add_ if add else view.copy_)(part)

    return arrive
