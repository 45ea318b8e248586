"""The models on one rank of the trainer: the policy, and as needed its reference, a teacher and a critic."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from torch import Tensor

from skerry.config import TrainerConfig
from skerry.kernels.device_memory import free_bytes
from skerry.models import verify
from skerry.models.activations import UNLIMITED, Activations, Room
from skerry.models.critic import Critic
from skerry.models.loading import ModelSpec, Shard
from skerry.models.matrices import Matrices
from skerry.models.policy import Policy
from skerry.training.chat_files import ChatFiles
from skerry.training.distributed.ranks import Ranks, local
from skerry.training.export import export_model, save_adapter, save_checkpoint_model
from skerry.training.micro_batches import ModelName, PackingRules


@dataclass(frozen=True)
class Specs:
    """Which models a run trains with."""

    policy: ModelSpec
    teacher: ModelSpec | None = None  # for distillation
    critic: ModelSpec | None = None  # for PPO


def can_reuse_prefix(policy: Policy, ranks: Ranks) -> bool:
    """Whether micro-batches can reuse one forward of their common prefix.

    Not on several ranks, which would need equal prefixes.
    """
    return policy.shares_prefixes and not ranks.mesh


class Models:
    """Loads the models of `specs`, and shards them if there are several ranks.

    On a resume, a policy that is trained whole is read from `checkpoint`. An adapter is restored later, with the
    optimizer, because the reference needs the adapter that the run began with.
    """

    def __init__(
        self, specs: Specs, config: TrainerConfig, needs_reference: bool, checkpoint: Path | None, ranks: Ranks
    ) -> None:
        self._config = config
        self._ranks = ranks
        has_adapter = specs.policy.lora is not None

        resumed = specs.policy.saved_in(checkpoint) if checkpoint and not has_adapter else specs.policy
        self.policy = Policy(self._on_this_rank(resumed))
        self._prepare(self.policy, trains=True)

        # With LoRA the reference differs from the policy only in its adapter, so no second model is loaded.
        self._reference: Policy | None = None
        self._other_adapter: dict[str, Tensor] = {}  # the one that is not in the policy at the moment
        if needs_reference and has_adapter:
            self._other_adapter = {name: local(tensor).clone() for name, tensor in self.policy.weights()}
        elif needs_reference:
            self._reference = self._load_frozen(specs.policy)

        self.teacher = self._load_frozen(specs.teacher) if specs.teacher else None

        self.critic: Critic | None = None
        if specs.critic:
            self.critic = Critic(self._on_this_rank(specs.critic), self._base_for(specs.critic))
            self._prepare(self.critic, trains=True)

    def bodies(self) -> dict[ModelName, Policy]:
        """The language model of each model that this run has."""
        bodies: dict[ModelName, Policy | None] = {
            "policy": self.policy,
            "reference": self.policy if self._other_adapter else self._reference,
            "teacher": self.teacher,
            "critic": self.critic.body if self.critic else None,
        }
        return {name: body for name, body in bodies.items() if body is not None}

    def packing_rules(self, body: Policy) -> PackingRules:
        return PackingRules(
            device=body.device.type,
            shares_prefixes=body.shares_prefixes,
            can_reuse_prefix=can_reuse_prefix(body, self._ranks),
            has_adapter=body.adapter is not None,
            rope_switch=body.rope_switch,
            ranks=self._ranks.size("data"),
            room=self._room(body),
        )

    @contextlib.contextmanager
    def frozen(self, model: ModelName) -> Iterator[Policy]:
        """The teacher or the reference. With LoRA the reference is `self.policy`, with another adapter for a while."""
        if model != "reference":
            yield self.bodies()[model]
            return
        self._swap_adapters()
        try:
            yield self.bodies()[model]
        finally:
            self._swap_adapters()

    def save(self, folder: Path, chat_files: ChatFiles | None) -> None:
        """Write what training changes: the adapter if there is one, or else the whole model in fp32."""
        if self.policy.adapter:
            save_adapter(self.policy.trainable, folder, self._ranks)
        else:
            save_checkpoint_model(self.policy.trainable, folder, chat_files, self._ranks)

    def export(self, folder: Path, chat_files: ChatFiles | None, precision: str) -> None:
        """Write the whole policy, with any adapter merged in."""
        export_model(self.policy.trainable, folder, chat_files, precision, self._ranks)

    def _room(self, body: Policy) -> Room:
        """The tokens that a micro-batch can have in the memory that is free now."""
        if not any(parameter.requires_grad for parameter in body.parameters()):
            return UNLIMITED
        free = free_bytes(str(body.device), sharers=self._ranks.count)
        return Activations(body.trainable).room(free, self._config.activation_checkpointing)

    def _on_this_rank(self, spec: ModelSpec) -> ModelSpec:
        spec = spec.for_training(self._config)
        if not self._ranks.device:  # a trainer in one process
            return spec
        return replace(spec, device=self._ranks.device, shard=Shard(self._ranks.index, self._ranks.count))

    def _load_frozen(self, spec: ModelSpec) -> Policy:
        policy = Policy(replace(self._on_this_rank(spec), is_frozen=True), self._base_for(spec))
        self._prepare(policy, trains=False)
        return policy

    def _base_for(self, spec: ModelSpec) -> Matrices | None:
        """The policy's frozen matrices, if they are those of this model too."""
        own = self.policy.trainable.spec
        is_same = own.has_frozen_base and (spec.name, spec.is_4bit) == (own.name, own.is_4bit)
        return self.policy.trainable.matrices() if is_same and not self._ranks.mesh else None

    def _prepare(self, root: Policy | Critic, trains: bool) -> None:
        """Shard a model that has just been loaded, check its kernels, and apply the settings that save memory."""
        policy = root.body if isinstance(root, Critic) else root

        if self._ranks.mesh:
            from skerry.training.distributed.sharding import shard  # here, since importing FSDP takes time

            shard(root, self._ranks, self._config.offload)

        verify.check_training_kernels(policy, root.probe)
        root.zero_grad()  # the check may have left gradients on a sharded model
        if trains:
            # A micro-batch touches few of the embedding's rows, so a dense gradient would be nearly all zeros.
            policy.model.get_input_embeddings().sparse = True
            policy.allow_checkpointing()

    def _swap_adapters(self) -> None:
        """Exchange the values of the policy's adapter and the reference's. Without LoRA, this does nothing."""
        for name, other in self._other_adapter.items():
            # Through `.data`, which autograd does not see: a shared prefix that was computed before the swap goes
            # backward after it, when the values are back.
            current = local(self.policy.model.get_parameter(name)).data
            self._other_adapter[name] = current.clone()
            current.copy_(other)
