"""Writes a model with random weights, for timing where no model can be downloaded.

Its proportions are those of Qwen3-0.6B or Qwen3.5-0.8B. The two mixtures of experts have equal experts and heads.
"""

import argparse
from pathlib import Path
from typing import Any

import torch
import transformers

FAMILIES = ("qwen3", "qwen3_5", "qwen3_moe", "gpt_oss")
TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"


def make_config(family: str, width: int, layers: int, **settings: Any) -> transformers.PretrainedConfig:
    def attention(heads: int, key_heads: int, head_dim: int) -> dict[str, int]:
        return {"num_attention_heads": heads, "num_key_value_heads": max(1, key_heads), "head_dim": head_dim}

    of_experts = attention(width // 32, width // 256, 64) | {"num_experts_per_tok": 4}
    own: dict[str, dict[str, Any]] = {
        "qwen3": attention(width // 64, width // 128, 128) | {"intermediate_size": 3 * width},
        "qwen3_5": attention(width // 128, width // 512, 256)
        | {"intermediate_size": 7 * width // 2}
        | {"linear_num_key_heads": width // 64, "linear_num_value_heads": width // 64},
        "qwen3_moe": of_experts | {"num_experts": 16, "moe_intermediate_size": width},
        "gpt_oss": of_experts | {"num_local_experts": 16, "intermediate_size": width},
    }
    common = {"hidden_size": width, "num_hidden_layers": layers, "tie_word_embeddings": True}
    if family != "gpt_oss":  # its own is part of its position encoding
        common["max_position_embeddings"] = 40_960
    model_type = "qwen3_5_text" if family == "qwen3_5" else family
    return transformers.AutoConfig.for_model(model_type, **common | own[family] | settings)


def write(folder: Path, family: str, width: int, layers: int, tokenizer: str = TOKENIZER, **settings: Any) -> str:
    """Write the model in bf16, unless it is there. By default its vocabulary is the tokenizer's."""
    if not (folder / "tokenizer.json").exists():
        words = transformers.AutoTokenizer.from_pretrained(tokenizer)
        settings = {"vocab_size": len(words), "eos_token_id": words.eos_token_id} | settings
        torch.manual_seed(0)
        with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
            config = make_config(family, width, layers, **settings)
            transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
        words.save_pretrained(folder)
    return str(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--family", choices=FAMILIES, default="qwen3")
    parser.add_argument("--width", type=int, default=1024)
    parser.add_argument("--layers", type=int, default=28)
    parser.add_argument("--vocabulary", type=int, help="by default the tokenizer's. Qwen3's is 151936")
    parser.add_argument("--tokenizer", default=TOKENIZER)
    options = parser.parse_args()
    settings = {"vocab_size": options.vocabulary} if options.vocabulary else {}
    write(options.folder, options.family, options.width, options.layers, options.tokenizer, **settings)


if __name__ == "__main__":
    main()
