"""How much memory a device has left."""

import psutil
import torch


def free_bytes(device: str, sharers: int = 1) -> int:
    """What this process can still allocate. `sharers` processes like it divide a CPU's memory.

    On a CPU it ignores other programs, so that their comings and goings change no run's rounding.
    """
    if device != "cpu":
        return free_gpu_bytes(device)
    memory = psutil.Process().memory_info()
    return psutil.virtual_memory().total // sharers - (memory.rss - getattr(memory, "shared", 0))


def free_gpu_bytes(device: str) -> int:
    """What this process can still allocate on a GPU, with what torch has cached, and within any cap that it has."""
    index = torch.device(device).index or 0
    free, total = torch.cuda.mem_get_info(index)
    cap = int(total * torch.cuda.get_per_process_memory_fraction(index))
    return min(free + torch.cuda.memory_reserved(index), cap) - torch.cuda.memory_allocated(index)
