"""The root module: one forward runs the model's body and its head."""

import functools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from skerry.attention import shared_prefix
from skerry.attention.interface import Attention
from skerry.attention.prefix_tree import Ints, PrefixTree
from skerry.attention.shared_prefix import SharedPrefix, SharedPrefixAttention
from skerry.kernels.report import KernelReport
from skerry.models import lora, verify
from skerry.models.frozen_projections import FusedProjection, PackedProjection, frozen
from skerry.models.head import LOG_PROB_FLOOR, chunked_logprobs
from skerry.models.loading import DTYPES, ModelSpec, load_model, load_processor
from skerry.models.vision import Vision
from skerry.workers.allocator import tune_memory

HEAD_PIECE_ROWS = 2048  # pieces fit in the memory that the trainer has freed, where the whole would come on top of it


@dataclass(frozen=True)
class Packed:
    """A forest of tokens, and what to score: term i is token `targets[i]` after node `parents[i]`."""

    tree: PrefixTree
    parents: Ints
    targets: Ints
    images: Mapping[str, bytes]
    prefix: SharedPrefix | None = None  # it holds the first nodes, none of which is a parent
    opens: SharedPrefix | None = None

    @property
    def forest(self) -> PrefixTree:  # TEMPORARY
        return self.tree

    @property
    def stem(self) -> SharedPrefix | None:  # TEMPORARY
        return self.prefix


class Scores(NamedTuple):
    logprobs: Tensor  # [terms]
    entropy: Tensor  # [terms]


