import pytest
import torch

from parallel.mesh import Mesh

CPU = torch.device("cpu")


def members_of_groups():
    mesh = Mesh(2, 2, 2, CPU, kv_heads=1)
    groups = (mesh.tp, mesh.kv, mesh.dp, mesh.cp, mesh.pp, mesh.ends)
    return [group.all_gather(torch.tensor([mesh.rank])).wait().tolist() for group in groups]


def test_tensor_ranks_are_neighbours_and_stages_are_farthest_apart(ranks):
    assert ranks(8, members_of_groups)[6] == [[6, 7], [6, 7], [4, 6], [4, 6], [2, 6], [2, 6]]


def receive_into_the_wrong_size():
    pp = Mesh(1, 1, 2, CPU, kv_heads=1, blocking=True).pp
    if pp.rank == 0:
        pp.send(torch.ones(3), 1)
        return None
    with pytest.raises(RuntimeError) as refusal:
        pp.recv(torch.empty(4), 0)
    torch.distributed.recv(torch.empty(3), group=pp.handle, group_src=0)
    return str(refusal.value)


def test_blocking_transport_refuses_a_buffer_that_gloo_would_fill(ranks):
    assert ranks(2, receive_into_the_wrong_size)[1] == "rank 0 sent 12 bytes where 16 were expected"
