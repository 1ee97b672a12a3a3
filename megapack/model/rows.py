"""Where a pack's tokens lie in its tensors.

    | whole documents, in one attention call | shared, not cut | slices of cut documents |
    |<------ K and V are kept with the other activations ----->|<- in their own buffers ->|

Whole documents are ordered by their pack in the other pass, so that a fragment is only a few runs of rows.
"""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from megapack.model.flash import Spans
from megapack.model.ops import precise
from schedules.plan import Pack, Slice


class Rows:
    def __init__(self, pack: Pack, align: int, cut: Container[int], other_pack: Mapping[int, int]) -> None:
        """`other_pack` gives a whole document's pack in the other pass."""
        self.pack, self.align = pack, align
        self.shared = {piece.document for _, piece in pack.remote}
        whole = [piece for piece in pack.slices if piece.document not in cut and piece.document not in self.shared]
        whole.sort(key=lambda piece: (other_pack.get(piece.document, 0), piece))
        self.sliced = sorted(set(pack.slices) - set(whole), key=lambda piece: (piece.document in cut, piece))
        self.slices = whole + self.sliced
        bounds = [0, *accumulate(piece.rows(align) for piece in self.slices)]
        self.of = {piece: slice(bounds[i], bounds[i + 1]) for i, piece in enumerate(self.slices)}
        self.count = bounds[-1]
        self.whole_bounds = bounds[: len(whole) + 1]
        self.uncut = bounds[sum(piece.document not in cut for piece in self.slices)]
        self._lengths, self._shifts = np.diff(bounds), np.array([piece.start for piece in self.slices]) - bounds[:-1]

    def positions(self) -> NDArray[np.int64]:
        """Each row's place in its document."""
        return np.arange(self.count) + np.repeat(self._shifts, self._lengths)

    def in_document(self, piece: Slice) -> slice:
        """A slice's rows in its document's buffer."""
        return slice(piece.start, piece.start + piece.rows(self.align))

    def lay_out(self, values: Sequence[NDArray[np.int64]], padding: int) -> NDArray[np.int64]:
        """Put each slice's values on its rows, in the order of a gathered tensor."""
        rows = np.full(self.count, padding, np.int64)
        for piece, part in zip(self.slices, values, strict=True):
            rows[self.of[piece]][: len(part)] = part
        return rows.reshape(-1, self.align).T.flatten()


class Batch:
    """What the layers need of a pack, on the device: RoPE's angles and the attention calls."""

    def __init__(self, rows: Rows, frequencies: Tensor, dtype: torch.dtype) -> None:
        self.rows, device = rows, frequencies.device
        angles = upload(rows.positions(), device)[:, None, None] * frequencies
        self.cos, self.sin = angles.cos().to(precise(dtype)), angles.sin().to(precise(dtype))

        calls = [([0, piece.rows(rows.align)], [0, rows.in_document(piece).stop]) for piece in rows.sliced]
        calls.append((rows.whole_bounds, rows.whole_bounds))
        bounds = [part for call in calls for part in call]
        uploaded = upload(np.concatenate(bounds).astype(np.int32), device).split([len(part) for part in bounds])
        most = [int(np.diff(part).max(initial=0)) for part in bounds]
        *sliced, self.whole = (
            Spans(*call, uploaded[2 * i], uploaded[2 * i + 1], most[2 * i], most[2 * i + 1])
            for i, call in enumerate(calls)
        )
        self.spans = dict(zip(rows.sliced, sliced, strict=True))


def upload(values: NDArray[Any], device: torch.device) -> Tensor:
    """From pinned memory, so that the host does not wait for the device."""
    tensor = torch.as_tensor(values)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor
