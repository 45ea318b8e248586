"""The size of the embedded engine's cache."""

from typing import NamedTuple

import torch
from transformers import PreTrainedModel

from skerry.kernels.device_memory import free_gpu_bytes
from skerry.models import recurrent
from skerry.models.verify import ATTENTION_LAYER_TYPES

CPU_CACHE_BYTES = 2**31
# Of a GPU's memory that is free once the models are loaded. A colocated engine drops its cache while the trainer works.
GPU_CACHE_SHARE = {"colocated": 0.6, "partitioned": 0.3}
MOST_CACHE_TOKENS = 2**21  # the prefix tree's bookkeeping takes memory too
LEAST_STATES = 4


class CacheSizes(NamedTuple):
    """Bytes in all layers. The states of a hybrid model get as much memory as the keys and values do."""

    token: int  # one token's keys and values
    state: int  # one sequence's recurrent state

    @classmethod
    def of(cls, model: PreTrainedModel, dtype: torch.dtype) -> CacheSizes:
        config = model.config.get_text_config()
        heads = getattr(config, "num_attention_heads", 1)
        head_dim = getattr(config, "head_dim", None) or config.hidden_size // heads
        key_heads = getattr(config, "num_key_value_heads", None) or heads
        layer_types = getattr(config, "layer_types", None) or ()
        layers = sum(kind in ATTENTION_LAYER_TYPES for kind in layer_types) or config.num_hidden_layers
        return cls(layers * 2 * key_heads * head_dim * dtype.itemsize, recurrent.state_bytes(model.get_decoder()))

    def tokens_in(self, budget: int) -> int:
        """The tokens of a cache of this many bytes."""
        return max(1, min(budget // self.token // (2 if self.state else 1), MOST_CACHE_TOKENS))

    def most_states(self, tokens: int) -> int:
        """The states of a cache of this many tokens."""
        return max(LEAST_STATES, tokens * self.token // self.state) if self.state else 0


def cache_budget(device: str, placement: str) -> int:
    """The bytes that the cache may take if `engine.cache_tokens` is not set."""
    return CPU_CACHE_BYTES if device == "cpu" else int(GPU_CACHE_SHARE[placement] * free_gpu_bytes(device))
