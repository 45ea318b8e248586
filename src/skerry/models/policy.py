"""The policy: a transformers model whose forward scores the tokens of a prefix tree."""

import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import GradientCheckpointingLayer
from transformers.utils import ModelOutput

from skerry.attention import shared_prefix
from skerry.attention.interface import Attention
from skerry.attention.prefix_tree import PrefixTree
from skerry.attention.shared_prefix import Prefilled, SharedPrefix, SharedPrefixAttention
from skerry.kernels.choice import NAMES, PLAIN_TORCH, Kernels, choose_kernels
from skerry.kernels.common import Ints
from skerry.kernels.report import KernelReport
from skerry.models import layer, recurrent, verify
from skerry.models.builder import build_model
from skerry.models.head import LOG_PROB_FLOOR, LogitTransform, chunked_logprobs
from skerry.models.loading import DTYPES, ModelSpec
from skerry.models.matrices import Matrices
from skerry.models.projections import Projection
from skerry.models.vision import Vision
from skerry.workers.allocator import tune_memory

if TYPE_CHECKING:
    from peft import PeftModel

ModelInputs = dict[str, Any]  # the arguments of a transformers model's forward


@dataclass(frozen=True)
class Packed:
    """Sequences that are packed into a prefix tree, and what to score: token `targets[i]` after node `parents[i]`."""

    tree: PrefixTree
    parents: Ints  # [targets]
    targets: Ints  # [targets]
    images: Mapping[str, bytes]  # by digest
    prefix: SharedPrefix | None = None  # it holds the tree's first nodes, none of which is a parent
    opens: SharedPrefix | None = None  # the prefix that this tree is, if its forward is to open one
    recomputes: bool = False  # whether it runs with activation checkpointing. It then has no `prefix`


class Scores(NamedTuple):
    """What the policy says of each target token."""

    logprobs: Tensor  # [targets]
    entropy: Tensor  # [targets], of the distribution that the token is drawn from


@dataclass
class _Switch:
    is_on: bool = False


