"""The seam between devices: which attention, matmuls and fused operations a rank uses."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable
from typing import Any

import torch
import torch._inductor
from torch import Tensor

from megapack.model import ops
from megapack.model.flash import Attention, Blockwise, CpuFlash, CudaFlash

Operation = Callable[..., Any]
TUNED_ROWS = 8192


class Kernels:
    """`wrap(operation, n)` may replace an operation whose first n arguments have a row for each token."""

    def __init__(
        self,
        attention: Attention,
        matmul: Callable[[Tensor, Tensor], Tensor] = torch.mm,
        add_product: Callable[[Tensor, Tensor, Tensor], None] | None = None,
        wrap: Callable[[Operation, int], Operation] = lambda operation, _: operation,
    ) -> None:
        self.attention, self.matmul, self.add_product = attention, matmul, add_product or _add_product
        self.norm, self.norm_backward = wrap(ops.norm, 1), wrap(ops.norm_backward, 3)
        self.rope, self.rope_backward = wrap(ops.rope, 3), wrap(ops.rope_backward, 5)
        self.swiglu, self.swiglu_backward = wrap(ops.swiglu, 1), wrap(ops.swiglu_backward, 2)
        self.log_sum_exp, self.cross_entropy = wrap(ops.log_sum_exp, 1), wrap(ops.cross_entropy, 4)


def pick_kernels(device: torch.device, dtype: torch.dtype, head_dim: int, fuse: bool) -> Kernels:
    attention: Attention = CpuFlash()
    if device.type == "cuda":
        capability = torch.cuda.get_device_capability(device)
        attention = CudaFlash() if flash_takes(dtype, head_dim) and capability >= (8, 0) else Blockwise()
        if capability[0] == 9 and importlib.util.find_spec("flash_attn_interface"):
            torch.nn.attention.activate_flash_attention_impl("FA3")  # replaces the operators that CudaFlash calls
    return Kernels(attention, wrap=fused) if fuse else Kernels(attention)


def flash_takes(dtype: torch.dtype, head_dim: int) -> bool:
    """Whether CUDA's flash kernel does."""
    return dtype in (torch.bfloat16, torch.float16) and head_dim % 8 == 0 and head_dim <= 256


def fused(operation: Operation, by_row: int) -> Operation:
    """Compile once for every number of rows."""
    by_size = {"triton.mix_order_reduction"} & set(torch._inductor.list_options())  # would recompile at thresholds
    compiled = torch.compile(operation, fullgraph=True, options=dict.fromkeys(by_size, False))

    def call(*arguments: Any) -> Any:
        if len(arguments[0]) < 2:  # the compiler would specialise on a single row
            return operation(*arguments)
        # Without `detach` the compiler also guards on the tensor that a view was taken from.
        arguments = tuple(x.detach() if isinstance(x, Tensor) else x for x in arguments)
        rows = [x for x in arguments[:by_row] if x is not None]
        # Tuned for one size, not for the first pack's, kernels add in the same order after a resume. That size would
        # give huge tensors 32-bit indices, though.
        hint = TUNED_ROWS if sum(x.numel() for x in rows) < 2**31 else None
        for x in rows:
            torch._dynamo.mark_dynamic(x, 0, hint_override=hint)
        return compiled(*arguments)

    return call


def _add_product(grad: Tensor, dy: Tensor, x: Tensor) -> None:
    """grad += dy.T @ x, with no rounding to bf16 between."""
    if grad.is_cuda and grad.dtype != x.dtype:
        torch.addmm(grad, dy.T, x, out_dtype=grad.dtype, out=grad)
    else:
        grad.addmm_(dy.T.to(grad.dtype), x.to(grad.dtype))
