"""The models that training uses, from their files and back: the policy, its reference, a teacher and a critic."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from skerry.config import TrainerConfig
from skerry.errors import UsageError
from skerry.models import lora
from skerry.models.critic import Critic
from skerry.models.loading import ModelSpec
from skerry.models.policy import Policy
from skerry.models.routers import routers
from skerry.training.distributed.ranks import Ranks, local
from skerry.training.export import Chat, save_adapter, save_model


@dataclass(frozen=True)
class Specs:
    policy: ModelSpec
    teacher: ModelSpec | None = None
    critic: ModelSpec | None = None


class Models:
    def __init__(
        self, specs: Specs, config: TrainerConfig, needs_reference: bool, checkpoint: Path | None, ranks: Ranks
    ) -> None:
        self._spec, self._config, self._ranks, spec = specs.policy, config, ranks, specs.policy
        self.policy = Policy(self._here(spec if spec.lora or not checkpoint else spec.saved_in(checkpoint)))
        if config.freeze_router and not routers(self.policy.model):
            raise UsageError("trainer.freeze_router = true, but the model is no mixture of experts: it has no router.")
        self._settle(self.policy, trains=True)
        # With LoRA the reference differs only in its adapter, so that is all it takes to keep it.
        kept = self.policy.weights() if spec.lora and needs_reference else ()
        self._starting_adapter = {name: local(tensor).clone() for name, tensor in kept}
        self._reference = self._frozen(spec) if needs_reference and not spec.lora else None
        self.teacher = self._frozen(specs.teacher) if specs.teacher else None
        self.critic = Critic(self._here(specs.critic)) if specs.critic else None
        if self.critic:
            self._settle(self.critic, trains=True)

    @contextlib.contextmanager
    def reference(self) -> Iterator[Policy]:
        """The model as it was before the first step."""
        self._swap_adapters()
        try:
            yield self._reference or self.policy
        finally:
            self._swap_adapters()

    def save(self, folder: Path, chat: Chat | None) -> None:
        """What training changes, in a folder that peft or transformers loads."""
        if self.policy.adapter:
            save_adapter(self.policy, folder, self._ranks)
        else:
            self.export(folder, chat, "fp32")

    def export(self, folder: Path, chat: Chat | None, precision: str) -> None:
        is_rounded = self.policy.adapter and self._spec.precision != "fp32" and not self._ranks.mesh
        model = lora.on_exact_base(self.policy.adapter, self._spec) if is_rounded else self.policy.model
        save_model(model, folder, precision, self._ranks)
        if chat and not self._ranks.index:
            chat.save(folder, self.policy.processor)

    def _here(self, spec: ModelSpec) -> ModelSpec:
        ranks = self._ranks
        return replace(spec, device=ranks.device, share=(ranks.index, ranks.count)) if ranks.device else spec

    def _frozen(self, spec: ModelSpec) -> Policy:
        policy = Policy(self._here(spec)).requires_grad_(False)
        self._settle(policy, trains=False)
        return policy

    def _settle(self, root: Policy | Critic, trains: bool) -> None:
        policy = root.body if isinstance(root, Critic) else root
        for router in routers(policy.model) if self._config.freeze_router else ():
            router.requires_grad_(False)
        if self._ranks.mesh:
            from skerry.training.distributed.sharding import shard

            shard(root, self._ranks, self._config.offload)
        elif policy.adapter or not trains:
            policy.compact()
        if trains:
            # A micro-batch touches few of its rows, so a dense gradient would be nearly all zeros.
            policy.model.get_input_embeddings().sparse = True
            if self._config.activation_checkpointing:
                policy.checkpoint_activations()

    def _swap_adapters(self) -> None:
        for name, other in self._starting_adapter.items():
            # Unseen by autograd, since the values are back before a prefilled stem goes backward.
            current = local(self.policy.model.get_parameter(name)).data
            self._starting_adapter[name] = current.clone()
            current.copy_(other)
