"""Splits the layers into stages, by cost, with the output head counted."""

from __future__ import annotations

from collections.abc import Sequence

from schedules.costs import Costs
from schedules.job import Job
from schedules.plan import Op


def split_layers(job: Job, virtual_stages: int, lengths: Sequence[int]) -> tuple[int, ...]:
    """Layers in each stage, for documents like these. The busiest rank gets the least work possible.

    A stage may get no layer: the last when the head alone outweighs the others, and any when there are too few layers.
    """
    costs, pp = Costs(job), job.layout.pp
    keys = sum(length * length for length in lengths) / max(1, 2 * sum(lengths))
    passes = (Op.FORWARD, Op.BACKWARD)
    layer = sum(costs.per_row[op] + keys * costs.per_pair[op] for op in passes)
    load = [0.0] * (pp * virtual_stages)
    load[-1] = sum(costs.head_per_row[op] for op in passes) / layer
    layers = [0] * len(load)
    for _ in range(job.shape.layers):
        # Later ranks hold fewer packs, so they take the odd layers; but no first stage is left with none.
        rank = min(range(pp), key=lambda rank: (sum(load[rank::pp]), -rank if layers[0] else rank))
        stage = min(range(rank, len(load), pp), key=load.__getitem__)
        load[stage] += 1
        layers[stage] += 1
    return tuple(layers)
