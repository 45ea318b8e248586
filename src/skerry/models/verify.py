"""Fast paths prove themselves against the model's own forward before they are used."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from skerry.attention import interface
from skerry.attention.prefix_tree import PrefixTree
from skerry.attention.tiled import TreeAttention
from skerry.errors import first_line
from skerry.models.head import LogitTransform
from skerry.models.layer import FastLayer, llama_layers
from skerry.models.projections import Projection
from skerry.models.vision import Vision

PROOF_WINDOW = 5
# Two branches and a second root, all longer than the window.
PROOF_SEQUENCES = [[3, 9, 4, 7, 1, 8, 2, 6, 5, 10], [3, 9, 4, 7, 11, 5, 12, 1, 9, 2], [6, 2, 12, 8, 3, 10, 4, 11, 7, 1]]


def rope_switch(config: Any) -> int | None:
    """The length past which LongRoPE encodes every position of a batch differently."""
    parameters = getattr(config, "rope_parameters", None) or {}
    for rope in [parameters, *parameters.values()]:
        if isinstance(rope, dict) and rope.get("rope_type") == "longrope":
            return rope["original_max_position_embeddings"]
    return None


@torch.no_grad()
def prove_head(model: Any) -> LogitTransform | None:
    """The step from the output layer to the logits, if it is one that the chunked head can do."""
    layer = model.get_output_embeddings()
    if type(layer) is not torch.nn.Linear:
        return None
    # A model's own logits may be too small to show a soft cap, so it is given these instead.
    ramp = torch.linspace(-100, 100, layer.out_features, device=model.device).expand(1, 2, -1)
    with layer.register_forward_hook(lambda _, __, output: ramp.clone().reshape(output.shape)):
        logits = model(input_ids=torch.tensor([[1, 2]], device=model.device), use_cache=False).logits
    candidates = [LogitTransform.of(model.config.get_text_config()), LogitTransform()]
    return next((transform for transform in candidates if _agree(transform.apply_(ramp.clone()), logits)), None)


@torch.no_grad()
def try_sharing(model: Any, max_context_tokens: int | None, vision: Vision | None = None) -> str | None:
    """Switch the model to Skerry's attention and layers. If they do not apply, leave it as it was and say why."""
    config = model.config.get_text_config()
    if kinds := set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}:
        return f"it has {min(kinds)} layers"
    if (switch := rope_switch(config)) and (max_context_tokens is None or max_context_tokens > switch):
        return f"its position encoding changes past {switch} tokens (rollout.max_context_tokens = {switch} avoids that)"
    body = model.get_decoder() if vision else model
    if not body._can_set_attn_implementation():
        return "it does not use transformers' AttentionInterface"
    own = body.config._attn_implementation
    with _narrow_window(config):
        expected = model(input_ids=torch.tensor(PROOF_SEQUENCES, device=model.device), use_cache=False).logits
        if vision:
            specimen = vision.specimen()
            seen = model(**vision.own(*specimen), use_cache=False).logits
        try:
            body.set_attn_implementation(interface.NAME)
            swap_layers(model, Projection)
            reason = None if _agree(_packed_logits(model), expected) else "packing changes its logits"
            if vision and not reason:
                packing = {"skerry_attention": TreeAttention(PrefixTree([specimen[0]])), "use_cache": False}
                positions = torch.arange(len(specimen[0]), device=model.device)[None]
                logits = model(**vision.embedded(*specimen), position_ids=positions, **packing).logits
                reason = None if _agree(logits, seen) else "its image tokens have positions or attention of their own"
        except Exception as error:
            reason = f"it does not run packed: {first_line(error)}"
    if reason is None:
        swap_layers(model, Projection)  # again, for the real window
    else:
        for layer in llama_layers(model):
            vars(layer).pop("forward", None)
        body.set_attn_implementation(own)
    return reason


def swap_layers(model: Any, projection: Callable[..., Projection]) -> list[Any]:
    """Give each Llama-like layer the fast forward, and return the projections that those use."""
    layers = llama_layers(model)
    for layer in layers:
        layer.forward = FastLayer(layer, projection)
    return [used for layer in layers for used in layer.forward.projections]


@contextmanager
def _narrow_window(config: Any) -> Iterator[None]:
    """A short input must cross the sliding window, or the proof would not show which layers have one."""
    window = getattr(config, "sliding_window", None)
    if window:
        config.sliding_window = PROOF_WINDOW
    try:
        yield
    finally:
        if window:
            config.sliding_window = window


def _packed_logits(model: Any) -> Tensor:
    forest = PrefixTree(list(np.array(PROOF_SEQUENCES)))
    ids, positions = torch.tensor(np.stack([forest.tokens(), forest.positions()]), device=model.device)[:, None]
    output = model(input_ids=ids, position_ids=positions, use_cache=False, skerry_attention=TreeAttention(forest))
    return output.logits[0, torch.tensor(np.stack(forest.paths()))]


def _agree(actual: Tensor, expected: Tensor) -> bool:
    return actual.shape == expected.shape and bool((actual - expected).abs().max() <= 2e-4 * expected.abs().max())
