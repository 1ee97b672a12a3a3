"""One layer's attention over packs.

A cut document has a buffer of K and V, which its slices fill first to last and attend to in place. Backward visits the
slices last to first and adds into a buffer of dK and dV, so a slice's own rows are complete once it has run.

A shared document works the same way on each of its replicas, which swap the rows of each pass: K and V before
attention, their gradients after. If it is not cut, its buffers last for one pass only.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from megapack.model.flash import Attention
from megapack.model.ops import precise
from megapack.model.rows import Batch, Rows
from parallel.context import swap_rows
from parallel.group import Group
from schedules.plan import Slice


class Keys(NamedTuple):
    """The K and V that a pack attends to."""

    own: Tensor  # [T, 2k, d], at least the rows of whole documents
    buffers: dict[int, Tensor]  # [L, 2k, d] for each other document
    arrive: Callable[[], None]  # waits for other replicas' rows


class PackAttention:
    """Lives for one step. `watch` is told of the buffers that outlast an action."""

    def __init__(
        self,
        kernel: Attention,
        cp: Group,
        lengths: Sequence[int],
        cut: Container[int],
        watch: Callable[[Tensor], Tensor],
    ) -> None:
        self._kernel, self._cp, self._lengths, self._cut, self._watch = kernel, cp, lengths, cut, watch
        self._buffers: dict[int, Tensor] = {}
        self._grads: dict[int, Tensor] = {}

    def keys(self, kv: Tensor, rows: Rows, *, first_time: bool) -> Keys:
        """Put a pack's K and V where its slices read them. In backward those of cut documents are there already."""
        buffers = self._open(self._buffers, rows, kv, kv.dtype, torch.empty)
        fresh = {document for document in buffers if first_time or document not in self._cut}
        for piece in rows.sliced:
            if piece.document in fresh:
                buffers[piece.document][rows.in_document(piece)] = kv[rows.of[piece]]
        mine, theirs = _shared_rows(rows, buffers, fresh)
        return Keys(kv, buffers, swap_rows(self._cp, mine, theirs, add=False))

    def forward(self, q: Tensor, keys: Keys, batch: Batch) -> tuple[Tensor, Tensor]:
        """out [T, n, d] and lse [T, n]. Shared documents go last, which hides their exchange behind the others."""
        rows, whole = batch.rows, slice(batch.rows.whole_bounds[-1])
        parts = {}
        if whole.stop:
            k, v = keys.own[whole].chunk(2, 1)
            parts[0] = self._kernel.forward(q[whole], k, v, batch.whole)
        for piece in sorted(rows.sliced, key=lambda piece: piece.document in rows.shared):
            if piece.document in rows.shared:
                keys.arrive()
            k, v = keys.buffers[piece.document][: rows.in_document(piece).stop].chunk(2, 1)
            parts[rows.of[piece].start] = self._kernel.forward(q[rows.of[piece]], k, v, batch.spans[piece])
        out, lse = zip(*(parts[start] for start in sorted(parts)), strict=True)
        return _join(out), _join(lse)

    def backward(
        self, dout: Tensor, q: Tensor, keys: Keys, out: Tensor, lse: Tensor, batch: Batch
    ) -> tuple[Tensor, Tensor, Tensor]:
        """dq, dk and dv of the pack's rows. Shared documents go before whole ones, which hide their exchange."""
        rows, whole = batch.rows, slice(batch.rows.whole_bounds[-1])
        grads = self._open(self._grads, rows, keys.own, precise(q.dtype), torch.zeros)
        keys.arrive()
        parts = []
        for piece in rows.sliced:
            own, seen = rows.of[piece], slice(rows.in_document(piece).stop)
            k, v = keys.buffers[piece.document][seen].chunk(2, 1)
            dq, *dkv = self._kernel.backward(dout[own], q[own], k, v, out[own], lse[own], batch.spans[piece])
            for total, part in zip(grads[piece.document][seen].chunk(2, 1), dkv, strict=True):
                total += part
            parts.append((dq, *grads[piece.document][rows.in_document(piece)].chunk(2, 1)))
        mine, theirs = _shared_rows(rows, grads, grads)
        arrive = swap_rows(self._cp, theirs, mine, add=True)
        if whole.stop:
            k, v = keys.own[whole].chunk(2, 1)
            parts.insert(0, self._kernel.backward(dout[whole], q[whole], k, v, out[whole], lse[whole], batch.whole))
        arrive()
        self.forget([piece.document for piece in _all_slices(rows) if piece.start == 0])
        dq, dk, dv = (_join([part.to(q.dtype).contiguous() for part in column]) for column in zip(*parts, strict=True))
        return dq, dk, dv

    def forget_finished(self, rows: Rows) -> None:
        """In a step with no backward, a document's buffer goes with its last slice."""
        self.forget([piece.document for piece in _all_slices(rows) if piece.stop == self._lengths[piece.document]])

    def forget(self, documents: Sequence[int]) -> None:
        for document in documents:
            self._buffers.pop(document, None)
            self._grads.pop(document, None)

    def _open(
        self, kept: dict[int, Tensor], rows: Rows, like: Tensor, dtype: torch.dtype, make: Callable[..., Tensor]
    ) -> dict[int, Tensor]:
        """A buffer for each sliced document of the pack. A cut document's is made once, and kept."""
        buffers = {}
        for document in dict.fromkeys(piece.document for piece in rows.sliced):
            if document in kept:
                buffers[document] = kept[document]
                continue
            length = Slice(document, 0, self._lengths[document]).rows(rows.align)
            buffers[document] = make((length, *like.shape[1:]), dtype=dtype, device=like.device)
            if document in self._cut:
                kept[document] = self._watch(buffers[document])
        return buffers


def _all_slices(rows: Rows) -> list[Slice]:
    return [*rows.sliced, *(piece for _, piece in rows.pack.remote)]


def _shared_rows(
    rows: Rows, buffers: dict[int, Tensor], documents: Container[int]
) -> tuple[dict[int, list[Tensor]], dict[int, list[Tensor]]]:
    """For each other replica, our rows and its rows of the documents that we have in common, in one order."""
    theirs: dict[int, list[Slice]] = {}
    for replica, piece in sorted(rows.pack.remote):
        if piece.document in documents:
            theirs.setdefault(replica, []).append(piece)
    ours = {}
    for replica, pieces in theirs.items():
        common = {piece.document for piece in pieces}
        ours[replica] = sorted(piece for piece in rows.sliced if piece.document in common)

    def views(slices: dict[int, list[Slice]]) -> dict[int, list[Tensor]]:
        return {peer: [buffers[s.document][rows.in_document(s)] for s in pieces] for peer, pieces in slices.items()}

    return views(ours), views(theirs)


def _join(parts: Sequence[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(tuple(parts))
