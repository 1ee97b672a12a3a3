"""From an order of compute actions to a plan that can run, with one simulation for all the passes."""

from __future__ import annotations

from dataclasses import replace

from schedules.checks import check_plan
from schedules.job import Job
from schedules.lanes import joint_groups
from schedules.messages import is_forward_only, with_messages
from schedules.offload import fit_group
from schedules.plan import Plan
from schedules.timeline import costs_of


def finish_plan(job: Job, plan: Plan, *, train: bool = True) -> Plan:
    """The same as `fit_memory`, then `add_messages`, then `check_plan`."""
    costs, complete = costs_of(job, plan), {}
    train = train and not is_forward_only(plan)
    for group in joint_groups(plan):
        complete.update(with_messages(*fit_group(costs, plan, group), len(plan.stages), train))
    plan = replace(plan, replicas={index: complete[index] for index in plan.replicas})
    check_plan(job, plan)
    return plan
