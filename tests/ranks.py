"""Real processes on loopback, kept between tests because starting one costs more than a test."""

import datetime
import multiprocessing
import os
import tempfile

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, distribute_tensor, init_device_mesh

_SECONDS = 240


def _join(function, rank, count, store, args):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    torch.manual_seed(0)
    dist.init_process_group("gloo", f"file://{store}", datetime.timedelta(seconds=120), count, rank)
    try:
        result = function(*args)
        dist.barrier()
        return result
    except pytest.fail.Exception as failure:  # it is no Exception, so it would kill the process
        raise AssertionError(str(failure)) from failure
    finally:
        dist.destroy_process_group()


class Ranks:
    def __init__(self):
        self.pools = []

    def run(self, count, function, *args):
        """What `function(*args)` gives on each rank. A fault fails the test, and cannot hang it."""
        while len(self.pools) < count:
            self.pools.append(multiprocessing.get_context("spawn").Pool(1))
        with tempfile.TemporaryDirectory() as folder:
            jobs = [
                pool.apply_async(_join, (function, rank, count, f"{folder}/store", args))
                for rank, pool in enumerate(self.pools[:count])
            ]
            try:
                return [job.get(_SECONDS) for job in jobs]
            except BaseException as error:
                for rank, job in enumerate(jobs):  # the first to fail may only have lost its peer
                    try:
                        job.get(1)
                    except Exception as other:
                        error.add_note(f"rank {rank}: {other!r} {other.__cause__}")
                self.close()
                raise

    def close(self):
        while self.pools:
            self.pools.pop().terminate()


def everyones(value):
    """Each rank's value."""
    dist.all_gather_object(values := [None] * dist.get_world_size(), value)
    return values


def mesh_of(*shape):
    return init_device_mesh("cpu", shape or (dist.get_world_size(),))


def whole(tree):
    return {k: t.full_tensor() if isinstance(t, DTensor) else t for k, t in tree.items()}


def spread(tree, layout, mesh):
    return {
        k: t
        if t is None or layout[k][1] is None
        else distribute_tensor(t, mesh, layout[k][1], src_data_rank=None)
        for k, t in tree.items()
    }
