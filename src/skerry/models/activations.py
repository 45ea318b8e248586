"""An estimate of the memory that a training forward keeps for its backward pass, from the model's shapes."""

import sys
from typing import NamedTuple

import torch
from torch import nn

from skerry.models import experts, layer, lora, recurrent
from skerry.models.builder import TrainableModel
from skerry.models.head import CHUNK_LOGITS, KEPT_LOGITS
from skerry.models.loading import DTYPES, decoder_layers

FP32 = 4  # bytes
USABLE_SHARE = 0.85  # of the free memory. The rest is lost between blocks, or to errors of this estimate
ROOM_STEP = 256  # tokens. Coarse, so that a little more or less free memory seldom changes a run's rounding


class Room(NamedTuple):
    """The most tokens that a micro-batch has memory for, without activation checkpointing and with it."""

    keeping: int  # 0 if checkpointing is always on
    recomputing: int | None  # None if it is always off


UNLIMITED = Room(sys.maxsize, None)


class Activations:
    """The bytes that a micro-batch takes in training."""

    def __init__(self, trainable: TrainableModel) -> None:
        spec = trainable.spec
        config = trainable.model.config.get_text_config()
        self._hidden = config.hidden_size
        self._vocabulary = config.vocab_size
        self._itemsize = DTYPES[spec.precision].itemsize
        self._device = torch.device(spec.device).type
        self._trains_base = not spec.has_frozen_base
        self._is_fused = spec.kernels != "torch"
        self._experts_per_token = getattr(config, "num_experts_per_tok", None) or 1
        self._layers = list(decoder_layers(trainable.model).values())
        self._layer_bytes = [self._kept_by(each) for each in self._layers] or [0]

    def bytes(self, tokens: int, recomputes: bool) -> int:
        return self._fixed_bytes(tokens, recomputes) + tokens * self._token_bytes(recomputes)

    def of_one_layer(self, tokens: int) -> int:
        """The bytes of a forward without gradients."""
        return tokens * max(self._layer_bytes)

    def room(self, free_bytes: int, checkpointing: bool | None) -> Room:
        """`checkpointing` is the setting."""

        def tokens(recomputes: bool) -> int:
            left = int(USABLE_SHARE * free_bytes) - self._fixed_bytes(KEPT_LOGITS, recomputes)
            return max(0, left) // self._token_bytes(recomputes) // ROOM_STEP * ROOM_STEP

        return Room(0 if checkpointing else tokens(False), None if checkpointing is False else tokens(True))

    def _token_bytes(self, recomputes: bool) -> int:
        """What all layers keep, and the gradients within the one that is going backward."""
        largest = max(self._layer_bytes)
        kept = len(self._layers) * FP32 * self._hidden + largest if recomputes else sum(self._layer_bytes)
        return kept + largest + 6 * FP32 * self._hidden

    def _fixed_bytes(self, tokens: int, recomputes: bool) -> int:
        """The head's chunks and the logits that it keeps, and the casts of weights that autocast keeps."""
        logits = tokens * self._vocabulary
        total = 4 * FP32 * min(logits, CHUNK_LOGITS[self._device])
        if self._trains_base:
            total += self._itemsize * min(logits, KEPT_LOGITS)
        if self._trains_base and self._itemsize < FP32:
            unfused = [each for each in self._layers if not (self._is_fused and layer.can_fuse(each))]
            casts = [self._itemsize * sum(weight.numel() for weight in each.parameters()) for each in unfused]
            total += max(casts, default=0) if recomputes else sum(casts)
        return total

    def _kept_by(self, decoder_layer: nn.Module) -> int:
        """The bytes that one layer keeps for each token. The factors are fitted to what autograd saves."""
        modules = [
            module
            for name, module in decoder_layer.named_modules()
            if not lora.is_factor(f".{name}") and not lora.is_adapted_linear(module)
        ]
        outputs = sum(module.out_features for module in modules if isinstance(module, nn.Linear))
        outputs = outputs or 9 * self._hidden  # GPT-2's layers have no `nn.Linear`
        for module in filter(experts.is_experts, modules):
            _, *widths = getattr(module, experts.matrix_names(module)[0]).shape
            outputs += self._experts_per_token * sum(widths)

        if self._is_fused and layer.can_fuse(decoder_layer):
            kept = int(1.3 * self._itemsize * outputs) + 4 * FP32 * self._hidden
        else:
            kept = 2 * self._itemsize * outputs + 6 * FP32 * self._hidden
        return kept + recurrent.activation_bytes(decoder_layer)
