"""Everything that planning reads, apart from the documents' lengths."""

from __future__ import annotations

from dataclasses import dataclass

from schedules.cluster import Cluster


@dataclass(frozen=True)
class Shape:
    """A Llama's dimensions."""

    layers: int
    hidden: int
    ffn: int
    heads: int
    kv_heads: int
    vocab: int
    tied: bool = False

    @property
    def head_dim(self) -> int:
        return self.hidden // self.heads

    @property
    def layer_weights(self) -> int:
        """Entries in one layer's matrices."""
        return self.hidden * (2 * self.hidden + 2 * self.kv_heads * self.head_dim + 3 * self.ffn)

    @property
    def parameters(self) -> int:
        embeddings = (1 if self.tied else 2) * self.vocab * self.hidden
        return self.layers * (self.layer_weights + 2 * self.hidden) + self.hidden + embeddings

    def model_flops(self, tokens: int, pairs: int) -> int:
        """What MFU counts: forward and backward of the layers and the head, with no recomputation."""
        layer = 6 * self.layer_weights * tokens + 12 * self.hidden * pairs
        return self.layers * layer + 6 * self.hidden * self.vocab * tokens

    def refuses_tp(self, tp: int) -> str | None:
        """Why `tp` ranks cannot split this model, if they cannot."""
        if self.heads % tp:
            return f"model.heads={self.heads} is not a multiple of it"
        if self.ffn % tp:
            return f"model.ffn={self.ffn} is not a multiple of it"
        if self.kv_heads % tp and tp % self.kv_heads:
            return f"it neither divides model.kv_heads={self.kv_heads} nor is a multiple of that"
        return None


@dataclass(frozen=True)
class Layout:
    """Degrees of parallelism. Global rank = (pipeline rank * replicas + replica) * tp + tensor rank.

    Replicas `cp * i` to `cp * i + cp - 1` are one context-parallel group.
    """

    tp: int = 1
    cp: int = 1
    pp: int = 1
    dp: int = 1

    @property
    def replicas(self) -> int:
        return self.dp * self.cp

    @property
    def world(self) -> int:
        return self.tp * self.pp * self.replicas


@dataclass(frozen=True)
class Job:
    """A run's settings. `choose_settings` fills in those marked run-wide; `plan_step` needs them filled in."""

    shape: Shape
    layout: Layout
    cluster: Cluster
    context: int
    element_bytes: int = 2  # of weights and activations; gradients and optimiser state take at least 4

    schedule: str = "auto"  # run-wide: 1f1b, interleaved or zero_bubble
    virtual_stages: int | None = None  # run-wide
    stages: tuple[int, ...] | None = None  # run-wide: layers in each of the pp * virtual_stages stages
    pack_tokens: int | None = None  # run-wide
    asymmetric: bool | None = None  # run-wide
    balance: str = "tokens"
    max_in_flight: int | None = None
    merge: bool = True

    recompute: str = "none"  # none, balanced, full, or auto for each step
    offload: str = "none"  # none, lifetime or uniform
    offload_ratio: float | None = None  # None: the least that fits, for each step
    device_bytes: int | None = None  # budgets for one rank; None: no limit
    host_bytes: int | None = None
