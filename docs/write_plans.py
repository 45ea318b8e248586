"""Prints the table in memory.md: what `skerry plan` finds for models in the shapes of Qwen3."""

import tempfile

import transformers

import skerry

# The width, the MLP's width, the layers, the heads, and whether the head is tied to the embedding.
SHAPES = {
    "1.7B": (2048, 6144, 28, 16, True),
    "4B": (2560, 9728, 36, 32, True),
    "8B": (4096, 12_288, 36, 32, False),
    "14B": (5120, 17_408, 40, 40, False),
    "32B": (5120, 25_600, 64, 64, False),
}
METHODS = {
    "Full": {},
    "Full, 8-bit Adam": {"optimizer": {"state": "8bit"}},
    "LoRA": {"lora": {"rank": 16}},
    "LoRA on 4 bits": {"lora": {"rank": 16, "base": "4bit"}},
}
USUAL_GPUS = (12, 16, 24, 32, 48, 80, 141)
TOKENS = 4096


def smallest_gpu(settings: dict[str, object]) -> str:
    for gpus in (1, 2, 4, 8, 16):
        for memory in USUAL_GPUS if gpus == 1 else (80,):
            if skerry.plan(settings | {"trainer": {"processes": gpus}}, memory, gpus, TOKENS).fits:
                return f"{gpus} x {memory}" if gpus > 1 else str(memory)
    return "more"


def main() -> None:
    print(f"| Model | {' | '.join(METHODS)} |\n" + "|---" * (1 + len(METHODS)) + "|")
    for name, (width, mlp_width, layers, heads, is_tied) in SHAPES.items():
        config = transformers.Qwen3Config(
            hidden_size=width,
            intermediate_size=mlp_width,
            num_hidden_layers=layers,
            num_attention_heads=heads,
            num_key_value_heads=8,
            tie_word_embeddings=is_tied,
        )
        with tempfile.TemporaryDirectory() as folder:
            config.save_pretrained(folder)
            cells = [smallest_gpu({"model": folder} | settings) for settings in METHODS.values()]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
