"""`skerry plan`: whether a job fits in a GPU's memory, and which settings would make it fit."""

import functools
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import psutil
import torch

from skerry.config import Config
from skerry.errors import UsageError
from skerry.models import loading
from skerry.run import memory
from skerry.run.memory import Estimate
from skerry.run.model_files import policy_spec

GIB = 2**30  # a "24 GB" GPU has about 24 of these
USUAL_PROMPT_TOKENS = 1024
USUAL_RANK = 16
LEAST_TOKENS = 512
EASY_SHARE = 0.9  # of the memory

Settings = dict[str, Any]  # by dotted key


class Way(NamedTuple):
    """Settings for the job, and what it then needs."""

    settings: Settings
    estimate: Estimate
    engine_gpu_bytes: int  # on each GPU that the engine has to itself, if it has any

    def fits_in(self, device_bytes: int) -> bool:
        return max(self.estimate.total, self.engine_gpu_bytes) <= device_bytes


@dataclass(frozen=True)
class MemoryPlan:
    """What `skerry plan` finds. `str` gives its report."""

    heading: str
    device_bytes: int
    _as_given: Way
    _find_ways: Callable[[], list[Way]]

    @property
    def estimate(self) -> Estimate:
        return self._as_given.estimate

    @property
    def fits(self) -> bool:
        return self._as_given.fits_in(self.device_bytes)

    @functools.cached_property
    def ways(self) -> list[Way]:
        """If it does not fit, the ways to make it. Those that change the training least come first."""
        return [] if self.fits else self._find_ways()

    def __str__(self) -> str:
        estimate = self.estimate
        lines = [self.heading, ""]
        lines += [f"  {name:<26}{size / GIB:>7.1f}" for name, size in estimate.parts.items()]
        lines += [f"  {'in all':<26}{estimate.total / GIB:>7.1f} GiB", ""]
        if engine := self._as_given.engine_gpu_bytes:
            lines += [f"The engine needs at least {engine / GIB:.1f} GiB on each GPU of its own.", ""]
        if self.fits:
            return "\n".join([*lines, f"It fits, {_how_it_trains(estimate)}."])
        if not self.ways:
            return "\n".join([*lines, "It does not fit, and no setting makes it. Take more GPUs or a smaller model."])

        lines.append("It does not fit. It would with any one of these:")
        for way in self.ways:
            flags = " ".join(f"--{key} {json.dumps(value).strip('"')}" for key, value in way.settings.items())
            lines += ["", f"  {flags}", f"      {way.estimate.total / GIB:.1f} GiB, {_how_it_trains(way.estimate)}"]
        return "\n".join(lines)


def _how_it_trains(estimate: Estimate) -> str:
    checkpointing = " and activation checkpointing" if estimate.recomputes else ""
    return f"with micro-batches of {estimate.micro_batch_tokens:,} tokens{checkpointing}"


class Planner:
    """Estimates a job on `gpus` GPUs of `gpu_memory` GiB, or else on this machine's device.

    `tokens` is the length of the longest sequence, with its prompt.
    """

    def __init__(self, config: Config, gpu_memory: float | None, gpus: int | None, tokens: int | None) -> None:
        self._config = config
        self._tokens = tokens or config.rollout.max_context_tokens
        self._model = loading.load_config(config.model)
        self._device = "cuda" if gpu_memory else loading.choose_device(config.device)
        self._best_precision = "bf16" if gpu_memory else loading.choose_precision("auto", self._device)
        self._gpus = gpus or max(config.trainer.processes, 0 if gpu_memory else torch.cuda.device_count())

        if self._device == "cpu":
            if gpus:
                raise UsageError("--gpus needs --gpu-memory, since this run would be on the CPU.")
            self._device_bytes = psutil.virtual_memory().total // config.trainer.processes
            self._hardware = f"the CPU, with {self._device_bytes / GIB:.0f} GiB for each rank"
            return
        if config.trainer.processes > self._gpus:
            raise UsageError(f"trainer.processes = {config.trainer.processes}, but --gpus is {self._gpus}.")
        self._device_bytes = int(gpu_memory * GIB) if gpu_memory else torch.cuda.mem_get_info(self._device)[1]
        self._hardware = f"{self._gpus} GPU{'s' * (self._gpus > 1)} of {self._device_bytes / GIB:.0f} GiB"

    def plan(self) -> MemoryPlan:
        as_given = self._try({})
        ranks, longest = self._config.trainer.processes, as_given.estimate.longest
        heading = f"{self._config.model} on {self._hardware}, with sequences of up to {longest:,} tokens"
        if self._device != "cpu" and self._gpus > 1:
            heading += f"\nThe trainer has {ranks} of the GPUs (trainer.processes). On the first:"
        if self._config.engine.urls:
            heading += "\nThe servers in engine.urls are not counted."
        return MemoryPlan(heading, self._device_bytes, as_given, functools.partial(self._ways, longest))

    def _ways(self, longest: int) -> list[Way]:
        """Each set of changes that fits, unless a part of it fits with ease. If none fits, shorter sequences too."""
        ways: list[Way] = []
        candidates = list({str(settings): settings for settings in self._candidates()}.values())
        for settings in candidates:
            easy = [way for way in ways if way.estimate.least <= EASY_SHARE * self._device_bytes]
            if not any(way.settings.items() <= settings.items() for way in easy):
                ways += self._if_it_fits(settings)

        smallest = [settings for settings in candidates if settings.get("lora.base", self._config.lora.base) == "4bit"]
        tokens = 1 << (longest - 1).bit_length()
        while not ways and tokens > LEAST_TOKENS:
            tokens //= 2
            for settings in smallest:
                ways = ways or self._if_it_fits(settings | {"rollout.max_context_tokens": tokens})
        return ways

    def _if_it_fits(self, settings: Settings) -> list[Way]:
        way = self._try(settings)
        return [way] if way.fits_in(self._device_bytes) else []

    def _candidates(self) -> Iterator[Settings]:
        """Changes to try: each way to train, on each layout."""
        config = self._config
        free: Settings = {}  # these change next to nothing in what is learnt
        if config.precision == "fp32" != self._best_precision:
            free["precision"] = self._best_precision
        if config.trainer.activation_checkpointing is False:
            free["trainer.activation_checkpointing"] = True
        if config.trainer.micro_batch_tokens:
            free["trainer.micro_batch_tokens"] = min(config.trainer.micro_batch_tokens, 2048)
        if config.engine.cache_tokens:
            free["engine.cache_tokens"] = min(config.engine.cache_tokens, 8192)

        methods: list[Settings] = [{}]
        if not config.lora.is_on:
            methods += [{"optimizer.state": "8bit"}, {"trainer.offload": True}, {"lora.rank": USUAL_RANK}]
        if config.lora.base != "4bit":
            methods.append(methods[-1] | {"lora.base": "4bit"})
        for method in methods:
            if self._device != "cpu" or "trainer.offload" not in method:
                yield from (free | layout | method for layout in self._layouts())

    def _layouts(self) -> Iterator[Settings]:
        engine = self._config.engine
        yield {}
        ranks = self._gpus if engine.is_colocated or engine.urls else self._gpus - (len(engine.gpus) or engine.replicas)
        if self._device != "cpu" and ranks > self._config.trainer.processes:
            yield {"trainer.processes": ranks}
        if not engine.is_colocated and not engine.urls:
            yield {"engine.placement": "colocated"} if engine.backend == "embedded" else {"engine.backend": "embedded"}

    def _has_engine(self, config: Config) -> bool:
        """Whether the engine is on the first rank's device."""
        engine = config.engine
        has_spare_gpu = self._device != "cpu" and self._gpus > config.trainer.processes
        return engine.is_colocated or not (engine.urls or has_spare_gpu)

    def _try(self, settings: Settings) -> Way:
        config = _changed(self._config, settings)
        precision = self._best_precision if config.precision == "auto" else config.precision
        spec = policy_spec(config, self._model, config.trainer.train_vision, self._device, precision)
        tokens = min(self._tokens or USUAL_PROMPT_TOKENS + config.token_limit, spec.context_tokens)
        config = _changed(config, {"rollout.max_episode_tokens": min(config.token_limit, tokens)})
        has_engine = self._has_engine(config)
        estimate = memory.estimate(config, spec, tokens - config.token_limit, self._device_bytes, has_engine)
        gpus_of_a_server = len(config.engine.gpus) // config.engine.replicas or 1
        return Way(
            settings, estimate, 0 if has_engine or config.engine.urls else estimate.engine_alone // gpus_of_a_server
        )


def _changed(config: Config, settings: Settings) -> Config:
    for key, value in settings.items():
        section, _, name = key.rpartition(".")
        update = {section: getattr(config, section).model_copy(update={name: value})} if section else {name: value}
        config = config.model_copy(update=update)
    return config
