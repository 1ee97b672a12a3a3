"""`train.dry_run=true`: one step of the real executor for the first and last pipeline rank, with no weights allocated.

It runs in one CPU process, on fake tensors and a fake process group.
"""

from __future__ import annotations

import itertools
import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.testing._internal.distributed.fake_pg import FakeStore

from megapack.config.schema import Config
from megapack.data.document import Document
from megapack.engine.engine import Engine
from megapack.engine.fake import DeviceMemory, IdleCopier, cuda_like_kernels
from megapack.errors import UserError
from megapack.search.lengths import sample_steps
from megapack.search.resolve import describe, planned_element_bytes, resolve_job
from parallel.mesh import Mesh
from parallel.offload import HostPool
from schedules.job import Job
from schedules.memory import size
from schedules.plan import Plan
from schedules.planner import plan_step
from schedules.simulator import simulate

DTYPES: dict[int, Any] = {2: "bfloat16", 4: "float32", 8: "float64"}
LAYER_PASSES = 300  # of a rank, at about a tenth of a second each; a step with more is shortened


class RankReport(NamedTuple):
    parameters: int
    static_bytes: int
    activation_bytes: int
    peak_bytes: int
    host_bytes: int


def dry_run(config: Config) -> None:
    if os.environ.get("RANK", "0") != "0":
        return
    lengths = _step_lengths(config)
    world = int(os.environ.get("WORLD_SIZE", 1))
    job = resolve_job(config, [lengths], world if world > 1 else None, planned_element_bytes(config), must_fit=False)
    print(f"{job.shape.parameters:,} parameters on {job.layout.world} ranks: {describe(job)}")
    if len(kept := _shortened(job, lengths)) < len(lengths):
        print(f"The step is shortened to {sum(kept):,} of its {sum(lengths):,} tokens; the longest documents stay.")
    plan = plan_step(job, kept)
    simulated = simulate(job, plan).peak_device_bytes

    peak = 0
    for rank in sorted({0, job.layout.pp - 1}):
        replica = max(simulated, key=lambda replica: simulated[replica][rank])
        report = run_rank(config, job, plan, replica, rank)
        peak = max(peak, report.peak_bytes)
        print(
            f"pipeline rank {rank}, replica {replica}: {report.parameters:,} parameters, "
            f"peak memory {size(report.peak_bytes)} (simulator: {size(simulated[replica][rank])})\n"
            f"  weights, gradients and optimiser {size(report.static_bytes)}, "
            f"activations {size(report.activation_bytes)}, on the host {size(report.host_bytes)}",
            flush=True,
        )
    if job.device_bytes is not None:
        if peak > job.device_bytes:
            raise UserError(
                f"this layout needs {size(peak)} a device, and the budget is {size(job.device_bytes)}. "
                "`megapack tune` finds layouts that fit."
            )
        print(f"It fits the budget of {size(job.device_bytes)} a device. These are fake tensors: nothing ran on a GPU.")


def run_rank(config: Config, job: Job, plan: Plan, replica: int, rank: int) -> RankReport:
    layout, memory, dtype = job.layout, DeviceMemory(), DTYPES[job.element_bytes]
    config = replace(config, train=replace(config.train, dtype=dtype), optim=replace(config.optim, impl="torch"))
    kernels = cuda_like_kernels(memory, getattr(torch, dtype), job.shape.head_dim, config.train.fuse is not False)
    blank = np.zeros(max(plan.lengths), np.int64)
    documents = [Document(blank[:length], blank[:length]) for length in plan.lengths]
    place = (rank * layout.replicas + replica) * layout.tp
    dist.init_process_group("fake", store=FakeStore(), rank=place, world_size=layout.world)
    try:
        mesh = Mesh(layout.tp, layout.replicas, layout.pp, torch.device("cpu"), job.shape.kv_heads)
        with FakeTensorMode(allow_non_fake_inputs=True), memory:
            engine = Engine(config, job, mesh, kernels, HostPool(IdleCopier(memory)))
            static = memory.meter.held
            with engine.execute(plan, documents, 1.0) as executor:
                engine.optimizer.finish_gradients()
            engine.optimizer.step(config.optim.lr, 1.0)
    finally:
        dist.destroy_process_group()
    buckets = itertools.chain.from_iterable(engine.model.buckets.values())
    parameters = sum(parameter.count for bucket in buckets for parameter in bucket.parameters)
    return RankReport(parameters, static, executor.peak_activation_bytes, memory.peak, engine.pool.nbytes)


def _step_lengths(config: Config) -> list[int]:
    """`plan.lengths`, or the data's first step. That one gets a document of the whole context, as a later step may."""
    (lengths,), _ = sample_steps(config, 1)
    if config.plan.lengths:
        return lengths
    return _first_tokens([min(config.data.context, config.data.step_tokens), *lengths], config.data.step_tokens)


def _shortened(job: Job, lengths: Sequence[int]) -> list[int]:
    """Memory peaks with the longest documents and a full pipeline, so the packs beyond those add only time."""
    layout, pack = job.layout, job.pack_tokens or job.context
    packs = max(LAYER_PASSES * layout.pp // job.shape.layers, -(-max(lengths) // pack) + 2 * layout.pp)
    order = sorted(range(len(lengths)), key=lambda document: -lengths[document])[: layout.replicas]
    order += [document for document in range(len(lengths)) if document not in order]
    return _first_tokens([lengths[document] for document in order], packs * pack * layout.replicas)


def _first_tokens(lengths: list[int], limit: int) -> list[int]:
    return [length for length, total in zip(lengths, itertools.accumulate(lengths), strict=True) if total <= limit]
