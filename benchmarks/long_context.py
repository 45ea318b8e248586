"""Times the trainer alone on long sequences that share nothing, beside transformers' own forward and backward."""

import argparse
import gc
import random
import statistics
import time
from collections.abc import Callable
from functools import partial

import torch
import transformers
from local_steps import take_step

from skerry.algorithms.algorithm import Algorithm
from skerry.config import AlgorithmConfig, OptimizerConfig, TrainerConfig
from skerry.models.loading import ModelSpec
from skerry.records import Episode, Group, Task, Turn
from skerry.training.models import Specs
from skerry.training.trainer import Trainer

Step = Callable[[list[list[int]]], object]


def skerry_step(model: str) -> Step:
    specs, algorithm = Specs(ModelSpec(model, "cuda", "bf16")), Algorithm(AlgorithmConfig())
    trainer = Trainer(specs, TrainerConfig(), algorithm, OptimizerConfig(), temperature=1.0, value_clip=0.2)

    def step(sequences: list[list[int]]) -> object:
        turns = [Turn(ids[:1], ids[1:], [-12.0] * len(ids[1:]), [0] * len(ids[1:]), "stop") for ids in sequences]
        episodes = [Episode([turn], reward=index) for index, turn in enumerate(turns)]
        return take_step(trainer, algorithm, [Group("0", Task(0, {}, ""), 0, 0, episodes)], 1e-6)

    return step


def transformers_step(model: str, recomputes: bool = False) -> Step:
    plain = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).cuda()
    if recomputes:
        plain.train().gradient_checkpointing_enable()
    adam = torch.optim.AdamW(plain.parameters(), 1e-6, fused=True)

    def step(sequences: list[list[int]]) -> object:
        for ids in torch.tensor(sequences, device="cuda")[:, None]:
            with torch.autocast("cuda", torch.bfloat16):
                plain(ids, labels=ids, use_cache=False).loss.backward()
        adam.step()
        return adam.zero_grad()

    return step


def measure(start: Callable[[str], Step], model: str, tokens: int) -> str:
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    step, seconds = start(model), []
    for _ in range(4):
        sequences, started = [random.choices(range(40_000), k=tokens) for _ in range(4)], time.perf_counter()
        try:
            step(sequences)
        except torch.OutOfMemoryError:
            return "out of memory |"
        torch.cuda.synchronize()
        seconds.append(time.perf_counter() - started)
    rates, peak = [4 * tokens / each for each in seconds[1:]], torch.cuda.max_memory_allocated()
    return f"{statistics.fmean(rates):,.0f} ({min(rates):,.0f}-{max(rates):,.0f}) | {peak / 1e9:.1f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--tokens", type=int, default=16_384, help="in each of a step's four sequences")
    options = parser.parse_args()
    print(f"{torch.cuda.get_device_name()}, sequences of {options.tokens} tokens, 3 timed steps\n")
    print("| Side | Tokens a second (range) | Peak GB |\n|---|---|---|")
    sides = {"Skerry": skerry_step, "transformers": transformers_step}
    for side, start in (sides | {"transformers, recomputing": partial(transformers_step, recomputes=True)}).items():
        print(f"| {side} | {measure(start, options.model, options.tokens)} |", flush=True)


if __name__ == "__main__":
    main()
