"""The [engine] section: what samples the tokens, and where it runs."""

from typing import Literal, Self

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt, field_validator, model_validator

from skerry.config.types import Device, LocalPath, Section, Url, as_list

# All other settings, apart from `backend`, are for servers.
FOR_EMBEDDED_ENGINE = ("placement", "device", "cores", "cache_tokens", "max_batch", "prefill_tokens")
FOR_STARTED_SERVERS = ("replicas", "gpus", "python", "args")


class EngineConfig(Section):
    """The inference engine. `placement` to `prefill_tokens` are for the embedded engine, and the rest for servers."""

    backend: Literal["embedded", "vllm", "sglang"] = "embedded"
    """What samples the tokens: "embedded" is Skerry's own engine, and "vllm" and "sglang" are unmodified servers."""
    placement: Literal["colocated", "partitioned"] = "colocated"
    """Where the embedded engine runs. With "colocated" it takes turns with the trainer on the same device. With
    "partitioned" it has a process of its own, and samples while the trainer works."""
    device: Device = "auto"
    """The device of a partitioned engine. By default the GPU after the trainer's, or the first GPU if there is none."""
    cores: PositiveInt | None = None
    """The number of cores that a partitioned engine on a CPU takes from the trainer. By default half of them."""
    cache_tokens: PositiveInt | None = None
    """The size of the KV cache in tokens. By default what fits in 2 GiB on a CPU, or in 60% of the GPU's memory that
    is free once the trainer has loaded (30% if partitioned). A hybrid model's states get as much memory as its keys and
    values, and the default is for both. It never cuts an episode short: it grows if one sequence needs more."""
    max_batch: PositiveInt = 256
    """The most requests that are decoded at once."""
    prefill_tokens: PositiveInt = 1024
    """The most prompt tokens in one forward pass."""
    urls: list[Url] = []
    """The URLs of servers that are already running, and that only this run uses. By default Skerry starts and stops its
    own servers."""
    replicas: PositiveInt = 1
    """The number of servers that Skerry starts."""
    gpus: list[NonNegativeInt] = []
    """The indices of the GPUs for those servers, which share them out evenly. By default each gets one of the GPUs
    after the trainer's."""
    python: LocalPath | None = None
    """The Python interpreter that has vLLM or SGLang installed. By default the one that runs Skerry."""
    args: list[str] = []
    """More command-line flags for the servers that Skerry starts."""
    transfer: Literal["folder", "nccl", "adapter"] = "folder"
    """How new weights reach the servers. "folder" writes them to disk. "nccl" is vLLM's own transfer, for which vLLM
    must be installed beside Skerry and have GPUs of its own. "adapter" sends a LoRA adapter unmerged, even in bf16:
    that is quick, but most of a small adapter's effect is then lost to rounding."""
    folder: LocalPath | None = None
    """Where weights are written for the servers, which must see it under the same path. By default inside the run's
    folder."""
    timeout: PositiveFloat = 1800.0
    """Seconds that a server may take to start, to load weights or to answer a request."""
    patience: PositiveFloat = 30.0
    """The run stops if all servers in `urls` are down for this many seconds."""

    _accept_single_value = field_validator("urls", "gpus", "args", mode="before")(as_list)

    @property
    def is_colocated(self) -> bool:
        """Whether it is the embedded engine, and takes turns with the trainer on its device."""
        return self.backend == "embedded" and self.placement == "colocated"

    @model_validator(mode="after")
    def _refuse_settings_without_effect(self) -> Self:
        for name in type(self).model_fields:
            if name == "backend" or not self.differs_from_default(name):
                continue
            if name in FOR_EMBEDDED_ENGINE and self.backend != "embedded":
                raise ValueError(f'engine.{name} needs engine.backend = "embedded"')
            if name not in FOR_EMBEDDED_ENGINE and self.backend == "embedded":
                raise ValueError(f'engine.{name} needs engine.backend = "vllm" or "sglang"')
            if name in FOR_STARTED_SERVERS and self.urls:
                raise ValueError(f"engine.{name} is for servers that Skerry starts, but engine.urls names running ones")
        return self

    @model_validator(mode="after")
    def _check_servers(self) -> Self:
        if self.transfer == "nccl" and self.backend != "vllm":
            raise ValueError('engine.transfer = "nccl" needs engine.backend = "vllm"')
        if len(self.gpus) % self.replicas:
            raise ValueError("engine.gpus cannot be divided evenly among engine.replicas")
        distinct_urls = {url.rstrip("/") for url in self.urls}
        if len(distinct_urls) < len(self.urls):
            raise ValueError("engine.urls names a server twice")
        return self
