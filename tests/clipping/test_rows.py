"""A row is in one record, and stays there."""

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import ConcatDataset, Subset, TensorDataset, random_split

import opake_compile as oc
from clipping_tools import points, private, refused, train
from helpers import through_disk

DATA = TensorDataset(*points(24))


@pytest.mark.parametrize(
    "data",
    [
        Subset(DATA, [*range(23), 4]),
        Subset(DATA, [*range(1, 24), -1]),
        ConcatDataset([Subset(DATA, range(12))] * 2),
        ConcatDataset(
            [Subset(DATA, range(12)), Subset(Subset(DATA, torch.arange(11, 24)), range(12))]
        ),
    ],
)
def test_a_repeated_row_is_refused_unless_its_copies_are_one_unit(data):
    with refused("same row at"):
        private(data=data)
    with refused("same row at"):
        private(data=data, units=range(24))
    rows = [row[0].sum().item() for row in data]
    assert private(data=data, units=rows)[1].plan.records == len(set(rows))


def split(seed):
    return random_split(DATA, [20, 4], torch.Generator().manual_seed(seed))[0]


@pytest.mark.parametrize("noise", [None, oc.privacy.banded(2), oc.privacy.lambda_cgd(0.5)])
def test_correlated_noise_resumes_only_on_the_same_split(noise):
    run = private(data=split(0), noise=noise)
    train(*run, 2)
    saved = through_disk(run[1].state_dict())
    private(data=split(0), noise=noise)[1].load_state_dict(saved)
    other = private(data=split(1), noise=noise)[1]
    if noise is None:
        other.load_state_dict(saved)
        assert other.epsilon() == run[1].epsilon()
    else:
        with pytest.raises(oc.CheckpointError, match="another Subset"):
            other.load_state_dict(saved)


def each_with_its_own_split():
    with refused("Subset"):
        private(data=split(dist.get_rank()), ranks=dist.group.WORLD)
    return private(data=split(0), ranks=dist.group.WORLD)[1].plan.records


def test_ranks_must_have_the_same_split(ranks):
    assert ranks(2, each_with_its_own_split) == [20, 20]
