"""Builds the trainable model: it loads it, adds the adapter, and decides which parameters train.

The trainer, the engine, the syncer and the memory estimate all call `build_model`, so they agree.

A new model family of transformers usually needs no change in Skerry. If it does, these are the places:

- loading.py: the class that loads it, and which modules are its decoder layers;
- lora.py: which of its layers take an adapter;
- routers.py: what it calls the routers of its experts;
- recurrent.py: its recurrent layers;
- vision.py: how its images become embeddings;
- layer.py and verify.py: whether it takes the fast paths. Without them it runs on its own forward.

Add a tiny model of it to `FAMILIES` in tests/support/tiny.py, and the tests of every family cover it.
"""

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel, ProcessorMixin

from skerry import private_apis
from skerry.errors import UsageError
from skerry.models import experts, loading, lora, matrices, projections, whole_model
from skerry.models.loading import ModelSpec
from skerry.models.matrices import Matrices, Place
from skerry.models.routers import routers
from skerry.workers.allocator import outside_the_heap

if TYPE_CHECKING:
    from peft import PeftModel


@dataclass(frozen=True)
class TrainableModel:
    """A transformers model in which exactly the parameters that train require gradients. Those are fp32."""

    spec: ModelSpec
    model: PreTrainedModel  # with its adapter's layers in it
    adapter: PeftModel | None  # peft's wrapper of `model`, which saves the adapter
    processor: ProcessorMixin | None  # if it sees images
    places: dict[str, Place]  # of its large matrices
    names: whole_model.Names | None = None  # for the adapter of a model that was loaded without its tower

    def weights(self, frozen_too: bool = False) -> Iterator[tuple[str, Tensor]]:
        """The parameters that train, by name, tied ones once."""
        for name, parameter in self.model.named_parameters():
            if parameter.requires_grad or frozen_too:
                yield name, parameter.detach()

    def matrices(self) -> Matrices:
        """Its large matrices, which another model of the same name can be built on."""
        return {name: place.matrix for name, place in self.places.items()}


@outside_the_heap()
def build_model(spec: ModelSpec, lent: Matrices | None = None, *, on_meta: bool = False) -> TrainableModel:
    """The model that `spec` describes. If its base is frozen, it takes the `lent` matrices in place of reading them.

    `on_meta` gives only its shapes, from its config alone.
    """
    if on_meta:
        model = loading.load_on_meta(spec)
    else:
        model = loading.load_model(spec, without=matrices.find if spec.has_frozen_base else None)
    places = matrices.find(model)

    if spec.vision is not None and not spec.trains_vision:
        _freeze_vision_tower(model)
    names = whole_model.names(model, spec.name) if spec.lora else None
    is_only_shapes = on_meta and spec.lora and not spec.lora.adapter
    with torch.device("meta") if is_only_shapes else contextlib.nullcontext():
        adapter = lora.attach(model, spec, names) if spec.lora else None
    if spec.freeze_router:
        _freeze_routers(model, spec)
    if spec.is_frozen:
        model.requires_grad_(False)
    if on_meta:
        return TrainableModel(spec, model, adapter, None, places, names)

    if spec.has_frozen_base:
        loading.move_to_device(model, spec, but={place.matrix for place in places.values()})
        matrices.fill(places, spec, lent)
    else:
        loading.move_to_device(model, spec, but=set())
    _replace_forwards(model, places, spec)
    return TrainableModel(spec, model, adapter, loading.load_processor(spec), places, names)


def _replace_forwards(model: PreTrainedModel, places: dict[str, Place], spec: ModelSpec) -> None:
    """Give the layers forwards that compute in the run's precision, whatever their weights are stored in."""
    adapted_linears = {module for module in model.modules() if lora.is_adapted_linear(module)}
    frozen = {place.module for place in places.values()} if spec.has_frozen_base else set()
    for module in frozen | adapted_linears:
        if isinstance(module, nn.Embedding):
            # As in a model that trains under autocast, the residual stream is fp32.
            module.register_forward_hook(lambda _, __, output: output.float())
        elif not experts.is_experts(module):
            module.forward = functools.partial(projections.linear_forward, module)

    adapters: dict[nn.Module, dict[str, experts.Factors]] = {}
    for module in model.modules():
        if target := private_apis.adapted_parameter(module):
            base, name = target
            adapters.setdefault(base, {})[name] = functools.partial(lora.expert_factors, module)
            module.forward = base.__call__
    for module in filter(experts.is_experts, model.modules()):
        module.forward = experts.Experts(module, adapters.get(module, {}))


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
