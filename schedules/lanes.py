"""A rank's actions as arrays, so that timing, memory and the checks work on all of them at once."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from schedules.plan import Action, Op, Plan, ReplicaPlan

Array = NDArray[Any]

OPS = tuple(Op)
CODES = {op: code for code, op in enumerate(OPS)}
FORWARD, BACKWARD, INPUT_GRAD, WEIGHT_GRAD = range(4)
SEND_FORWARD, RECV_FORWARD, SEND_BACKWARD, RECV_BACKWARD, OFFLOAD, RELEASE, RELOAD, REDUCE = range(4, 12)


class Lane(NamedTuple):
    """The fields of one rank's actions, in order. `op` indexes OPS."""

    op: Array
    stage: Array
    pack: Array
    backward_pack: Array
    nbytes: Array

    @property
    def is_compute(self) -> Array:
        return self.op <= WEIGHT_GRAD

    @property
    def is_backward(self) -> Array:
        """B or I: the actions that consume fragments."""
        return (self.op == BACKWARD) | (self.op == INPUT_GRAD)

    @property
    def is_message(self) -> Array:
        return (self.op >= SEND_FORWARD) & (self.op <= RECV_BACKWARD)

    @property
    def is_copy(self) -> Array:
        return (self.op >= OFFLOAD) & (self.op <= RELOAD)

    def only(self, keep: Array) -> Lane:
        return self if keep.all() else Lane(*(column[keep] for column in self))

    def places(self, chosen: Array, stages: int, packs: int) -> Array:
        """The index of each chosen action, by [stage, pack]; -1 where there is none."""
        table = np.full((stages, packs), -1)
        table[self.stage[chosen], self.pack[chosen]] = np.flatnonzero(chosen)
        return table


def lane_of(actions: Sequence[Action]) -> Lane:
    ops, *others = zip(*actions, strict=True) if actions else [()] * len(Lane._fields)
    columns = (map(CODES.__getitem__, ops), *others)
    return Lane(*(np.fromiter(column, np.int64, len(actions)) for column in columns))


def actions_of(op: Op, *columns: Array) -> Iterator[Action]:
    """Actions from their first fields. It skips the constructor, which would double the time to finish a plan."""
    defaults = [repeat(Action._field_defaults[field]) for field in Action._fields[1 + len(columns) :]]
    fields = zip(repeat(op), *(column.tolist() for column in columns), *defaults)
    return map(tuple.__new__, repeat(Action), fields)


def lanes_of(replicas: dict[int, ReplicaPlan]) -> dict[int, list[Lane]]:
    return {index: [lane_of(actions) for actions in replica.actions] for index, replica in replicas.items()}


def pack_count(replica: ReplicaPlan) -> int:
    """A table of this width holds the packs of either pass."""
    return max(len(replica.forward), len(replica.backward), 1)


def joint_groups(plan: Plan) -> list[dict[int, ReplicaPlan]]:
    """The replicas, in groups that shared documents tie together. No action of one group waits for another group."""
    group_of = {index: {index} for index in plan.replicas}
    for index, replica in plan.replicas.items():
        for other in {other for pack in replica.forward for other, _ in pack.remote}:
            if other in group_of and group_of[other] is not group_of[index]:
                merged = group_of[index] | group_of[other]
                group_of.update(dict.fromkeys(merged, merged))
    groups = sorted({tuple(sorted(group)) for group in group_of.values()})
    return [{index: plan.replicas[index] for index in group} for group in groups]
