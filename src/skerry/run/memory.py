"""The memory that a run will need, from the model's shape alone."""

import dataclasses

import torch

from skerry.config import Config
from skerry.engines.embedded.batcher import cache_bytes_a_token, default_cache_tokens
from skerry.models import loading, lora
from skerry.training.distributed.rank_group import torchrun_ranks
from skerry.training.packing import default_budget

PROCESS_BYTES = 7 * 10**8  # Python, torch, transformers and Numba


def estimate(config: Config, spec: loading.ModelSpec, prompt_tokens: int) -> dict[str, int]:
    """Bytes by purpose, on the first rank's device. `prompt_tokens` is a long prompt's length."""
    model = loading.skeleton(spec)
    text, width = model.config.get_text_config(), loading.DTYPES[spec.precision].itemsize
    size, ranks = sum(p.numel() for p in model.parameters()), torchrun_ranks() or config.trainer.processes
    layers = loading.decoder_layers(model).values()
    matrices = [
        module.weight.shape for layer in layers for module in layer.modules() if isinstance(module, torch.nn.Linear)
    ]
    trained = lora.rank(spec.lora) * sum(map(sum, matrices)) if spec.lora else size
    policy = 16 * trained + (4 * size if spec.lora else 0)
    algorithm, rollout = config.algorithm, config.rollout
    companions = policy * (algorithm.estimator == "gae")
    companions += width * size * bool((algorithm.kl_loss_coef or algorithm.kl_reward_coef) and not spec.lora)
    if algorithm.teacher:
        teacher = loading.skeleton(dataclasses.replace(spec, name=algorithm.teacher, setting="algorithm.teacher"))
        companions += width * sum(p.numel() for p in teacher.parameters())
    longest = min(prompt_tokens + config.token_limit, spec.context_tokens)
    prompt_tokens = min(prompt_tokens, longest)
    distinct = rollout.groups_per_step * (prompt_tokens + rollout.group_size * (longest - prompt_tokens))
    device = torch.device(spec.device)
    tokens = min(
        max(longest, config.trainer.micro_batch_tokens or default_budget(longest, device.type, bool(spec.lora))),
        distinct,
    )
    # A layer keeps about what its matrices put out, and a fifth more is lost between the blocks.
    kept = sum(rows for rows, _ in matrices) or 12 * text.hidden_size * len(layers)
    if config.trainer.activation_checkpointing:
        kept = kept // max(1, len(layers)) + 2 * text.hidden_size * len(layers)
    activations = int(1.2 * tokens * (width * kept + 4 * text.hidden_size * len(layers))) + min(
        4 * 2**26, 4 * tokens * text.vocab_size
    )
    cache_tokens = config.engine.cache_tokens or default_cache_tokens(model.config, spec)
    cache = min(distinct * (rollout.max_staleness + 1), max(cache_tokens, longest))
    engine = width * size + cache * cache_bytes_a_token(text, loading.DTYPES[spec.precision])
    parts = {
        "weights and optimizer": 0 if config.trainer.offload and device.type != "cpu" else policy // ranks,
        "other models": companions // ranks,
        "the program": PROCESS_BYTES,
    }
    if config.engine.backend != "embedded":
        return parts | {"activations": activations}
    if config.engine.placement == "colocated":  # the two take turns
        return parts | {"activations or the engine": max(activations, engine)}
    return parts | {"activations": activations, "the engine": engine}
