"""The models that training uses, from their files and back: the policy, its reference, a teacher and a critic."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from skerry.config import TrainerConfig
from skerry.errors import UsageError
from skerry.models import lora
from skerry.models.critic import Critic
from skerry.models.loading import ModelSpec, save_model
from skerry.models.policy import Policy
from skerry.models.routers import routers


@dataclass(frozen=True)
class Specs:
    policy: ModelSpec
    teacher: ModelSpec | None = None
    critic: ModelSpec | None = None


class Models:
    def __init__(self, specs: Specs, config: TrainerConfig, needs_reference: bool, checkpoint: Path | None) -> None:
        self._spec = spec = specs.policy
        self.policy = Policy(spec if spec.lora or not checkpoint else spec.saved_in(checkpoint))
        # With LoRA the reference differs only in its adapter, so that is all it takes to keep it.
        kept = self.policy.weights() if spec.lora and needs_reference else ()
        self._starting_adapter = {name: tensor.clone() for name, tensor in kept}
        self._reference = Policy(spec).requires_grad_(False).compact() if needs_reference and not spec.lora else None
        if spec.lora and checkpoint:
            lora.restore(self.policy.adapter, checkpoint)
        self.teacher = Policy(specs.teacher).requires_grad_(False).compact() if specs.teacher else None
        self.critic = Critic(specs.critic) if specs.critic else None
        if config.freeze_router and not routers(self.policy.model):
            raise UsageError("trainer.freeze_router = true, but the model is no mixture of experts: it has no router.")
        for trained in [self.policy, self.critic.body] if self.critic else [self.policy]:
            # A micro-batch touches few of its rows, so a dense gradient would be nearly all zeros.
            trained.model.get_input_embeddings().sparse = True
            if config.activation_checkpointing:
                trained.checkpoint_activations()
            for router in routers(trained.model) if config.freeze_router else ():
                router.requires_grad_(False)
            if trained.adapter:
                trained.compact()

    @contextlib.contextmanager
    def reference(self) -> Iterator[Policy]:
        """The model as it was before the first step."""
        self._swap_adapters()
        try:
            yield self._reference or self.policy
        finally:
            self._swap_adapters()

    def save(self, folder: Path, tokenizer: Any, template_kwargs: dict[str, Any]) -> None:
        """What training changes, in a folder that peft or transformers loads."""
        if self.policy.adapter:
            lora.save(self.policy.adapter, folder)
        else:
            self.export(folder, tokenizer, template_kwargs, "fp32")

    def export(self, folder: Path, tokenizer: Any, template_kwargs: dict[str, Any], precision: str) -> None:
        model = lora.merged(self.policy.adapter, self._spec) if self.policy.adapter else self.policy.model
        save_model(model, tokenizer, folder, template_kwargs, precision, self.policy.processor)

    def _swap_adapters(self) -> None:
        for name, other in self._starting_adapter.items():
            parameter = self.policy.model.get_parameter(name)
            parameter.data, self._starting_adapter[name] = other, parameter.data
