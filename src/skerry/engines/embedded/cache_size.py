"""The size of the embedded engine's KV cache."""

import torch
from transformers import PretrainedConfig

from skerry.models.loading import DTYPES, ModelSpec

CPU_CACHE_BYTES = 2**31
GPU_CACHE_SHARE = 0.3  # of the memory that is free
MOST_CACHE_TOKENS = 2**21  # the prefix tree's bookkeeping takes memory too


def cache_bytes_per_token(config: PretrainedConfig, spec: ModelSpec) -> int:
    """The size of one token's keys and values, in all layers."""
    text = config.get_text_config()
    heads = getattr(text, "num_attention_heads", 1)
    head_dim = getattr(text, "head_dim", None) or text.hidden_size // heads
    key_heads = getattr(text, "num_key_value_heads", None) or heads
    key_bytes = key_heads * head_dim * DTYPES[spec.precision].itemsize
    return text.num_hidden_layers * 2 * key_bytes


def default_cache_tokens(config: PretrainedConfig, spec: ModelSpec) -> int:
    """The tokens that the cache holds if `engine.cache_tokens` is not set."""
    if spec.device == "cpu":
        budget = CPU_CACHE_BYTES
    else:
        free_bytes, _ = torch.cuda.mem_get_info(spec.device)
        budget = int(GPU_CACHE_SHARE * free_bytes)
    return min(budget // cache_bytes_per_token(config, spec), MOST_CACHE_TOKENS)
