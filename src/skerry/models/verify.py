"""The start-up check: a fast path is used only after it has given the right results for this model, on this machine.

1. `try_sharing`, in fp32: on a small prefix tree, the logits must be those of the model's own forward. If they are so
   only in plain torch, the kernels are given up. If not even then, the model shares no prefixes.
2. `check_kernels`, in the run's precision: a backward pass in the trainer, and a decoding step in the engine, must
   give what they give in plain torch. If not, the kernels are given up.
"""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
import transformers
from torch import Tensor, nn
from transformers import PretrainedConfig, PreTrainedModel

from skerry import private_apis
from skerry.attention import interface
from skerry.attention.prefix_tree import PrefixTree
from skerry.attention.shared_prefix import SharedPrefixAttention
from skerry.errors import first_line, is_out_of_memory
from skerry.kernels.choice import PLAIN_TORCH, Kernels
from skerry.models.head import LogitTransform

if TYPE_CHECKING:
    from skerry.models.policy import Policy

PROBE_WINDOW = 5
# Two branches and a second root, all longer than the window.
PROBE_SEQUENCES = [[3, 9, 4, 7, 1, 8, 2, 6, 5, 10], [3, 9, 4, 7, 11, 5, 12, 1, 9, 2], [6, 2, 12, 8, 3, 10, 4, 11, 7, 1]]
ATTENTION_LAYER_TYPES = {"full_attention", "sliding_attention"}
SHAREABLE_LAYER_TYPES = ATTENTION_LAYER_TYPES | {"linear_attention", "conv", "mlp", "moe"}
LOGIT_TOLERANCE = 2e-4  # of the largest logit
# Of a result's norm. In bf16, rounding alone can send a token to another expert, so only a gross fault shows.
KERNEL_TOLERANCE = {torch.float32: 1e-2, torch.bfloat16: 0.5}


class OwnLogits(NamedTuple):
    """What the model's own forward gives."""

    text: Tensor  # [sequences, tokens, vocabulary], for PROBE_SEQUENCES
    image: Tensor | None  # [1, tokens, vocabulary], for `Vision.example`


def probe_tree(is_branched: bool = True) -> PrefixTree:
    """The sequences that the check runs. A model that shares no prefixes gets only the first."""
    sequences = list(np.array(PROBE_SEQUENCES))
    return PrefixTree(sequences if is_branched else sequences[:1])


def rope_switch(config: PretrainedConfig) -> int | None:
    """The length past which LongRoPE encodes every position of a batch differently."""
    parameters = getattr(config, "rope_parameters", None) or {}
    for rope in [parameters, *parameters.values()]:
        if isinstance(rope, dict) and rope.get("rope_type") == "longrope":
            return rope["original_max_position_embeddings"]
    return None


@contextmanager
def without_advice() -> Iterator[None]:
    """The check runs the model's own forward once, and transformers would advise installing kernels for that."""
    level = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        yield
    finally:
        transformers.logging.set_verbosity(level)


@torch.no_grad()
def find_logit_transform(model: PreTrainedModel) -> LogitTransform | None:
    """The step from the output layer to the logits, if it is one that the chunked head can do."""
    head = model.get_output_embeddings()
    if type(head) is not nn.Linear:
        return None
    # A model's own logits may be too small to show a soft cap, so it is given these instead.
    ramp = torch.linspace(-100, 100, head.out_features, device=model.device).expand(1, 2, -1)
    with head.register_forward_hook(lambda _, __, output: ramp.clone().reshape(output.shape)):
        logits = model(input_ids=torch.tensor([[1, 2]], device=model.device), use_cache=False).logits
    for transform in (LogitTransform.of(model.config.get_text_config()), LogitTransform()):
        if _logits_agree(transform.apply_(ramp.clone()), logits):
            return transform
    return None


@torch.no_grad()
def try_sharing(policy: Policy) -> None:
    """Switch the policy to Skerry's attention, or leave it on its own and set `why_unshared`."""
    body = policy.model.get_decoder() if policy.vision else policy.model
    policy.why_unshared = _why_unshareable(policy, body)
    if policy.why_unshared:
        return

    chosen = policy.kernels
    own_attention = private_apis.attention_implementation(body)
    with _narrow_window(policy.model.config.get_text_config()):
        expected = _own_logits(policy)
        problem = _problem_with_packing(policy, body, chosen, expected)
        if problem and chosen != PLAIN_TORCH and not _problem_with_packing(policy, body, PLAIN_TORCH, expected):
            policy.fall_back(problem)
            return
    if problem:
        policy.why_unshared = problem
        body.set_attn_implementation(own_attention)
    policy.use_kernels(chosen)  # again, since the fused layers have kept the narrow window


