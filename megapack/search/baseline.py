"""Whole-document packing, as a plan for the same simulator: what a step would take with no slicing.

A pack holds up to one context of tokens, and every replica gets as many packs. *Best-fit* packs by length, under 1F1B.
*Balanced* evens the packs out by FLOPs, under the interleaved schedule with one layer a stage where the layers divide.
Both may offload and recompute as the job does. No document is shared, so context-parallel replicas count as plain ones.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from schedules.job import Job
from schedules.offload import fit_memory
from schedules.plan import Action, Op, Pack, Plan, ReplicaPlan, Slice


def whole_document_plan(job: Job, lengths: Sequence[int], balanced: bool) -> tuple[Job, Plan]:
    """The plan, with no messages, and the job to simulate it with."""
    pp, replicas, layers = job.layout.pp, job.layout.replicas, job.shape.layers
    chunks = layers // pp if balanced and pp > 1 and layers % pp == 0 else 1
    stages = tuple((layers + pp * chunks - 1 - stage) // (pp * chunks) for stage in range(pp * chunks))
    job = replace(job, schedule="interleaved", virtual_stages=chunks, stages=stages, pack_tokens=job.context)

    multiple = replicas * pp if balanced else replicas
    count = -(-sum(lengths) // (job.context * multiple)) * multiple
    while not (packs := _pack(job, lengths, count, balanced)):
        count += multiple
    shares: list[list[Pack]] = [[] for _ in range(replicas)]
    loads = [0.0] * replicas
    for flops, pack in sorted(packs, key=lambda pair: -pair[0]):
        replica = min((i for i in range(replicas) if len(shares[i]) < count // replicas), key=loads.__getitem__)
        shares[replica].append(pack)
        loads[replica] += flops
    plans = {replica: _megatron_order(job, share) for replica, share in enumerate(shares)}
    return job, fit_memory(job, Plan(tuple(lengths), job.layout.tp, stages, plans))


def _pack(job: Job, lengths: Sequence[int], count: int, balanced: bool) -> list[tuple[float, Pack]] | None:
    """`count` packs and their FLOPs in a layer, or None if the documents need more. Some may be empty."""
    slices: list[list[Slice]] = [[] for _ in range(count)]
    tokens, flops = np.zeros(count), np.zeros(count)
    for document in sorted((index for index, n in enumerate(lengths) if n), key=lambda index: -lengths[index]):
        piece = Slice(document, 0, lengths[document])
        fits = tokens + piece.stop <= job.context
        if not fits.any():
            return None
        best = int(np.where(fits, flops if balanced else -tokens, np.inf).argmin())
        slices[best].append(piece)
        tokens[best] += piece.stop
        flops[best] += 6 * job.shape.layer_weights * piece.stop + 14 * job.shape.hidden * piece.pairs
    return [(load, Pack(tuple(pieces))) for load, pieces in zip(flops.tolist(), slices, strict=True)]


def _megatron_order(job: Job, packs: list[Pack]) -> ReplicaPlan:
    """Empty packs come last. They keep their turns, so that the others' order holds, but they take no time."""
    pp, chunks, real = job.layout.pp, job.virtual_stages or 1, tuple(pack for pack in packs if pack.slices)
    rounds = [range(first, min(first + pp, len(packs))) for first in range(0, len(packs), pp)]
    turns = [(chunk, pack) for members in rounds for chunk in range(chunks) for pack in members]
    ranks = []
    for rank in range(pp):
        forwards = [Action(Op.FORWARD, chunk * pp + rank, pack) for chunk, pack in turns]
        backwards = [Action(Op.BACKWARD, (chunks - 1 - chunk) * pp + rank, pack) for chunk, pack in turns]
        warm_up = pp - 1 - rank if chunks == 1 else 2 * (pp - 1 - rank) + (chunks - 1) * pp
        steady = [action for pair in zip(forwards[warm_up:], backwards, strict=False) for action in pair]
        order = forwards[:warm_up] + steady + backwards[len(steady) // 2 :]
        ranks.append(tuple(action for action in order if action.pack < len(real)))
    return ReplicaPlan(real, real, tuple(ranks), ("none",) * job.shape.layers)
