"""The seam between devices: which attention, matmuls and fused operations a rank uses."""

from __future__ import annotations

import importlib.util
import os
import shutil
import sysconfig
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch._inductor
from torch import Tensor

from megapack.config.schema import Config
from megapack.errors import UserError
from megapack.model import ops
from megapack.model.flash import Attention, Blockwise, CpuFlash, CudaFlash
from megapack.model.flash_x86 import X86Flash, x86_lanes

Operation = Callable[..., Any]
TUNED_ROWS = 8192
# A rank's tokens * layers * (hidden + ffn) over a run. Fusing saves a CPU core about 16 ns on each, and compiling takes
# 10 to 30 seconds.
WORTH_FUSING = 10**9
FUSING_NEEDS = "torch.compile needs a C and C++ compiler and Python's headers"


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
    elif fuse and (lanes := x86_lanes(dtype, head_dim)):
        attention = X86Flash(head_dim, lanes)
    return Kernels(attention, wrap=fused) if fuse else Kernels(attention)


def should_fuse(config: Config, device: torch.device, world: int) -> bool:
    """`train.fuse`. Left at auto, a CPU fuses only in a run that is long enough to win back the compiler's time."""
    cuda = device.type == "cuda"
    compilers = (os.environ.get("CC"), "gcc", "clang") if cuda else (os.environ.get("CXX", "g++"),)  # Triton needs C
    able = any(name and shutil.which(name) for name in compilers)
    able = able and Path(sysconfig.get_path("include"), "Python.h").exists()
    if config.train.fuse == "auto":
        model, tokens = config.model, config.train.steps * config.data.step_tokens
        if cuda and not able:
            warnings.warn(f"training without fused operations, which is slower: {FUSING_NEEDS}.", stacklevel=1)
        return able and (cuda or tokens * model.layers * (model.hidden + model.ffn) >= WORTH_FUSING * world)
    if config.train.fuse and not able:
        raise UserError(f"train.fuse=true cannot be used: {FUSING_NEEDS}. Install them, or set train.fuse=false.")
    return bool(config.train.fuse)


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
