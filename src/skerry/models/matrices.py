"""A model's large matrices, which are nearly all of its memory. A frozen one is held once, in the compute type or less.

A model with a frozen base is first loaded without them. `fill` then takes each from another model in this process that
has it already, or else from the files, one at a time.
"""

import itertools
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from skerry.kernels.quantized import Matrix, Quantized
from skerry.models import experts, loading
from skerry.models.loading import DTYPES, ModelSpec
from skerry.models.routers import routers

Matrices = Mapping[str, Matrix]  # by their names in a model that has no adapter

# transformers stacks a file's experts in memory, so such a model is read in several goes.
MOST_READS = 8
LEAST_READ = 2**27  # elements


class Place(NamedTuple):
    """Where a model holds one of its matrices."""

    module: nn.Module
    attribute: str
    layer: int | None  # the number of its decoder layer

    @property
    def matrix(self) -> Matrix:
        return getattr(self.module, self.attribute)

    def hold(self, matrix: nn.Parameter | Quantized) -> None:
        if isinstance(matrix, Quantized):  # only then, since ranks must have their parameters in one order
            delattr(self.module, self.attribute)
        setattr(self.module, self.attribute, matrix)


def find(model: PreTrainedModel) -> dict[str, Place]:
    """The weights of linear layers, experts and the decoder's embeddings. Routers are small, and sensitive."""
    in_routers = {module for router in routers(model) for module in router.modules()}
    in_decoder = set(model.get_decoder().modules())
    layers = loading.decoder_layers(model).values()
    layer_of = {module: number for number, layer in enumerate(layers) for module in layer.modules()}

    places: dict[str, Place] = {}
    for name, module in model.named_modules():
        attributes: tuple[str, ...] = ()
        if experts.is_experts(module):
            attributes = experts.matrix_names(module)
            # transformers leaves unread all whose names begin with a matrix's, so these go with it.
            attributes += tuple(f"{matrix}_bias" for matrix in attributes if module.has_bias)
        elif type(module) is nn.Linear or (isinstance(module, nn.Embedding) and module in in_decoder):
            attributes = () if module in in_routers else ("weight",)
        places |= {f"{name}.{attribute}": Place(module, attribute, layer_of.get(module)) for attribute in attributes}
    return places


def is_quantized(place: Place, spec: ModelSpec) -> bool:
    """Whether the matrix is held in 4 bits. Embeddings, the head and a vision tower never are."""
    is_multiplied = not isinstance(place.module, nn.Embedding) and not place.attribute.endswith("_bias")
    return spec.is_4bit and place.layer is not None and is_multiplied and Quantized.takes(place.matrix.shape)


def fill(places: dict[str, Place], spec: ModelSpec, lent: Matrices | None) -> None:
    """Give a model its frozen matrices. `lent` are another copy's, which are shared if their type is right."""
    dtype = DTYPES[spec.precision]
    device = torch.device(spec.device)
    wanted = {
        name: place for name, place in places.items() if spec.reads_layer(place.layer) or is_quantized(place, spec)
    }
    for name in places.keys() - wanted.keys():  # another rank reads it
        places[name].hold(nn.Parameter(torch.zeros((), dtype=dtype).expand(places[name].matrix.shape), False))

    def convert(source: Matrix, place: Place) -> nn.Parameter | Quantized:
        if isinstance(source, Quantized):
            return source
        if is_quantized(place, spec):
            return Quantized(source.detach(), dtype, device)
        # Sharding moves the layers to the device, one at a time.
        where = "cpu" if spec.shard and place.layer is not None else device
        # A copy, because tensors mapped from a file are unaligned, which changes rounding on a CPU.
        return nn.Parameter(source.detach().to(where, dtype, copy=not lent), requires_grad=False)

    held: dict[Matrix, nn.Parameter | Quantized] = {}  # by their sources, so that tied weights stay tied
    for name, source in (
        lent.items() if lent else read(wanted, spec, exactly=dtype == torch.float32 and not spec.is_4bit)
    ):
        if source not in held:
            held[source] = convert(source, wanted[name])
        wanted[name].hold(held[source])
        if isinstance(source, Tensor) and not lent:
            source.data = torch.empty(0)  # if transformers had to convert it, it is not mapped


def read(places: dict[str, Place], spec: ModelSpec, exactly: bool) -> Iterator[tuple[str, Tensor]]:
    """These matrices from the model's files, as mapped files where they can be. Unless `exactly`, bf16 will do."""
    stored_as = loading.load_config(spec.name, spec.setting).dtype
    dtype = torch.float32 if exactly or stored_as in (None, torch.float32) else torch.bfloat16
    for names in _batches(places):
        source = loading.read_only(spec, names, dtype)
        yield from ((name, source.get_parameter(name)) for name in names)


def _batches(places: dict[str, Place]) -> list[list[str]]:
    """What is in no layer is read together, since the embedding and the head may be tied."""
    sizes = {name: place.matrix.shape.numel() * experts.is_experts(place.module) for name, place in places.items()}
    enough = max(LEAST_READ, sum(sizes.values()) // MOST_READS)
    batches = [[name for name, place in places.items() if place.layer is None]]
    for layer, names in itertools.groupby(places, lambda name: places[name].layer):
        if layer is not None:
            if sum(map(sizes.__getitem__, batches[-1])) >= enough:
                batches.append([])
            batches[-1] += names
    return batches
