"""Estimates the peak memory of a run on its first rank's device, from the models' configs alone."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from skerry.config import Config
from skerry.engines.embedded.cache_size import CPU_CACHE_BYTES, GPU_CACHE_SHARE, CacheSizes
from skerry.kernels.quantized import Quantized
from skerry.models import matrices
from skerry.models.activations import FP32, Activations
from skerry.models.builder import TrainableModel, build_model
from skerry.models.loading import DTYPES, ModelSpec, decoder_layers
from skerry.training.distributed.launch import torchrun_ranks
from skerry.training.optimizer import is_held_in_8_bits
from skerry.training.packing import micro_batch_size

# On a CPU: Python, torch, transformers and Numba. On a GPU: CUDA's context, and its libraries' workspaces.
PROGRAM_BYTES = {"cpu": 7 * 10**8, "cuda": 10**9}
CPU_LORA_BYTES = 3 * 10**8  # peft, and the holes that its many small tensors leave in the heap
LOGIT_COPIES = 3  # that sampling holds at once


@dataclass(frozen=True)
class Estimate:
    """A run's peak memory, and how it would train its longest sequence."""

    parts: dict[str, int]  # bytes by purpose
    longest: int  # tokens
    micro_batch_tokens: int
    recomputes: bool  # whether activation checkpointing is on
    least: int  # the total with the smallest micro-batch and cache. Those grow into the memory that is free
    engine_alone: int  # the least that the engine needs on a device of its own

    @property
    def total(self) -> int:
        return sum(self.parts.values())


class _Step(NamedTuple):
    """The size of a step, if every reply runs to its limit."""

    longest: int  # tokens in one sequence
    distinct: int  # tokens in all, with each group's prompt counted once
    episodes: int


def estimate(
    config: Config, spec: ModelSpec, prompt_tokens: int, device_bytes: int, has_engine: bool = True
) -> Estimate:
    """The estimate on a device with this much memory, to which the cache and the micro-batches adapt.

    `prompt_tokens` is the length of a long prompt. `has_engine` says whether the engine is on the same device.
    """
    policy = build_model(spec.for_training(config.trainer), on_meta=True)
    device = torch.device(spec.device).type
    step = _step(config, spec, prompt_tokens)
    parts = {"the program": PROGRAM_BYTES[device]} | _trainer_parts(config, policy)
    if device == "cpu" and spec.lora:
        parts["the program"] += CPU_LORA_BYTES
    if has_engine:
        parts["the engine's weights"] = _engine_weight_bytes(config, policy)
    free = max(0, device_bytes - sum(parts.values()))

    activations = Activations(policy)
    room = activations.room(free, config.trainer.activation_checkpointing)
    budget, recomputes = micro_batch_size(
        step.longest, config.trainer.micro_batch_tokens, device, bool(spec.lora), room
    )
    tokens = max(step.longest, min(budget, step.distinct))
    training = activations.bytes(tokens, recomputes)

    sampling = _sampling_bytes(config, policy, activations, step, free) if has_engine else 0
    least_training = activations.bytes(step.longest, config.trainer.activation_checkpointing is not False)
    least_sampling = _sampling_bytes(config, policy, activations, step, free=0)
    needs = [least_training, least_sampling * has_engine]
    least = sum(parts.values()) + (max(needs) if config.engine.is_colocated else sum(needs))
    engine_alone = PROGRAM_BYTES[device] + _engine_weight_bytes(config, policy) + least_sampling

    if config.engine.is_colocated:  # the two take turns
        parts["activations" if training > sampling else "the engine's cache"] = max(training, sampling)
    else:
        parts |= {"activations": training, "the engine's cache": sampling}
    parts = {name: size for name, size in parts.items() if size}
    return Estimate(parts, step.longest, tokens, recomputes, least, engine_alone)


def _step(config: Config, spec: ModelSpec, prompt_tokens: int) -> _Step:
    rollout = config.rollout
    longest = min(prompt_tokens + config.token_limit, spec.context_tokens)
    prompt = min(prompt_tokens, longest)
    group = prompt + rollout.group_size * (longest - prompt)
    return _Step(longest, rollout.groups_per_step * group, rollout.groups_per_step * rollout.group_size)


def _ranks(config: Config) -> int:
    return torchrun_ranks() or config.trainer.processes


