"""Loads models, tokenizers and processors through transformers. Code from the hub is never run."""

import inspect
import json
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
import transformers
from huggingface_hub import hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import EntryNotFoundError
from torch import Tensor, nn
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
    GenerationConfig,
    GradientCheckpointingLayer,
    PretrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
    ProcessorMixin,
)

from skerry import private_apis
from skerry.config import LoraConfig, TrainerConfig
from skerry.errors import UsageError, first_line, is_out_of_memory, suggestion
from skerry.models import quantized_files

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
UNSTATED_CONTEXT = 2**20  # for a model that has no limit of its own, such as one without position embeddings


class Shard(NamedTuple):
    """Which of several ranks is loading. It reads only every `world_size`th decoder layer."""

    rank: int
    world_size: int


@dataclass(frozen=True)
class ModelSpec:
    """All that is needed to build a model, in any process."""

    name: str  # a folder or a hub id
    device: str = "cpu"
    precision: str = "fp32"
    max_context_tokens: int | None = None
    vision: dict[str, Any] | None = None  # the processor's settings, if the model is to see images
    lora: LoraConfig | None = None
    seed: int = 0  # of a new adapter
    setting: str = "model"  # the setting that names the model, for error messages
    shard: Shard | None = None  # such a model cannot run until the ranks have exchanged their layers
    kernels: Literal["auto", "torch"] = "auto"
    freeze_router: bool = False
    trains_vision: bool = False
    is_frozen: bool = False  # nothing of it trains: an engine's model, a reference or a teacher

    @property
    def has_frozen_base(self) -> bool:
        return self.is_frozen or self.lora is not None

    @property
    def is_4bit(self) -> bool:
        return self.lora is not None and self.lora.base == "4bit"

    def reads_layer(self, number: int | None) -> bool:
        """Whether this process reads a decoder layer, or with None, what is in no layer."""
        return not self.shard or number is None or number % self.shard.world_size == self.shard.rank

    @property
    def context_tokens(self) -> int:
        """The most tokens in a prompt and its reply."""
        return self.max_context_tokens or UNSTATED_CONTEXT

    def for_training(self, trainer: TrainerConfig) -> ModelSpec:
        """This spec, with the settings of `[trainer]` that decide which parameters train."""
        return replace(self, freeze_router=trainer.freeze_router)

    def saved_in(self, checkpoint: Path) -> ModelSpec:
        """This spec, with its trained weights read from a checkpoint."""
        if self.lora:
            return replace(self, lora=LoraConfig(adapter=str(checkpoint), base=self.lora.base))
        return replace(self, name=str(checkpoint))


def choose_device(device: str, setting: str = "device") -> str:
    """The device that a setting means. `auto` is the first GPU, if there is one."""
    if device == "auto":
        return "cuda" if torch.cuda.is_available() else "cpu"
    if device != "cpu" and (torch.device(device).index or 0) >= torch.cuda.device_count():
        raise UsageError(f'{setting} = "{device}", but torch sees {torch.cuda.device_count()} GPUs.')
    return device


def choose_precision(precision: str, device: str) -> str:
    """The precision that a setting means.

    `auto` is bf16 only where the hardware multiplies it: emulated, it is several times slower than fp32.
    """
    if precision != "auto":
        return precision
    if device == "cpu":
        is_native = private_apis.cpu_has_native_bf16()
    else:
        is_native = torch.cuda.is_bf16_supported(including_emulation=False)
    return "bf16" if is_native else "fp32"


def choose_vision(vision: bool | None, has_images: bool, name: str, config: PretrainedConfig) -> bool:
    """Whether to load the model with its vision tower. `vision` is the setting, and None leaves it to the tasks."""
    can_see = hasattr(config, "vision_config") and type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    if not vision and not has_images:
        has_text_only_form = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        return can_see and not has_text_only_form

    need = "The tasks have images" if has_images else "vision = true"
    if not can_see:
        raise UsageError(f'{need}, but model = "{name}" is not a vision-language model.')
    if vision is False:
        raise UsageError(f"{need}, but vision = false.")
    return True


