"""From a step's lengths to its plan.

    lengths -> replicas -> packs -> order -> recomputation and offload -> messages -> checks

Planning is deterministic, and a group of replicas is planned without the others' packs, so every rank can plan for
itself and all agree.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace

from schedules.finish import finish_plan
from schedules.job import Job
from schedules.lanes import joint_groups
from schedules.memory import shortfall, tokens_that_fit
from schedules.orders import Order, alternating_order, forward_order, peak_held
from schedules.packing import Packing, choose_packing
from schedules.plan import Op, Pack, Plan, PlanError, ReplicaPlan
from schedules.replicas import Group, assign
from schedules.zero_bubble import timed_order

SHRINK = 4  # to fill the pipeline within a limit on rows held, packs may be this many times smaller than allowed


def plan_step(job: Job, lengths: Sequence[int], replica: int | None = None, *, train: bool = True) -> Plan:
    """The step's complete, checked plan: for every replica, or for one and those that it shares documents with.

    `train=False` runs forward only. A plan that exceeds the memory budget is still returned.
    """
    plan = finish_plan(job, order_step(job, lengths, replica, train=train), train=train)
    if train and job.schedule == "zero_bubble" and job.device_bytes is not None:
        # What a delayed weight gradient holds can be neither recomputed nor offloaded, so try without delaying any.
        lean = replace(job, schedule="interleaved")
        for group in joint_groups(plan):
            if shortfall(job, replace(plan, replicas=group)):
                other = finish_plan(lean, order_step(lean, lengths, min(group)))
                other = replace(other, replicas={index: other.replicas[index] for index in group})
                if not shortfall(job, other):
                    plan = replace(plan, replicas=plan.replicas | other.replicas)
    return plan


def order_step(job: Job, lengths: Sequence[int], replica: int | None = None, *, train: bool = True) -> Plan:
    """As `plan_step`, but with compute actions only, and unchecked: what a search needs to simulate."""
    return order_replicas(job, lengths, range(job.layout.replicas) if replica is None else [replica], train=train)


def order_replicas(job: Job, lengths: Sequence[int], wanted: Collection[int], *, train: bool = True) -> Plan:
    """The compute actions of the wanted replicas, and of those that they share documents with."""
    assert job.stages and job.pack_tokens, "choose_settings comes first"
    lengths, align = tuple(map(int, lengths)), job.layout.tp
    if job.pack_tokens < align:
        raise PlanError(
            f"pack.tokens={job.pack_tokens} is less than parallel.tp={align}, and a pack needs a row for each "
            f"tensor-parallel rank. Set it to {align} or more."
        )
    job = replace(job, pack_tokens=job.pack_tokens // align * align, asymmetric=job.asymmetric and train)
    groups = assign(job, lengths, _in_flight_rows(job))
    most_rows = max(max(group.rows(lengths, align)) for group in groups)
    if train:  # on every group, so that all ranks refuse together
        _check_in_flight(job, max(_longest(lengths, group, align) for group in groups))
    replicas: dict[int, ReplicaPlan] = {}
    for group in groups:
        if any(replica in wanted for replica in group.replicas):
            limit = _limit(job, _longest(lengths, group, align)) if train else None
            replicas |= _plan_group(job, lengths, group, most_rows, limit, train)
    return Plan(lengths, align, job.stages or (), replicas)


def _fullest_rank(job: Job) -> int:
    return max(sum((job.stages or ())[rank :: job.layout.pp]) for rank in range(job.layout.pp))


def _in_flight_rows(job: Job) -> int | None:
    """`pack.max_in_flight` counts rows through an even share of the layers; this, through the fullest rank's."""
    if job.max_in_flight is None:
        return None
    return job.max_in_flight * job.shape.layers // (job.layout.pp * _fullest_rank(job))


