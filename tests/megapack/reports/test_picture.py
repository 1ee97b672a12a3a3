from dataclasses import replace

import numpy as np
import pytest
from matplotlib.colors import to_rgba

from megapack.config.job import make_job
from megapack.config.load import load_config
from megapack.reports.picture import COLOURS, draw_step
from megapack.reports.summary import bubble
from megapack.search.baseline import whole_document_plan
from schedules.job import Layout
from schedules.simulator import simulate


def whole(lengths, pp=4):
    job = make_job(
        load_config(["model=7b", "model.vocab=1", "cluster=ideal", "data.context=64"], "plan"), Layout(pp=pp), 2
    )
    job = replace(job, cluster=replace(job.cluster, network_gb_s=1e12))
    return simulate(*whole_document_plan(job, lengths, balanced=False))


def test_the_bubble_of_equal_packs_is_the_textbooks():
    assert bubble(whole([64] * 9)) == pytest.approx(3 / (9 + 3), rel=1e-3)


def test_the_bars_cover_each_ranks_busy_time_and_the_longest_document_has_the_first_colour():
    slow, fast = whole([10, 64, 30, 20], pp=2), whole([10, 64, 30, 20])
    top, memory, bottom, _ = draw_step({"two": slow, "four": fast}).axes
    assert top.get_xlim() == bottom.get_xlim()
    assert f"{slow.step_seconds / fast.step_seconds:.2f} times as fast" in bottom.get_title("left")
    assert memory.collections[0].get_paths()[0].vertices[:, 1].max() * 2**20 == slow.peak_activation_bytes[0][0]

    bars = bottom.collections[0]
    boxes = [path.get_extents() for path in bars.get_paths()]
    seconds = np.array([box.width * box.height / 0.88 for box in boxes])
    ranks = np.array([round((box.y0 + box.y1) / 2) for box in boxes])
    assert np.bincount(ranks, seconds) == pytest.approx(fast.busy_seconds[0])
    red = np.isclose(bars.get_facecolors(), to_rgba(COLOURS[0])).all(axis=1)
    backward = [span for spans in fast.spans[0] for span in spans if (span.action.op, span.action.pack) == ("B", 0)]
    assert seconds[red].sum() == pytest.approx(sum(span.stop - span.start for span in backward))