class Policy(nn.Module):
    """A transformers model with the fast paths that it has proved itself fit for."""

    adapter: Any  # peft's handle, with LoRA

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        if spec.device == "cpu":
            tune_memory()
        self.model = load_model(spec)
        self.device = torch.device(spec.device)
        self.dtype = DTYPES[spec.precision]
        self.rope_switch = verify.rope_switch(self.model.config.get_text_config())
        self.processor = load_processor(spec)
        self._vision = Vision(self.model, self.processor) if self.processor else None
        vars(self)["adapter"] = spec.lora and lora.attach(self.model, spec)  # not as a child: it wraps the model
        self._fused: list[FusedProjection] = []
        self._max_context_tokens = spec.max_context_tokens
        self.recomputes = False
        self.prefilled: SharedPrefix | None = None  # whoever changes the weights with no forward must drop it
        if not spec.share:  # a share cannot run until it is sharded
            self.prove()

    def prove(self) -> None:  # TEMPORARY
        self.verify()

    @property
    def shares_prefixes(self) -> bool:
        return self.shares

    @property
    def checkpoints_activations(self) -> bool:
        return self.recomputes

    def tree_attention(self, tree: PrefixTree) -> Attention:
        return SharedPrefixAttention(tree, None, None)

    def verify(self) -> None:
        self._transform = verify.prove_head(self.model)
        self.why_unshared = verify.try_sharing(self.model, self._max_context_tokens, self._vision)

    @property
    def kernel_report(self) -> KernelReport:
        return KernelReport((f"prefixes: {'shared' if self.shares else 'not shared'}",))

    @property
    def shares(self) -> bool:
        """Whether a forward takes a forest. If not, it takes one sequence."""
        return self.why_unshared is None

    def forward(self, packed: Packed, temperature: float) -> Scores:
        targets = self.tensor(packed.targets)
        if self._transform is None:
            inputs, nodes, rows = self._laid_out(packed)
            logprobs = (self.logits(inputs, nodes)[0][0] / temperature).log_softmax(-1)
            return Scores(logprobs[rows, targets], -(logprobs.exp() * logprobs.clamp(min=LOG_PROB_FLOOR)).sum(-1)[rows])
        hidden, rows = self.hidden(packed)
        with self._autocast():
            head = self.model.get_output_embeddings()
            return Scores(*chunked_logprobs(hidden, head, self._transform, temperature, rows, targets))

    def hidden(self, packed: Packed) -> tuple[Tensor, Tensor]:
        """What the head would get at the terms' distinct parents, and each term's row in that."""
        (inputs, nodes, rows), hidden = self._laid_out(packed), []

        def divert(_: nn.Module, args: tuple[Tensor]) -> Tensor:
            hidden.append(args[0][0, nodes])
            return args[0][:, :0]

        with self._autocast(), self.model.get_output_embeddings().register_forward_pre_hook(divert):
            self.model(**inputs)
        return hidden.pop(), rows

    def prefill(self, ids: Ints, images: Mapping[str, bytes]) -> list[Tensor]:
        """Each layer's keys, then its values, to read only. The next forward with gradients can use this work."""
        self.prefilled, stem = None, SharedPrefix(ids, None)
        with torch.inference_mode(False), torch.enable_grad():
            self._open(stem, images)
        self.prefilled = stem
        return [state.detach().to(self.dtype) for state in stem.detached_kv]

    def inputs(
        self, ids: Ints, positions: Ints, attention: Attention | None, images: Mapping[str, bytes]
    ) -> dict[str, Any]:
        """The model's arguments for one row of tokens."""
        inputs: dict[str, Any] = {"input_ids": self.tensor(ids)[None]}
        if self._vision and images and attention is None:
            inputs = self._vision.own(ids, images)
        elif self._vision and ids.min() < 0:
            with self._autocast():
                inputs = self._vision.embedded(ids, images)
        if attention is not None:
            inputs |= {"position_ids": self.tensor(positions)[None], "skerry_attention": attention}
        return inputs | {"use_cache": False}

    def logits(self, inputs: dict[str, Any], columns: Tensor | slice) -> tuple[Tensor, Any]:
        """The fp32 logits [batch, columns, vocabulary] of some tokens, and the model's whole output."""
        with self._autocast():
            if self._transform is None:
                output = self.model(**inputs)
                return output.logits[:, columns].float(), output
            with self.model.get_output_embeddings().register_forward_pre_hook(lambda _, args: args[0][:, columns]):
                output = self.model(**inputs)
        return output.logits.float(), output

    def tensor(self, array: Any) -> Tensor:
        return torch.as_tensor(array, device=self.device)

    def weights(self, frozen_too: bool = False) -> Iterator[tuple[str, Tensor]]:
        """The parameters that train, by name, tied ones once."""
        return ((name, p.detach()) for name, p in self.model.named_parameters() if p.requires_grad or frozen_too)

    def compact(self) -> "Policy":
        """Store frozen linear layers in the compute type. They are used in no other, so no result changes."""
        words = self.model.get_input_embeddings().weight
        for module in self.model.get_decoder().modules():
            if type(module) is nn.Linear and not module.weight.requires_grad and module.weight is not words:
                module.weight.data = module.weight.data.to(self.dtype)
        return self

    def checkpoint_activations(self) -> None:
        self.recomputes = True
        # transformers' own switch works only in train mode, which would bring dropout back.
        for layer in self.model.modules():
            if isinstance(layer, GradientCheckpointingLayer):
                layer.forward = functools.partial(checkpoint, layer.forward, use_reentrant=False)

    def freeze(self) -> "Policy":
        """Give up training: matrices are stored in the compute type and laid out for decoding."""
        self.requires_grad_(False)
        head = self.model.get_output_embeddings()
        for module in self.model.modules():
            if isinstance(module, nn.Linear | nn.Embedding) or "Experts" in type(module).__name__:
                for parameter in module.parameters(recurse=False):
                    parameter.data = parameter.data.to(self.dtype)
        # As under the trainer's autocast, the residual stream is fp32.
        self.model.get_input_embeddings().register_forward_hook(lambda _, __, output: output.float())
        if self.shares:
            self._fused = verify.swap_layers(self.model, frozen)
        if self._transform is not None:
            self._fused.append(frozen([head], HEAD_PIECE_ROWS))
            head.forward = self._fused[-1].linear
        packed = (fused for fused in self._fused if isinstance(fused, PackedProjection))
        self._packed = {id(linear.weight) for fused in packed for linear in fused.linears}
        return self

    def write(self, weights: Iterable[tuple[str, Tensor]], lent: bool) -> None:
        """Replace some of a frozen policy's weights. `lent` tensors stay in their owner's memory anyway."""
        for name, tensor in weights:
            parameter = self.model.get_parameter(name)
            if parameter.shape != tensor.shape:
                raise ValueError(f"{name} has shape {list(parameter.shape)}, not {list(tensor.shape)}")
            # A matrix that is used only in its packed form needs no other copy in the compute type.
            parameter.data = tensor if lent and id(parameter) in self._packed else tensor.to(parameter, copy=not lent)
        self.forget()

    def forget(self) -> None:
        """Free what a frozen policy has derived from its weights."""
        for projection in self._fused:
            projection.forget()

    def _laid_out(self, packed: Packed) -> tuple[dict[str, Any], Tensor, Tensor]:
        """The model's arguments, the terms' distinct parents, and each term's place among those."""
        forest, stem, held = packed.forest, packed.stem, shared_prefix.length(packed.stem)
        if self.prefilled and torch.is_grad_enabled():
            for each in shared_prefix.lineage(stem):
                each.adopt(self.prefilled)
            self.prefilled = None
        if stem and not stem.detached_kv:
            self._open(stem, packed.images)
        attention = SharedPrefixAttention(forest, stem, packed.opens) if self.shares else None
        nodes, rows = np.unique(packed.parents - held, return_inverse=True)
        inputs = self.inputs(forest.tokens()[held:], forest.positions()[held:], attention, packed.images)
        wanted = self.tensor(nodes)
        if attention:
            attention.wanted = wanted
        return inputs, wanted, self.tensor(rows)

    def _open(self, stem: SharedPrefix, images: Mapping[str, bytes]) -> None:
        last = np.array([len(stem.ids) - 1])
        self.hidden(Packed(PrefixTree([stem.ids]), last, last, images, stem.parent, opens=stem))

    def _autocast(self) -> torch.autocast:
        # Each weight is used once a forward, so a cache of their casts would only hold memory.
        return torch.autocast(self.device.type, torch.bfloat16, self.dtype == torch.bfloat16, cache_enabled=False)