def _longest(lengths: Sequence[int], group: Group, align: int) -> int:
    """Most rows that a replica has of one document."""
    shared = [-(-lengths[document] // (align * len(group.replicas))) for document in group.shared[:1]]
    return align * max(shared + [-(-lengths[own[0]] // align) for own in group.private if own], default=0)


def _check_in_flight(job: Job, longest: int) -> None:
    given = _in_flight_rows(job)
    if given is not None and given < longest:
        least = -(-longest * job.layout.pp * _fullest_rank(job) // job.shape.layers)
        raise PlanError(
            f"pack.max_in_flight={job.max_in_flight} is too small: a rank holds a whole document before its backward "
            f"starts, and this step has one that counts as {least} tokens. Set it to at least that, lower "
            "data.context, or raise parallel.cp."
        )


def _limit(job: Job, longest: int) -> int | None:
    """Most rows that a rank may hold. The user's limit is kept; the memory budget's, where it can be."""
    assert job.pack_tokens
    given, budget = _in_flight_rows(job), tokens_that_fit(job, longest)
    if budget is not None:
        budget = max(budget * job.shape.layers // (job.layout.pp * _fullest_rank(job)), longest + job.pack_tokens)
    return min((limit for limit in (given, budget) if limit is not None), default=None)


def _plan_group(
    job: Job, lengths: Sequence[int], group: Group, most_rows: int, limit: int | None, train: bool
) -> dict[int, ReplicaPlan]:
    assert job.stages and job.pack_tokens
    pp, align = job.layout.pp, job.layout.tp
    recompute = ("none" if job.recompute == "auto" else job.recompute,) * job.shape.layers
    rows = max(group.rows(lengths, align))
    if not rows:
        return dict.fromkeys(group.replicas, ReplicaPlan((), (), ((),) * pp, recompute))

    count = -(-rows // job.pack_tokens)
    if limit is not None and rows > limit:
        fills = (limit - _longest(lengths, group, align)) // (pp + 1)
        count = max(count, -(-rows // max(fills, job.pack_tokens // SHRINK, 1)))
    # A replica with long documents has fewer rows. With as many packs as the others, its packs are no slower.
    counts = sorted({count, max(count, -(-most_rows // job.pack_tokens))})
    packing = choose_packing(job, lengths, group, counts, limit)
    order = _order(job, packing, limit) if train else forward_order(job, packing.count)

    plans = {}
    for member, replica in enumerate(group.replicas):
        label = group.replicas.start
        forward = _labelled(packing.forward[member], label, 2 * job.layout.replicas)
        backward = _labelled(packing.backward[member], label + job.layout.replicas, 2 * job.layout.replicas)
        plans[replica] = _without_empty_packs(forward, backward if train else [], order, recompute)
    return plans


def _order(job: Job, packing: Packing, limit: int | None) -> Order:
    if job.schedule == "zero_bubble":
        return timed_order(job, packing, limit, split=job.layout.pp > 1)
    order = alternating_order(job, packing)
    if limit is not None and peak_held(job.stages or (), packing, order) > limit * _fullest_rank(job):
        return timed_order(job, packing, limit, split=False)
    return order


def _labelled(packs: list[Pack], first: int, stride: int) -> list[Pack]:
    """Gives joint packs labels that no other group or pass uses."""
    return [pack._replace(joint=first + index * stride) if pack.remote else pack for index, pack in enumerate(packs)]


def _without_empty_packs(
    forward: list[Pack], backward: list[Pack], order: Order, recompute: tuple[str, ...]
) -> ReplicaPlan:
    if not all(pack.slices for pack in forward + backward):
        kept = [[index for index, pack in enumerate(packs) if pack.slices] for packs in (forward, backward)]
        numbers = [{old: new for new, old in enumerate(indices)} for indices in kept]
        forward, backward = [forward[index] for index in kept[0]], [backward[index] for index in kept[1]]
        order = [
            [
                action._replace(pack=number)
                for action in actions
                if (number := numbers[action.op is not Op.FORWARD].get(action.pack)) is not None
            ]
            for actions in order
        ]
    return ReplicaPlan(tuple(forward), tuple(backward), tuple(map(tuple, order)), recompute)
