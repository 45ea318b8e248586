"""How much of an adapter's effect is left in bf16, against peft's own forward in fp32.

The effect is a tenth of the rounding noise, so it is measured on whole distributions: [sequences, tokens, vocabulary].
"""

import peft
import pytest
import reference
import tiny
import torch

from skerry.attention.prefix_tree import PrefixTree
from skerry.attention.shared_prefix import SharedPrefixAttention

WHOLE = pytest.approx(1, abs=0.15)  # the measure's standard error is 0.04
LENGTH = 16
# No two begin alike, since the rounding errors of a common prefix would not average out.
SEQUENCES = torch.randint(256, (256, LENGTH), generator=torch.Generator().manual_seed(0))
SEQUENCES[:, 0] = torch.arange(256)


def save_base(folder, family="llama"):
    """Its weights are as large as SmolLM2's."""
    return tiny.save(folder, family, dtype=torch.bfloat16, hidden_size=64, intermediate_size=128)


def trainer(folder, device="cpu", **lora):
    return reference.trainer(folder, device=device, precision="bf16", lora={"rank": 16} | lora)


def train(trainer, steps):
    """At the default rate, towards some tokens and away from others."""
    episodes = []
    for row, ids in enumerate(SEQUENCES[:16].numpy()):
        reward = row % 2
        episodes.append((reward, [reference.turn(ids[:1], ids[1:] % 8 + 8 * reward)]))
    for _ in range(steps):
        trainer.step(reference.build_batch([reference.group(*episodes)]), 1e-5)


@torch.no_grad()
def logprobs(model):
    return model(SEQUENCES, use_cache=False).logits.float().log_softmax(-1)


@torch.no_grad()
def trainer_logprobs(trainer):
    policy = trainer.policy
    inputs = {"input_ids": SEQUENCES, "use_cache": False}
    if policy.shares_prefixes:
        tree = PrefixTree(list(SEQUENCES.numpy()))
        attention = SharedPrefixAttention(tree, policy.kernels, policy.device)
        inputs = policy.inputs(tree.tokens(), tree.positions(), attention, {})
    return policy.logits(inputs, slice(None))[0].view(*SEQUENCES.shape, -1).log_softmax(-1).cpu()


def exact_change(folder, adapter):
    model = peft.PeftModel.from_pretrained(tiny.plain(folder), adapter, torch_device="cpu")
    with model.disable_adapter():
        before = logprobs(model)
    return logprobs(model) - before


def share(change, exact):
    """The slope of a change on the exact one, to which rounding noise adds nothing."""
    return ((change * exact).sum() / exact.square().sum()).item()
