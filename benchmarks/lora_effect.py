"""Trains an adapter in bf16 at the default rate, and prints how much of its effect the sampler and the trainer have.

The effect is the change in the log-probs along fresh samples, by peft's own forward in fp32. It is far smaller than
bf16's rounding noise, so each side's change is regressed on it, over the likeliest tokens of every position.
"""

import argparse
import random
import statistics
import tempfile

import numpy as np
import peft
import torch
import transformers
from local_steps import take_step
from torch import Tensor

from skerry.algorithms.algorithm import Algorithm
from skerry.attention.prefix_tree import PrefixTree
from skerry.attention.shared_prefix import SharedPrefixAttention
from skerry.config import Config, LoraConfig
from skerry.engines.embedded.prefix_caching_runner import PrefixCachingRunner
from skerry.engines.embedded.sampling import sample
from skerry.engines.embedded.sequence import Sequence
from skerry.engines.protocol import Request, Sampling
from skerry.models.decoding_policy import DecodingPolicy
from skerry.models.loading import ModelSpec, choose_device
from skerry.models.policy import Policy
from skerry.records import Episode, Group, Task, Turn
from skerry.training.models import Specs
from skerry.training.trainer import Trainer

GROUPS = 4
GROUP_SIZE = 4
REPLY_TOKENS = 16
LIKELIEST = 256
WORDS = range(1000, 8000)  # ids that are mostly whole words


def random_prompts(count: int, seed: int) -> list[list[int]]:
    """No two begin alike, since the rounding errors of a common prefix would not average out."""
    rng = random.Random(seed)
    return [[first, rng.choice(WORDS)] for first in sorted(rng.sample(WORDS, count))]


@torch.inference_mode()
def decode(runner: PrefixCachingRunner, prompts: list[list[int]], seed: int) -> tuple[list[Turn], Tensor]:
    """A reply to each prompt, and the logits that it was drawn from: [replies, tokens, vocabulary]."""
    rows = [Sequence(Request(prompt, Sampling(REPLY_TOKENS), seed + row)) for row, prompt in enumerate(prompts)]
    steps = []
    runner.clear()
    for _ in range(REPLY_TOKENS):
        ready, logits = runner.advance(rows)
        steps.append(logits.cpu())
        for row, (token, logprob) in zip(ready, sample(logits, ready), strict=True):
            row.append(token, logprob, version=0)
    return [row.to_turn("length") for row in rows], torch.stack(steps, 1)


def trainer_logits(policy: Policy, ids: Tensor) -> Tensor:
    tree = PrefixTree(list(ids.numpy()))
    attention = SharedPrefixAttention(tree, policy.kernels, policy.device)
    inputs = policy.inputs(tree.tokens(), tree.positions(), attention, {})
    return policy.logits(inputs, slice(None))[0].view(*ids.shape, -1)[:, -REPLY_TOKENS:].cpu()


def shares(logits: Tensor, before: Tensor, after: Tensor) -> list[list[float]]:
    """At each token of each reply, the slope of the change to `logits` on the exact change from `before` to `after`."""
    likeliest = before.topk(LIKELIEST).indices
    change, exact = ((each - before).gather(-1, likeliest) for each in (logits, after))
    exact -= exact.mean(-1, keepdim=True)  # a shift of all logits changes no log-prob
    return ((change * exact).sum(-1) / exact.square().sum(-1)).tolist()


@torch.no_grad()
def measure(model: str, trainer: Trainer, runner: PrefixCachingRunner, batches: int) -> tuple[np.ndarray, np.ndarray]:
    """The sampler's shares, and the trainer's."""
    base = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    with tempfile.TemporaryDirectory() as folder:
        trainer.policy.adapter.save_pretrained(folder, save_embedding_layers=False)
        exact = peft.PeftModel.from_pretrained(base, folder, torch_device="cpu")
    of_sampler, of_trainer = [], []
    for batch in range(batches):
        turns, sampled = decode(runner, random_prompts(32, -batch), 0)
        ids = torch.tensor([turn.context + turn.ids[:-1] for turn in turns])
        after = exact(ids, logits_to_keep=REPLY_TOKENS).logits
        with exact.disable_adapter():
            before = exact(ids, logits_to_keep=REPLY_TOKENS).logits
        of_sampler += shares(sampled, before, after)
        of_trainer += shares(trainer_logits(trainer.policy, ids), before, after)
    return np.array(of_sampler), np.array(of_trainer)


def with_error(slopes: np.ndarray) -> str:
    """The median, since at a few positions rounding is amplified enormously, and its error by a bootstrap."""
    rng = np.random.default_rng(0)
    error = np.std([np.median(rng.choice(slopes, len(slopes))) for _ in range(200)])
    return f"{np.median(slopes):.2f} ± {error:.2f}"


def main(options: argparse.Namespace) -> None:
    config = Config(model=options.model, lora=LoraConfig(rank=16)).for_training(supervised=False)
    spec = ModelSpec(options.model, choose_device(options.device), "bf16", lora=config.lora)
    algorithm = Algorithm(config.algorithm)
    trainer = Trainer(Specs(spec), config.trainer, algorithm, config.optimizer, temperature=1.0, value_clip=0.2)
    sampler = DecodingPolicy(spec)
    runner = PrefixCachingRunner(sampler, 4096, config.engine.prefill_tokens)
    print("| Step | Sampler's share | Trainer's share | Sampler / trainer |\n|---|---|---|---|")
    for step in range(1, max(options.steps) + 1):
        turns, _ = decode(runner, random_prompts(GROUPS, 1000 + step) * GROUP_SIZE, 1000 * step)
        # Early ids are common tokens, so this pays for plain words.
        episodes = [Episode([turn], reward=statistics.fmean(token < 1000 for token in turn.ids)) for turn in turns]
        groups = [Group(str(at), Task(0, {}, ""), 0, 0, episodes[at::GROUPS]) for at in range(GROUPS)]
        take_step(trainer, algorithm, groups, config.optimizer.lr)
        sampler.load_weights(trainer.policy.weights(), lent=False)
        if step in options.steps:
            of_sampler, of_trainer = measure(options.model, trainer, runner, options.batches)
            ratio = np.median(of_sampler) / np.median(of_trainer)
            print(f"| {step} | {with_error(of_sampler)} | {with_error(of_trainer)} | {ratio:.2f} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--steps", type=int, nargs="+", default=[5, 20], help="after which to measure")
    parser.add_argument("--batches", type=int, default=4, help="of 32 replies, in each measurement")
    main(parser.parse_args())