def context_limit(config: PretrainedConfig, wanted: int | None) -> int | None:
    """The most tokens in a context: `wanted`, or else the model's positions, if it states them."""
    positions = getattr(config.get_text_config(), "max_position_embeddings", None)
    if wanted and positions and wanted > positions:
        raise UsageError(f"rollout.max_context_tokens = {wanted}, but the model has {positions} positions.")
    return wanted or positions


def load_config(name: str, setting: str = "model") -> PretrainedConfig:
    """The model's config.json. An error names `setting`."""
    with _loading(name, "config", setting):
        return AutoConfig.from_pretrained(name, trust_remote_code=False)


def load_tokenizer(name: str, setting: str = "model") -> PreTrainedTokenizerBase:
    """The model's tokenizer. An error names `setting`."""
    with _loading(name, "tokenizer", setting):
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        # Without tokenizer files, transformers builds one that knows only special tokens.
        if len(tokenizer) <= len(tokenizer.all_special_ids):
            raise ValueError("it has no vocabulary")
    return tokenizer


def load_processor(spec: ModelSpec) -> ProcessorMixin | None:
    """What turns images into the model's input, if the model is to see images."""
    if spec.vision is None:
        return None
    with _loading(spec.name, "image processor", spec.setting):
        processor_class = transformers.PROCESSOR_MAPPING.get(type(load_config(spec.name)), transformers.AutoProcessor)
        has_videos = "video_processor" in inspect.signature(processor_class.__init__).parameters
        processor_class = without_videos(processor_class) if has_videos else transformers.AutoProcessor
        processor = processor_class.from_pretrained(spec.name, trust_remote_code=False, **spec.vision)

    known = {*vars(processor), *dir(processor.image_processor)}
    unknown = spec.vision.keys() - known
    if unknown:
        first = min(unknown)
        raise UsageError(f'processor_kwargs: the processor has no "{first}".{suggestion(first, known)}')
    return processor


def load_stop_ids(name: str, config: PretrainedConfig, tokenizer: PreTrainedTokenizerBase) -> frozenset[int]:
    """The ids that the model's files say end a reply. Nothing else of the model's generation config is ever used."""
    try:
        generation = GenerationConfig.from_pretrained(name)
    except OSError:
        generation = GenerationConfig.from_model_config(config)

    stated = generation.eos_token_id
    ids = stated if isinstance(stated, list) else [stated]
    return frozenset(token for token in [*ids, tokenizer.eos_token_id] if token is not None)


def find_file(name: str, file: str) -> Path | None:
    """A file of a model's folder or hub repository, if it has it."""
    if Path(name).is_dir() or Path(name).is_absolute():
        return Path(name, file) if Path(name, file).is_file() else None
    try:
        cached = try_to_load_from_cache(name, file)  # it also knows of files that the repository lacks
        if cached is None:
            return Path(hf_hub_download(name, file))
        return Path(cached) if isinstance(cached, str) else None
    except OSError, ValueError, EntryNotFoundError:
        return None


def load_adapter_template(adapter: str) -> str | None:
    """The chat template that was saved with an adapter, if one was."""
    with _loading(adapter, "chat template", "lora.adapter"):
        if file := find_file(adapter, "chat_template.jinja"):
            return file.read_text(encoding="utf-8")
        file = find_file(adapter, "tokenizer_config.json")
        template = json.loads(file.read_bytes()).get("chat_template") if file else None
    return template if isinstance(template, str) else None


def load_model(spec: ModelSpec, without: Callable[[PreTrainedModel], Iterable[str]] | None = None) -> PreTrainedModel:
    """The model in fp32 on the CPU, with no adapter.

    It is in eval mode for good: with dropout, the trainer would not score what was sampled. The tensors that `without`
    names are not read, nor are other ranks' layers. They have their shapes, but take no memory.
    """
    if not (spec.shard or without):
        return _read(spec, torch.float32, []).eval()

    shapes = load_on_meta(spec)
    skipped = list(without(shapes)) if without else []
    for number, (layer_name, layer) in enumerate(decoder_layers(shapes).items()):
        if not spec.reads_layer(number):
            skipped += [name for name, _ in [*layer.named_parameters(layer_name), *layer.named_buffers(layer_name)]]
    model = _read(spec, torch.float32, skipped)

    # A meta tensor cannot be given data later, so each becomes one zero that is viewed in the whole shape.
    stand_ins: dict[Tensor, Tensor] = {}  # so that tied weights stay tied
    for module in model.modules():
        for name, tensor in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
            if tensor.is_meta:
                empty = torch.zeros((), dtype=tensor.dtype).expand(tensor.shape)
                stand_in = nn.Parameter(empty) if isinstance(tensor, nn.Parameter) else empty
                setattr(module, name, stand_ins.setdefault(tensor, stand_in))
    return model.eval()


