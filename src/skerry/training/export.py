"""Writes a trained model as a folder that transformers or peft loads.

The weights are gathered and written a tensor at a time, so they are never all held a second time. With several ranks,
all must call these functions together, and the first one writes.
"""

import collections
import copy
import json
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from torch import Tensor, nn

from skerry import private_apis
from skerry.kernels.quantized import Matrix, Quantized
from skerry.models import loading, lora, matrices, whole_model
from skerry.models.builder import TrainableModel
from skerry.models.loading import DTYPES, decoder_layers
from skerry.records import derive_seed
from skerry.training import originals, tensor_files
from skerry.training.chat_files import ChatFiles
from skerry.training.distributed.ranks import ALONE, Ranks, full_tensor
from skerry.workers.allocator import outside_the_heap

FILE_BYTES = 2**31


def export_model(
    trainable: TrainableModel, folder: Path, chat_files: ChatFiles | None, precision: str, ranks: Ranks = ALONE
) -> None:
    """Write a folder that plain transformers loads: the model with its adapter merged in, and its tokenizer.

    With `chat_files`, the folder is laid out as the original model's was, and has its files wherever they still hold.
    """
    weights = FileWeights(trainable, precision)
    weights.take_exact_base()
    original = originals.find(chat_files.original, trainable.model, weights.names) if chat_files else None
    _save(weights, folder, ranks, original.rename if original else str)
    if chat_files and ranks.is_first:
        if original:
            original.complete(folder, precision)
        chat_files.save(folder, trainable)


def save_checkpoint_model(trainable: TrainableModel, folder: Path, chat_files: ChatFiles | None, ranks: Ranks) -> None:
    """Write the model in fp32, as the trainer holds it."""
    save_model(trainable, folder, "fp32", ranks)
    if chat_files and ranks.is_first:
        chat_files.save(folder, trainable)


def export_adapter(trainable: TrainableModel, folder: Path, chat_files: ChatFiles, ranks: Ranks = ALONE) -> None:
    """Write the model's adapter, with the tokenizer and the template that it was trained with."""
    save_adapter(trainable, folder, ranks)
    if ranks.is_first:
        chat_files.save(folder, trainable)


def save_adapter(trainable: TrainableModel, folder: Path, ranks: Ranks = ALONE) -> None:
    """Write the model's adapter as a folder that peft loads."""
    assert trainable.adapter is not None
    # Frozen factors too: `trainer.freeze_router` also freezes the adapter of a router.
    weights = trainable.weights(frozen_too=True)
    factors = {name: full_tensor(tensor).cpu() for name, tensor in weights if lora.is_factor(name)}
    if ranks.is_first:
        lora.save(trainable.adapter, factors, folder)
        if trainable.spec.is_4bit:
            (folder / lora.ON_4_BITS).write_text("Load the model in NF4, as bitsandbytes quantizes it.\n")
        if trainable.names:
            whole_model.rename_adapter_for_original(folder, trainable.names, trainable.spec.name)


def save_model(trainable: TrainableModel, folder: Path, precision: str, ranks: Ranks, tied_twice: bool = False) -> None:
    """Write the model's weights and configs, with its adapter merged in. See `FileWeights` for `tied_twice`."""
    _save(FileWeights(trainable, precision, tied_twice), folder, ranks, str)


