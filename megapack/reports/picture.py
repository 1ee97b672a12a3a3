"""A step as a picture: for each plan, a timeline of one replica's ranks coloured by document, with memory beneath.

An action is a bar, divided among its slices by their cost. Forward is light, backward is dark, and weight gradients
are in between. The longest documents have colours, and all others are grey. White is a rank that waits.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from megapack.reports.summary import bubble
from schedules.costs import Costs
from schedules.plan import Op, Pack
from schedules.simulator import Simulation

COLOURS = ("#d1342f", "#1f6fc4", "#ee9a00", "#1e9659", "#8548b8", "#00a0ad")
OTHERS = "#77828f"
STRENGTH = {Op.FORWARD: 0.42, Op.BACKWARD: 1.0, Op.INPUT_GRAD: 1.0, Op.WEIGHT_GRAD: 0.7}  # of the colour, over white
INK = "#22272e"
LEGEND: Mapping[str, Any] = {"fontsize": 9, "handlelength": 1.0, "handletextpad": 0.4, "columnspacing": 1.2}
OUTLINED = 200  # with more actions than this on a rank, lines between them would hide them


def draw_step(simulations: Mapping[str, Simulation]) -> Figure:
    """One panel for each plan of the same step, on one time axis. Gains are over the first."""
    first = next(iter(simulations.values()))
    job, lengths = first.job, first.plan.lengths
    replicas = {name: _slowest_replica(simulation) for name, simulation in simulations.items()}
    shown = {p.document for n, s in simulations.items() for k in s.plan.replicas[replicas[n]].forward for p in k.slices}
    colours = dict(zip(sorted(shown, key=lambda document: (-lengths[document], document)), COLOURS, strict=False))

    timeline = min(3.0, max(0.9, 0.25 * job.layout.pp))
    figure = Figure(figsize=(12, 0.9 + len(simulations) * (timeline + 1.25)), dpi=140)
    figure.set_layout_engine("constrained", w_pad=0.1, h_pad=0.06)
    axes = figure.subplots(2 * len(simulations), sharex=True, height_ratios=[timeline, 0.75] * len(simulations))
    top = max(max(s.peak_activation_bytes[replicas[name]]) for name, s in simulations.items())
    for (name, simulation), upper, lower in zip(simulations.items(), axes[0::2], axes[1::2], strict=True):
        _draw_timeline(upper, simulation, replicas[name], colours)
        _draw_memory(lower, simulation, replicas[name], top)
        gain = "" if simulation is first else f", {first.step_seconds / simulation.step_seconds:.2f} times as fast"
        title = f"{name}: {simulation.step_seconds:#.3g} s, ranks idle {bubble(simulation):.0%}{gain}"
        upper.set_title(title, loc="left", fontsize=12, fontweight="bold", color=INK)
    for one in axes:
        one.spines[["top", "right"]].set_visible(False)
        one.tick_params(labelsize=8)
    layout, which = job.layout, f", the slowest of {job.layout.replicas} replicas" * (job.layout.replicas > 1)
    axes[-1].set_xlim(0, 1.005 * max(simulation.step_seconds for simulation in simulations.values()))
    axes[-1].set_xlabel(
        f"seconds, simulated: {sum(lengths):,} tokens in {len(lengths):,} documents on {layout.world} x "
        f"{job.cluster.name} (tp {layout.tp}, pp {layout.pp}){which}",
        fontsize=9,
    )
    split = any(simulation.job.schedule == "zero_bubble" for simulation in simulations.values())
    figure.legend(
        handles=_legend(lengths, colours, split), loc="outside lower center", ncols=12, frameon=False, **LEGEND
    )
    return figure


def _slowest_replica(simulation: Simulation) -> int:
    """The one that the step waits for. Of several that end within 2%, the one with the longest document."""
    plan = simulation.plan
    ends = {i: max((spans[-1].stop for spans in ranks if spans), default=0) for i, ranks in simulation.spans.items()}
    late = [index for index, end in ends.items() if end >= 0.98 * simulation.pipeline_seconds]
    return max(late, key=lambda i: max(plan.lengths[p.document] for k in plan.replicas[i].forward for p in k.slices))


def _shade(colour: str, op: Op) -> tuple[float, float, float]:
    red, green, blue = (1 - STRENGTH[op] * (1 - channel) for channel in to_rgb(colour))
    return red, green, blue


def _shares(costs: Costs, op: Op, pack: Pack, colours: Mapping[int, str]) -> list[tuple[str, float]]:
    """Each colour's share of an action's time."""
    seconds: dict[str, float] = defaultdict(float)
    for piece in sorted(pack.slices, key=lambda piece: (piece.document not in colours, piece.document)):
        cost = (piece.stop - piece.start) * costs.per_row[op] + piece.pairs * costs.per_pair[op]
        seconds[colours.get(piece.document, OTHERS)] += cost
    return [(colour, cost / sum(seconds.values())) for colour, cost in seconds.items()]


def _draw_timeline(axes: Axes, simulation: Simulation, replica: int, colours: Mapping[int, str]) -> None:
    """A bar's slices are stacked, so that a document is a band that shows however thin the bars are."""
    costs, plan, ranks = Costs(simulation.job), simulation.plan.replicas[replica], simulation.spans[replica]
    shares: dict[tuple[Op, int], list[tuple[str, float]]] = {}
    boxes, fills, edges = [], [], []
    for rank, spans in enumerate(ranks):
        for (op, _, pack, _, _), start, stop in spans:
            if (op, pack) not in shares:
                shares[op, pack] = _shares(
                    costs, op, (plan.forward if op is Op.FORWARD else plan.backward)[pack], colours
                )
            low = rank - 0.44
            for colour, share in shares[op, pack]:
                high = low + 0.88 * share
                boxes.append([(start, low), (stop, low), (stop, high), (start, high)])
                fills.append(_shade(colour, op))
                low = high
            edges.append((stop, rank))
    axes.add_collection(PolyCollection(boxes, facecolors=fills, linewidths=0, antialiased=False))
    if max(map(len, ranks)) <= OUTLINED:
        times, rows = np.array(edges).T
        axes.vlines(times, rows - 0.44, rows + 0.44, colors="white", linewidth=0.3)
    axes.axvline(simulation.step_seconds, color=INK, linewidth=1)
    axes.set_ylim(len(ranks) - 0.5, -0.5)
    axes.set_yticks(range(0, len(ranks), -(-len(ranks) // 16)))
    axes.set_ylabel("pipeline rank", fontsize=9)


def _draw_memory(axes: Axes, simulation: Simulation, replica: int, top: int) -> None:
    """Activations on the device, for the first and last rank, and those of the first that are on the host."""
    curves = simulation.memory[replica]
    unit, scale = ("GiB", 2**30) if top >= 2**30 else ("MiB", 2**20)
    first, last = curves[0], curves[-1]
    axes.fill_between(first.seconds, first.activation_bytes / scale, step="post", color="#c3d3e6", label="rank 0")
    if len(curves) > 1:
        label = f"rank {len(curves) - 1}"
        axes.step(last.seconds, last.activation_bytes / scale, where="post", color=INK, linewidth=0.6, label=label)
    if first.host_bytes.any():
        label = "rank 0, on the host"
        axes.step(first.seconds, first.host_bytes / scale, where="post", color="#c77700", linewidth=0.7, label=label)
    axes.set_ylim(0, 1.4 * max(top, first.host_bytes.max()) / scale)
    axes.set_ylabel(f"activations\n{unit}", fontsize=9)
    axes.legend(loc="upper right", ncols=3, frameon=False, borderaxespad=0, **LEGEND)


def _legend(lengths: tuple[int, ...], colours: Mapping[int, str], split: bool) -> list[Patch]:
    documents = [Patch(color=colour, label=f"{lengths[document]:,} tokens") for document, colour in colours.items()]
    passes = [(Op.FORWARD, "others: forward"), (Op.BACKWARD, "backward"), (Op.WEIGHT_GRAD, "weight gradients")]
    return documents + [Patch(color=_shade(OTHERS, op), label=name) for op, name in passes[: 2 + split]]
