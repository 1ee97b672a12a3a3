"""The hardware that the simulator assumes. Presets are in conf/cluster/."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Cluster:
    name: str = "h100"
    gpus: int | None = None  # devices that `megapack tune` and `megapack plan` lay out
    gpus_per_node: int = 8
    device_gib: float | None = 74.0  # what one rank's tensors may take; None: no limit
    host_gib: float | None = 100.0  # host memory that one rank may pin; None: no limit
    peak_tflops: float = 989.0  # of one device; the denominator of MFU
