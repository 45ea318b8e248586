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
    """One GPU that also samples, or else several that only train."""
    least = skerry.plan(settings, gpu_memory=1, tokens=TOKENS).estimate.total / 2**30
    for memory in USUAL_GPUS:
        if least <= memory and skerry.plan(settings, memory, tokens=TOKENS).fits:
            return str(memory)
    servers = {"engine": {"backend": "vllm", "urls": ["http://localhost:8000"]}}
    for gpus in (2, 4, 8, 16):
        if skerry.plan(settings | servers | {"trainer": {"processes": gpus}}, 80, gpus, TOKENS).fits:
            return f"{gpus} x 80"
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
