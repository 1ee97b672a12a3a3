"""Every process group of a run, made once and passed to whoever needs it.

Global rank = (pipeline rank * replicas + replica) * tp + tensor rank. torchrun numbers a node's ranks consecutively,
so tensor parallelism stays inside a node, then context and data parallelism, and the pipeline crosses nodes.
"""

from __future__ import annotations

from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor

from parallel.group import Group
from parallel.launch import calm_gloo


class Mesh:
    """All ranks of the default process group build this together."""

    def __init__(
        self,
        tp: int,
        replicas: int,
        pp: int,
        device: torch.device,
        kv_heads: int,
        timeout_seconds: float = 600.0,
        *,
        blocking: bool = False,
        staged: bool | None = None,
    ) -> None:
        self.device, self.rank = device, dist.get_rank()
        world, backend = dist.get_world_size(), dist.get_backend()
        if world != tp * replicas * pp:
            raise ValueError(f"{world} ranks cannot form a mesh of tp={tp}, replicas={replicas}, pp={pp}")
        self._timeout, self._blocking = timedelta(seconds=timeout_seconds), blocking
        self._staged = device.type == "cuda" and backend == "gloo" if staged is None else staged

        ranks = torch.tensor(range(world)).view(pp, replicas, tp)
        across_replicas, across_stages = ranks.transpose(1, 2).flatten(0, 1), ranks.flatten(1).T
        self.world = self._split(ranks.view(1, -1))
        self.tp = self._split(ranks.view(-1, tp))
        self.kv = self._split(ranks.view(-1, max(1, tp // kv_heads)))  # tensor ranks with copies of one KV head
        self.dp = self._split(across_replicas)  # gradients and weights
        self.cp = self._split(across_replicas)  # K and V of shared documents, never queued behind gradients
        self.pp = self._split(across_stages)
        self.ends = self._split(across_stages[:, sorted({0, pp - 1})])  # the two holders of a tied embedding
        self.host = Group(self.rank, world, dist.new_group(timeout=self._timeout, backend=_host_backend(backend)))
        self.replica = self.dp.rank

        # NCCL builds a communicator at its first use, with all members present; an exchange involves only some.
        self.cp.all_reduce(torch.zeros(1, device=device)).wait()
        if device.type == "cpu":
            calm_gloo()

    def _split(self, table: Tensor) -> Group:
        """Make a group of each row, and return this rank's."""
        mine = Group()
        for members in table.tolist() if table.size(1) > 1 else []:
            handle = dist.new_group(members, self._timeout)
            if self.rank in members:
                mine = Group(members.index(self.rank), len(members), handle, self._staged, self._blocking)
        return mine


def _host_backend(backend: str) -> str:
    return "gloo" if backend == "nccl" else backend