def _trainer_parts(config: Config, policy: TrainableModel) -> dict[str, int]:
    algorithm, spec = config.algorithm, policy.spec
    ranks = _ranks(config)
    is_sharded = ranks > 1 or config.trainer.offload
    is_offloaded = config.trainer.offload and spec.device != "cpu"

    def on_this_rank(size: int) -> int:
        return 0 if is_offloaded else size // ranks

    def held(built: TrainableModel) -> int:
        in_4_bits, others = _weight_bytes(built)
        return in_4_bits + on_this_rank(others)  # a base in 4 bits is not sharded

    def companion(name: str, is_frozen: bool) -> TrainableModel:
        return build_model(replace(spec, name=name, lora=None, is_frozen=is_frozen), on_meta=True)

    others = 0
    shares_base = spec.has_frozen_base and not is_sharded
    if algorithm.estimator == "gae":
        critic = companion(config.critic.model, is_frozen=False) if config.critic.model else policy
        others += on_this_rank(_optimizer_bytes(config, critic)) + (
            0 if critic is policy and shares_base else held(critic)
        )
    if (algorithm.kl_loss_coef or algorithm.kl_reward_coef) and not policy.adapter:
        others += held(companion(spec.name, is_frozen=True))
    if algorithm.teacher and not (algorithm.teacher == spec.name and shares_base and not spec.is_4bit):
        others += held(companion(algorithm.teacher, is_frozen=True))

    return {
        "weights": held(policy),
        "gradients and optimizer": on_this_rank(_optimizer_bytes(config, policy)),
        "gathered layers": _gathered_bytes(policy) if is_sharded else 0,
        "other models": others,
    }


def _weight_bytes(built: TrainableModel) -> tuple[int, int]:
    """Those in 4 bits, and the others."""
    spec = built.spec
    itemsize = DTYPES[spec.precision].itemsize if spec.has_frozen_base else FP32
    place_of = {place.matrix: place for place in built.places.values()}
    in_4_bits = others = 0
    for parameter in built.model.parameters():
        place = place_of.get(parameter)
        if place and matrices.is_quantized(place, spec):
            in_4_bits += Quantized.bytes_of(parameter.numel())
        else:
            others += parameter.numel() * (itemsize if place else FP32)
    return in_4_bits, others


def _optimizer_bytes(config: Config, built: TrainableModel) -> int:
    """The gradient and Adam's two moments."""

    def size(weight: Tensor) -> int:
        return weight.numel() * (FP32 + 2 * (1 if is_held_in_8_bits(weight, config.optimizer) else FP32))

    return sum(size(weight) for _, weight in built.weights())


def _gathered_bytes(policy: TrainableModel) -> int:
    """What sharding holds whole at once, with its gradients: two layers, and all that is in no layer."""
    layers = [sum(weight.numel() for weight in layer.parameters()) for layer in decoder_layers(policy.model).values()]
    outside = sum(weight.numel() for weight in policy.model.parameters()) - sum(layers)
    spec = policy.spec
    itemsize = DTYPES[spec.precision].itemsize if spec.has_frozen_base else 2 * FP32
    return itemsize * (2 * outside + (0 if spec.is_4bit else 2 * max(layers, default=0)))


def _engine_weight_bytes(config: Config, policy: TrainableModel) -> int:
    """Nothing if it shares the trainer's."""
    is_beside_trainer = config.engine.is_colocated and _ranks(config) == 1 and not config.trainer.offload
    if is_beside_trainer and (policy.spec.has_frozen_base or policy.spec.precision == "fp32"):
        return 0
    lora = policy.spec.lora if config.engine.backend == "embedded" else None  # a server's base is not quantized
    return sum(_weight_bytes(replace(policy, spec=replace(policy.spec, is_frozen=True, lora=lora))))


def _sampling_bytes(config: Config, policy: TrainableModel, activations: Activations, step: _Step, free: int) -> int:
    """The cache, and one forward pass."""
    engine = config.engine
    sizes = CacheSizes.of(policy.model, DTYPES[policy.spec.precision])
    budget = CPU_CACHE_BYTES if policy.spec.device == "cpu" else int(GPU_CACHE_SHARE[engine.placement] * free)
    capacity = engine.cache_tokens or sizes.tokens_in(budget)

    steps_in_flight = config.rollout.max_staleness + 1
    tokens = min(steps_in_flight * step.distinct, max(capacity, step.longest))
    sequences = min(steps_in_flight * step.episodes, engine.max_batch)
    states = min(2 * sequences, sizes.most_states(capacity))
    logits = LOGIT_COPIES * FP32 * sequences * policy.model.config.get_text_config().vocab_size
    forward = activations.of_one_layer(min(engine.prefill_tokens, step.distinct))
    return tokens * sizes.token + states * sizes.state + logits + forward