def check_kernels(policy: Policy, what: str, run: Callable[[], Sequence[Tensor]]) -> None:
    """Fall back to plain torch unless `run` gives the same results on the policy's kernels as there."""
    chosen = policy.kernels
    if chosen == PLAIN_TORCH:
        return
    policy.use_kernels(PLAIN_TORCH)
    expected = run()
    try:
        policy.use_kernels(chosen)
        results = run()
    except Exception as error:
        if is_out_of_memory(error):
            raise
        policy.fall_back(f"{what} raised {first_line(error)}")
        return

    for result, right in zip(results, expected, strict=True):
        is_close = (result - right).norm() <= KERNEL_TOLERANCE[policy.dtype] * right.norm()
        if right.isfinite().all() and not is_close:  # a model that has diverged is no fault of the kernels
            policy.fall_back(f"{what} gave other results than plain torch")
            return


def check_training_kernels(policy: Policy, probe: Callable[[], Tensor]) -> None:
    """`check_kernels` on a forward and a backward pass. `probe` is `Policy.probe`, called through the root module.

    The gradient is taken at the embeddings. It has passed every layer there, and needs no memory for each weight.
    """

    def logprobs_and_gradient() -> list[Tensor]:
        embeddings: list[Tensor] = []

        def make_leaf(_: nn.Module, __: object, output: Tensor) -> Tensor:
            embeddings.append(output.detach().requires_grad_())
            return embeddings[-1].clone()  # a model may change it in place

        with torch.enable_grad(), policy.model.get_input_embeddings().register_forward_hook(make_leaf):
            logprobs = probe()
            logprobs.sum().backward(inputs=embeddings)
        return [logprobs.detach(), *(leaf.grad for leaf in embeddings if leaf.grad is not None)]

    check_kernels(policy, "a backward pass", logprobs_and_gradient)


def _why_unshareable(policy: Policy, body: PreTrainedModel) -> str | None:
    """What rules out a prefix tree before anything is run."""
    layer_types = getattr(policy.model.config.get_text_config(), "layer_types", None) or ()
    if others := set(layer_types) - SHAREABLE_LAYER_TYPES:
        return f"it has {min(others)} layers"
    switch = policy.rope_switch
    if switch and policy.trainable.spec.context_tokens > switch:
        return f"its position encoding changes past {switch} tokens (rollout.max_context_tokens = {switch} avoids that)"
    if not private_apis.can_set_attention(body):
        return "it does not use transformers' AttentionInterface"
    return None


def _own_logits(policy: Policy) -> OwnLogits:
    text = policy.model(input_ids=policy.tensor(PROBE_SEQUENCES), use_cache=False).logits
    if not policy.vision:
        return OwnLogits(text, None)
    inputs = policy.vision.processor_inputs(*policy.vision.example())
    return OwnLogits(text, policy.model(**inputs, use_cache=False).logits)


def _problem_with_packing(policy: Policy, body: PreTrainedModel, kernels: Kernels, expected: OwnLogits) -> str | None:
    """Run the probes as prefix trees on these kernels, and say what goes wrong."""

    def packed_logits(tree: PrefixTree, inputs: dict[str, Any], images: dict[str, bytes]) -> Tensor:
        positions = policy.tensor(policy.positions(tree, images)).unsqueeze(-2)
        attention = SharedPrefixAttention(tree, kernels, policy.device)
        logits = policy.model(**inputs, position_ids=positions, skerry_attention=attention, use_cache=False).logits
        return logits[0, policy.tensor(np.stack(list(tree.paths())))]

    try:
        body.set_attn_implementation(interface.NAME)
        kernels = dataclasses.replace(kernels, scan="torch")  # the other computes in bf16, so it waits for check 2
        policy.use_kernels(kernels)
        tree = probe_tree()
        if not _logits_agree(packed_logits(tree, {"input_ids": policy.tensor(tree.tokens())[None]}, {}), expected.text):
            return "packing changes its logits"
        if policy.vision and expected.image is not None:
            ids, images = policy.vision.example()
            logits = packed_logits(PrefixTree([ids]), policy.vision.embedded_inputs(ids, images), images)
            if not _logits_agree(logits, expected.image):
                return "its image tokens have positions or attention of their own"
    except Exception as error:
        if is_out_of_memory(error):
            raise
        return f"it does not run packed: {first_line(error)}"
    return None


@contextmanager
def _narrow_window(config: PretrainedConfig) -> Iterator[None]:
    """Narrow the sliding window, so that a short input crosses it and shows which layers have one."""
    window = getattr(config, "sliding_window", None)
    if window:
        config.sliding_window = PROBE_WINDOW
    try:
        yield
    finally:
        if window:
            config.sliding_window = window


def _logits_agree(actual: Tensor, expected: Tensor) -> bool:
    if actual.shape != expected.shape:
        return False
    return bool((actual - expected).abs().max() <= LOGIT_TOLERANCE * expected.abs().max())
