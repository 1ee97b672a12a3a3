"""From a config to the job that a run will use: the degrees left unset, then the run-wide settings."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

from megapack.config.job import make_job
from megapack.config.schema import Config
from megapack.errors import UserError
from schedules.job import Job, Layout


def resolve_job(
    config: Config,
    steps: Sequence[Sequence[int]],
    world: int | None,
    element_bytes: int,
    device_bytes: int | None = None,
    host_bytes: int | None = None,
) -> Job:
    """The job for `world` ranks. Whatever the user set is kept."""
    from schedules.choose import choose_settings

    degrees = {name: getattr(config.parallel, name) for name in ("dp", "pp", "cp", "tp")}
    given = prod(degree or 1 for degree in degrees.values())
    world = world or config.cluster.gpus or given
    unset = [name for name, degree in degrees.items() if degree is None]
    if world % given or (not unset and world != given):
        raise UserError(f"parallel.tp, cp, pp and dp multiply to {given}, which does not suit {world} ranks.")
    degrees.update(dict.fromkeys(unset[:1], world // given))
    layout = Layout(**{name: degree or 1 for name, degree in degrees.items()})
    return choose_settings(make_job(config, layout, element_bytes, device_bytes, host_bytes), steps)


def describe(job: Job) -> str:
    """The job's choices, as overrides to paste."""
    layout = job.layout
    return (
        f"parallel.tp={layout.tp} parallel.cp={layout.cp} parallel.pp={layout.pp} parallel.dp={layout.dp} "
        f"parallel.virtual_stages={job.virtual_stages} schedule={job.schedule} pack.tokens={job.pack_tokens} "
        f"pack.asymmetric={str(job.asymmetric).lower()}"
    )
