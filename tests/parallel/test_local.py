"""The parts of `parallel` that need no second rank."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from parallel.group import Group
from parallel.launch import parse_cpu_list
from parallel.meter import Meter
from parallel.offload import HostPool, Parcel, ThreadCopier
from parallel.zero import Bucket, Parameter


def test_the_meter_counts_a_storage_once_and_for_as_long_as_a_view_lives():
    meter, tensor = Meter(), torch.zeros(100)
    view = meter.watch(meter.watch(tensor)[:1])
    del tensor
    assert meter.held == 400
    del view
    assert meter.held == 0


@given(st.lists(st.integers(0, 40), min_size=1, max_size=4), st.floats(0, 1))
def test_a_parcel_frees_its_bytes_and_brings_them_back(sizes, share):
    meter, pool = Meter(), HostPool(ThreadCopier(page_bytes=24), poison=True)
    tensors = {key: meter.watch(torch.arange(2.0 * size).view(size, 2) + key) for key, size in enumerate(sizes)}
    originals, nbytes = {key: tensor.clone() for key, tensor in tensors.items()}, 8 * int(share * sum(sizes))
    for _ in range(2):
        parcel = Parcel(tensors, nbytes, pool, meter.watch)
        parcel.release()
        assert meter.held == 8 * sum(sizes) - nbytes
        parcel.reload()
        parcel.arrive()
        torch.testing.assert_close(tensors, originals, rtol=0, atol=0)
        assert pool.nbytes == -(-nbytes // 24) * 24  # the second trip reuses the pages


def test_a_parcel_larger_than_its_tensors_is_refused():
    with pytest.raises(ValueError, match="hold 16"):
        Parcel({0: torch.zeros(4)}, 24, HostPool(ThreadCopier()), lambda _: None)


@given(st.integers(1, 9), st.integers(1, 40), st.integers(0, 3), st.integers(1, 7))
def test_the_replicas_pieces_tile_each_parameter_without_its_padding(rows, width, padding, replicas):
    parameters = [Parameter("norm", (5,), (0,), (5,)), Parameter("w", (rows, width), (0, 0), (rows + padding, width))]
    wanted = {"norm": torch.arange(1.0, 6), "w": torch.arange(1.0, 1 + rows * width).view(rows, width)}
    found = {name: torch.zeros_like(tensor) for name, tensor in wanted.items()}
    for replica in range(replicas):
        bucket = Bucket(parameters, torch.float32, torch.device("cpu"), Group(replica, replicas))
        for parameter in parameters:
            bucket.weight(parameter).value[: parameter.shape[0]] = wanted[parameter.name]
        for piece in bucket.pieces():
            place = tuple(slice(a, a + n) for a, n in zip(piece.offset, piece.master.shape, strict=True))
            found[piece.name][place] += piece.master
    torch.testing.assert_close(found, wanted)


def test_linux_cpu_lists():
    assert parse_cpu_list("0-2,8,10-11\n") == {0, 1, 2, 8, 10, 11}
    assert parse_cpu_list("\n") == set()
