"""The processes that train together, as a device mesh with named dimensions, and the tensors sharded over them."""

import math
import os
from datetime import timedelta
from typing import TYPE_CHECKING, Any, Literal, cast

import torch
import torch.distributed as dist
from torch import Tensor

from skerry import private_apis

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor import DTensor

    from skerry.training.distributed.rank import Rendezvous


# Along "data", each rank has other micro-batches and another shard of every parameter.
Dimension = Literal["data"]


class Ranks:
    """This process's place among the ranks. As it is, it stands for one process alone."""

    index = 0
    count = 1
    mesh: DeviceMesh | None = None  # without one, nothing is sharded
    device: str | None = None

    @property
    def is_first(self) -> bool:
        """Whether this is the rank that writes what all ranks hold alike."""
        return self.index == 0

    def size(self, dimension: Dimension) -> int:
        """How many ranks lie along a dimension."""
        return self.mesh[dimension].size() if self.mesh else 1

    def sum(self, tensor: Tensor, over: Dimension) -> Tensor:
        """Add up `tensor` in place, over the ranks along one dimension."""
        if self.mesh:
            dist.all_reduce(tensor, group=self.mesh.get_group(over))
        return tensor

    def rows(self, length: int) -> slice:
        """This rank's rows of a sharded tensor that has `length` of them, as FSDP cuts it."""
        shard = self.mesh.get_local_rank("data") if self.mesh else 0
        rows_each = math.ceil(length / self.size("data"))
        return slice(min(shard * rows_each, length), min((shard + 1) * rows_each, length))


ALONE = Ranks()


class Peers(Ranks):
    """A rank in a process group. With no `rendezvous`, torchrun's variables say which one it is."""

    def __init__(self, timeout: float, rendezvous: Rendezvous | None = None) -> None:
        # Messages and offloaded tensors go by gloo. NCCL starts only when a GPU's tensor needs it.
        backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo"
        deadline = timedelta(seconds=timeout)
        if rendezvous:
            dist.init_process_group(backend, rendezvous.url, deadline, rendezvous.count, rendezvous.index)
            self._index_on_machine = rendezvous.index
        else:
            dist.init_process_group(backend, timeout=deadline)
            self._index_on_machine = int(os.environ["LOCAL_RANK"])
        self.index = dist.get_rank()
        self.count = dist.get_world_size()

    def take_devices(self, first_device: str) -> None:
        """Form the mesh. On each machine, the ranks take the GPUs from `first_device` on."""
        from torch.distributed.device_mesh import init_device_mesh

        first = torch.device(first_device)
        self.device = first_device
        if first.type == "cuda":
            self.device = f"cuda:{(first.index or 0) + self._index_on_machine}"
            torch.cuda.set_device(self.device)
        self.mesh = init_device_mesh(first.type, (self.count,), mesh_dim_names=("data",))

    def broadcast[T](self, value: T) -> T:
        """The first rank's value."""
        box = [value]
        dist.broadcast_object_list(box, src=0)
        return box[0]

    def scatter(self, messages: list[bytes] | None) -> bytes:
        """This rank's own message. The first rank gives one for each rank, and the others give None."""
        box = [b""]
        dist.scatter_object_list(box, messages, src=0)
        return box[0]

    def gather_on_first[T](self, value: T) -> list[T]:
        """Every rank's value on the first rank, and an empty list on the others."""
        values: list[Any] = [None] * self.count if self.is_first else []
        dist.gather_object(value, values or None, dst=0)
        return values

    def close(self) -> None:
        dist.destroy_process_group()


def is_sharded(tensor: Tensor) -> bool:
    """Whether it is a `DTensor`. That class is not named, since importing it would slow a run without ranks."""
    return hasattr(tensor, "placements")


def local(tensor: Tensor) -> Tensor:
    """This rank's part of a parameter, sharing its memory."""
    tensor = tensor.detach()
    return cast("DTensor", tensor).to_local() if is_sharded(tensor) else tensor


def full_tensor(tensor: Tensor) -> Tensor:
    """The whole of a parameter. All ranks must ask together."""
    tensor = tensor.detach()
    return cast("DTensor", tensor).full_tensor() if is_sharded(tensor) else tensor


def placed_like(part: Tensor, parameter: Tensor) -> Tensor:
    """`part` as this rank's part of a tensor that is sharded as `parameter` is."""
    if not is_sharded(parameter):
        return part
    return private_apis.dtensor_like(part, cast("DTensor", parameter))
