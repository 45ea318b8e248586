"""The [trainer] section: the trainer's processes and memory."""

from typing import Annotated

from pydantic import Field, PositiveInt

from skerry.config.types import Section


class TrainerConfig(Section):
    """The trainer's processes (ranks) and its use of memory."""

    micro_batch_tokens: PositiveInt | None = None
    """The most tokens in one forward pass, where a shared prefix counts once. It changes the use of memory, and never
    the result. By default the longest sequence plus 8192 on a GPU or 704 on a CPU (with LoRA on a CPU, 768 in all), and
    at least 1.5 times that sequence, as far as the free memory allows."""
    activation_checkpointing: bool | None = None
    """Recompute each layer in the backward pass (TRL's `gradient_checkpointing`). It needs far less memory, and about a
    third more time. By default it is on for a step whose longest sequence would not fit without it."""
    train_vision: bool = False
    """Also train the vision tower. With LoRA, its linear layers get adapters."""
    freeze_router: bool = False
    """In a mixture of experts, do not train the routers."""
    processes: PositiveInt = 1
    """The number of ranks on this machine. Each gets a GPU, or a share of the CPU's cores. Under torchrun, torchrun
    sets the number."""
    offload: bool = False
    """Keep the weights, gradients and optimizer state in the CPU's memory, and move one layer at a time to the GPU."""
    timeout: Annotated[float, Field(ge=20)] = 1800.0
    """Seconds that a rank waits for the other ranks before the run stops."""
