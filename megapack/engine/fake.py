"""Stand-ins that let one CPU process play a GPU rank: on fake tensors, they allocate what the CUDA path would."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from megapack.model.flash import Blockwise, CudaFlash, Spans
from megapack.model.kernels import Kernels, Operation, flash_takes
from parallel.meter import Meter
from parallel.offload import Copies, StreamCopier, Wait


class DeviceMemory(TorchDispatchMode):
    """Counts the storage of every tensor that an operation returns."""

    def __init__(self) -> None:
        super().__init__()
        self.meter, self.peak, self._counting = Meter(), 0, True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if self._counting and not func.is_view:
            for leaf in tree_leaves(result):
                if isinstance(leaf, Tensor):
                    self.meter.watch(leaf)
            self.peak = max(self.peak, self.meter.held)
        return result

    @contextmanager
    def uncounted(self) -> Iterator[None]:
        self._counting = False
        yield
        self._counting = True

    def as_fused(self, operation: Operation, _: int) -> Operation:
        """A fused operation allocates its results and nothing else."""
        results: dict[Any, Any] = {}

        def call(*arguments: Any) -> Any:
            key = tuple((x.shape, x.dtype) if isinstance(x, Tensor) else x for x in arguments)
            if key not in results:
                with self.uncounted():
                    results[key] = operation(*arguments)
            return tree_map_only(Tensor, lambda result: result.new_empty(result.shape), results[key])

        return call


class FlashWithWorkspace(CudaFlash):
    """The backward kernel sums dQ in fp32 and, with grouped queries, makes dK and dV for every query head first."""

    def backward(
        self, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, spans: Spans
    ) -> tuple[Tensor, Tensor, Tensor]:
        rows = len(q) + 128 * (len(spans.queries) - 1)  # each document is padded by a tile
        workspace = [q.new_empty(rows, *q.shape[1:], dtype=torch.float32)]
        if k.size(1) < q.size(1):
            workspace.append(q.new_empty(2, len(k), *q.shape[1:]))
        return super().backward(dout, q, k, v, out, lse, spans)


class IdleCopier:
    page_bytes = StreamCopier.page_bytes

    def __init__(self, memory: DeviceMemory) -> None:
        self._memory = memory

    def new_page(self) -> Tensor:
        with self._memory.uncounted():
            return torch.empty(self.page_bytes, dtype=torch.uint8)

    def start(self, copies: Copies, outward: bool) -> Wait:
        return lambda: None


def cuda_like_kernels(memory: DeviceMemory, dtype: torch.dtype, head_dim: int, fuse: bool) -> Kernels:
    attention = FlashWithWorkspace() if flash_takes(dtype, head_dim) else Blockwise(block=4096)

    def add_product(grad: Tensor, dy: Tensor, x: Tensor) -> None:  # CUDA adds in place, with no temporary
        if grad.shape != (dy.size(1), x.size(1)) or len(dy) != len(x):
            raise RuntimeError(f"cannot add {list(dy.shape)}.T @ {list(x.shape)} to {list(grad.shape)}")

    return Kernels(attention, add_product=add_product, wrap=memory.as_fused if fuse else lambda operation, _: operation)
