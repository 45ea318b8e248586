"""Checkpoints that come quantized. FP8 and MXFP4 are widened as they load, and any other kind is refused by name."""

from typing import Any

import transformers
from transformers import PretrainedConfig

from skerry.errors import UsageError


def method_of(config: PretrainedConfig) -> str | None:
    """How the model's files are quantized, if they are."""
    stated = getattr(config, "quantization_config", None) or getattr(
        config.get_text_config(), "quantization_config", None
    )
    if not stated:
        return None
    stated = stated if isinstance(stated, dict) else stated.to_dict()
    is_bitsandbytes = stated.get("load_in_4bit") or stated.get("load_in_8bit")
    return "bitsandbytes" if is_bitsandbytes else str(stated.get("quant_method", "an unnamed method"))


def loading_arguments(config: PretrainedConfig, named: str) -> dict[str, Any]:
    """What makes `from_pretrained` give plain tensors, and fetch no kernel. `named` is the setting with its value."""
    match method_of(config):
        case None:
            return {}
        case "fp8":
            return {"quantization_config": transformers.FineGrainedFP8Config(dequantize=True)}
        case "mxfp4":
            return {"quantization_config": transformers.Mxfp4Config(dequantize=True)}
        case method:
            raise UsageError(
                f"{named} is quantized by {method}, which Skerry cannot train. "
                'Give the model that it was made from. To hold that in 4 bits, set lora.base = "4bit".'
            )
