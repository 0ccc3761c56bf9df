"""Swapped models under DistributedDataParallel, on two ranks."""

from datetime import timedelta

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import samebits as sb
from samebits.torch import FakeQuantize, swap
from tests.support.training import IMAGES, LABELS, assert_same_state, prepared, train


def test_on_two_ranks(run_python, tmp_path):
    run_python(
        f"""
        import torch.multiprocessing
        from tests.frameworks.test_torch_distributed import run_one_rank
        torch.multiprocessing.spawn(run_one_rank, ({str(tmp_path)!r},), 2)
    """,
        GLOO_SOCKET_IFNAME="lo",
    )


def run_one_rank(rank, folder):
    torch.distributed.init_process_group(
        "gloo", f"file://{folder}/store", timedelta(seconds=120), world_size=2, rank=rank
    )
    check_that_ranks_agree(rank)
    check_that_nan_on_one_rank_spoils_no_range(rank)
    check_uneven_inputs(rank)
    check_ranks_that_take_other_branches(rank)
    torch.distributed.destroy_process_group()


def check_that_ranks_agree(rank):
    model = nn.Sequential(
        FakeQuantize(sb.Dynamic("uint8", 2), observer="min-max"), swap(prepared("fused"))
    )
    wrapped = DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(3):
        nn.functional.cross_entropy(wrapped(IMAGES[:32] * (rank + 1)), LABELS[:32]).backward()
        optimizer.step()
    states = [None, None]
    torch.distributed.all_gather_object(states, model.state_dict())
    first, second = states
    assert all(torch.equal(first[name], second[name]) for name in first)
    assert first["0.activation_post_process.max_val"].tolist() == [2] * 8


def check_that_nan_on_one_rank_spoils_no_range(rank):
    model = nn.Sequential(FakeQuantize(), nn.Linear(2, 1))
    wrapped = DistributedDataParallel(model)
    wrapped(torch.tensor([0.0, 1])).backward()
    assert wrapped(torch.tensor([5.0, torch.nan if rank else 0])).isnan().all()
    assert model[0].activation_post_process.max_val == 1


def check_uneven_inputs(rank):
    for kind in ("plain", "fused"):
        ours, theirs = swap(prepared(kind)), prepared(kind)
        for model in (ours, theirs):
            wrapped = DistributedDataParallel(model)
            with wrapped.join():
                train(wrapped, 1 + 3 * rank)
        assert_same_state(ours, theirs)


class Branches(nn.ModuleList):
    def forward(self, x, count):
        for layer in self[:count]:
            x = layer(x)
        return x


def check_ranks_that_take_other_branches(rank):
    model = Branches(nn.Sequential(FakeQuantize(), nn.Linear(2, 2)) for _ in range(2))
    wrapped = DistributedDataParallel(model, find_unused_parameters=True)
    wrapped(torch.ones(2), 1 + rank).sum().backward()
    assert model[1][0].activation_post_process.max_val.isfinite() == bool(rank)
