"""Builds the trainable model: it loads it, adds the adapter, and decides which parameters train.

The trainer, the engine, the syncer, the memory estimate and the export all call `build_model`, so they agree.

A new model family of transformers usually needs no change in Skerry. If it does, these are the places:

- loading.py: the class that loads it, and which modules are its decoder layers;
- lora.py: which of its layers take an adapter;
- routers.py: what it calls the routers of its experts;
- vision.py: how its images become embeddings;
- layer.py and verify.py: whether it takes the fast paths. Without them it runs on its own forward.

Add a tiny model of it to `FAMILIES` in tests/support/tiny.py, and the tests of every family cover it.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from torch import Tensor
from transformers import PreTrainedModel, ProcessorMixin

from skerry.errors import UsageError
from skerry.models import loading, lora, whole_model
from skerry.models.loading import ModelSpec
from skerry.models.routers import routers

if TYPE_CHECKING:
    from peft import PeftModel


@dataclass(frozen=True)
class TrainableModel:
    """A transformers model in fp32, in which exactly the parameters that train require gradients."""

    spec: ModelSpec
    model: PreTrainedModel  # with its adapter's layers in it
    adapter: "PeftModel | None"  # peft's wrapper of `model`, which saves the adapter
    processor: ProcessorMixin | None  # if it sees images
    names: whole_model.Names | None = None  # for the adapter of a model that was loaded without its tower

    def weights(self, frozen_too: bool = False) -> Iterator[tuple[str, Tensor]]:
        """The parameters that train, by name, tied ones once."""
        for name, parameter in self.model.named_parameters():
            if parameter.requires_grad or frozen_too:
                yield name, parameter.detach()


def build_model(spec: ModelSpec, *, on_meta: bool = False) -> TrainableModel:
    """The model that `spec` describes. `on_meta` gives only its shapes, and reads none of the model's weights."""
    model = loading.load_on_meta(spec) if on_meta else loading.load_model(spec)

    processor = loading.load_processor(spec)
    if processor is not None:
        _freeze_vision_tower(model)

    names = whole_model.names(model, spec.name) if spec.lora else None
    adapter = lora.attach(model, spec, names) if spec.lora else None

    if spec.freeze_router:
        _freeze_routers(model, spec)

    return TrainableModel(spec, model, adapter, processor, names)


def _freeze_vision_tower(model: PreTrainedModel) -> None:
    model.requires_grad_(False)
    model.get_decoder().requires_grad_(True)
    model.get_output_embeddings().requires_grad_(True)


def _freeze_routers(model: PreTrainedModel, spec: ModelSpec) -> None:
    found = routers(model)
    is_policy = spec.setting == "model"  # a teacher or a critic may well be dense
    if is_policy and not found:
        raise UsageError("trainer.freeze_router = true, but the model is no mixture of experts: it has no router.")
    for router in found:
        router.requires_grad_(False)
