"""CPU stand-ins for CUDA's two flash operators. They refuse what the real ones refuse, and so check the call."""

from contextlib import contextmanager
from itertools import pairwise

import torch


def check(q, k, v, cu_q, cu_k, max_q, max_k, dropout):
    assert q.dtype == k.dtype == v.dtype and q.dtype in (torch.bfloat16, torch.float16)
    assert q.ndim == 3 and k.shape == v.shape and q.size(1) % k.size(1) == 0
    assert q.size(2) == k.size(2) and q.size(2) % 8 == 0 and q.size(2) <= 256
    assert q.stride(2) == k.stride(2) == v.stride(2) == 1
    assert all(x.storage_offset() % 8 == 0 and x.stride(0) % 8 == 0 for x in (q, k, v))
    assert len(cu_q) == len(cu_k) > 1 and dropout == 0
    for bounds, most, rows in ((cu_q, max_q, q), (cu_k, max_k, k)):
        assert bounds.dtype == torch.int32 and bounds.is_contiguous()
        assert bounds[0] == 0 and bounds[-1] == len(rows) and 0 < bounds.diff().min() <= bounds.diff().max() <= most


def documents(q, k, v, cu_q, cu_k, causal, scale):
    """Each document's rows, and its tensors and scores by head. The mask is aligned bottom-right."""
    for (a, b), (c, d) in zip(pairwise(cu_q.tolist()), pairwise(cu_k.tolist()), strict=True):
        keys, values = (x[c:d].repeat_interleave(q.size(1) // k.size(1), 1).transpose(0, 1).float() for x in (k, v))
        queries = q[a:b].transpose(0, 1).float()
        hidden = torch.ones(b - a, d - c, dtype=torch.bool).triu(1 + (d - c) - (b - a)) & causal
        yield slice(a, b), queries, keys, values, (queries @ keys.mT * scale).masked_fill(hidden, -torch.inf)


def forward(q, k, v, cu_q, cu_k, max_q, max_k, dropout, causal, debug, *, scale):
    check(q, k, v, cu_q, cu_k, max_q, max_k, dropout)
    parts = [
        (s.softmax(-1) @ values, s.logsumexp(-1)) for *_, values, s in documents(q, k, v, cu_q, cu_k, causal, scale)
    ]
    out, lse = (torch.cat(column, 1) for column in zip(*parts, strict=True))
    rng, unused = torch.empty(2, dtype=torch.uint64), torch.empty((), dtype=torch.uint64)
    return out.transpose(0, 1).contiguous().to(q.dtype), lse, rng, unused, q.new_empty(0)


def backward(dout, q, k, v, out, lse, cu_q, cu_k, max_q, max_k, dropout, causal, rng, unused, *, scale):
    check(q, k, v, cu_q, cu_k, max_q, max_k, dropout)
    assert dout.shape == out.shape == q.shape and dout.dtype == out.dtype == q.dtype and out.is_contiguous()
    assert lse.shape == (q.size(1), len(q)) and lse.dtype == torch.float32 and lse.is_contiguous()
    assert rng.dtype == torch.uint64 and rng.shape == (2,)
    parts = []
    for rows, queries, keys, values, scores in documents(q, k, v, cu_q, cu_k, causal, scale):
        chances, grad = (scores - lse[:, rows, None]).exp(), dout[rows].transpose(0, 1).float()
        dscores = chances * (grad @ values.mT - (grad * out[rows].transpose(0, 1)).sum(-1, keepdim=True)) * scale
        dk, dv = (x.unflatten(0, (k.size(1), -1)).sum(1) for x in (dscores.mT @ queries, chances.mT @ grad))
        parts.append((dscores @ keys, dk, dv))
    return tuple(torch.cat(column, 1).transpose(0, 1).contiguous().to(q.dtype) for column in zip(*parts, strict=True))


@contextmanager
def strict_flash():
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", forward, "CPU")
        library.impl("_flash_attention_backward", backward, "CPU")
        yield