class FileWeights:
    """A model's weights as its files hold them: whole, in `precision`, and with any adapter merged in.

    They come in parts, one for each decoder layer and one for all else, since transformers may convert a layer's
    tensors together. `tied_twice` gives tied weights under each of their names, for a reader that has untied them.
    """

    def __init__(self, trainable: TrainableModel, precision: str, tied_twice: bool = False) -> None:
        self.model = trainable.model
        self.dtype = DTYPES[precision]
        self._trainable = trainable
        self._state = _base_state(trainable, tied_twice)

        prefixes = [f"{name}." for name in decoder_layers(self.model)]
        parts = collections.defaultdict(list)
        for name in self._state:
            parts[next((prefix for prefix in prefixes if name.startswith(prefix)), None)].append(name)
        self._parts = list(parts.values())
        # For each part, the names, shapes and types in the files.
        self.layouts = [self._converted({name: self._like(name) for name in part}) for part in self._parts]
        self._exact: dict[str, Tensor] = {}

    @property
    def names(self) -> list[str]:
        return [name for layout in self.layouts for name in layout]

    def take_exact_base(self) -> None:
        """Where the trainer holds a frozen base rounded to bf16, use the one in the model's files."""
        spec = self._trainable.spec
        if spec.lora and spec.precision == "bf16" and not spec.is_4bit:
            places = {name: place for name, place in self._trainable.places.items() if name in self._state}
            if loading.load_config(spec.name).dtype != torch.bfloat16:
                self._exact = dict(matrices.read(places, spec, exactly=True))

    def tensors(self, part: int) -> Iterator[tuple[str, Tensor]]:
        """The tensors of `layouts[part]`. The caller converts their types, which it can do in pieces."""
        names = self._parts[part]
        for name in names:
            if name in self.layouts[part]:
                yield from self._converted({name: self._whole(name)}).items()
        renamed = {name: self._whole(name) for name in names if name not in self.layouts[part]}
        yield from self._converted(renamed).items() if renamed else ()

    def _like(self, name: str) -> Tensor:
        stored = self._state[name]
        dtype = self.dtype if isinstance(stored, nn.Parameter | Quantized) else stored.dtype  # buffers keep theirs
        return torch.empty(stored.shape, dtype=dtype, device="meta")

    def _converted(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        return private_apis.to_checkpoint_layout(self.model, tensors)

    def _whole(self, name: str) -> Tensor:
        stored = self._exact.get(name, self._state[name])
        base = stored.to(torch.float32) if isinstance(stored, Quantized) else full_tensor(stored)
        change = lora.change_of(self.model, name, full_tensor)
        return base if change is None else _merged(name, base.to(change.device), change, self.dtype)


@outside_the_heap()
def _save(weights: FileWeights, folder: Path, ranks: Ranks, rename: Callable[[str], str]) -> None:
    files: list[list[int]] = [[]]  # the parts in each
    room = FILE_BYTES
    for part, layout in enumerate(weights.layouts):
        size = sum(tensor.nbytes for tensor in layout.values())
        if files[-1] and size > room:
            files.append([])
            room = FILE_BYTES
        files[-1].append(part)
        room -= size

    weight_map: dict[str, str] = {}
    for number, parts in enumerate(files, 1):
        layout = {rename(name): like for part in parts for name, like in weights.layouts[part].items()}
        tensors = ((rename(name), tensor) for part in parts for name, tensor in weights.tensors(part))
        if not ranks.is_first:
            collections.deque(tensors, maxlen=0)  # it takes part in each gather
            continue
        folder.mkdir(parents=True, exist_ok=True)
        file = originals.WEIGHTS if len(files) == 1 else f"model-{number:05d}-of-{len(files):05d}.safetensors"
        tensor_files.write(folder / file, layout, tensors)
        weight_map |= dict.fromkeys(layout, file)
    if not ranks.is_first:
        return

    if len(files) > 1:
        (folder / originals.INDEX).write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    config = copy.deepcopy(weights.model.config)
    config.architectures = [type(weights.model).__name__.removeprefix("FSDP")]
    config.dtype = weights.dtype
    config.save_pretrained(folder)
    # transformers' own way refuses to save many a generation config that it loads without complaint.
    weights.model.generation_config.to_json_file(folder / "generation_config.json")


def _base_state(trainable: TrainableModel, tied_twice: bool) -> dict[str, Matrix]:
    """The model's state dict as it would be without an adapter."""
    state: dict[str, Matrix] = {}
    seen: set[int] = set()
    for name, tensor in trainable.model.state_dict(keep_vars=True).items():
        is_repeat = id(tensor) in seen
        seen.add(id(tensor))
        if lora.is_factor(name) or (is_repeat and not tied_twice):
            continue
        state[lora.name_without_adapter(name)] = tensor
    return state | {name: matrix for name, matrix in trainable.matrices().items() if isinstance(matrix, Quantized)}


def _merged(name: str, base: Tensor, change: Tensor, dtype: torch.dtype) -> Tensor:
    """A weight with its adapter's change added in. It overwrites `change`.

    In bf16 the sum is rounded stochastically, so that it is right on average: rounding to the nearest value would
    give most of the base back. A weight's draws are the same each time, so it moves only as its change does.
    """
    if dtype == torch.float32:
        return change.add_(base)

    bits = change.add_(base.bfloat16()).view(torch.int32)
    generator = torch.Generator(bits.device).manual_seed(derive_seed(name))
    # bf16 is the upper half of fp32. A draw carries into it as often as the lower half is large.
    bits += torch.randint(2**16, bits.shape, generator=generator, dtype=torch.int32, device=bits.device)
    upper_half = bits.bitwise_and_(-(2**16))
    return upper_half.view(torch.float32).bfloat16()
