"""The settings of where things run: the trainer's ranks and the engine."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, field_validator, model_validator

from skerry.config.types import Device, Output, Section, Url, as_list

EMBEDDED_ONLY = ("placement", "device", "cores", "cache_tokens", "max_batch", "prefill_tokens")
STARTED_ONLY = ("replicas", "gpus", "python", "args")


class TrainerConfig(Section):
    micro_batch_tokens: PositiveInt | None = None
    """Distinct tokens in one forward. It changes memory, never the result. By default the longest sample plus
    704 on a CPU (with LoRA, 768 in all) or 8192 on a GPU, and at least 1.5 times that sample."""
    activation_checkpointing: bool = False
    """Recompute each layer in the backward pass: far less memory, about a third more time."""
    freeze_router: bool = False
    """In a mixture of experts, do not train the layers that choose among them."""
    processes: PositiveInt = 1
    """Ranks on this machine, each with a GPU or a share of the cores. Under torchrun, that decides instead."""
    offload: bool = False
    """Keep weights, gradients and the optimizer's state in main memory, and one layer at a time on the GPU."""
    timeout: Annotated[float, Field(ge=20)] = 1800.0
    """Seconds that a rank waits for the others."""


class EngineConfig(Section):
    backend: Literal["embedded", "vllm", "sglang"] = "embedded"
    """Skerry's own engine, or stock servers."""
    placement: Literal["colocated", "partitioned"] = "colocated"
    """The embedded engine takes turns with the trainer on its device, or runs in a process of its own."""
    device: Device = "auto"
    """A partitioned engine's device. By default the GPU after the trainer's if there is one, or else the first."""
    cores: PositiveInt | None = None
    """The cores that a partitioned engine on a CPU takes from the trainer. By default half."""
    cache_tokens: PositiveInt | None = None
    """The KV cache's size. By default what fits in 2 GiB on a CPU, or in 30% of a GPU's free memory. It never cuts an
    episode: it grows for a single sequence that is longer."""
    max_batch: PositiveInt = 256
    """Requests that are decoded at once."""
    prefill_tokens: PositiveInt = 1024
    """Prompt tokens in one forward."""
    urls: list[Url] = []
    """Servers that are running, for this run alone. Without any, Skerry starts and stops its own."""
    replicas: PositiveInt = 1
    """How many it starts."""
    gpus: list[NonNegativeInt] = []
    """The GPUs that those divide among them. By default one each, after the trainer's."""
    python: Output | None = None
    """The Python that has vLLM or SGLang. By default this one."""
    args: list[str] = []
    """More flags for them."""
    transfer: Literal["folder", "nccl", "adapter"] = "folder"
    """How weights reach servers. "nccl" is vLLM's own transfer, and needs vLLM beside Skerry and GPUs of its own.
    "adapter" sends a LoRA adapter unmerged even in bf16: that is quick, but servers then lose most of a small one."""
    folder: Output | None = None
    """Where weights are left for servers, which must see it under the same path. By default in the run's folder."""
    timeout: PositiveFloat = 1800.0
    """Seconds that a server may take to start, to load weights or to answer a request."""
    patience: PositiveFloat = 30.0
    """Seconds for which none of the servers in urls may be up before the run stops."""

    _one_or_many = field_validator("urls", "gpus", "args", mode="before")(as_list)

    @model_validator(mode="after")
    def _applies(self) -> Self:
        given = [name for name, field in type(self).model_fields.items() if getattr(self, name) != field.default]
        for name in (name for name in given if name != "backend"):
            if (name in EMBEDDED_ONLY) != (self.backend == "embedded"):
                needs = '"embedded"' if name in EMBEDDED_ONLY else '"vllm" or "sglang"'
                raise ValueError(f"engine.{name} needs engine.backend = {needs}")
            if name in STARTED_ONLY and self.urls:
                raise ValueError(f"engine.{name} is for servers that Skerry starts, but engine.urls names running ones")
        if self.transfer == "nccl" and self.backend != "vllm":
            raise ValueError('engine.transfer = "nccl" needs engine.backend = "vllm"')
        if len(self.gpus) % self.replicas:
            raise ValueError("engine.gpus cannot be divided evenly among engine.replicas")
        if len({url.rstrip("/") for url in self.urls}) < len(self.urls):
            raise ValueError("engine.urls names a server twice")
        return self
