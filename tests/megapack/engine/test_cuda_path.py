"""The CUDA path: on a CPU against stand-ins, and with `-m cuda` on a real device, which pipeline ranks then share."""

from dataclasses import replace
from functools import partial
from unittest import mock

import pytest
import torch

from megapack.engine.executor import Executor
from megapack.model.flash import Blockwise, CudaFlash
from megapack.model.kernels import Kernels
from tests.megapack.engine.harness import assert_exact, expected, make_case, total_norm, train, train_on_rank
from tests.megapack.engine.test_memory import FAST_LINK, assert_memory_is_as_simulated, without_copies
from tests.megapack.model.strict_flash import strict_flash

BF16 = "train.dtype=bfloat16 model.hidden=64 model.ffn=96"
LENGTHS = (190, 33, 1, 64, 7)
SLICED = [
    "parallel.pp=2 pack.tokens=48 pack.asymmetric=true",
    "parallel.tp=2 parallel.cp=2 pack.tokens=48 memory.recompute=full",
]
LAYOUTS = [
    "",
    "parallel.pp=2 schedule=interleaved parallel.virtual_stages=2 pack.asymmetric=true model.tied=true",
    "parallel.pp=2 parallel.tp=2 schedule=zero_bubble model.vocab=101 model.kv_heads=1",
    "parallel.pp=2 parallel.cp=2 memory.recompute=full",
]


def train_with_stand_ins(case):
    with strict_flash():
        return train_on_rank(replace(case, kernels=partial(Kernels, CudaFlash())))


def assert_slicing_adds_little_error(ranks, settings, layout, function):
    whole, sliced = (make_case(f"{settings} {x}", LENGTHS) for x in ("pack.tokens=512", layout))
    _, truth = expected(whole)

    def error(case):
        grads = train(ranks, case, function).grads
        return total_norm({name: grads[name] - truth[name] for name in truth}) / total_norm(truth)

    assert len(whole.plan.replicas[0].forward) == 1 < len(sliced.plan.replicas[0].forward)
    assert error(sliced) <= 2 * error(whole) < 0.1


@pytest.mark.parametrize("layout", SLICED)
def test_the_flash_call_against_stand_ins(ranks, layout):
    assert_slicing_adds_little_error(ranks, BF16, layout, train_with_stand_ins)


def test_whole_documents_take_one_flash_call_a_layer(ranks):
    assert ranks(1, count_flash_calls, make_case(f"{BF16} pack.tokens=512", LENGTHS)) == [4]


def count_flash_calls(case):
    with mock.patch.object(CudaFlash, "forward", autospec=True, side_effect=CudaFlash.forward) as forward:
        train_with_stand_ins(case)
    return forward.call_count


def test_blockwise_attention_is_exact(ranks):
    assert_exact(ranks, make_case("pack.asymmetric=true", kernels=partial(Kernels, Blockwise(block=5))))


@pytest.mark.cuda
@pytest.mark.parametrize("layout", LAYOUTS)
def test_float64_is_exact_on_a_device(ranks, layout):
    assert_exact(ranks, make_case(f"train.device=cuda {layout}"))


@pytest.mark.cuda
@pytest.mark.parametrize("layout", LAYOUTS)
def test_float64_is_exact_over_nccl(ranks, layout):
    case = make_case(f"train.device=cuda {layout}", blocking=False, steps=2)
    if case.job.layout.world > torch.cuda.device_count():
        pytest.skip("NCCL needs a device for each rank")
    assert_exact(ranks, case, backend="nccl")


@pytest.mark.cuda
@pytest.mark.parametrize("layout", [*SLICED, "pack.tokens=48 train.fuse=true"])
def test_sliced_bf16_on_a_device(ranks, layout):
    assert_slicing_adds_little_error(ranks, f"train.device=cuda {BF16}", layout, train_on_rank)


@pytest.mark.cuda
def test_offloading_changes_no_bit_on_a_device(ranks):
    settings = f"train.device=cuda train.deterministic=true {BF16} {SLICED[0]} memory.offload_ratio=0.7 {FAST_LINK}"
    case = make_case(settings, LENGTHS, steps=2)
    on, off = train(ranks, case), train(ranks, without_copies(case))
    torch.testing.assert_close(on.grads, off.grads, rtol=0, atol=0)
    assert on.last.offloaded_bytes[0] > 0
    assert_memory_is_as_simulated(case, on.last)


def train_refusing_to_synchronise(case):
    run = Executor.run

    def strictly(*arguments):
        torch.cuda.set_sync_debug_mode("error")
        try:
            run(*arguments)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    with mock.patch.object(Executor, "run", strictly):
        return train_on_rank(case)


@pytest.mark.cuda
def test_the_host_never_waits_inside_a_step(ranks):
    case = make_case(f"train.device=cuda {BF16} pack.asymmetric=true memory.offload_ratio=0.5 {FAST_LINK}", LENGTHS)
    assert not train(ranks, case, train_refusing_to_synchronise).last.skipped