def read_only(spec: ModelSpec, names: Collection[str], dtype: torch.dtype) -> PreTrainedModel:
    """The model in which only these parameters are read. They stay mapped if the files hold them in `dtype`."""
    shapes = load_on_meta(spec)
    wanted = {shapes.get_parameter(name) for name in names}
    return _read(
        spec, dtype, [name for name, each in shapes.named_parameters(remove_duplicate=False) if each not in wanted]
    )


def move_to_device(model: PreTrainedModel, spec: ModelSpec, but: Collection[object]) -> None:
    """Move a model's tensors from the CPU. With several ranks, sharding moves the decoder layers, one at a time."""
    moved_later = {module for layer in decoder_layers(model).values() for module in layer.modules() if spec.shard}
    for module in model.modules():
        for tensor in [*module.parameters(recurse=False), *module.buffers(recurse=False)]:
            if module not in moved_later and tensor not in but:
                # A copy, because tensors mapped from a file are unaligned, which changes rounding on a CPU.
                tensor.data = tensor.data.to(spec.device, copy=True)


def load_on_meta(spec: ModelSpec) -> PreTrainedModel:
    """The model on the meta device: its shapes, from its config alone."""
    config = load_config(spec.name, spec.setting)
    with _loading(spec.name, "config", spec.setting), torch.device("meta"):
        return _auto_class(spec).from_config(config, dtype=torch.float32, trust_remote_code=False)


def decoder_layers(model: PreTrainedModel) -> dict[str, nn.Module]:
    """The language model's layers by name, without those of a vision tower."""
    in_decoder = set(model.get_decoder().modules())
    return {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, GradientCheckpointingLayer) and module in in_decoder
    }


@contextmanager
def _loading(name: str, what: str, setting: str) -> Iterator[None]:
    """Turn transformers' errors into one that names the setting."""
    transformers.utils.logging.disable_progress_bar()
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error):
            raise
        raise UsageError(
            f'{setting} = "{name}": cannot load its {what}. '
            f"It must be a folder or a hub id of a causal language model. ({first_line(error)})"
        ) from error


def _auto_class(spec: ModelSpec) -> Any:
    return AutoModelForCausalLM if spec.vision is None else AutoModelForImageTextToText


def _read(spec: ModelSpec, dtype: torch.dtype, skipped: list[str]) -> PreTrainedModel:
    config = load_config(spec.name, spec.setting)
    softcap = getattr(config.get_text_config(), "attn_logit_softcapping", None)
    widening = quantized_files.loading_arguments(config, f'{spec.setting} = "{spec.name}"')
    with _loading(spec.name, "weights", spec.setting):
        model, report = _auto_class(spec).from_pretrained(
            spec.name,
            dtype=dtype,
            device_map=private_apis.device_map_that_skips(skipped),
            attn_implementation="eager" if softcap else None,  # sdpa cannot soft-cap
            trust_remote_code=False,
            use_kernels=False,  # they are code from the hub too
            output_loading_info=True,
            **widening,
        )
        if report["missing_keys"]:
            raise ValueError(f"{min(report['missing_keys'])} is missing, and would be random")
    private_apis.check_skipped(model, skipped)
    return model


def without_videos(processor_class: Any) -> Any:
    """A processor class that loads no part for videos. That part needs torchvision, and Skerry gives it none."""
    attributes = [name for name in processor_class.get_attributes() if name != "video_processor"]
    overrides = {"get_attributes": classmethod(lambda _: attributes), "video_processor": None}
    return type(processor_class.__name__, (processor_class,), overrides)
