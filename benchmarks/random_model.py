"""Writes a model with random weights in the shape of Qwen3-0.6B, for timing where no model can be downloaded."""

import argparse

import torch
import transformers

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder")
parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
options = parser.parse_args()
tokenizer = transformers.AutoTokenizer.from_pretrained(options.tokenizer)
config = transformers.Qwen3Config(
    vocab_size=151_936,
    hidden_size=1024,
    intermediate_size=3072,
    num_hidden_layers=28,
    num_attention_heads=16,
    num_key_value_heads=8,
    head_dim=128,
    max_position_embeddings=40_960,
    tie_word_embeddings=True,
    eos_token_id=tokenizer.eos_token_id,
)
torch.manual_seed(0)
with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(options.folder)
tokenizer.save_pretrained(options.folder)
