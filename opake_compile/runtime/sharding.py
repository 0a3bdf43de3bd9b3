"""Leaves that are split over processes, as DTensors."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from opake_compile import _torch
from opake_compile.graph.spec import Shape, Spec

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor import Placement


def is_dtensor(tensor: object) -> bool:
    """Whether a tensor is a DTensor. If their slow module was never imported, none exists."""
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def local(tensor: Any, quickly: bool = False) -> Any:
    """This process's part of a tensor. If `quickly`, autograd need not know where it came from."""
    if type(tensor) is Tensor or not is_dtensor(tensor):
        return tensor
    part = _torch.local_tensor(tensor) if quickly else tensor.to_local()
    return part.wait() if hasattr(part, "wait") else part


def _axis(placement: Placement) -> int | None:
    axis: int | None = getattr(placement, "dim", None)
    return axis


@dataclass(frozen=True)
class Sharding:
    """How a leaf is laid over a device mesh."""

    mesh: DeviceMesh
    placements: tuple[Placement, ...]

    @functools.cached_property
    def axes(self) -> frozenset[int]:
        """The leaf's axes that are split."""
        return frozenset(axis for axis in map(_axis, self.placements) if axis is not None)

    @functools.cached_property
    def is_consecutive(self) -> bool:
        """Whether each process's elements follow each other in the whole leaf."""
        return self.axes <= {0} and not any(hasattr(p, "split_factor") for p in self.placements)

    def groups(self, axes: Iterable[int | None] | None = None) -> tuple[ProcessGroup, ...]:
        """The process groups over which these axes are split, or any axis is."""
        wanted = self.axes if axes is None else self.axes.intersection(axes)
        return tuple(
            self.mesh.get_group(dim)
            for dim, placement in enumerate(self.placements)
            if _axis(placement) in wanted
        )

    def of(self, kind: Spec) -> Sharding:
        """The sharding of a value of this form: it is split wherever the leaf's axis is."""
        if kind.full:
            return self
        axes = kind.axes or ()
        return self._moved({axis: dim for dim, axis in enumerate(axes) if axis is not None})

    def _moved(self, dims: dict[int, int]) -> Sharding:
        from torch.distributed.tensor import Replicate

        def move(placement: Placement) -> Placement:
            axis = _axis(placement)
            if axis is None or axis not in dims:
                return Replicate()
            strided = {k: getattr(placement, k) for k in ["split_factor"] if hasattr(placement, k)}
            shard: Callable[..., Placement] = type(placement)
            return shard(dims[axis], **strided)

        return Sharding(self.mesh, tuple(map(move, self.placements)))

    def wrap(self, part: Tensor, shape: Shape) -> Tensor:
        """A DTensor of this whole shape, over this process's part or a copy of it."""
        from torch.distributed.tensor import DTensor

        stride = torch.empty(shape, device="meta").stride()
        whole = DTensor.from_local(
            part, self.mesh, self.placements, shape=torch.Size(shape), stride=stride
        )
        # That moves the part to the mesh's device, but FSDP2 may have offloaded it to the CPU.
        return whole if local(whole, quickly=True).device == part.device else whole.to(part.device)

    @functools.lru_cache(maxsize=4096)  # noqa: B019
    def index(self, shape: Shape) -> tuple[Tensor, ...]:
        """The index that picks this process's part out of the whole tensor."""
        from torch.distributed.tensor import distribute_tensor

        result = []
        for axis, size in enumerate(shape):
            placements = self._moved({axis: 0}).placements
            mine = distribute_tensor(torch.arange(size), self.mesh, placements, src_data_rank=None)
            result.append(mine.to_local().view([-1 if a == axis else 1 for a in range(len(shape))]))
        return tuple(result)

    def part(self, whole: Tensor) -> Tensor:
        """This process's part of a whole tensor."""
        index = self.index(tuple(whole.shape))
        return whole[tuple(axis.to(whole.device) for axis in index)] if index else whole.clone()


def sharding_of(tensor: Any) -> Sharding | None:
    """The sharding of a DTensor."""
    return Sharding(tensor.device_mesh, tuple(tensor.placements)) if is_dtensor(tensor) else None
