"""Estimates the memory that a run will need, from the model's shapes alone."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from skerry.config import Config
from skerry.engines.embedded.cache_size import cache_bytes_per_token, default_cache_tokens
from skerry.models import lora
from skerry.models.builder import TrainableModel, build_model
from skerry.models.loading import DTYPES, ModelSpec, decoder_layers
from skerry.training.distributed.launch import torchrun_ranks
from skerry.training.packing import default_budget

PROCESS_BYTES = 7 * 10**8  # Python, torch, transformers and Numba
FP32_BYTES = 4
TRAINED_PARAMETER_BYTES = 4 * FP32_BYTES  # the weight, its gradient and Adam's two moments
MOST_LOGITS = 2**26  # that the head computes at a time
ALLOCATOR_OVERHEAD = 1.2  # a fifth more is lost between the blocks of memory


@dataclass(frozen=True)
class _StepTokens:
    """How many tokens a step has, if every reply runs to its limit."""

    longest: int  # in one sequence
    distinct: int  # in all, with each group's prompt counted once


def estimate(config: Config, spec: ModelSpec, prompt_tokens: int) -> dict[str, int]:
    """Bytes by purpose, on the first rank's device. `prompt_tokens` is the length of a long prompt."""
    policy = build_model(spec.for_training(config.trainer), on_meta=True)
    tokens = _step_tokens(config, spec, prompt_tokens)
    ranks = torchrun_ranks() or config.trainer.processes

    is_offloaded = config.trainer.offload and torch.device(spec.device).type != "cpu"
    parts = {
        "weights and optimizer": 0 if is_offloaded else _training_bytes(policy) // ranks,
        "other models": _other_models_bytes(config, policy) // ranks,
        "the program": PROCESS_BYTES,
    }

    activations = _activation_bytes(config, policy, tokens)
    if config.engine.backend != "embedded":
        return parts | {"activations": activations}
    engine = _engine_bytes(config, policy, tokens)
    if config.engine.placement == "colocated":  # the two take turns
        return parts | {"activations or the engine": max(activations, engine)}
    return parts | {"activations": activations, "the engine": engine}


def _step_tokens(config: Config, spec: ModelSpec, prompt_tokens: int) -> _StepTokens:
    longest = min(prompt_tokens + config.token_limit, spec.context_tokens)
    prompt = min(prompt_tokens, longest)
    reply = longest - prompt
    group = prompt + config.rollout.group_size * reply
    return _StepTokens(longest, config.rollout.groups_per_step * group)


def _training_bytes(policy: TrainableModel) -> int:
    """The weights in fp32, and the gradients and optimizer state of those that train."""
    trained = _count(tensor for _, tensor in policy.weights())
    frozen = _count(policy.model.parameters()) - trained
    return TRAINED_PARAMETER_BYTES * trained + FP32_BYTES * frozen


def _other_models_bytes(config: Config, policy: TrainableModel) -> int:
    """The critic, the reference and the teacher."""
    algorithm = config.algorithm
    total = 0
    if algorithm.estimator == "gae":
        total += _training_bytes(policy)
    if (algorithm.kl_loss_coef or algorithm.kl_reward_coef) and not policy.adapter:
        total += _frozen_bytes(policy)
    if algorithm.teacher:
        spec = replace(policy.spec, name=algorithm.teacher, setting="algorithm.teacher", lora=None)
        total += _frozen_bytes(build_model(spec, on_meta=True))
    return total


def _frozen_bytes(built: TrainableModel) -> int:
    """A model that does not train, in the compute type. An adapter is too small to count."""
    base = (tensor for name, tensor in built.weights(frozen_too=True) if not lora.is_factor(name))
    return DTYPES[built.spec.precision].itemsize * _count(base)


def _activation_bytes(config: Config, policy: TrainableModel, tokens: _StepTokens) -> int:
    """What the largest micro-batch keeps for its backward pass."""
    spec = policy.spec
    budget = config.trainer.micro_batch_tokens
    budget = budget or default_budget(tokens.longest, torch.device(spec.device).type, bool(spec.lora))
    micro_batch = min(max(tokens.longest, budget), tokens.distinct)

    # For each token, a layer keeps about what its linear layers put out, and the residual stream in fp32.
    text = policy.model.config.get_text_config()
    layers = len(decoder_layers(policy.model))
    stream = text.hidden_size * layers
    outputs = _linear_outputs(policy.model) or 12 * stream  # GPT-2's layers have no `nn.Linear`
    if config.trainer.activation_checkpointing:
        outputs = outputs // max(1, layers) + 2 * stream
    token_bytes = DTYPES[spec.precision].itemsize * outputs + FP32_BYTES * stream

    logits = min(MOST_LOGITS, micro_batch * text.vocab_size)
    return int(ALLOCATOR_OVERHEAD * micro_batch * token_bytes) + FP32_BYTES * logits


def _linear_outputs(model: PreTrainedModel) -> int:
    """The output features of all linear layers in the decoder's layers, without those of an adapter."""
    return sum(
        module.out_features
        for layer in decoder_layers(model).values()
        for name, module in layer.named_modules()
        if isinstance(module, nn.Linear) and not lora.is_factor(name)
    )


def _engine_bytes(config: Config, policy: TrainableModel, tokens: _StepTokens) -> int:
    """The embedded engine's weights and its KV cache."""
    model_config = policy.model.config
    capacity = config.engine.cache_tokens or default_cache_tokens(model_config, policy.spec)
    in_flight = tokens.distinct * (config.rollout.max_staleness + 1)
    cached = min(in_flight, max(capacity, tokens.longest))
    return _frozen_bytes(policy) + cached * cache_bytes_per_token(model_config, policy.spec)


def _count(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.numel() for tensor in tensors)
