"""The processes that train together. Each is given the whole batch and does its share, so they pool only sums."""

import os
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

T = TypeVar("T")


class Ranks:
    """One process, alone."""

    index, count = 0, 1
    mesh: Any = None  # of the devices that share the parameters
    device: str | None = None

    def sum(self, tensor: Tensor) -> Tensor:
        """In place, over all ranks."""
        return tensor

    def gather(self, value: T) -> list[T]:
        return [value]

    def rows(self, length: int) -> slice:
        """This rank's rows of a sharded tensor that has `length` of them, as FSDP cuts it."""
        each = -(-length // self.count)
        return slice(min(self.index * each, length), min((self.index + 1) * each, length))


ALONE = Ranks()


class Peers(Ranks):
    """With no `rendezvous`, torchrun's variables say who they are."""

    def __init__(self, seconds: float, rendezvous: tuple[str, int, int] | None = None) -> None:
        where: dict[str, Any] = dict(zip(("init_method", "rank", "world_size"), rendezvous or (), strict=False))
        # Commands and offloaded tensors go by gloo. NCCL starts only when a GPU's tensor needs it.
        backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo"
        dist.init_process_group(backend, timeout=timedelta(seconds=seconds), **where)
        self.index, self.count = dist.get_rank(), dist.get_world_size()
        self._local_index = self.index if rendezvous else int(os.environ["LOCAL_RANK"])

    def take_devices(self, first: str) -> None:
        from torch.distributed.device_mesh import init_device_mesh

        kind, self.device = torch.device(first).type, first
        if kind == "cuda":
            self.device = f"cuda:{(torch.device(first).index or 0) + self._local_index}"
            torch.cuda.set_device(self.device)
        self.mesh = init_device_mesh(kind, (self.count,), mesh_dim_names=("data",))["data"]

    def sum(self, tensor: Tensor) -> Tensor:
        dist.all_reduce(tensor)
        return tensor

    def gather(self, value: T) -> list[T]:
        values: list[Any] = [None] * self.count
        dist.all_gather_object(values, value)
        return values

    def broadcast(self, value: Any) -> Any:
        """The first rank's value."""
        box = [value]
        dist.broadcast_object_list(box, src=0)
        return box[0]

    def close(self) -> None:
        dist.destroy_process_group()


def local(tensor: Tensor) -> Tensor:
    """This rank's part of a parameter, sharing its memory."""
    tensor = tensor.detach()
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def full_tensor(tensor: Tensor) -> Tensor:
    """All ranks must ask together."""
    tensor = tensor.detach()
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def placed_like(part: Tensor, parameter: Any) -> Tensor:
    """`part` as this rank's part of a tensor that is cut as `parameter` is."""
    if not hasattr(parameter, "placements"):
        return part
    from torch.distributed.tensor import DTensor

    # Not `from_local`, which would move an offloaded part to the GPU.
    return DTensor(part, parameter._spec, requires_grad=False)
