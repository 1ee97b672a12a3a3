"""Predicted against measured step time at pp=2, over several schedules and pack sizes, with a profile of this machine.

    torchrun --nproc-per-node 2 scripts/bench_prediction.py [--repeats N] [--packs N,N] [key=value ...]

It first measures what `megapack profile` does, unless `cluster=FILE.yaml` names a profile. The profile times single
layers, and never sees a pipeline or these documents. The step is `plan.lengths`, or else the data's first. Settings
take turns, and the profile is measured again after each round, so that a change in the machine's speed falls on all
alike. Measured and predicted times are medians.
"""

from __future__ import annotations

import argparse
import statistics
import time
from dataclasses import replace

import numpy as np
import torch.distributed as dist

from megapack.config.job import make_job
from megapack.config.load import load_config
from megapack.data.document import Document
from megapack.engine.engine import Engine, pick_dtype
from megapack.profile.command import as_text, measure
from megapack.profile.layers import synchronise
from megapack.search.lengths import sample_steps
from parallel import launch
from parallel.mesh import Mesh
from schedules.choose import choose_settings
from schedules.job import Layout
from schedules.planner import plan_step
from schedules.simulator import simulate

DEFAULTS = ["model.hidden=256", "model.ffn=704", "data.context=4096", "data.step_tokens=24576"]
SCHEDULES = (("1f1b", 1), ("interleaved", 2), ("zero_bubble", 1), ("zero_bubble", 2))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--packs", default="256,1024,4096", help="values of pack.tokens, with commas between")
    parser.add_argument("overrides", nargs="*")
    arguments = parser.parse_intermixed_args()
    config = load_config([*DEFAULTS, *arguments.overrides], "profile")
    device = launch.pick_device(config.train.device)
    launch.start(device, config.train.timeout_seconds)
    if dist.get_world_size() != 2:
        parser.error("launch it with torchrun --nproc-per-node 2")

    def say(text: str) -> None:
        if dist.get_rank() == 0:
            print(text, flush=True)

    given = any(override.lstrip("+").startswith("cluster=") for override in arguments.overrides)
    clusters = [config.cluster]
    if not given:
        profile = measure(config, device)
        clusters = [profile.cluster]
        say(as_text(profile, profile.cluster.name))

    lengths = sample_steps(config, 1)[0][0]
    random = np.random.default_rng(0)
    documents = [Document(*random.integers(config.model.vocab, size=(2, length))) for length in lengths]
    mesh = Mesh(1, 1, 2, device, config.model.shape.kv_heads, config.train.timeout_seconds)
    element_bytes = pick_dtype(config.train.dtype, device).itemsize
    base = make_job(replace(config, cluster=clusters[0]), Layout(pp=2), element_bytes)
    engines, settings = {}, []
    for schedule, virtual_stages in SCHEDULES:
        for tokens in map(int, arguments.packs.split(",")):
            job = replace(base, schedule=schedule, virtual_stages=virtual_stages, pack_tokens=tokens)
            job = choose_settings(job, [lengths])
            if job.stages not in engines:
                engines[job.stages] = Engine(config, job, mesh)
                engines[job.stages].initialise()
            settings.append((job, plan_step(job, lengths)))

    seconds: list[list[float]] = [[] for _ in settings]
    for turn in range(1 + arguments.repeats):
        for times, (job, plan) in zip(seconds, settings, strict=True):
            dist.barrier(mesh.host.handle)
            start = time.perf_counter()
            if turn or job.pack_tokens == settings[-1][0].pack_tokens:  # the first turn only warms up
                engines[job.stages].train_step(plan, documents, sum(lengths), config.optim.lr)
                synchronise(device)
            times.append(time.perf_counter() - start)
        if turn:
            say(f"Round {turn}: " + " ".join(f"{times[-1]:.2f}" for times in seconds))
        if turn and not given:
            clusters.append(measure(config, device).cluster)

    say("\n| Schedule | Virtual stages | Pack tokens | Measured s | Predicted s | Error |")
    say("|---|---:|---:|---:|---:|---:|")
    errors = []
    for times, (job, plan) in zip(seconds, settings, strict=True):
        measured = statistics.median(times[1:])
        predicted = statistics.median(simulate(replace(job, cluster=one), plan).step_seconds for one in clusters)
        errors.append(predicted / measured - 1)
        setting = f"{job.schedule} | {job.virtual_stages} | {job.pack_tokens}"
        say(f"| {setting} | {measured:.2f} | {predicted:.2f} | {errors[-1]:+.1%} |")
    say(f"\nMean error {np.abs(errors).mean():.1%}, largest {np.abs(errors).max():.1%}.")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