def _run_layer(checkpointing: _Switch, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return (
        checkpoint(forward, *args, use_reentrant=False, **kwargs) if checkpointing.is_on else forward(*args, **kwargs)
    )


class Policy(nn.Module):
    """A language model, on the fast paths that it has passed the start-up check for (see verify.py).

    It is the root module for FSDP, so one forward runs both the model's body and its head.
    """

    def __init__(self, spec: ModelSpec, lent: Matrices | None = None) -> None:
        super().__init__()
        if spec.device == "cpu":
            tune_memory()
        self.trainable = build_model(spec, lent)
        self.model = self.trainable.model
        self.processor = self.trainable.processor
        self.device = torch.device(spec.device)
        self.dtype = DTYPES[spec.precision]
        self.vision = Vision(self.model, self.processor) if self.processor else None

        config = self.model.config.get_text_config()
        self.state_bytes = recurrent.state_bytes(self.model.get_decoder())  # of one sequence. 0 unless it is hybrid
        self.rope_switch = verify.rope_switch(config)
        self.kernels = choose_kernels(spec.kernels, self.device, self.dtype, config)
        self.why_plain: str | None = None  # how those kernels failed the check, if they did
        self.why_unshared: str | None = "it has not been checked yet"
        self._checkpointing = _Switch()
        self.prefilled: SharedPrefix | None = None  # whoever changes the weights without a forward must drop it
        self._logit_transform: LogitTransform | None = None  # None if the head cannot be computed in chunks
        self._projections: list[Projection] = []  # of the fused layers
        if not spec.shard:  # such a model cannot run until it is sharded
            self.verify_forward()

    @property
    def adapter(self) -> PeftModel | None:
        return self.trainable.adapter

    @property
    def shares_prefixes(self) -> bool:
        """Whether a forward takes a prefix tree. If not, it takes one sequence."""
        return self.why_unshared is None

    @property
    def has_grid_positions(self) -> bool:
        """Whether a token has three position ids, for time, height and width, as in Qwen-VL."""
        return self.vision is not None and hasattr(self.model.base_model, "get_rope_index")

    @property
    def kernel_report(self) -> KernelReport:
        fallback = None
        if self.why_plain:
            fallback = f"Skerry's kernels failed the start-up check: {self.why_plain}. It runs on plain torch."
        return KernelReport(tuple(self._describe_kernels()), fallback)

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        """The parameters that train, by name, tied ones once."""
        return self.trainable.weights()

    def tensor(self, values: ArrayLike) -> Tensor:
        """The values on the model's device."""
        return torch.as_tensor(values, device=self.device)

    # Forward passes

    def forward(self, packed: Packed, temperature: float) -> Scores:
        targets = self.tensor(packed.targets)
        if self._logit_transform is None:
            inputs, nodes, rows = self._lay_out(packed)
            logits, _ = self.logits(inputs, nodes)
            logprobs = (logits[0] / temperature).log_softmax(-1)  # [parents, vocabulary]
            entropy = -(logprobs.exp() * logprobs.clamp(min=LOG_PROB_FLOOR)).sum(-1)
            return Scores(logprobs[rows, targets], entropy[rows])

        hidden, rows = self.hidden(packed)
        head = self.model.get_output_embeddings()
        with self._autocast():
            logprobs, entropy = chunked_logprobs(
                hidden, head, self._logit_transform, temperature, rows, targets, self.kernels.row_kernels
            )
        return Scores(logprobs, entropy)

    def hidden(self, packed: Packed) -> tuple[Tensor, Tensor]:
        """The final hidden states [distinct parents, hidden], and each target's row in them [targets]."""
        inputs, nodes, rows = self._lay_out(packed)
        found = []

        def take_and_skip_head(_: nn.Module, args: tuple[Tensor]) -> Tensor:
            found.append(args[0][0, nodes])
            return args[0][:, :0]

        with self._autocast(), self.model.get_output_embeddings().register_forward_pre_hook(take_and_skip_head):
            self.model(**inputs)
        return found.pop(), rows

    def logits(self, inputs: ModelInputs, columns: Tensor | slice) -> tuple[Tensor, ModelOutput]:
        """The fp32 logits [batch, columns, vocabulary] of some tokens, and the model's whole output."""
        with self._autocast():
            if self._logit_transform is None:
                output = self.model(**inputs)
                return output.logits[:, columns].float(), output
            with self.model.get_output_embeddings().register_forward_pre_hook(lambda _, args: args[0][:, columns]):
                output = self.model(**inputs)
        return output.logits.float(), output

    def prefill(self, ids: Ints, images: Mapping[str, bytes]) -> Prefilled:
        """Compute a prefix for the engine, and keep the work for the next forward with gradients.

        The caller must not change the tensors.
        """
        self.prefilled = None
        prefix = SharedPrefix(ids, None)
        with torch.inference_mode(False), torch.enable_grad():
            self._open(prefix, images)
        self.prefilled = prefix
        keys_and_values = [tensor.detach().to(self.dtype) for tensor in prefix.detached.keys_and_values]
        return Prefilled(keys_and_values, [state.detach() for state in prefix.detached.states])

    def positions(self, tree: PrefixTree, images: Mapping[str, bytes]) -> Ints:
        """The position id of each node: [nodes], or [3, nodes] if images have theirs on a grid."""
        if not (self.vision and images and self.has_grid_positions):
            return tree.positions()
        own = zip(tree.sequences, tree.shared, strict=True)
        return np.concatenate([self.vision.positions(np.asarray(ids), images)[:, shared:] for ids, shared in own], 1)

    def inputs(
        self, ids: Ints, positions: Ints, attention: Attention | None, images: Mapping[str, bytes]
    ) -> ModelInputs:
        """The model's arguments for one row of tokens. With no `attention`, they are for its own forward."""
        inputs: ModelInputs = {"input_ids": self.tensor(ids)[None]}
        if self.vision and images and attention is None:
            inputs = self.vision.processor_inputs(ids, images)
        elif self.vision and ids.min() < 0:
            with self._autocast():
                inputs = self.vision.embedded_inputs(ids, images)
        if attention is not None:
            inputs |= {"position_ids": self.tensor(positions).unsqueeze(-2), "skerry_attention": attention}
        return inputs | {"use_cache": False}

    # Setting up

    def verify_forward(self) -> None:
        """Find out which fast paths give the model's own results in fp32, and switch to those."""
        with verify.without_advice():
            self._logit_transform = verify.find_logit_transform(self.model)
            verify.try_sharing(self)

    def probe(self) -> Tensor:
        """The log-probs of a few short sequences, for the start-up check."""
        tree = verify.probe_tree(is_branched=self.shares_prefixes)
        parents = np.concatenate([path[:-1] for path in tree.paths()])
        targets = np.concatenate([np.asarray(sequence)[1:] for sequence in tree.sequences])
        return self.forward(Packed(tree, parents, targets, {}), temperature=1.0).logprobs

    def use_kernels(self, kernels: Kernels) -> None:
        """Run on these kernels from now on."""
        self.kernels = kernels
        for mixer in recurrent.mixers(self.model.get_decoder(), kernels.row_kernels):
            mixer.module.forward = mixer
        layer.unfuse_layers(self.model)
        self._projections = []
        if kernels.fuses_layers and self.shares_prefixes:
            self._projections = layer.fuse_layers(self.model, kernels.row_kernels, self._make_projection)

    def fall_back(self, reason: str) -> None:
        """Give up the chosen kernels for plain torch."""
        self.why_plain = reason
        self.use_kernels(PLAIN_TORCH)

    def allow_checkpointing(self) -> None:
        """Let a forward compute each layer again in its backward pass. Call it after the last `use_kernels`."""
        # transformers' own switch works only in train mode, which would bring dropout back.
        for module in self.model.modules():
            if isinstance(module, GradientCheckpointingLayer):
                module.forward = functools.partial(_run_layer, self._checkpointing, module.forward)

    def _make_projection(self, linears: list[nn.Linear]) -> Projection:
        return Projection(linears)

    def _describe_kernels(self) -> Iterator[str]:
        if self.shares_prefixes:
            yield f"attention: {NAMES[self.kernels.attention]}, with prefixes shared"
        else:
            yield f"attention: the model's own, with no prefix shared, because {self.why_unshared}"
        if self.shares_prefixes and self.state_bytes:
            yield f"recurrent layers: {NAMES[self.kernels.scan]}, with prefixes shared"
        rows = NAMES[self.kernels.rows]
        yield f"layers: Skerry's fused forward, on {rows}" if self._projections else "layers: the model's own forward"
        yield from self._describe_head()

    def _describe_head(self) -> Iterator[str]:
        if self._logit_transform is None:
            yield "head: the model's own, with all logits at once"
        else:
            yield f"head: in chunks, on {NAMES[self.kernels.rows]}"

    def _lay_out(self, packed: Packed) -> tuple[ModelInputs, Tensor, Tensor]:
        """The model's arguments, the targets' distinct parents among its tokens, and each target's place in those."""
        tree, prefix = packed.tree, packed.prefix
        if self.prefilled and torch.is_grad_enabled():
            for ancestor in shared_prefix.lineage(prefix):
                ancestor.adopt(self.prefilled)
            self.prefilled = None
        if prefix and not prefix.is_open:
            self._open(prefix, packed.images)

        skipped = shared_prefix.length(prefix)
        distinct_parents, rows = np.unique(packed.parents - skipped, return_inverse=True)
        nodes = self.tensor(distinct_parents)
        attention = None
        if self.shares_prefixes:
            attention = SharedPrefixAttention(tree, self.kernels, self.device, prefix, packed.opens)
            attention.read_rows = nodes
        self._checkpointing.is_on = packed.recomputes
        positions = self.positions(tree, packed.images)[..., skipped:]
        inputs = self.inputs(tree.tokens()[skipped:], positions, attention, packed.images)
        return inputs, nodes, self.tensor(rows)

    def _open(self, prefix: SharedPrefix, images: Mapping[str, bytes]) -> None:
        last = np.array([len(prefix.ids) - 1])
        self.hidden(Packed(PrefixTree([prefix.ids]), last, last, images, prefix.parent, opens=prefix))

    def _autocast(self) -> torch.autocast:
        # Each weight is used once a forward, so a cache of their casts would only hold memory.
        return torch.autocast(self.device.type, torch.bfloat16, self.dtype == torch.bfloat16, cache_enabled=False)
